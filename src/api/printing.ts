import { type DType, elementCount, isInteger } from "../dtypes/layout.js";

/** A larger tensor shows only the ends of each long axis. */
const MOST_SHOWN_WHOLE = 200;
const EDGE = 3;
const DIGITS = 5;

function formatNumber(value: number, dtype: DType): string {
  if (dtype === "bool") return String(value !== 0);
  if (isInteger(dtype) || !Number.isFinite(value) || (Number.isInteger(value) && Math.abs(value) < 1e7))
    return String(value);
  const isPlain = Math.abs(value) >= 1e-4 && Math.abs(value) < 10 ** DIGITS;
  return isPlain ? String(Number(value.toPrecision(DIGITS))) : value.toExponential(DIGITS - 1);
}

/** Nested rows with aligned columns, as NumPy prints them. */
export function formatValues(dtype: DType, shape: readonly number[], data: ArrayLike<number>): string {
  if (data.length === 0) return "[]";
  const isShortened = data.length > MOST_SHOWN_WHOLE;
  let width = 0;
  const format = (axis: number, first: number): string => {
    if (axis === shape.length) {
      const text = formatNumber(data[first], dtype);
      width = Math.max(width, text.length);
      return text.padStart(width);
    }
    const [extent, stride] = [shape[axis], elementCount(shape.slice(axis + 1))];
    const run = (start: number, length: number): string[] =>
      Array.from({ length }, (_, i) => format(axis + 1, first + (start + i) * stride));
    const items =
      isShortened && extent > 2 * EDGE ? [...run(0, EDGE), "...", ...run(extent - EDGE, EDGE)] : run(0, extent);
    const depth = shape.length - 1 - axis;
    return `[${items.join(depth === 0 ? ", " : `,${"\n".repeat(Math.min(depth, 2))}${" ".repeat(axis + 1)}`)}]`;
  };
  // The first time only finds the width.
  format(0, 0);
  return format(0, 0);
}
