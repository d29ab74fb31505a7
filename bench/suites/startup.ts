// What a fresh process takes, in time and in memory, beside the last release. Each figure comes from ../programs.
import { statSync } from "node:fs";
import type { QuantizeType } from "ggml-ts/gguf";
import { blueprintOf, FAMILIES, type ModelName } from "../blueprints.js";
import { figuresFrom } from "../fresh-process.js";
import { median, ratios } from "../measure.js";
import { modelFile } from "../models.js";
import { RELEASE_COMMIT, REPOSITORY, releasePackage } from "../peers/builds.js";
import type { Row, Settings, Suite } from "../suite.js";
import { formatGoal, formatSpread } from "../table.js";

const MOST_SMALL_MILLISECONDS = 200;
const MOST_SHARE_OF_RELEASE = 0.5;
const MOST_HOLD_MILLISECONDS = 50;
const MOST_HOLD_ROUNDS = 3;
const CONTEXT = 2048;
const BATCH = 512;
const SPARE_BYTES = 250e6;

/** A program's figures for our side and for the release's, round by round. The two take turns to go first. */
function besideRelease(rounds: number, program: string, ...args: (string | number)[]): number[][][] {
  const sides = [REPOSITORY, releasePackage()].map((folder) => ({ folder, figures: [] as number[][] }));
  for (let round = 0; round < rounds; round++) {
    for (const { folder, figures } of round % 2 ? sides.toReversed() : sides)
      figures.push(figuresFrom(program, folder, ...args));
  }
  return sides.map(({ figures }) => figures);
}

/** Here and below, the first round is left out, since it brings the files into the system's cache. */
function smallResultRow({ threads, rounds }: Settings): Row {
  return {
    name: "cold start, from importing to a small result",
    async measure() {
      const [ours, release] = besideRelease(rounds + 1, "small-result", threads).map((runs) => runs.flat().slice(1));
      const goal = formatGoal(`under ${MOST_SMALL_MILLISECONDS} ms`, median(ours) < MOST_SMALL_MILLISECONDS);
      return [formatSpread(ours, " ms"), formatSpread(release, " ms"), formatSpread(ratios(ours, release), "x"), goal];
    },
  };
}

function secondTokenRow({ threads, rounds }: Settings): Row {
  return {
    name: "cold start, from opening 135M q8_0 to its second token",
    async measure() {
      const sides = besideRelease(rounds + 1, "second-token", threads, await modelFile("135M", "q8_0"));
      const [ours, release] = sides.map((runs) => runs.flat().slice(1));
      const shares = ratios(ours, release);
      const goal = formatGoal(`within ${MOST_SHARE_OF_RELEASE}x`, median(shares) <= MOST_SHARE_OF_RELEASE);
      return [formatSpread(ours, " ms"), formatSpread(release, " ms"), formatSpread(shares, "x"), goal];
    },
  };
}

function holdRow(size: ModelName, type: QuantizeType, { threads, rounds }: Settings): Row {
  return {
    name: `event loop held, ${size} ${type}: load, prefill, decode`,
    async measure() {
      const sides = besideRelease(
        Math.min(rounds, MOST_HOLD_ROUNDS),
        "event-loop",
        threads,
        await modelFile(size, type),
      );
      const worst = sides.map((runs) => runs[0].map((_, phase) => Math.max(...runs.map((run) => run[phase]))));
      const [ours, release] = worst.map((phases) => Math.max(...phases));
      return [
        ...worst.map((phases) => `${phases.map(Math.ceil).join(", ")} ms`),
        `${(ours / release).toFixed(2)}x`,
        formatGoal(`within ${MOST_HOLD_MILLISECONDS} ms`, ours <= MOST_HOLD_MILLISECONDS),
      ];
    },
  };
}

const megabytes = (bytes: number): string => `${(bytes / 1e6).toFixed(0)} MB`;

function mostBytes(name: ModelName, path: string): number {
  return 1.1 * statSync(path).size + blueprintOf(name).stateBytes(CONTEXT) + SPARE_BYTES;
}

function memoryRow(size: ModelName, type: QuantizeType, { threads }: Settings): Row {
  return {
    name: `peak RSS, ${size} ${type}, ${CONTEXT} tokens in batches of ${BATCH}`,
    async measure() {
      const path = await modelFile(size, type);
      const [ours, release] = besideRelease(1, "full-context", threads, path, CONTEXT, BATCH).flat(2);
      const most = Math.min(release, mostBytes(size, path));
      const goal = formatGoal(`within ${megabytes(most)}`, ours <= most);
      return [megabytes(ours), megabytes(release), `${(ours / release).toFixed(2)}x`, goal];
    },
  };
}

export function startupSuite(settings: Settings): Suite {
  return {
    title: `A fresh process, beyond Node's own start, beside the last release (${RELEASE_COMMIT}).`,
    columns: [
      { heading: "ggml-ts", width: 26 },
      { heading: "the release", width: 26 },
      { heading: "ours / theirs", width: 18 },
      { heading: "goal", width: 22 },
    ],
    rows: [
      smallResultRow(settings),
      secondTokenRow(settings),
      holdRow("135M", "q8_0", settings),
      holdRow("1B", "q4_k_m", settings),
      memoryRow("135M", "q8_0", settings),
      memoryRow("135M", "q4_0", settings),
      memoryRow("1B", "q4_k_m", settings),
    ],
  };
}

/** The release cannot load these models. */
export function footprintSuite({ threads }: Settings): Suite {
  const rowsOf = (name: ModelName): Row[] => [
    {
      name: `model ${name} q4_k_m peak RSS, ${CONTEXT} tokens in batches of ${BATCH}`,
      async measure() {
        const path = await modelFile(name, "q4_k_m");
        const [peak] = figuresFrom("full-context", REPOSITORY, threads, path, CONTEXT, BATCH);
        const most = mostBytes(name, path);
        const file = `the file has ${megabytes(statSync(path).size)}`;
        return [megabytes(peak), formatGoal(`within ${megabytes(most)}`, peak <= most), file];
      },
    },
    {
      name: `model ${name} q4_k_m steps on the reference backend`,
      async measure() {
        const [reference, all] = figuresFrom("reference-steps", REPOSITORY, threads, await modelFile(name, "q4_k_m"));
        return [`${reference} of ${all}`, formatGoal("none", reference === 0)];
      },
    },
  ];
  return {
    title: "A fresh process. Its memory may be 1.1 times the file, with the sequence's state and 250 MB.",
    columns: [
      { heading: "ggml-ts", width: 12 },
      { heading: "goal", width: 22 },
    ],
    rows: FAMILIES.flatMap(rowsOf),
  };
}
