import type { Device } from "../api/device.js";
import type { HostData } from "../api/host-tensor.js";
import type { Tensor } from "../api/tensor.js";
import type { Variable } from "../api/variable.js";
import { fmix32, GOLDEN_RATIO } from "../base/math.js";
import { decode } from "../dtypes/codec.js";
import { bytesFor, type DType, elementCount, isFloat, isQuantized, LAYOUTS } from "../dtypes/layout.js";
import type { Input } from "./case.js";

/** Repeatable numbers from 0 up to 1. */
export function uniform(seed: number): () => number {
  let state = Math.imul(seed + 1, 0x9e3779b1);
  return () => {
    state = (state + GOLDEN_RATIO) | 0;
    return fmix32(state) / 2 ** 32;
  };
}

const DISTINCT_BLOCKS = 61;

/** Blocks of random bits, which reach codes that no encoder chooses, kept where their values are of a modest size. */
function randomBlocks(dtype: DType, count: number, random: () => number): Uint8Array {
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  const values = new Float32Array(blockLength);
  const pool: Uint8Array[] = [];
  while (pool.length < DISTINCT_BLOCKS) {
    const block = new Uint8Array(blockBytes).map(() => 256 * random());
    decode(dtype, block, values);
    const peak = values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
    if (peak > 0.25 && peak < 4) pool.push(block);
  }
  const bytes = new Uint8Array(bytesFor(dtype, count));
  for (let at = 0; at < bytes.length; at += blockBytes) bytes.set(pool[Math.floor(random() * pool.length)], at);
  return bytes;
}

/** What to store for an input. A view has more of it, or has it in another order. */
export function dataFor({ shape: seen, dtype = "f32", range = [-1, 1], view }: Input, random: () => number): HostData {
  const shape =
    view === "permuted" ? seen.toReversed() : view === "gapped" ? seen.map((extent) => 2 * extent + 1) : seen;
  if (isQuantized(dtype)) return { dtype, shape, bytes: randomBlocks(dtype, elementCount(shape), random) };
  const [low, high] = dtype === "bool" ? [0, 2] : range;
  const data = new Float64Array(elementCount(shape)).map(() => low + (high - low) * random());
  return { dtype, shape, data: isFloat(dtype) ? Float32Array.from(data) : data.map(Math.floor) };
}

/** The input, from what was stored for it. */
export function seenThrough({ view }: Input, stored: Tensor): Tensor {
  const axes = [...stored.shape.keys()];
  if (view === "permuted") return stored.permute(axes.reverse());
  return view === "gapped" ? axes.reduce((part, axis) => part.slice(axis, 1, undefined, 2), stored) : stored;
}

/** Does some work with the inputs' data in variables, which are freed afterwards. */
export async function withVariables<T>(
  device: Device,
  inputs: readonly Input[],
  data: readonly HostData[],
  work: (variables: Variable[]) => Promise<T>,
): Promise<T> {
  const variables = inputs.map(({ frozen = false }, i) => device.variable(data[i], { frozen }));
  try {
    return await work(variables);
  } finally {
    await Promise.all(variables.map((variable) => variable.dispose()));
  }
}
