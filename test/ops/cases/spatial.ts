import * as api from "ggml-ts";
import { type Case, gradientOf, recordedFor } from "../pytorch-fixture.js";

/** A case's name is a function's, and then its arguments after the tensors as JSON. */
function caseNamed(title: string): Case {
  const [, isGradient, name, json] = /^(grad of )?(\w+) (.*)$/.exec(title) as string[];
  const op = Reflect.get(api, name) as (...args: unknown[]) => ReturnType<Case>;
  const args = JSON.parse(json);
  const forward: Case = name.startsWith("conv")
    ? (x, weight, bias) => op(x, weight, { ...args[0], bias })
    : (x) => op(x, ...args);
  return isGradient ? gradientOf((...inputs) => forward(...inputs).square()) : forward;
}

export const CASES: Record<string, Case> = Object.fromEntries(
  recordedFor("spatial").map(({ name }) => [name, caseNamed(name)]),
);
