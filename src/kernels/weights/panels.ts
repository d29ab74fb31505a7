/**
 * The packed form of a matrix. Each run of `target.lanes` rows is a panel, whose bytes are permuted so that one load
 * gives the same unit of every row: the unit at byte `offset` of row `lane` moves to `offset * lanes + lane * unit`.
 * Some formats also have bits swapped within each block.
 */
import { bytesFor, type DType, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import { ELEMENT_BYTES, type FloatElement, type Target } from "../language/emitter.js";
import { formatOf } from "./catalog.js";
import type { Field, Swap } from "./format.js";
import { undoSwaps } from "./swaps.js";

export function isFloatElement(dtype: DType): dtype is FloatElement {
  return dtype === "f32" || dtype === "f16" || dtype === "bf16";
}

/** The fields of `length` weights, which for a quantised type are one block. */
export function fieldsOf(dtype: DType, length: number): readonly Field[] {
  if (!isFloatElement(dtype)) return formatOf(dtype).fields;
  return [{ unit: ELEMENT_BYTES[dtype] as Field["unit"], count: length }];
}

export function swapsOf(dtype: DType): readonly Swap[] | undefined {
  return isFloatElement(dtype) ? undefined : formatOf(dtype).packed?.swaps;
}

/** Storage that may be packed is allocated with its rows rounded up to a multiple of this. */
export function panelRows(target: Target, _dtype: DType): number {
  return target.lanes;
}

/** Restores whole panels to plain rows. The two arrays must not overlap. */
export function unpackPanels(target: Target, dtype: DType, depth: number, packed: Uint8Array, plain: Uint8Array): void {
  const { lanes } = target;
  const rowBytes = bytesFor(dtype, depth);
  const fields = fieldsOf(dtype, isQuantized(dtype) ? LAYOUTS[dtype].blockLength : depth);
  let from = 0;
  while (from < packed.length) {
    const panel = from;
    for (let offset = 0; offset < rowBytes; ) {
      for (const { unit, count } of fields) {
        for (const end = offset + unit * count; offset < end; offset += unit) {
          for (let lane = 0, to = panel + offset; lane < lanes; lane++, to += rowBytes) {
            for (let byte = 0; byte < unit; byte++) plain[to + byte] = packed[from++];
          }
        }
      }
    }
  }
  const swaps = swapsOf(dtype);
  if (swaps) undoSwaps(swaps, LAYOUTS[dtype].blockBytes, plain.subarray(0, packed.length));
}
