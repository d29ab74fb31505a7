// Work as plain data, which each side turns into a graph of its own. To add an op, add a kind to `Step`.
import type { DType, HostBytes } from "ggml-ts";
import { uncachedBytes } from "./machine.js";
import type { Tolerance } from "./measure.js";
import type { NetworkStep } from "./networks.js";
import { convert, hostTensor, matrixMaker, randomTensor, sizeOf } from "./operands.js";
import type { PeakName } from "./peaks.js";

export { randomValues } from "./operands.js";

export const NORM_EPS = 1e-5;

/** `x` times the transpose of a weight that never changes. */
export interface LinearStep {
  readonly op: "linear";
  readonly x: HostBytes;
  readonly weight: HostBytes;
}

/** Over one signal or image, `[1, channels, ...]`. */
export interface ConvolutionStep {
  readonly op: "convolution";
  readonly x: HostBytes;
  readonly weight: HostBytes;
  readonly stride: number;
  readonly padding: number;
}

/** Causal. Each operand is `[heads, positions, size]`, and the result is `[positions, heads, size]`. */
export interface AttentionStep {
  readonly op: "attention";
  readonly queries: HostBytes;
  readonly keys: HostBytes;
  readonly values: HostBytes;
}

/** Those whose result has the shape of `x`. RoPE's is `[tokens, heads, size]`. */
type RowStep = { readonly x: HostBytes } & (
  | { readonly op: "softmax" | "gelu" | "geluTanh" | "silu" }
  | { readonly op: "rmsNorm"; readonly weight: HostBytes }
  | { readonly op: "layerNorm"; readonly weight: HostBytes; readonly bias: HostBytes }
  | { readonly op: "rope"; readonly positions: HostBytes; readonly pairs: "interleaved" | "halves" }
);

/** Its results are the loss, and then how far each parameter has moved. */
export interface Training {
  /** Each layer's weight and bias, as they start. */
  readonly parameters: readonly HostBytes[];
  readonly adamW: { readonly learningRate: number; readonly eps: number };
}

export interface TrainingStep extends Training {
  readonly op: "training";
  readonly network: "mlp" | "cnn";
  readonly images: HostBytes;
  readonly labels: HostBytes;
  readonly dropout: number;
  /** What our dropout multiplies by in its first step. A peer takes it for that step, and then draws its own. */
  readonly firstMask: HostBytes;
}

export interface GptStep extends Training {
  readonly op: "gpt";
  /** Both are `[batch, length]`. */
  readonly tokens: HostBytes;
  readonly targets: HostBytes;
  readonly heads: number;
}

export type Step = LinearStep | ConvolutionStep | AttentionStep | RowStep | TrainingStep | GptStep | NetworkStep;

export interface Workload {
  /** All of one kind. One run computes them all, and leaves each result on the device. */
  readonly steps: readonly Step[];
  /** How much one run does, in the unit's numerator. */
  readonly amount: number;
  readonly unit: string;
  /** The limit that the rate is set against. Work that is bound by a cache has none. */
  readonly peak?: PeakName;
  /** See `checkAgreement`. */
  readonly tolerance: number | readonly Tolerance[];
}

/** For sums in another order; where a side rounds operands to 16 bits; and where it rounds them to 8, or sums in 16. */
const TOLERANCE = { f32: 1e-4, f16: 5e-3, bf16: 2e-2, coarse: 5e-2 };

function isFloat(dtype: DType): dtype is "f32" | "f16" | "bf16" {
  return dtype in TOLERANCE;
}

function matmulTolerance(dtype: DType): number {
  return TOLERANCE[isFloat(dtype) ? dtype : "coarse"];
}

function arithmetic(step: Step, products: number, tolerance: number): Workload {
  return { steps: [step], amount: (2 * products) / 1e9, unit: "GFLOP/s", peak: "f32", tolerance };
}

export async function matmul(dtype: DType, tokens: number, k: number, n: number): Promise<Workload> {
  const [weight, x] = [(await matrixMaker(dtype))([n, k], 0), randomTensor([tokens, k], 1)];
  const work = arithmetic({ op: "linear", x, weight }, tokens * k * n, matmulTolerance(dtype));
  return isFloat(dtype) ? work : { ...work, peak: "int8" };
}

/** One token against more weights than any cache holds. No two steps share an operand, so no work can be shared. */
export async function streamedMatmul(dtype: DType, k: number, n: number): Promise<Workload> {
  const matrix = await matrixMaker(dtype);
  const steps: Step[] = [];
  let bytes = 0;
  while (bytes < uncachedBytes()) {
    const weight = matrix([n, k], steps.length);
    steps.push({ op: "linear", x: randomTensor([1, k], steps.length + 1), weight });
    bytes += weight.bytes.length;
  }
  return { steps, amount: bytes / 1e9, unit: "GB/s", peak: "read", tolerance: matmulTolerance(dtype) };
}

export function convolution(
  input: readonly number[],
  filters: readonly number[],
  { stride = 1, padding = 0 },
): Workload {
  const [x, weight] = [randomTensor([1, ...input], 0), randomTensor(filters, 1)];
  const places = input
    .slice(1)
    .map((extent, axis) => Math.floor((extent + 2 * padding - filters[2 + axis]) / stride) + 1);
  return arithmetic({ op: "convolution", x, weight, stride, padding }, sizeOf(places) * sizeOf(filters), TOLERANCE.f16);
}

const [HEADS, KEY_HEADS, HEAD_SIZE] = [32, 8, 64];

/** With the heads of a 1B Llama, and a cache in f16. Only the scores that the mask leaves are counted. */
export async function causalAttention(tokens: number, length: number): Promise<Workload> {
  const cache = (seed: number): Promise<HostBytes> =>
    convert(randomTensor([KEY_HEADS, length, HEAD_SIZE], seed), "f16");
  const [queries, keys, values] = [randomTensor([HEADS, tokens, HEAD_SIZE], 0, 4), await cache(1), await cache(2)];
  const scores = HEADS * tokens * (length - (tokens - 1) / 2);
  return arithmetic({ op: "attention", queries, keys, values }, 2 * scores * HEAD_SIZE, TOLERANCE.coarse);
}

/** The bytes of the input and of the result are counted. */
function traffic(step: RowStep, tolerance: number): Workload {
  return { steps: [step], amount: (2 * step.x.bytes.length) / 1e9, unit: "GB/s", tolerance };
}

export function rowOp(op: Exclude<RowStep["op"], "rope">, rows: number, width: number): Workload {
  const [x, weight, bias] = [randomTensor([rows, width], 0, 4), randomTensor([width], 1), randomTensor([width], 2)];
  // ggml looks this one up in a table of f16.
  return traffic({ op, x, weight, bias }, op === "geluTanh" ? TOLERANCE.f16 : TOLERANCE.f32);
}

export function rotation(pairs: "interleaved" | "halves", tokens: number): Workload {
  const x = randomTensor([tokens, HEADS, HEAD_SIZE], 0);
  const positions = hostTensor(new Int32Array(Array(tokens).keys()), [tokens]);
  // An angle of some hundreds is itself good only to about 1e-4.
  return traffic({ op: "rope", x, positions, pairs }, 1e-3);
}
