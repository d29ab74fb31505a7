// The handwritten digits that the demo learns.
import { readFile } from "node:fs/promises";
import { gunzipSync } from "node:zlib";
import type { Tensor } from "../index.js";
import { type Dataset, dataset } from "../train/index.js";

export const PIXELS = 64;
export const CLASSES = 10;
export const BRIGHTEST = 16;

/** Each image is 8 rows of 8 pixels. */
export type Digits = Record<"images" | "labels", Tensor>;

export async function readDigits(): Promise<Dataset<Digits>> {
  const csv = gunzipSync(await readFile(new URL("../../data/digits.csv.gz", import.meta.url))).toString();
  const rows = csv
    .trim()
    .split("\n")
    .map((row) => row.split(",").map(Number));
  return dataset({
    images: { data: Uint8Array.from(rows.flatMap((row) => row.slice(0, PIXELS))), shape: [rows.length, PIXELS] },
    labels: Uint8Array.from(rows, (row) => row[PIXELS]),
  });
}
