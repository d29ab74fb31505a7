import { cast } from "../../../ops/cast.js";
import { type PadMode, pad } from "../../../ops/extend.js";
import { record } from "../../builder.js";
import { GGML_OP_PAD, GGML_OP_PAD_REFLECT_1D } from "../../constants.js";
import type { Builder } from "./conventions.js";

/** `arrange` turns the arguments into amounts before and after each axis, from ne[0] on. */
function padding<Args extends number[]>(
  name: string,
  mode: PadMode,
  arrange: (...args: Args) => number[],
): Builder<Args> {
  return (ctx, a, ...args) =>
    record(ctx, {
      name,
      op: mode === "reflect" ? GGML_OP_PAD_REFLECT_1D : GGML_OP_PAD,
      src: [a],
      params: arrange(...args),
      lower: ([x], amounts) => cast(pad(x, amounts, mode), x.dtype),
    });
}

const after = (p0: number, p1: number, p2: number, p3: number): number[] => [0, p0, 0, p1, 0, p2, 0, p3];

function around(
  lp0: number,
  rp0: number,
  lp1: number,
  rp1: number,
  lp2: number,
  rp2: number,
  lp3: number,
  rp3: number,
): number[] {
  return [lp0, rp0, lp1, rp1, lp2, rp2, lp3, rp3];
}

export const ggml_pad = padding("ggml_pad", "constant", after);
export const ggml_pad_circular = padding("ggml_pad_circular", "circular", after);
export const ggml_pad_ext = padding("ggml_pad_ext", "constant", around);
export const ggml_pad_ext_circular = padding("ggml_pad_ext_circular", "circular", around);
export const ggml_pad_reflect_1d = padding("ggml_pad_reflect_1d", "reflect", (p0: number, p1: number) => [p0, p1]);
