import type { Engine } from "../../src/backends/cpu/engine.js";
import {
  at,
  type Doubles,
  type Emitter,
  type Floats,
  type Vector,
  type Vector64,
  type Word,
} from "../../src/kernels/language/emitter.js";
import { runWork } from "./kernels.js";

let kernels = 0;

/** Runs a kernel once. It gets a pointer to each region, followed by each number. */
export function runKernel(
  engine: Engine,
  regions: ArrayBufferView[],
  body: (k: Emitter, ...words: Word[]) => void,
  numbers: number[] = [],
): void {
  const args = [...regions.map((_, region) => ({ region, offset: 0 })), ...numbers];
  const emit = (k: Emitter): void => body(k, ...args.map((_, index) => k.argument(index)));
  const kernel = { key: `test kernel ${kernels++}`, emit };
  runWork(engine, { tasks: [{ calls: [{ kernel, args }], cost: 1 }], scratchBytes: 64 }, regions);
}

/** Maps arrays of 32-bit elements, of one length, a vector at a time. Returns the bits of the results. */
export function mapLanes(
  engine: Engine,
  inputs: (Float32Array | Int32Array)[],
  map: (k: Emitter, ...vectors: Floats[]) => Vector,
): ArrayBuffer {
  const output = new Int32Array(inputs[0].length);
  runKernel(engine, [output, ...inputs], (k, ...pointers) => {
    const step = (lanes: number): void => {
      const { id } = map(k, ...pointers.slice(1).map((pointer) => k.f32.load("f32", at(pointer), { lanes })));
      k.i32.store("i32", at(pointers[0]), { kind: "ints", id }, { lanes });
      for (const pointer of pointers) k.word.advance(pointer, 4 * lanes);
    };
    const { lanes } = k.target;
    k.repeat(Math.floor(output.length / lanes), () => step(lanes));
    if (output.length % lanes > 0) step(output.length % lanes);
  });
  return output.buffer;
}

/** Repeatable numbers from 0 up to 1. */
export function randomSource(seed: number): () => number {
  let state = seed;
  return () => {
    state = (state + 0x9e3779b9) | 0;
    const mixed = Math.imul(state ^ (state >>> 16), 0x85ebca6b);
    return (Math.imul(mixed ^ (mixed >>> 13), 0xc2b2ae35) >>> 0) / 2 ** 32;
  };
}

/** `mapLanes` for 64-bit elements. */
export function mapLanes64(
  engine: Engine,
  inputs: (Float64Array | BigInt64Array)[],
  map: (k: Emitter, ...vectors: Doubles[]) => Vector64,
): ArrayBuffer {
  const words = inputs.map(({ buffer }) => new Int32Array(buffer));
  return mapLanes(engine, words, (k, ...vectors) => {
    const { id } = map(k, ...vectors.map(({ id }): Doubles => ({ kind: "doubles", id })));
    return { kind: "ints", id };
  });
}
