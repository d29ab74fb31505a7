import { throwIfAborted } from "../../base/errors.js";
import { type ByteSource, readPrefix } from "../io/byte-source.js";
import type { LazyTensor } from "../tensors/lazy-tensor.js";
import { fromBigEndian } from "./byte-order.js";
import { type GgufHeader, parseGgufHeader } from "./header.js";

/** One GGUF file: a whole model, or a part of a split one. */
export interface Shard {
  readonly source: ByteSource;
  readonly header: GgufHeader;
  readonly tensors: readonly LazyTensor[];
}

export const FIRST_READ = 2 ** 16;
/** A header does not give its own length. Growing this fast finds the end of a large vocabulary in four reads. */
const GROWTH = 6;
const LARGEST_OVERSHOOT = 2 ** 25;

export function nextHeaderRead(needed: number): number {
  return Math.min(GROWTH * needed, needed + LARGEST_OVERSHOOT);
}

export function tensorCountOf({ header }: Shard): number {
  return header.tensors.length + header.unknownTensors.length;
}

export async function readShard(source: ByteSource, signal: AbortSignal | undefined): Promise<Shard> {
  const header = await readHeader(source, signal);
  const tensors = header.tensors.map(({ name, dtype, shape, offset }): LazyTensor => {
    const start = header.dataStart + offset;
    const readRange = (target: Uint8Array, byteOffset: number): Promise<void> =>
      source.read(target, start + byteOffset);
    return { name, dtype, shape, readRange };
  });
  return { source, header, tensors: header.bigEndian ? tensors.map(fromBigEndian) : tensors };
}

async function readHeader(source: ByteSource, signal: AbortSignal | undefined): Promise<GgufHeader> {
  let prefix = await readPrefix(source, FIRST_READ);
  for (;;) {
    throwIfAborted(signal);
    const parsed = parseGgufHeader(prefix, source);
    if (typeof parsed !== "number") return parsed;
    prefix = await readPrefix(source, nextHeaderRead(parsed), prefix);
  }
}
