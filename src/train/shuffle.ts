// The order of items in an epoch. It depends only on the seed and the epoch, so a checkpoint need not store it. Resumed
// runs rely on that: any change to the order needs a new version of the checkpoint format.
import { fmix32, GOLDEN_RATIO } from "../base/math.js";
import { pause } from "../base/pause.js";
import { GgmlError } from "../index.js";

/** Items shuffled between two yields to the event loop. */
const YIELD_INTERVAL = 2 ** 16;

export function indexRange(size: number, first = 0): Uint32Array {
  return allocate(size).map((_, index) => first + index);
}

/** A permutation of the numbers below `size`, different for each seed and epoch. */
export function shuffled(size: number, seed: number, epoch: number): Uint32Array {
  const order = allocate(size);
  Array.from(shuffle(order, seed, epoch));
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
    at: (index) => indexRange(Math.min(batchSize, size - index * batchSize), index * batchSize),
  };
}

/** Batches in the order of `shuffled`, which is computed without blocking the event loop. */
export async function shuffledBatches(
  size: number,
  batchSize: number,
  seed: number,
  epoch: number,
  signal: AbortSignal | undefined,
): Promise<Batches> {
  const order = allocate(size);
  for (const _ of shuffle(order, seed, epoch)) await pause(signal);
  return {
    length: Math.ceil(size / batchSize),
    at: (index) => order.subarray(index * batchSize, (index + 1) * batchSize),
  };
}

/** Splits indices into chunks of `length`. The last may be shorter. */
export function splitIndices(indices: Uint32Array, length: number): Uint32Array[] {
  return Array.from({ length: Math.ceil(indices.length / length) }, (_, i) =>
    indices.subarray(i * length, (i + 1) * length),
  );
}

/** Fisher-Yates with a counter-based generator. It yields every `YIELD_INTERVAL` items. */
function* shuffle(order: Uint32Array, seed: number, epoch: number): Generator<void> {
  const key = [seed % 2 ** 32, Math.floor(seed / 2 ** 32), epoch].reduce(
    (mixed, word) => fmix32(mixed + word + GOLDEN_RATIO),
    0,
  );
  for (let index = 1; index < order.length; index++) {
    order[index] = index;
    if (index % YIELD_INTERVAL === 0) yield;
  }
  for (let last = order.length - 1; last > 0; last--) {
    const chosen = Math.floor((fmix32(key + fmix32(last)) / 2 ** 32) * (last + 1));
    const item = order[chosen];
    order[chosen] = order[last];
    order[last] = item;
    if (last % YIELD_INTERVAL === 0) yield;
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
