import { Buffer } from "node:buffer";

/**
 * `target.set(source)` for arrays that do not overlap. To or from shared memory, `set` moves a word at a time, or a
 * byte where the two are not aligned alike, while filling a Buffer is one memcpy.
 */
export function memcpy(source: Uint8Array, target: Uint8Array): void {
  const { buffer, byteOffset, length } = target.subarray(0, source.length);
  if (length > 0) Buffer.from(buffer, byteOffset, length).fill(source);
}
