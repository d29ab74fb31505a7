// Trees of parameters and of their gradients: naming, pairing, norms, clipping and accumulation.
import { checkFinite, refuseArgument } from "../base/checks.js";
import { describeValue, mapTree } from "../base/values.js";
import {
  type DType,
  type ErrorCode,
  full,
  GgmlError,
  type Gradients,
  stack,
  stopGradient,
  Tensor,
  tensor,
  Variable,
  Weights,
} from "../index.js";

const TRAINABLE_DTYPES: readonly DType[] = ["f32", "f16", "bf16", "f64"];

const label = (role: string, path: string): string => (path === "" ? `the ${role}` : `${role} "${path}"`);

/** Each variable of a tree, with its first path. A tied variable appears once. */
export function variablesOf(owner: string, role: string, tree: unknown): Map<Variable, string> {
  const variables = new Map<Variable, string>();
  for (const [path, leaf] of leavesOf(owner, expandWeights(tree))) {
    if (!(leaf instanceof Variable)) {
      const reason = `${label(role, path)} must be a Variable, not ${describeValue(leaf)}`;
      throw new GgmlError("ARGUMENT", `${owner}: ${reason}; make one with device.variable()`);
    }
    if (!variables.has(leaf)) variables.set(leaf, path);
  }
  return variables;
}

/** The variables that an optimiser trains, keyed by paths such as `layers[0].weight`. */
export class ParameterSet {
  readonly distinct: ReadonlyMap<Variable, string>;
  /** As they were given, with each `Weights` as a record. */
  readonly tree: unknown;
  readonly #owner: string;
  readonly #byPath: ReadonlyMap<string, Variable>;

  /** `owner` is the function that errors name. */
  constructor(owner: string, tree: unknown) {
    this.#owner = owner;
    this.tree = expandWeights(tree);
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

  /** The inverse of `pair`. */
  nest(tensors: ReadonlyMap<Variable, Tensor>): unknown {
    return mapTree(this.tree, (variable) => tensors.get(variable as Variable));
  }

  #checkTrainable(name: string, leaf: Variable): void {
    if (!TRAINABLE_DTYPES.includes(leaf.dtype)) {
      this.#refuse(
        "DTYPE",
        `${name} is ${leaf.dtype}, and only ${TRAINABLE_DTYPES.join(", ")} can be trained; leave it out`,
      );
    }
    if (leaf.frozen) this.#refuse("USAGE", `${name} is frozen; load it with { frozen: false }, or leave it out`);
    const [first] = this.distinct.keys();
    if (leaf.device !== first.device) this.#refuse("USAGE", `${name} is on another device than those before it`);
  }

  #refuse(code: ErrorCode, reason: string): never {
    throw new GgmlError(code, `${this.#owner}: ${reason}`);
  }
}

/** @internal 16-bit values are computed in f32, and rounded once. */
export function upcast(x: Tensor): Tensor {
  return x.dtype === "f64" ? x : x.to("f32");
}

/** @internal A vector with 1 for each gradient whose parameter the loss uses, and 0 for each other. */
export function usageOf(gradients: Iterable<Tensor>): Tensor {
  const flags = Array.from(gradients, ({ isUsed }) => isUsed);
  if (!flags.some((flag) => flag instanceof Tensor)) return tensor(flags.map(Number), { dtype: "i32" });
  return stack(flags.map((flag) => (flag instanceof Tensor ? flag : full([], Number(flag), { dtype: "bool" })))).to(
    "i32",
  );
}

/** The global L2 norm of all gradients, with a tied one counted once. It is finite only if they all are. */
export function gradientNorm(gradients: unknown): Tensor {
  let total = full([], 0);
  mapGradients("gradientNorm", gradients, (gradient) => {
    total = total.add(upcast(gradient).square().sum());
    return gradient;
  });
  return total.sqrt();
}

