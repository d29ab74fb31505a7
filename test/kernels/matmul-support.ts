import type { Engine } from "../../src/backends/cpu/engine.js";
import { decode, encode } from "../../src/dtypes/codec.js";
import { bytesFor, type DType, elementCount, isQuantized, LAYOUTS } from "../../src/dtypes/layout.js";
import { activationRowBytes, quantizeActivations } from "../../src/kernels/matmul/activations.js";
import { packInPlace } from "../../src/kernels/matmul/pack.js";
import { matmul } from "../../src/kernels/matmul/plan.js";
import type { Pointer, Work } from "../../src/kernels/task.js";
import { runWork } from "../support/kernels.js";

export const WEIGHT_TYPES = ["f32", "f16", "bf16", "q8_0", "q4_0"] as const;

export interface Random {
  /** From -1 to 1. */
  float(): number;
  /** Both ends included. */
  int(least: number, most: number): number;
}

export function seeded(seed: number): Random {
  let state = seed;
  const next = (): number => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return state / 2 ** 32;
  };
  return { float: () => 2 * next() - 1, int: (least, most) => least + Math.floor(next() * (most - least + 1)) };
}

/** Each group is integers that reach 127, times a power of two, so that quantising for these weights loses nothing. */
export function exactActivations(random: Random, dtype: DType, count: number): Float32Array {
  const length = Math.max(32, LAYOUTS[dtype].blockLength);
  const values = new Float32Array(count);
  for (let start = 0; start < count; start += length) {
    const scale = 2 ** random.int(-9, -6);
    for (let i = 0; i < length; i++) values[start + i] = random.int(-127, 127) * scale;
    // No group is shorter than sixteen.
    for (let i = 0; i < length; i += 16)
      values[start + i + random.int(0, 15)] = Math.sign(random.float()) * 127 * scale;
  }
  return values;
}

export function region(index: number): Pointer {
  return { region: index, offset: 0 };
}

export function stored(dtype: DType, values: Float32Array): Uint8Array {
  const bytes = new Uint8Array(bytesFor(dtype, values.length));
  encode(dtype, values, bytes);
  return bytes;
}

export function decoded(dtype: DType, bytes: Uint8Array, count: number): Float32Array {
  const values = new Float32Array(count);
  decode(dtype, bytes, values);
  return values;
}

export function paddedRows(engine: Engine, rows: number): number {
  const panel = engine.target.lanes;
  return Math.ceil(rows / panel) * panel;
}

/** A packed copy of a dense weight, whose padding began as NaNs. */
export function packedCopy(engine: Engine, dtype: DType, plain: Uint8Array, depth: number, threads = 1): Uint8Array {
  const rows = plain.length / bytesFor(dtype, depth);
  const storage = new Uint8Array(bytesFor(dtype, paddedRows(engine, rows) * depth)).fill(0xff);
  storage.set(plain);
  runWork(engine, packInPlace(engine.target, { dtype, pointer: region(0), rows, depth }, threads), [storage], threads);
  return storage;
}

export interface Case {
  readonly dtype: DType;
  readonly batch: readonly number[];
  readonly rows: number;
  readonly columns: number;
  readonly depth: number;
  /** For quantised weights, `a` is whole dense rows. */
  readonly a: Float32Array;
  readonly aStrides: readonly number[];
  /** Plain, even if it is to be packed. */
  readonly b: Uint8Array;
  readonly bStrides: readonly number[];
  readonly packed: boolean;
  /** `b` is stored as dense `[depth, columns]`, and `a` is never quantised. */
  readonly transposeB?: boolean;
}

/** How many elements a view spans. */
export function span(shape: readonly number[], strides: readonly number[]): number {
  return shape.reduce((last, extent, axis) => last + (extent - 1) * strides[axis], 1);
}

export function compute(engine: Engine, given: Case, threads = 1): Float32Array {
  const { target } = engine;
  const { dtype, batch, rows, columns, depth, packed, transposeB } = given;
  const out = new Float32Array(elementCount([...batch, rows, columns])).fill(Number.NaN);
  const weights = packed ? packedCopy(engine, dtype, given.b, transposeB ? columns : depth) : given.b;
  const regions: ArrayBufferView[] = [given.a, weights, out];
  const stages: Work[] = [];
  let a = { dtype: "f32" as DType, pointer: region(0), strides: given.aStrides };
  if (isQuantized(dtype) && !transposeB) {
    const count = given.a.length / depth;
    regions.push(new Uint8Array(count * activationRowBytes(target, dtype, depth)).fill(0xff));
    const activations = { weightType: dtype, rows: count, depth, source: region(0), rowStride: depth, out: region(3) };
    stages.push(quantizeActivations(target, activations, threads));
    a = { ...a, pointer: region(3), strides: given.aStrides.map((stride) => Math.floor(stride / depth)) };
  }
  const b = { dtype, pointer: region(1), strides: given.bStrides, packed, transposeB };
  stages.push(matmul(target, { batch, rows, columns, depth, a, b, out: region(2) }, threads));
  runWork(engine, stages, regions, threads);
  return out;
}

/** The largest error against an f64 product, as a share of the sum of the terms' magnitudes. NaN if any is NaN. */
export function worstError(given: Case, actual: Float32Array): number {
  const { dtype, batch, rows, columns, depth, a, aStrides, bStrides } = given;
  const b = decoded(dtype, given.b, span([...batch, columns, depth], bStrides));
  const rank = batch.length;
  let worst = 0;
  for (let item = 0; item < elementCount(batch); item++) {
    const index = batch.map((extent, axis) => Math.floor(item / elementCount(batch.slice(axis + 1))) % extent);
    const [aItem, bItem] = [aStrides, bStrides].map((strides) =>
      index.reduce((sum, i, axis) => sum + i * strides[axis], 0),
    );
    for (let m = 0; m < rows; m++) {
      for (let n = 0; n < columns; n++) {
        let sum = 0;
        let magnitude = Number.MIN_VALUE;
        for (let k = 0; k < depth; k++) {
          const term = a[aItem + m * aStrides[rank] + k] * b[bItem + n * bStrides[rank] + k * bStrides[rank + 1]];
          sum += term;
          magnitude += Math.abs(term);
        }
        worst = Math.max(worst, Math.abs(actual[(item * rows + m) * columns + n] - sum) / magnitude);
      }
    }
  }
  return worst;
}

/** Dense, unbatched operands, where `b` is stored as `[depth, columns]`. */
export function transposedCase(dtype: DType, a: Float32Array, b: Uint8Array, columns: number, packed: boolean): Case {
  const depth = b.length / bytesFor(dtype, columns);
  return { ...denseCase(dtype, a, b, depth, packed), columns, bStrides: [1, columns], transposeB: true };
}

/** Dense, unbatched operands. */
export function denseCase(dtype: DType, a: Float32Array, b: Uint8Array, depth: number, packed = true): Case {
  const [rows, columns, strides] = [a.length / depth, b.length / bytesFor(dtype, depth), [depth, 1]];
  return { dtype, batch: [], rows, columns, depth, a, aStrides: strides, b, bStrides: strides, packed };
}
