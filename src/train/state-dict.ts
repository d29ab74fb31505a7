// State dicts: a network's parameters and running statistics, under the names that PyTorch gives them.
import { checkFlag, checkOptions } from "../base/checks.js";
import { mapTree } from "../base/values.js";
import { lazyTensorsOf, storedBytes } from "../formats/tensors/lazy-tensor.js";
import { recode } from "../formats/tensors/recode.js";
import { GgmlError, type TensorSource, type Variable, Weights } from "../index.js";
import type { Layer } from "./layer.js";
import { expandWeights, variablesOf } from "./parameters.js";

export interface LoadStateDictOptions {
  /** With false, only the names that both sides have are loaded. By default any other is an error. */
  readonly strict?: boolean;
}

const MAX_LISTED_NAMES = 5;

/**
 * The variables of a layer or a model, under names such as `blocks.0.norm.running_mean`. Random state is left out.
 * They are not copies, so `writeGguf(path, { tensors: stateDict(model) })` saves their values at that time.
 */
export function stateDict(network: Pick<Layer, "parameters" | "state">): Weights {
  return new Weights(namedVariables("stateDict", network));
}

/**
 * Writes the tensors of a source, such as an open safetensors file, to the variables of the same names in `stateDict`,
 * converting their dtypes. A tied variable needs only one of its names. An error changes nothing.
 * @returns The names that only the network has, and those that only the source has.
 */
export async function loadStateDict(
  network: Pick<Layer, "parameters" | "state">,
  source: TensorSource,
  options: LoadStateDictOptions = {},
): Promise<{ missing: string[]; unexpected: string[] }> {
  const owner = "loadStateDict";
  const { strict = true } = checkOptions(options, ["strict"], owner);
  const variables = namedVariables(owner, network);
  const tensors = lazyTensorsOf(source);
  const found = new Set(tensors.map(({ name }) => variables.get(name)));
  // PyTorch, too, loads the older files whose batch norms have no count.
  const missing = [...variables.keys()].filter(
    (name) => !found.has(variables.get(name)) && !name.endsWith("num_batches_tracked"),
  );
  const unexpected = tensors.map(({ name }) => name).filter((name) => !variables.has(name));
  if (checkFlag([owner, "strict"], strict) && missing.length + unexpected.length > 0) {
    const reasons = [...listed("the source lacks", missing), ...listed("the network lacks", unexpected)];
    throw new GgmlError("NOT_FOUND", `${owner}: ${reasons.join(", and ")}; { strict: false } loads the rest`);
  }

  const values = new Map<Variable, Uint8Array>();
  for (const tensor of tensors) {
    const { name, shape } = tensor;
    const variable = variables.get(name);
    if (variable === undefined) continue;
    if (String(shape) !== String(variable.shape)) {
      throw new GgmlError("SHAPE", `${owner}: "${name}" is [${shape.join(", ")}] in the source, but ${variable} here`);
    }
    const converted = recode(tensor, variable.dtype);
    const bytes = new Uint8Array(storedBytes(converted));
    await converted.readRange(bytes, 0);
    await variable.readBytes(new Uint8Array(0)); // Throws if it has been disposed of.
    values.set(variable, bytes);
  }
  for (const [variable, bytes] of values) await variable.write({ bytes, shape: variable.shape, dtype: variable.dtype });
  return { missing, unexpected };
}

function namedVariables(owner: string, network: Pick<Layer, "parameters" | "state">): Map<string, Variable> {
  if (typeof network !== "object" || network === null || !("parameters" in network))
    throw new GgmlError("ARGUMENT", `${owner}: needs a layer or a model, which is { parameters, state }`);
  const named = new Map<string, Variable>();
  for (const [role, tree] of Object.entries({ parameter: network.parameters, state: network.state })) {
    variablesOf(owner, role, tree); // Throws unless each leaf is a Variable.
    mapTree(expandWeights(tree), (leaf, path) => {
      if ((leaf as Variable).isRandomState) return;
      const name = path.replace(/\[(\d+)\]/g, ".$1").replace(/^\./, "") || role;
      if (named.has(name))
        throw new GgmlError("ARGUMENT", `${owner}: two variables have the name "${name}"; rename one`);
      named.set(name, leaf as Variable);
    });
  }
  return named;
}

function listed(subject: string, names: readonly string[]): string[] {
  const shown = names.slice(0, MAX_LISTED_NAMES).map((name) => `"${name}"`);
  const more = names.length > shown.length ? ` and ${names.length - shown.length} more` : "";
  return names.length === 0 ? [] : [`${subject} ${shown.join(", ")}${more}`];
}