/** Scales all gradients alike, so that their norm is at most `maxNorm`: PyTorch's `clip_grad_norm_`. */
export function clipGradients<Tree>(gradients: Tree, maxNorm: number): Tree {
  checkFinite(["clipGradients", "the norm"], maxNorm, 0);
  return clipWithNorm(gradients, gradientNorm(gradients), maxNorm);
}

/** @internal As `clipGradients`, for a norm that is already computed. */
export function clipWithNorm<Tree>(gradients: Tree, norm: Tensor, maxNorm: number): Tree {
  const scale = full([], maxNorm).div(norm.add(1e-6)).minimum(1);
  return mapGradients(
    "clipGradients",
    gradients,
    (gradient) => new Tensor(upcast(gradient).mul(scale).node, gradient.isUsed),
  );
}

/** Sums gradients over several runs, so that a batch too large for memory can be split into micro-batches. */
export class GradientAccumulator<Parameters = unknown> {
  readonly #parameters: ParameterSet;
  readonly #sums = new Map<Variable, Variable>();
  /** For each parameter, 1 if a loss has used it since the last `take`. It is data, since programs may differ in that. */
  readonly #used: Variable;

  /** @internal */
  constructor(parameters: Parameters) {
    this.#parameters = new ParameterSet("gradientAccumulator", parameters);
    for (const parameter of this.#parameters.distinct.keys()) {
      this.#sums.set(parameter, parameter.device.variable({ shape: parameter.shape, dtype: upcast(parameter).dtype }));
    }
    const [{ device }] = this.#sums.keys();
    this.#used = device.variable({ shape: [this.#sums.size], dtype: "i32" });
  }

  /**
   * Inside a compiled function: adds the gradients, times `weight`. For a mean loss, that is the micro-batch's fraction
   * of the batch.
   */
  add(gradients: Gradients<Parameters>, weight: Tensor | number = 1): void {
    const gradientOf = this.#parameters.pair(gradients);
    for (const [parameter, gradient] of gradientOf) {
      const sum = this.#sums.get(parameter) as Variable;
      if (gradient.isUsed !== false) sum.assign(sum.add(upcast(gradient).mul(weight)));
    }
    this.#used.assign(this.#used.maximum(usageOf(gradientOf.values())));
  }

  /**
   * Inside a compiled function: returns the sums, and resets them to zero. An optimiser that is given them skips each
   * parameter that none of the losses used.
   */
  take(): Gradients<Parameters> {
    // A variable reads as its latest assignment, so capture the sums before assigning zeros.
    const used = this.#used.ne(0);
    const taken = new Map(
      [...this.#sums].map(([parameter, sum], i) => [parameter, new Tensor(stopGradient(sum).node, used.select(0, i))]),
    );
    for (const variable of [...this.#sums.values(), this.#used]) variable.assign(0);
    return this.#parameters.nest(taken) as Gradients<Parameters>;
  }

  /** Frees the sums. */
  async dispose(): Promise<void> {
    await Promise.all([...this.#sums.values(), this.#used].map((variable) => variable.dispose()));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }
}

/** For a loop of your own; `fit` makes one when it is given a `microBatchSize`. It keeps an f32 sum for each parameter. */
export function gradientAccumulator<Parameters>(parameters: Parameters): GradientAccumulator<Parameters> {
  return new GradientAccumulator(parameters);
}

export function checkTensor(owner: string, name: string, value: unknown): Tensor {
  return value instanceof Tensor ? value : refuseArgument([owner, name], "a Tensor", value);
}

/** Maps each distinct tensor once, so that a tied parameter's gradient stays one tensor. */
function mapGradients<Tree>(owner: string, gradients: Tree, change: (gradient: Tensor) => Tensor): Tree {
  const changed = new Map<unknown, Tensor>();
  return mapTree(gradients, (leaf, path) => {
    if (!changed.has(leaf)) changed.set(leaf, change(checkTensor(owner, `gradient "${path}"`, leaf)));
    return changed.get(leaf);
  }) as Tree;
}

/** @internal Replaces each `Weights` in a tree by a record. */
export function expandWeights(tree: unknown): unknown {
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
