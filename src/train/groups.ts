import { checkFinite, checkOptions } from "../base/checks.js";
import { describeValue } from "../base/values.js";
import { GgmlError, type Variable } from "../index.js";
import { ParameterSet } from "./parameters.js";

/** Some of an optimiser's parameters, with settings of their own. */
export interface ParameterGroup {
  /** Variables or `Weights`, nested in objects and arrays. */
  readonly parameters: unknown;
  /** Multiplies the learning rate, so that one schedule serves all groups. The default is 1. */
  readonly learningRateScale?: number;
  /** The default is the optimiser's. */
  readonly weightDecay?: number;
}

/** @internal */
export type Tuning = Required<Omit<ParameterGroup, "parameters">>;

/** @internal Each parameter's settings. */
export function tuningsOf(
  owner: string,
  parameters: ParameterSet,
  groups: readonly ParameterGroup[],
  weightDecay: number,
): Map<Variable, Tuning> {
  if (!Array.isArray(groups)) {
    throw new GgmlError("ARGUMENT", `${owner}: groups must be an array, not ${describeValue(groups)}`);
  }
  const usual = { learningRateScale: 1, weightDecay: checkFinite([owner, "weightDecay"], weightDecay, 0) };
  const tunings = new Map([...parameters.distinct.keys()].map((parameter) => [parameter, usual]));
  for (const [i, given] of groups.entries()) {
    const name = `${owner}: groups[${i}]`;
    const group = checkOptions<ParameterGroup>(given, ["parameters", "learningRateScale", "weightDecay"], name);
    const tuning = {
      learningRateScale: checkFinite([name, "learningRateScale"], group.learningRateScale ?? 1, 0),
      weightDecay: checkFinite([name, "weightDecay"], group.weightDecay ?? weightDecay, 0),
    };
    for (const member of new ParameterSet(name, group.parameters).distinct.keys()) {
      const path = parameters.distinct.get(member);
      if (path === undefined) throw new GgmlError("ARGUMENT", `${name}: ${member} is not one of the parameters`);
      if (tunings.get(member) !== usual) throw new GgmlError("ARGUMENT", `${name}: "${path}" is in an earlier group`);
      tunings.set(member, tuning);
    }
  }
  return tunings;
}
