/** How a list of small unsigned codes lies in the block at byte `at`. */
export interface Packing {
  unpack(bytes: Uint8Array, at: number, codes: Uint8Array): void;
  pack(codes: Uint8Array, bytes: Uint8Array, at: number): void;
}

/**
 * Some bits of every code. From `offset` on, each `run` bytes hold `run` codes in their lowest `bits` bits, the next
 * `run` codes in the bits above those, and so on until the bytes are full.
 */
export interface Plane {
  readonly offset: number;
  readonly bits: 1 | 2 | 4;
  readonly run: number;
}

/** One block's codes, on their way between its bytes and its values. */
export const blockCodes = new Uint8Array(256);

/** `count` codes, with their low bits in one plane, and any others in a second. */
export function planes(count: number, low: Plane, high?: Plane): Packing {
  return {
    unpack(bytes: Uint8Array, at: number, codes: Uint8Array): void {
      codes.fill(0, 0, count);
      readPlane(low, 0, count, bytes, at, codes);
      if (high) readPlane(high, low.bits, count, bytes, at, codes);
    },
    pack(codes: Uint8Array, bytes: Uint8Array, at: number): void {
      writePlane(low, 0, count, codes, bytes, at);
      if (high) writePlane(high, low.bits, count, codes, bytes, at);
    },
  };
}

function readPlane(plane: Plane, place: number, count: number, bytes: Uint8Array, at: number, codes: Uint8Array): void {
  const { offset, bits, run } = plane;
  const mask = (1 << bits) - 1;
  for (let code = 0, start = at + offset; code < count; start += run) {
    for (let shift = 0; shift < 8; shift += bits) {
      for (let i = 0; i < run; i++) codes[code++] |= ((bytes[start + i] >> shift) & mask) << place;
    }
  }
}

function writePlane(
  plane: Plane,
  place: number,
  count: number,
  codes: Uint8Array,
  bytes: Uint8Array,
  at: number,
): void {
  const { offset, bits, run } = plane;
  const mask = (1 << bits) - 1;
  for (let first = 0, next = at + offset; first < count; first += (8 * run) / bits) {
    for (let i = 0; i < run; i++) {
      let byte = 0;
      for (let shift = 0, code = first + i; shift < 8; shift += bits, code += run) {
        byte |= ((codes[code] >> place) & mask) << shift;
      }
      bytes[next++] = byte;
    }
  }
}

/** Item `index` of the list of `bits`-bit numbers that starts at byte `at`. */
export function item(bytes: Uint8Array, at: number, bits: 1 | 2 | 4, index: number): number {
  const bit = index * bits;
  return (bytes[at + (bit >> 3)] >> (bit & 7)) & ((1 << bits) - 1);
}

export function setItem(bytes: Uint8Array, at: number, bits: 1 | 2 | 4, index: number, value: number): void {
  const byte = at + ((index * bits) >> 3);
  const shift = (index * bits) & 7;
  bytes[byte] = (bytes[byte] & ~(((1 << bits) - 1) << shift)) | (value << shift);
}
