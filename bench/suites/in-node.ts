import type { ComparingSuite, Settings, Suite } from "../suite.js";
import { encodingSuite } from "./encoding.js";
import { filesSuite } from "./files.js";
import { familiesSuite, modelsSuite } from "./models.js";
import { networksSuite, newLengthSuite } from "./networks.js";
import { peersSuite } from "./peers.js";
import { perplexitySuite } from "./perplexity.js";
import { plannerSuite } from "./planner.js";
import { quantizingSuite } from "./quantizing.js";
import { selfSuite } from "./self.js";
import { speechMemorySuite, speechSuite } from "./speech.js";
import { footprintSuite, startupSuite } from "./startup.js";
import { longLoopSuite, workloadsSuite } from "./workloads.js";

/** Some of their peers are built only for Linux on x64 or arm64. */
export function suitesInNode(settings: Settings): (Suite | ComparingSuite)[] {
  return [
    peersSuite(settings),
    workloadsSuite(settings),
    longLoopSuite(settings),
    modelsSuite(settings),
    familiesSuite(settings),
    footprintSuite(settings),
    networksSuite(settings),
    speechSuite(settings),
    speechMemorySuite(settings),
    newLengthSuite(settings),
    perplexitySuite(settings),
    selfSuite(settings),
    plannerSuite(settings),
    filesSuite(settings),
    startupSuite(settings),
    encodingSuite(settings),
    quantizingSuite(settings),
  ];
}
