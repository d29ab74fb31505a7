// ggml.h: quantising rows.
import { checkInteger } from "../../base/checks.js";
import { GgmlError } from "../../base/errors.js";
import { encode, needsImportance } from "../../dtypes/codec.js";
import { bytesFor, hasWholeBlocks, isInteger, LAYOUTS } from "../../dtypes/layout.js";
import { withContext } from "../../formats/messages.js";
import { isEncodedType } from "../../kernels/encode/types.js";
import { encodeOnKernelsSync } from "../../quantize/on-kernels.js";
import { bytesAt, floatsAt } from "../core/arguments.js";
import { dtypeOf } from "../types.js";

/** Only checks the type, since an encoder prepares itself when it is first used. */
export function ggml_quantize_init(type: number): void {
  dtypeOf(type);
}

/** Does nothing. */
export function ggml_quantize_free(): void {}

export function ggml_quantize_requires_imatrix(type: number): boolean {
  return needsImportance(dtypeOf(type));
}

/**
 * Encodes `nrows` rows, from element `start` of `src`, to the same rows of `dst`. Gives the number of bytes written.
 * @param imatrix The importance of each of the `n_per_row` columns, or null.
 */
export function ggml_quantize_chunk(
  type: number,
  src: ArrayBufferView,
  dst: ArrayBufferView,
  start: number,
  nrows: number,
  n_per_row: number,
  imatrix: ArrayBufferView | null,
): number {
  const caller = "ggml_quantize_chunk";
  const dtype = dtypeOf(type);
  const count = checkInteger([caller, "nrows"], nrows, 0) * checkInteger([caller, "n_per_row"], n_per_row, 0);
  if (isInteger(dtype)) throw new GgmlError("DTYPE", `${caller}: ${dtype} is not a quantised or floating-point type`);
  if (!hasWholeBlocks(dtype, [n_per_row])) {
    const rule = `a row of ${dtype} is whole blocks of ${LAYOUTS[dtype].blockLength}`;
    throw new GgmlError("SHAPE", `${caller}: ${rule}, but n_per_row is ${n_per_row}; use smaller blocks, or f16`);
  }
  if (checkInteger([caller, "start"], start, 0) > 0 && start % n_per_row !== 0) {
    const rule = `start counts elements, in whole rows of ${n_per_row}`;
    throw new GgmlError("ARGUMENT", `${caller}: ${rule}, but it is ${start}`);
  }
  if (!imatrix && needsImportance(dtype)) {
    throw new GgmlError("ARGUMENT", `${caller}: ${dtype} needs an imatrix, with one weight for each column`);
  }
  const values = floatsAt(`${caller}: src`, src, start + count).subarray(start);
  const bytes = bytesAt(`${caller}: dst`, dst, bytesFor(dtype, start + count)).subarray(bytesFor(dtype, start));
  const importance = imatrix ? floatsAt(`${caller}: imatrix`, imatrix, n_per_row) : undefined;
  withContext(caller, () => {
    if (!importance && isEncodedType(dtype)) encodeOnKernelsSync(dtype, values, bytes, start);
    else if (count > 0) encode(dtype, values, bytes, start, importance);
  });
  return bytes.length;
}
