import { Buffer } from "node:buffer";

/**
 * `target.set(source)` for arrays that do not overlap. On shared memory, `set` copies a word at a time, or a byte at a
 * time if the alignments differ, whereas `Buffer.fill` is one memcpy.
 */
export function fastCopy(source: Uint8Array, target: Uint8Array): void {
  const { buffer, byteOffset, length } = target.subarray(0, source.length);
  if (length > 0) Buffer.from(buffer, byteOffset, length).fill(source);
}
