// ggml-cpu.h: converting and multiplying single rows.
import { GGML_TYPE_F32 } from "../constants.js";
import { floatsAt, type Ref } from "../core/arguments.js";
import { type FromFloat, rowDecoder, rowEncoder, type ToFloat } from "../core/rows.js";
import { ggml_get_type_traits } from "../ggml/types.js";

/** C's `struct ggml_type_traits_cpu`. */
export interface GgmlTypeTraitsCpu {
  readonly from_float: FromFloat;
  /** Puts in `s` the dot product of `n` elements at `x` with as many at `y`. The strides do not matter for one row. */
  vec_dot(
    n: number,
    s: Float32Array | Ref<number>,
    bs: number,
    x: ArrayBufferView,
    bx: number,
    y: ArrayBufferView,
    by: number,
    nrc: number,
  ): void;
  /** The type of `y`, which is always f32. */
  readonly vec_dot_type: number;
  readonly nrows: number;
}

export function ggml_get_type_traits_cpu(type: number): GgmlTypeTraitsCpu {
  const { to_float, from_float_ref } = ggml_get_type_traits(type);
  return {
    from_float: from_float_ref,
    vec_dot(n, s, _bs, x, _bx, y) {
      const right = floatsAt("vec_dot", y, n);
      const left = new Float32Array(n);
      to_float(x, left, n);
      const dot = Math.fround(left.reduce((sum, value, i) => sum + value * right[i], 0));
      if (ArrayBuffer.isView(s)) s[0] = dot;
      else s.value = dot;
    },
    vec_dot_type: GGML_TYPE_F32,
    nrows: 1,
  };
}

export const ggml_cpu_fp32_to_fp32: FromFloat = rowEncoder("ggml_cpu_fp32_to_fp32", "f32");
export const ggml_cpu_fp32_to_i32: FromFloat = rowEncoder("ggml_cpu_fp32_to_i32", "i32");
export const ggml_cpu_fp32_to_fp16: FromFloat = rowEncoder("ggml_cpu_fp32_to_fp16", "f16");
export const ggml_cpu_fp32_to_bf16: FromFloat = rowEncoder("ggml_cpu_fp32_to_bf16", "bf16");
export const ggml_cpu_fp16_to_fp32: ToFloat = rowDecoder("ggml_cpu_fp16_to_fp32", "f16");
export const ggml_cpu_bf16_to_fp32: ToFloat = rowDecoder("ggml_cpu_bf16_to_fp32", "bf16");
