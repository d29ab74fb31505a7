// ggml-cpu.h: CPU features, type traits and row conversions. The `ggml_cpu_has_*` functions report the instructions
// that the best backend's kernels use. As in C, the processor may have more.
import { nativeEngine } from "../../backends/cpu/engines/native.js";
import type { Target } from "../../kernels/language/emitter.js";
import { neon, neonDot, neonI8mm } from "../../kernels/targets/arm64/neon.js";
import { avx2, avxVnni } from "../../kernels/targets/x64/avx2.js";
import { avx512, avx512Vnni } from "../../kernels/targets/x64/avx512.js";
import { GGML_TYPE_F32 } from "../constants.js";
import { type FromFloat, floatsAt, type Ref, rowDecoder, rowEncoder, type ToFloat } from "../core/arguments.js";
import { ggml_get_type_traits } from "../ggml/types.js";

function usesTarget(...targets: Target[]): () => number {
  return () => {
    const engine = nativeEngine();
    return Number("target" in engine && targets.includes(engine.target));
  };
}

const usesAvx2 = usesTarget(avx2, avxVnni, avx512, avx512Vnni);
const usesNeon = usesTarget(neon, neonDot, neonI8mm);

function usesWasm(): number {
  return Number("unavailable" in nativeEngine());
}

function unused(): number {
  return 0;
}

export const ggml_cpu_has_sse3 = usesAvx2;
export const ggml_cpu_has_ssse3 = usesAvx2;
export const ggml_cpu_has_avx = usesAvx2;
export const ggml_cpu_has_avx2 = usesAvx2;
export const ggml_cpu_has_f16c = usesAvx2;
export const ggml_cpu_has_fma = usesAvx2;
export const ggml_cpu_has_wasm_simd = usesWasm;
export const ggml_cpu_has_avx_vnni = usesTarget(avxVnni);
export const ggml_cpu_has_bmi2 = unused;
export const ggml_cpu_has_avx512 = usesTarget(avx512, avx512Vnni);
export const ggml_cpu_has_avx512_vbmi = unused;
export const ggml_cpu_has_avx512_vnni = usesTarget(avx512Vnni);
export const ggml_cpu_has_avx512_bf16 = unused;
export const ggml_cpu_has_amx_int8 = unused;
export const ggml_cpu_has_neon = usesNeon;
export const ggml_cpu_has_arm_fma = usesNeon;
export const ggml_cpu_has_fp16_va = unused;
export const ggml_cpu_has_dotprod = usesTarget(neonDot, neonI8mm);
export const ggml_cpu_has_matmul_int8 = usesTarget(neonI8mm);
export const ggml_cpu_has_sve = unused;
export const ggml_cpu_has_sme = unused;
export const ggml_cpu_has_sme2 = unused;
export const ggml_cpu_has_riscv_v = unused;
export const ggml_cpu_has_vsx = unused;
export const ggml_cpu_has_vxe = unused;
export const ggml_cpu_has_llamafile = unused;
export const ggml_cpu_get_sve_cnt = unused;
export const ggml_cpu_get_rvv_vlen = unused;

/** Threads are not placed on NUMA nodes. */
export function ggml_numa_init(_numa: number): void {}

export function ggml_is_numa(): boolean {
  return false;
}

/** C's `struct ggml_type_traits_cpu`. */
export interface GgmlTypeTraitsCpu {
  readonly from_float: FromFloat;
  /** Writes to `s` the dot product of the `n` elements at `x` and at `y`. One row needs no strides. */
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
