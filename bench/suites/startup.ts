// What a fresh process takes, in time and in memory. Each figure comes from a program in ../programs.
import { statSync } from "node:fs";
import type { QuantizeType } from "ggml-ts/gguf";
import { figuresFrom } from "../fresh-process.js";
import { median } from "../measure.js";
import { type ModelSize, modelFile, SHAPES } from "../models.js";
import type { Row, Settings, Suite } from "../suite.js";
import { formatGoal, formatSpread } from "../table.js";

const MOST_SMALL_MILLISECONDS = 200;
const MOST_TOKEN_MILLISECONDS = 1000;
const CONTEXT = 2048;
const BATCH = 512;
const SPARE_BYTES = 250e6;

/** The first run is left out, since it brings the files into the system's cache. */
function coldTime(run: () => number, most: number, { rounds }: Settings): string[] {
  const milliseconds = Array.from({ length: rounds + 1 }, run).slice(1);
  return [formatSpread(milliseconds, " ms"), formatGoal(`under ${most} ms`, median(milliseconds) < most)];
}

function memoryRow(size: ModelSize, type: QuantizeType, { threads }: Settings): Row {
  const { layers, width, heads, kvHeads } = SHAPES[size];
  // Keys and values, in f16.
  const cacheBytes = 2 * 2 * layers * CONTEXT * kvHeads * (width / heads);
  const megabytes = (bytes: number): string => `${(bytes / 1e6).toFixed(0)} MB`;
  return {
    name: `peak RSS, ${size} ${type}, ${CONTEXT} tokens in batches of ${BATCH}`,
    async measure() {
      const path = await modelFile(size, type);
      const most = 1.1 * statSync(path).size + cacheBytes + SPARE_BYTES;
      const [peak] = figuresFrom("full-context", threads, path, CONTEXT, BATCH);
      return [megabytes(peak), formatGoal(`within ${megabytes(most)}`, peak <= most)];
    },
  };
}

export function startupSuite(settings: Settings): Suite {
  const { threads } = settings;
  return {
    title: "A fresh process, beyond Node's own start.",
    columns: [
      { heading: "measured", width: 28 },
      { heading: "goal", width: 22 },
    ],
    rows: [
      {
        name: "cold start, from importing to a small result",
        measure: async () => coldTime(() => figuresFrom("small-result", threads)[0], MOST_SMALL_MILLISECONDS, settings),
      },
      {
        name: "cold start, from opening 135M q8_0 to its first token",
        async measure() {
          const path = await modelFile("135M", "q8_0");
          return coldTime(() => figuresFrom("first-token", threads, path)[0], MOST_TOKEN_MILLISECONDS, settings);
        },
      },
      memoryRow("135M", "q8_0", settings),
      memoryRow("135M", "q4_0", settings),
      memoryRow("1B", "q4_k_m", settings),
    ],
  };
}
