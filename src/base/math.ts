// Checkpoints rely on these bits, for the order of an epoch.

export const GOLDEN_RATIO = 0x9e3779b9;

/** MurmurHash3's finaliser: a bijection on 32 bits, in which each bit changes about half of the others. */
export function fmix32(word: number): number {
  const first = Math.imul(word ^ (word >>> 16), 0x85ebca6b);
  const second = Math.imul(first ^ (first >>> 13), 0xc2b2ae35);
  return (second ^ (second >>> 16)) >>> 0;
}

export function roundUp(value: number, multiple: number): number {
  return Math.ceil(value / multiple) * multiple;
}

export function roundDown(value: number, multiple: number): number {
  return Math.floor(value / multiple) * multiple;
}
