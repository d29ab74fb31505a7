import { mapTree } from "../api/tree.js";
import { describeValue } from "../base/values.js";
import { type DType, type ErrorCode, GgmlError, Tensor, Variable, Weights } from "../index.js";

const TRAINABLE: readonly DType[] = ["f32", "f16", "bf16", "f64"];

const label = (role: string, path: string): string => (path === "" ? `the ${role}` : `${role} "${path}"`);

function unfolded(tree: unknown): unknown {
  return mapTree(tree, (leaf) => (leaf instanceof Weights ? Object.fromEntries(leaf) : leaf));
}

function leavesOf(owner: string, tree: unknown): Map<string, unknown> {
  const leaves = new Map<string, unknown>();
  mapTree(tree, (leaf, path) => {
    if (leaves.has(path)) throw new GgmlError("ARGUMENT", `${owner}: two entries have the path "${path}"; rename one`);
    leaves.set(path, leaf);
  });
  return leaves;
}

/** Each variable of a tree once, however often it is tied, with the first of its paths. */
export function variablesOf(owner: string, role: string, tree: unknown): Map<Variable, string> {
  const variables = new Map<Variable, string>();
  for (const [path, leaf] of leavesOf(owner, unfolded(tree))) {
    if (!(leaf instanceof Variable)) {
      const fault = `${label(role, path)} must be a Variable, not ${describeValue(leaf)}`;
      throw new GgmlError("ARGUMENT", `${owner}: ${fault}; make one with device.variable()`);
    }
    if (!variables.has(leaf)) variables.set(leaf, path);
  }
  return variables;
}

/** The variables that an optimiser trains, known by their paths, such as `layers[0].weight`. */
export class ParameterSet {
  readonly distinct: ReadonlyMap<Variable, string>;
  /** As they were given, with each `Weights` as a record. */
  readonly tree: unknown;
  readonly #owner: string;
  readonly #byPath: ReadonlyMap<string, Variable>;

  /** `owner` is the function that errors name. */
  constructor(owner: string, tree: unknown) {
    this.#owner = owner;
    this.tree = unfolded(tree);
    this.distinct = variablesOf(owner, "parameter", this.tree);
    this.#byPath = leavesOf(owner, this.tree) as Map<string, Variable>;
    for (const [variable, path] of this.distinct) this.#checkTrainable(label("parameter", path), variable);
    if (this.distinct.size === 0) this.#refuse("ARGUMENT", "there are no parameters; pass the Variables to train");
  }

  /** Each variable's gradient, from a tree that is nested as the parameters are. */
  pair(tree: unknown): Map<Variable, Tensor> {
    const gradients = leavesOf(this.#owner, tree);
    const advice = "gradients are nested as the parameters are, which is how grad(loss, parameters) gives them";
    for (const [path, variable] of this.#byPath) {
      const [gradient, name] = [gradients.get(path), label("parameter", path)];
      if (gradient === undefined) this.#refuse("ARGUMENT", `${name} has no gradient; ${advice}`);
      if (!(gradient instanceof Tensor)) {
        this.#refuse("ARGUMENT", `the gradient of ${name} must be a Tensor, not ${describeValue(gradient)}`);
      }
      if (String(gradient.shape) !== String(variable.shape)) {
        this.#refuse("SHAPE", `${name} is ${variable}, but its gradient is ${gradient}`);
      }
    }
    const extra = [...gradients.keys()].find((path) => !this.#byPath.has(path));
    if (extra !== undefined) this.#refuse("ARGUMENT", `${label("gradient", extra)} has no parameter; ${advice}`);
    return new Map([...this.distinct].map(([variable, path]) => [variable, gradients.get(path) as Tensor]));
  }

  /** The opposite of `pair`. */
  nest(tensors: ReadonlyMap<Variable, Tensor>): unknown {
    return mapTree(this.tree, (variable) => tensors.get(variable as Variable));
  }

  #checkTrainable(name: string, leaf: Variable): void {
    if (!TRAINABLE.includes(leaf.dtype)) {
      this.#refuse("DTYPE", `${name} is ${leaf.dtype}, and only ${TRAINABLE.join(", ")} can be trained; leave it out`);
    }
    if (leaf.frozen) this.#refuse("USAGE", `${name} is frozen; load it with { frozen: false }, or leave it out`);
    const [first] = this.distinct.keys();
    if (leaf.device !== first.device) this.#refuse("USAGE", `${name} is on another device than those before it`);
  }

  #refuse(code: ErrorCode, reason: string): never {
    throw new GgmlError(code, `${this.#owner}: ${reason}`);
  }
}
