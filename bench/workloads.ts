// Work as plain data, which each side turns into a graph of its own. To add an op, add a kind to `Step`.
import { type DType, type HostBytes, openDevice } from "ggml-ts";
import { l3Bytes, MIB } from "./machine.js";

/** `x` times the transpose of a weight that never changes. */
export interface Step {
  readonly op: "linear";
  readonly x: HostBytes;
  readonly weight: HostBytes;
}

export interface Workload {
  /** One run computes them all, and leaves each result on the device. */
  readonly steps: readonly Step[];
  /** How much one run does, in the unit's numerator. */
  readonly amount: number;
  readonly unit: "GFLOP/s" | "GB/s";
  /** How far two sides' values may differ, as a share of the result's RMS. */
  readonly tolerance: number;
}

/** Uniform in [-1, 1), and the same for the same seed. */
export function randomValues(length: number, seed: number): Float32Array {
  const values = new Float32Array(length);
  let state = Math.imul(seed + 1, 0x9e3779b9);
  for (let i = 0; i < length; i++) {
    state ^= state << 13;
    state ^= state >>> 17;
    state ^= state << 5;
    values[i] = state / 2 ** 31;
  }
  return values;
}

async function randomMatrix(dtype: DType, rows: number, columns: number, seed: number): Promise<HostBytes> {
  await using device = await openDevice({ backend: "reference" });
  const shape = [rows, columns];
  const variable = device.variable({ data: randomValues(rows * columns, seed), shape, dtype });
  const bytes = new Uint8Array(device.stats.variableBytes);
  await variable.readBytes(bytes);
  return { dtype, shape, bytes };
}

/** Another matrix, for far less than encoding one costs. */
function rotateRows(matrix: HostBytes, rows: number): HostBytes {
  const cut = (matrix.bytes.length / matrix.shape[0]) * rows;
  return { ...matrix, bytes: Buffer.concat([matrix.bytes.subarray(cut), matrix.bytes.subarray(0, cut)]) };
}

/** A side may round its activations to f16 for an f16 weight, and to 8 bits for a quantised one. */
function matmulTolerance(dtype: DType): number {
  if (dtype === "f32") return 1e-4;
  return dtype === "f16" ? 5e-3 : 5e-2;
}

export async function matmul(dtype: DType, tokens: number, k: number, n: number): Promise<Workload> {
  const [weight, x] = [await randomMatrix(dtype, n, k, 0), await randomMatrix("f32", tokens, k, 1)];
  const amount = (2 * tokens * k * n) / 1e9;
  return { steps: [{ op: "linear", x, weight }], amount, unit: "GFLOP/s", tolerance: matmulTolerance(dtype) };
}

/** One token against more weights than any cache holds. No two steps share an operand, so no work can be shared. */
export async function streamedMatmul(dtype: DType, k: number, n: number): Promise<Workload> {
  const first = await randomMatrix(dtype, n, k, 0);
  const count = Math.ceil(Math.max(6 * l3Bytes(), 512 * MIB) / first.bytes.length);
  const steps: Step[] = [];
  for (let i = 0; i < count; i++) {
    steps.push({ op: "linear", x: await randomMatrix("f32", 1, k, i + 1), weight: rotateRows(first, i) });
  }
  return { steps, amount: (count * first.bytes.length) / 1e9, unit: "GB/s", tolerance: matmulTolerance(dtype) };
}
