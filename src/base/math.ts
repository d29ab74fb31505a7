// Integer helpers that several layers share.

export function roundUp(value: number, multiple: number): number {
  return Math.ceil(value / multiple) * multiple;
}

export function roundDown(value: number, multiple: number): number {
  return Math.floor(value / multiple) * multiple;
}

/** In ascending order, with repeats. */
export function primeFactors(value: number): number[] {
  const factors: number[] = [];
  let rest = value;
  for (let factor = 2; factor * factor <= rest; factor++) {
    for (; rest % factor === 0; rest /= factor) factors.push(factor);
  }
  return rest > 1 ? [...factors, rest] : factors;
}

export const GOLDEN_RATIO = 0x9e3779b9;

/**
 * MurmurHash3's finaliser: a bijection on 32 bits with full avalanche. Checkpoints rely on its exact output, and on
 * `GOLDEN_RATIO`, for the order of an epoch.
 */
export function fmix32(word: number): number {
  const first = Math.imul(word ^ (word >>> 16), 0x85ebca6b);
  const second = Math.imul(first ^ (first >>> 13), 0xc2b2ae35);
  return (second ^ (second >>> 16)) >>> 0;
}
