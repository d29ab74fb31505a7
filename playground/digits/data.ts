// The handwritten digits to learn from.
import type { Tensor } from "ggml-ts";
import { type Dataset, dataset } from "ggml-ts/train";

export const SIDE = 8;
export const PIXELS = SIDE * SIDE;
export const BRIGHTEST = 16;
export const CLASSES = 10;

export type Digits = Record<"images" | "labels", Tensor>;

/** An image's pixels, and then its digit. */
export type Row = readonly number[];

/** Every fifth image is held out. */
export async function fetchDigits(): Promise<{ training: Row[]; heldOut: Row[] }> {
  const { ok, status, body } = await fetch("digits.csv.gz");
  if (!ok || body === null) throw new Error(`the server answered ${status} for the digits`);
  const csv = await new Response(body.pipeThrough(new DecompressionStream("gzip"))).text();
  const rows = csv
    .trim()
    .split("\n")
    .map((row) => row.split(",").map(Number));
  return { training: rows.filter((_, i) => i % 5 !== 0), heldOut: rows.filter((_, i) => i % 5 === 0) };
}

export function plainDigits(rows: readonly Row[]): Dataset<Digits> {
  return dataset({
    images: { data: Float32Array.from(rows.flatMap((row) => row.slice(0, PIXELS))), shape: [rows.length, PIXELS] },
    labels: Int32Array.from(rows, (row) => row[PIXELS]),
  });
}

/** Each image is distorted anew whenever it is used: 13 people wrote them all, and none with a mouse. */
export function variedDigits(rows: readonly Row[]): Dataset<Digits> {
  const random = seededRandom();
  return {
    size: rows.length,
    batch(indices: Uint32Array) {
      const data = new Float32Array(indices.length * PIXELS);
      for (const [i, index] of indices.entries()) distort(rows[index], data.subarray(i * PIXELS), random);
      const labels = Int32Array.from(indices, (index) => rows[index][PIXELS]);
      return { images: { data, shape: [indices.length, PIXELS] }, labels };
    },
  };
}

/** Lehmer's generator, from -1 to 1. Every run learns from the same images. */
export function seededRandom(): () => number {
  let state = 1;
  return (): number => {
    state = (state * 48271) % 0x7fffffff;
    return state / 2 ** 30 - 1;
  };
}

/** Slants, tilts, stretches and shifts an image, moves its waist, and changes the weight of its ink. */
function distort(image: Row, into: Float32Array, random: () => number): void {
  const [slant, tilt, stretch, shift, waist, ink] = [0.3, 0.15, 0.2, 0.5, 0.8, 0.3].map((most) => most * random());
  const middle = (SIDE - 1) / 2;
  for (let row = 0; row < SIDE; row++) {
    const y = row - middle;
    for (let column = 0; column < SIDE; column++) {
      const x = column - middle;
      const fromX = column + stretch * x + slant * y + shift;
      const fromY = row + tilt * x + waist * (1 - (y / middle) ** 2);
      into[row * SIDE + column] = Math.min(BRIGHTEST, (1.1 + ink) * interpolate(image, fromX, fromY));
    }
  }
}

function pixelAt(image: Row, column: number, row: number): number {
  return column < 0 || column >= SIDE || row < 0 || row >= SIDE ? 0 : image[row * SIDE + column];
}

function interpolate(image: Row, x: number, y: number): number {
  const column = Math.floor(x);
  const row = Math.floor(y);
  const right = x - column;
  const above = (1 - right) * pixelAt(image, column, row) + right * pixelAt(image, column + 1, row);
  const below = (1 - right) * pixelAt(image, column, row + 1) + right * pixelAt(image, column + 1, row + 1);
  return above + (y - row) * (below - above);
}
