// ggml-cpu.h: which instructions the best backend's kernels use. As in C, that can be less than the processor has.
import { nativeEngine } from "../../backends/cpu/engines/native.js";
import type { Target } from "../../kernels/language/emitter.js";
import { neon, neonDot } from "../../kernels/targets/arm64/neon.js";
import { avx2, avxVnni } from "../../kernels/targets/x64/avx2.js";
import { avx512, avx512Vnni } from "../../kernels/targets/x64/avx512.js";

function on(...targets: Target[]): () => number {
  return () => {
    const engine = nativeEngine();
    return Number("target" in engine && targets.includes(engine.target));
  };
}

const onAvx2 = on(avx2, avxVnni, avx512, avx512Vnni);
const onNeon = on(neon, neonDot);

function onWasm(): number {
  return Number("unavailable" in nativeEngine());
}

function unused(): number {
  return 0;
}

export const ggml_cpu_has_sse3 = onAvx2;
export const ggml_cpu_has_ssse3 = onAvx2;
export const ggml_cpu_has_avx = onAvx2;
export const ggml_cpu_has_avx2 = onAvx2;
export const ggml_cpu_has_f16c = onAvx2;
export const ggml_cpu_has_fma = onAvx2;
export const ggml_cpu_has_wasm_simd = onWasm;
export const ggml_cpu_has_avx_vnni = on(avxVnni);
export const ggml_cpu_has_bmi2 = unused;
export const ggml_cpu_has_avx512 = on(avx512, avx512Vnni);
export const ggml_cpu_has_avx512_vbmi = unused;
export const ggml_cpu_has_avx512_vnni = on(avx512Vnni);
export const ggml_cpu_has_avx512_bf16 = unused;
export const ggml_cpu_has_amx_int8 = unused;
export const ggml_cpu_has_neon = onNeon;
export const ggml_cpu_has_arm_fma = onNeon;
export const ggml_cpu_has_fp16_va = unused;
export const ggml_cpu_has_dotprod = on(neonDot);
export const ggml_cpu_has_matmul_int8 = unused;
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
