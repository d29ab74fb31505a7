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

/** Inks the dots that the pen covers on its way from one point to another. */
function trace(dots: Uint8Array, [fromX, fromY]: Point, [toX, toY]: Point): void {
  const [alongX, alongY] = [toX - fromX, toY - fromY];
  for (let dot = 0; dot < dots.length; dot++) {
    const x = (dot % DOTS) + 0.5 - fromX;
    const y = Math.floor(dot / DOTS) + 0.5 - fromY;
    const nearest = Math.min(1, Math.max(0, (x * alongX + y * alongY) / (alongX ** 2 + alongY ** 2 || 1)));
    if ((x - nearest * alongX) ** 2 + (y - nearest * alongY) ** 2 <= (PEN / 2) ** 2) dots[dot] = 1;
  }
}

/** The strokes are traced again after fitting, so that a small drawing gets the same lines as a large one. */
export function imageOf(strokes: readonly Stroke[]): Float32Array {
  const dots = new Uint8Array(DOTS * DOTS);
  for (const stroke of fitted(strokes)) {
    for (const [i, point] of stroke.entries()) trace(dots, stroke[Math.max(0, i - 1)], point);
  }
  const image = new Float32Array(PIXELS);
  for (let dot = 0; dot < dots.length; dot++) {
    image[Math.floor(dot / DOTS / BLOCK) * SIDE + Math.floor((dot % DOTS) / BLOCK)] += dots[dot];
  }
  return image;
}
