import { GgmlError } from "../base/errors.js";
import { isFloat } from "../dtypes/layout.js";
import { F16_NMSE, type OpCase } from "./case.js";
import { ALL_CASES } from "./cases/all.js";
import type { ModeName } from "./modes.js";

const simplified = (name: string): string => name.toLowerCase().replaceAll("_", "");

function goesBy(opCase: OpCase, name: string): boolean {
  return [opCase.op, ...opCase.ggml].some((each) => simplified(each) === simplified(name));
}

/** The cases with a floating-point input. An op that has none in f16 gets its first case again, in that. */
function forGradients(all: readonly OpCase[]): OpCase[] {
  const cases = all.filter(({ inputs }) => inputs.some(({ dtype = "f32" }) => isFloat(dtype)));
  return cases.flatMap((opCase) => {
    const family = cases.filter(({ op }) => op === opCase.op);
    if (opCase !== family[0] || family.some(({ inputs }) => inputs.some(({ dtype }) => dtype === "f16")))
      return [opCase];
    const inputs = opCase.inputs.map((input) => ({ ...input, dtype: input.dtype ?? "f16" }));
    return [opCase, { ...opCase, inputs, nmse: F16_NMSE }];
  });
}

/** The cases of these ops, by our names or ggml's in any letter case; all of them where none is named. */
export function selectCases(names: readonly string[] | undefined, mode: ModeName): OpCase[] {
  const sized = ALL_CASES.filter((opCase) => opCase.isPerf === (mode === "perf"));
  const cases = mode === "grad" ? forGradients(sized) : sized;
  const unknown = names?.find((name) => !cases.some((opCase) => goesBy(opCase, name)));
  if (unknown !== undefined) {
    const known = [...new Set(cases.map((opCase) => opCase.op))].sort().join(", ");
    throw new GgmlError("NOT_FOUND", `there is no case for an op "${unknown}" in ${mode} mode; the ops are ${known}`);
  }
  return cases.filter((opCase) => names?.some((name) => goesBy(opCase, name)) ?? true);
}
