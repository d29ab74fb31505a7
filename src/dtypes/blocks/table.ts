import { GgmlError } from "../../base/errors.js";
import type { QuantizedDType } from "../layout.js";
import type { BlockFormat } from "./format.js";
import { q4_0 } from "./q4_0.js";
import { q8_0 } from "./q8_0.js";

export const BLOCK_FORMATS: Readonly<Partial<Record<QuantizedDType, BlockFormat>>> = { q4_0, q8_0 };

/** One part of a format's record, or the error that says which formats have it. */
export function blockFormatPart<Part extends keyof BlockFormat>(
  dtype: QuantizedDType,
  part: Part,
  action: string,
): NonNullable<BlockFormat[Part]> {
  const found = BLOCK_FORMATS[dtype]?.[part];
  if (found !== undefined) return found;
  const able = Object.entries(BLOCK_FORMATS).flatMap(([name, format]) => (format[part] ? [name] : []));
  throw new GgmlError("UNSUPPORTED", `cannot ${action} ${dtype}; the supported quantised types are ${able.join(", ")}`);
}
