// Turns a drawing into an image as the data set's were made: fitted into 32 x 32 dots, and counted in blocks of 4 x 4.
import { PIXELS, SIDE } from "./data.js";

export type Point = readonly [x: number, y: number];
export type Stroke = readonly Point[];

const BLOCK = 4;
const DOTS = SIDE * BLOCK;
/** The data set's digits fill the height, but are about this wide at most, with lines this thick. */
const WIDEST = 21;
const PEN = 4.6;

function extent(points: Stroke, axis: 0 | 1): { middle: number; length: number } {
  const low = points.reduce((least, point) => Math.min(least, point[axis]), Number.POSITIVE_INFINITY);
  const high = points.reduce((most, point) => Math.max(most, point[axis]), Number.NEGATIVE_INFINITY);
  return { middle: (low + high) / 2, length: Math.max(high - low, 1) };
}

function fitted(strokes: readonly Stroke[]): Stroke[] {
  const points = strokes.flat();
  const [across, down] = [extent(points, 0), extent(points, 1)];
  const scaleY = (DOTS - PEN) / down.length;
  const scaleX = Math.min(scaleY, (WIDEST - PEN) / across.length);
  const place = ([x, y]: Point): Point => [
    DOTS / 2 + (x - across.middle) * scaleX,
    DOTS / 2 + (y - down.middle) * scaleY,
  ];
  return strokes.map((stroke) => stroke.map(place));
}

function isUnderPen(x: number, y: number, [fromX, fromY]: Point, [toX, toY]: Point): boolean {
  const [alongX, alongY] = [toX - fromX, toY - fromY];
  const share = ((x - fromX) * alongX + (y - fromY) * alongY) / (alongX ** 2 + alongY ** 2 || 1);
  const nearest = Math.min(1, Math.max(0, share));
  return (x - fromX - nearest * alongX) ** 2 + (y - fromY - nearest * alongY) ** 2 <= (PEN / 2) ** 2;
}

/** The strokes are traced again after fitting, so that a small drawing gets the same lines as a large one. */
export function imageOf(strokes: readonly Stroke[]): Float32Array {
  const lines = fitted(strokes).flatMap((stroke) => stroke.map((to, i) => [stroke[Math.max(0, i - 1)], to]));
  const image = new Float32Array(PIXELS);
  for (let y = 0; y < DOTS; y++) {
    for (let x = 0; x < DOTS; x++) {
      const isInked = lines.some((line) => isUnderPen(x + 0.5, y + 0.5, line[0], line[1]));
      if (isInked) image[Math.floor(y / BLOCK) * SIDE + Math.floor(x / BLOCK)]++;
    }
  }
  return image;
}
