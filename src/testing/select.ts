import { GgmlError } from "../base/errors.js";
import type { OpCase } from "./case.js";
import { ALL_CASES } from "./cases/all.js";

const simplified = (name: string): string => name.toLowerCase().replaceAll("_", "");

function goesBy(opCase: OpCase, name: string): boolean {
  return [opCase.op, ...opCase.ggml].some((each) => simplified(each) === simplified(name));
}

/** The cases of these ops, by our names or ggml's in any letter case; all of them where none is named. */
export function selectCases(names: readonly string[] | undefined, isPerf: boolean): OpCase[] {
  const cases = ALL_CASES.filter((opCase) => opCase.isPerf === isPerf);
  const unknown = names?.find((name) => !cases.some((opCase) => goesBy(opCase, name)));
  if (unknown !== undefined) {
    const known = [...new Set(cases.map((opCase) => opCase.op))].sort().join(", ");
    throw new GgmlError(
      "NOT_FOUND",
      `there is no ${isPerf ? "timed " : ""}case for an op "${unknown}"; the ops are ${known}`,
    );
  }
  return cases.filter((opCase) => names?.some((name) => goesBy(opCase, name)) ?? true);
}
