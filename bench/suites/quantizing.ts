// The memory that `ggml-ts quantize` holds, which must not grow with the model.
import { execFile } from "node:child_process";
import { mkdtemp, rm, stat } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { type TensorInfo, tensorsOf, writeGguf } from "ggml-ts/gguf";
import type { Settings, Suite } from "../suite.js";
import { formatGoal } from "../table.js";
import { randomValues } from "../workloads.js";

const [LAYERS, WIDTH, INNER, KEY_WIDTH, VOCABULARY] = [14, 2048, 5632, 256, 32000];
const MOST_BYTES = 300e6 + 3 * (4 * VOCABULARY * WIDTH);
const COMMAND = fileURLToPath(new URL("../../dist/cli/main.js", import.meta.url));
/** getrusage would also count what the parent held when it forked. */
const PRINT_STATUS = `data:text/javascript,import { readFileSync } from "node:fs";
  process.on("exit", () => console.error(readFileSync("/proc/self/status", "utf8")));`;

/** A Llama in f16, whose weights repeat one run of random values. */
async function writeModel(path: string): Promise<void> {
  const block = {
    attn_q: [WIDTH, WIDTH],
    attn_k: [KEY_WIDTH, WIDTH],
    attn_v: [KEY_WIDTH, WIDTH],
    attn_output: [WIDTH, WIDTH],
    ffn_gate: [INNER, WIDTH],
    ffn_up: [INNER, WIDTH],
    ffn_down: [WIDTH, INNER],
  };
  const tensors: TensorInfo[] = [];
  const add = (name: string, shape: number[]): number => tensors.push({ name: `${name}.weight`, dtype: "f16", shape });
  for (const name of ["token_embd", "output"]) add(name, [VOCABULARY, WIDTH]);
  for (let layer = 0; layer < LAYERS; layer++) {
    for (const [name, shape] of Object.entries(block)) add(`blk.${layer}.${name}`, shape);
  }

  const run = new Uint8Array(2 ** 21);
  const data = randomValues(run.length / 2, 0);
  await tensorsOf({ run: { data, shape: [data.length], dtype: "f16" } }).readBytes("run", run, 0);
  async function readBytes(_name: string, target: Uint8Array): Promise<void> {
    for (let at = 0; at < target.length; at += run.length) target.set(run.subarray(0, target.length - at), at);
  }
  await writeGguf(path, { metadata: { "general.architecture": "llama" }, tensors: { tensors, readBytes } });
}

async function peakMemory(type: string, { threads }: Settings): Promise<string[]> {
  const folder = await mkdtemp(join(tmpdir(), "ggml-ts-bench-"));
  try {
    const [input, output] = [join(folder, "in.gguf"), join(folder, "out.gguf")];
    await writeModel(input);
    const start = performance.now();
    const args = ["--import", PRINT_STATUS, COMMAND, "quantize", input, output, type, "-t", String(threads)];
    const { stderr } = await promisify(execFile)(process.execPath, args);
    const seconds = (performance.now() - start) / 1000;
    const peak = 1024 * Math.max(...[...stderr.matchAll(/VmHWM:\s*(\d+) kB/g)].map((match) => Number(match[1])));
    if (!(peak > 0)) throw new Error("the command did not report its memory");
    const megabytes = (bytes: number): string => `${(bytes / 1e6).toFixed(0)} MB`;
    const [before, after] = await Promise.all([stat(input), stat(output)]);
    return [
      megabytes(peak),
      formatGoal(`under ${megabytes(MOST_BYTES)}`, peak <= MOST_BYTES),
      `${megabytes(before.size)} to ${megabytes(after.size)} in ${seconds.toFixed(1)} s`,
    ];
  } finally {
    await rm(folder, { recursive: true, force: true });
  }
}

export function quantizingSuite(settings: Settings): Suite {
  return {
    title: "ggml-ts quantize on a model of 1.5 GB. The goal is 300 MB plus three times the largest tensor in f32.",
    isUnlisted: true,
    columns: [
      { heading: "peak RSS", width: 10 },
      { heading: "goal", width: 22 },
    ],
    rows: ["q8_0", "q4_k_m"].map((type) => ({
      name: `quantize command: memory, ${type}`,
      measure: () => peakMemory(type, settings),
    })),
  };
}
