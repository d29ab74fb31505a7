// Every op case, and the selection of cases for `ggml-ts test-ops`.
import { GgmlError } from "../../base/errors.js";
import { isFloat } from "../../dtypes/layout.js";
import { F16_NMSE, type OpCase } from "../case.js";
import type { ModeName } from "../modes.js";
import { ELEMENTWISE_CASES } from "./elementwise.js";
import { LAYOUT_CASES } from "./layout.js";
import { NETWORK_CASES } from "./networks.js";
import { SPATIAL_CASES } from "./spatial.js";
import { SPECTRAL_CASES } from "./spectral.js";

/** The piecewise linear ops, and the slopes of their segments. */
const SLOPES: readonly (readonly [ops: string, derivatives: readonly number[]])[] = [
  ["sign floor ceil trunc round floorDivide argmax argmin argsort", [0]],
  ["relu clamp maximum minimum max min sort topk maxPool1d maxPool2d", [0, 1]],
  ["abs", [-1, 1]],
  ["leakyRelu", [0.01, 1]],
  ["hardsigmoid", [0, 1 / 6]],
];

export const ALL_CASES: readonly OpCase[] = [
  ...ELEMENTWISE_CASES,
  ...LAYOUT_CASES,
  ...NETWORK_CASES,
  ...SPATIAL_CASES,
  ...SPECTRAL_CASES,
].map((opCase) => ({ ...opCase, derivatives: SLOPES.find(([ops]) => ops.split(" ").includes(opCase.op))?.[1] }));

const normalizeName = (name: string): string => name.toLowerCase().replaceAll("_", "");

function hasName(opCase: OpCase, name: string): boolean {
  return [opCase.op, ...opCase.ggml].some((each) => normalizeName(each) === normalizeName(name));
}

/** The cases with a floating-point input. For an op with no f16 case, its first case is repeated in f16. */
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
  const unknown = names?.find((name) => !cases.some((opCase) => hasName(opCase, name)));
  if (unknown !== undefined) {
    const known = [...new Set(cases.map((opCase) => opCase.op))].sort().join(", ");
    throw new GgmlError("NOT_FOUND", `there is no case for an op "${unknown}" in ${mode} mode; the ops are ${known}`);
  }
  return cases.filter((opCase) => names?.some((name) => hasName(opCase, name)) ?? true);
}
