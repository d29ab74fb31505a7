// The order of an epoch depends on its seed and number alone, so a checkpoint need not store it.
// A resumed run relies on that: a change here is a new version of the checkpoint format.

import { fmix32, GOLDEN_RATIO } from "../base/math.js";
import { pause } from "../base/pause.js";
import { GgmlError } from "../index.js";

/** Items that are placed between two turns of the event loop. */
const BURST = 2 ** 16;

export function inOrder(size: number, first = 0): Uint32Array {
  return allocate(size).map((_, index) => first + index);
}

/** The numbers below `size`, in an order that is another for each seed and round. */
export function shuffled(size: number, seed: number, round: number): Uint32Array {
  const order = allocate(size);
  Array.from(shuffle(order, seed, round));
  return order;
}

/** An epoch's batches, each made when it is asked for. */
export interface Batches {
  readonly length: number;
  at(index: number): Uint32Array;
}

export function batchesInOrder(size: number, batchSize: number): Batches {
  return {
    length: Math.ceil(size / batchSize),
    at: (index) => inOrder(Math.min(batchSize, size - index * batchSize), index * batchSize),
  };
}

/** In the order of `shuffled`. */
export async function shuffledBatches(
  size: number,
  batchSize: number,
  seed: number,
  round: number,
  signal: AbortSignal | undefined,
): Promise<Batches> {
  const order = allocate(size);
  for (const _ of shuffle(order, seed, round)) await pause(signal);
  return {
    length: Math.ceil(size / batchSize),
    at: (index) => order.subarray(index * batchSize, (index + 1) * batchSize),
  };
}

/** Fisher-Yates, in bursts. */
function* shuffle(order: Uint32Array, seed: number, round: number): Generator<void> {
  const key = [seed % 2 ** 32, Math.floor(seed / 2 ** 32), round].reduce(
    (mixed, word) => fmix32(mixed + word + GOLDEN_RATIO),
    0,
  );
  for (let index = 1; index < order.length; index++) {
    order[index] = index;
    if (index % BURST === 0) yield;
  }
  for (let last = order.length - 1; last > 0; last--) {
    const chosen = Math.floor((fmix32(key + fmix32(last)) / 2 ** 32) * (last + 1));
    const item = order[chosen];
    order[chosen] = order[last];
    order[last] = item;
    if (last % BURST === 0) yield;
  }
}

function allocate(size: number): Uint32Array {
  try {
    return new Uint32Array(size);
  } catch (cause) {
    const need = `the order of ${size} items needs ${4 * size} bytes`;
    throw new GgmlError("OUT_OF_MEMORY", `${need}, which cannot be allocated`, { cause });
  }
}

/** Runs of `length` indices, the last perhaps shorter. */
export function runsOf(indices: Uint32Array, length: number): Uint32Array[] {
  return Array.from({ length: Math.ceil(indices.length / length) }, (_, i) =>
    indices.subarray(i * length, (i + 1) * length),
  );
}
