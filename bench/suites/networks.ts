// Pretrained networks beside PyTorch, and what a new input length costs them.
import { hold } from "../contest.js";
import { figuresFrom } from "../fresh-process.js";
import { median } from "../measure.js";
import { type NetworkName, networkStep, SAMPLE_RATE } from "../networks.js";
import type { ComparingSuite, Row, Settings, Suite } from "../suite.js";
import { formatGoal, formatSpread } from "../table.js";

const MOST_PLANNING_MILLISECONDS = 50;

const CASES = [
  { name: "wav2vec2, 7 s of sound", step: ["wav2vec2", 7 * SAMPLE_RATE], amount: 7, unit: "x real time" },
  { name: "MiniLM, 1 text of 16 tokens", step: ["MiniLM", 16], amount: 1, unit: "texts/s" },
  { name: "MiniLM, 32 texts of 64 tokens", step: ["MiniLM", 64, 32], amount: 32, unit: "texts/s" },
  { name: "ResNet-18, 1 image", step: ["ResNet-18", 224], amount: 1, unit: "images/s" },
  { name: "ResNet-18, 8 images", step: ["ResNet-18", 224, 8], amount: 8, unit: "images/s" },
] as const;

export function networksSuite(settings: Settings): ComparingSuite {
  return {
    title: "Pretrained networks in f32.",
    rows: CASES.map(({ name, step: [network, size, count], amount, unit }) => ({
      name: `network ${name}`,
      measure: () =>
        hold(
          {
            name,
            against: [{ peers: ["PyTorch"], goal: { ratio: 1.25 } }],
            workload: () => ({ steps: [networkStep(network, size, count)], amount, unit, tolerance: 1e-3 }),
          },
          settings,
        ),
    })),
  };
}

function newLengthRow(name: NetworkName, sizes: readonly number[], { threads, rounds }: Settings): Row {
  return {
    name: `a new length, ${name}`,
    async measure() {
      const runs = Array.from({ length: Math.min(rounds, 3) }, () =>
        figuresFrom("new-length", threads, name, ...sizes),
      );
      const added = runs.flat();
      const goal = formatGoal(`under ${MOST_PLANNING_MILLISECONDS} ms`, median(added) < MOST_PLANNING_MILLISECONDS);
      return [formatSpread(added, " ms"), goal];
    },
  };
}

export function newLengthSuite(settings: Settings): Suite {
  return {
    title: "What the first run at each of five new input lengths adds, in a fresh process.",
    columns: [
      { heading: "measured", width: 28 },
      { heading: "goal", width: 24 },
    ],
    rows: [
      newLengthRow("wav2vec2", [32_000, 47_840, 21_207, 52_640, 38_003, 26_011], settings),
      newLengthRow("MiniLM", [16, 23, 9, 38, 51, 30], settings),
      newLengthRow("ResNet-18", [224, 200, 160, 250, 131, 180], settings),
    ],
  };
}
