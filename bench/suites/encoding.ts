// Encoding a matrix that is in memory, against ggml_quantize_chunk with its rows shared among as many threads.
import { promisify } from "node:util";
import { convertTensors, type DType, storedBytes, tensorsOf } from "ggml-ts/gguf";
import { interleave, median, type Runnable, ratios } from "../measure.js";
import { ggml, typeNumber } from "../peers/ggml-library.js";
import type { Settings, Suite } from "../suite.js";
import { formatGoal, formatSpread } from "../table.js";
import { randomValues } from "../workloads.js";

const [ROWS, COLUMNS] = [1024, 4096];
const SHAPE = [ROWS, COLUMNS];
/** The caller, and the pool on which koffi makes asynchronous calls. */
const MOST_PEER_THREADS = 1 + Number(process.env.UV_THREADPOOL_SIZE ?? 4);
const MOST_ERROR_RATIO = 1.02;

function ggmlEncoder(dtype: DType, values: Float32Array, bytes: Uint8Array, threads: number): Runnable {
  if (threads > MOST_PEER_THREADS)
    throw new Error(`set UV_THREADPOOL_SIZE to ${threads}, so that ggml gets its threads`);
  const inPool = promisify(ggml.quantizeChunk.async);
  const firstRow = (thread: number): number => Math.floor((ROWS * thread) / threads);
  const [own, ...others] = Array.from({ length: threads }, (_, thread) => {
    const [first, end] = [firstRow(thread), firstRow(thread + 1)];
    return [typeNumber(dtype), values, bytes, first * COLUMNS, end - first, COLUMNS, null];
  });
  return { run: () => Promise.all([...others.map((args) => inPool(...args)), ggml.quantizeChunk(...own)]) };
}

async function roundTripError(dtype: DType, values: Float32Array, bytes: Uint8Array): Promise<number> {
  const readBytes = async (_name: string, target: Uint8Array, offset: number): Promise<void> =>
    target.set(bytes.subarray(offset, offset + target.length));
  const decoded = new Float32Array(values.length);
  const source = convertTensors({ tensors: [{ name: "weight", dtype, shape: SHAPE }], readBytes }, () => "f32");
  await source.readBytes("weight", new Uint8Array(decoded.buffer), 0);
  return Math.sqrt(decoded.reduce((sum, value, i) => sum + (value - values[i]) ** 2, 0) / values.length);
}

/** Bell-shaped, as weights are. */
function weights(): Float32Array {
  const sum = randomValues(ROWS * COLUMNS, 0);
  for (const seed of [1, 2, 3]) {
    const term = randomValues(sum.length, seed);
    for (let i = 0; i < sum.length; i++) sum[i] += term[i];
  }
  return sum;
}

async function compare(dtype: DType, { threads, rounds }: Settings): Promise<string[]> {
  const values = weights();
  const source = convertTensors(tensorsOf({ weight: { data: values, shape: SHAPE } }), () => dtype, { threads });
  const [ours, theirs] = [0, 1].map(() => new Uint8Array(storedBytes(source.tensors[0])));
  const [ourSeconds, theirSeconds] = await interleave(
    [{ run: () => source.readBytes("weight", ours, 0) }, ggmlEncoder(dtype, values, theirs, threads)],
    rounds,
  );
  const errorRatio = (await roundTripError(dtype, values, ours)) / (await roundTripError(dtype, values, theirs));
  if (!(errorRatio <= MOST_ERROR_RATIO && errorRatio >= 0.5)) {
    throw new Error(`our error is ${errorRatio} times ggml's, so the two did not do the same work`);
  }
  const rate = (seconds: number[]): string => `${(values.length / median(seconds) / 1e6).toFixed(0)} M/s`;
  const speedUps = ratios(theirSeconds, ourSeconds);
  return [
    rate(ourSeconds),
    rate(theirSeconds),
    formatSpread(speedUps, "x"),
    `${errorRatio.toFixed(3)}x`,
    formatGoal("1.0x", median(speedUps) >= 1),
  ];
}

export function encodingSuite(settings: Settings): Suite {
  return {
    title:
      `Values encoded a second, from ${ROWS} x ${COLUMNS} in f32, threads: ${settings.threads}. ` +
      `Medians of ${settings.rounds} interleaved rounds, with interquartile ranges.`,
    isUnlisted: true,
    columns: [
      { heading: "ggml-ts", width: 9 },
      { heading: `ggml ${ggml.version()}`, width: 12 },
      { heading: "ours / theirs", width: 20 },
      { heading: "RMS error", width: 9 },
      { heading: "goal", width: 0 },
    ],
    rows: (["q8_0", "q4_0", "q4_k"] as const).map((dtype) => ({
      name: `encode ${dtype}`,
      measure: () => compare(dtype, settings),
    })),
  };
}
