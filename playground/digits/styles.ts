// Common ways to write a digit that the data set lacks, as more images to learn from.
import { type Row, seededRandom } from "./data.js";
import { imageOf, type Point } from "./ink.js";

const COPIES = 12;
const WOBBLE = 0.7;

/** Strokes on a grid of 10 x 10, with a point as its two digits: x, and y from the top. */
const STYLES = [
  { digit: 4, strokes: ["20 15 85", "70 79"] }, // open, with upright arms
  { digit: 4, strokes: ["20 24 74", "70 79"] }, // open, with a bar that does not cross
  { digit: 4, strokes: ["30 15 95", "70 69"] }, // open, leaning
  { digit: 1, strokes: ["32 50 59", "39 79"] }, // with a foot
  { digit: 1, strokes: ["23 50 59"] }, // with a long flag
  { digit: 6, strokes: ["71 50 31 25 38 59 78 76 54 26"] }, // with a hooked top
];

export function otherStyles(): Row[] {
  const random = seededRandom();
  const near = ([x, y]: string): Point => [Number(x) + WOBBLE * random(), Number(y) + WOBBLE * random()];
  return STYLES.flatMap(({ digit, strokes }) =>
    Array.from({ length: COPIES }, () => [...imageOf(strokes.map((stroke) => stroke.split(" ").map(near))), digit]),
  );
}
