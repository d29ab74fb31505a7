// The handwritten digits that the demo learns, and the seeded randomness that makes it repeatable.
import { readFile } from "node:fs/promises";
import { gunzipSync } from "node:zlib";
import type { HostValues } from "../index.js";

export const PIXELS = 64;
export const CLASSES = 10;
const BRIGHTEST = 16;

export interface Digit {
  /** 8 rows of 8, each from 0 to 1. */
  readonly pixels: readonly number[];
  readonly label: number;
}

/** Gives numbers from 0 up to 1. */
export type Random = () => number;

export async function readDigits(): Promise<Digit[]> {
  const csv = gunzipSync(await readFile(new URL("../../data/digits.csv.gz", import.meta.url))).toString();
  const rows = csv.trim().split("\n");
  return rows
    .map((row) => row.split(",").map(Number))
    .map((row) => ({ pixels: row.slice(0, PIXELS).map((pixel) => pixel / BRIGHTEST), label: row[PIXELS] }));
}

/** Digits in the form that a program's `run` takes. */
export function batchOf(digits: readonly Digit[]): { images: HostValues; labels: Int32Array } {
  const data = new Float32Array(digits.length * PIXELS);
  for (const [i, { pixels }] of digits.entries()) data.set(pixels, i * PIXELS);
  return { images: { data, shape: [digits.length, PIXELS] }, labels: Int32Array.from(digits, ({ label }) => label) };
}

/** Park and Miller's generator. The seed is a whole number from 1 up. */
export function seededRandom(seed: number): Random {
  const modulus = 2 ** 31 - 1;
  let state = seed;
  return () => {
    state = (state * 48_271) % modulus;
    return state / modulus;
  };
}

export function shuffled<T>(items: readonly T[], random: Random): T[] {
  const result = [...items];
  for (let last = result.length - 1; last > 0; last--) {
    const chosen = Math.floor(random() * (last + 1));
    [result[last], result[chosen]] = [result[chosen], result[last]];
  }
  return result;
}
