// What a layer is, and how layers are chained. layers.ts makes the built-in ones.
import { checkFinite, checkFlag, checkOptions } from "../base/checks.js";
import { describeValue } from "../base/values.js";
import { type Device, GgmlError, type Tensor, type Variable } from "../index.js";
import { type Initializer, init } from "./init.js";
import { checkTensor } from "./parameters.js";

export interface ForwardOptions {
  /** Turns dropout on, and has batch norm use and track the batch's statistics. The default is false. */
  readonly training?: boolean;
}

/** A module of a network. There is no base class: any object with these members is a layer. */
export interface Layer<Parameters = unknown> {
  /** The Variables to train, nested in objects and arrays. */
  readonly parameters: Parameters;
  /** Variables that `forward` itself updates while training, such as random state and running statistics, nested likewise. */
  readonly state?: unknown;
  /** Builds the layer's graph. */
  forward(x: Tensor, options?: ForwardOptions): Tensor;
}

/** A layer, or a function with no parameters, such as `(x) => x.relu()`. */
export type Stage = Layer | ((x: Tensor, options: Required<ForwardOptions>) => Tensor);

export type Stages = readonly Stage[] | Readonly<Record<string, Stage>>;

/** Each stage's parameters, under its index or name. */
export type StageParameters<S extends Stages> = {
  readonly [K in keyof S]: S[K] extends Layer<infer P> ? P : undefined;
};

export interface WeightAndBias {
  readonly weight: Variable;
  readonly bias?: Variable;
}

/** @internal Makes a layer's variables. All draw on one seeded generator, so the order of the calls matters. */
export interface VariableFactory {
  readonly device: Device;
  parameter(shape: readonly number[], initializer: Initializer): Variable;
  randomState(): Variable;
}

/** @internal A norm's weight and bias, which start as the identity. */
export function affineParameters(variables: VariableFactory, channels: number): Required<WeightAndBias> {
  return {
    weight: variables.parameter([channels], init.constant(1)),
    bias: variables.parameter([channels], init.constant(0)),
  };
}

/** @internal */
export function checkChannels(owner: string, x: Tensor, channels: number): Tensor {
  if (x.shape[1] === channels) return x;
  throw new GgmlError("SHAPE", `${owner}: the input must be [batch, ${channels}, ...], but is ${x}`);
}

/** @internal Checks a sequence, with or without a batch axis, and returns it as `[batch, positions, width]`. */
export function asBatchFirst(owner: string, name: string, value: unknown, width: number, batchFirst: boolean): Tensor {
  const x = checkTensor(owner, name, value);
  if (x.rank < 2 || x.rank > 3 || x.shape.at(-1) !== width) {
    const shapes = `[${batchFirst ? "batch, positions" : "positions, batch"}, ${width}] or [positions, ${width}]`;
    throw new GgmlError("SHAPE", `${owner}: ${name} must be ${shapes}, not ${x}`);
  }
  if (x.rank === 2) return x.unsqueeze(0);
  return batchFirst ? x : x.transpose(0, 1);
}

/** @internal The inverse of `asBatchFirst`, for the result `y` of the input `x`. */
export function inLayoutOf(x: Tensor, y: Tensor, batchFirst: boolean): Tensor {
  if (x.rank === 2) return y.squeeze(0);
  return batchFirst ? y : y.transpose(0, 1);
}

/** @internal */
export function checkDropout(owner: string, p: number): number {
  return checkFinite([owner, "dropout"], p, 0, 1);
}

/** @internal */
export function layer<Parameters>(
  owner: string,
  variables: Pick<Layer<Parameters>, "parameters" | "state">,
  body: (x: Tensor, training: boolean) => Tensor,
): Layer<Parameters> {
  return {
    ...variables,
    forward(x, options = {}) {
      const { training = false } = checkOptions(options, ["training"], owner);
      return body(checkTensor(owner, "the input", x), checkFlag([owner, "training"], training));
    },
  };
}

/** @internal */
export function sequential<S extends Stages>(stages: S): Layer<StageParameters<S>> {
  if (typeof stages !== "object" || stages === null || typeof (stages as Partial<Layer>).forward === "function") {
    throw new GgmlError("ARGUMENT", "sequential: takes its stages in one array, or in one object by name");
  }
  const entries = Object.entries<Stage>(stages).map(([name, stage]): [string, Layer] => {
    if (typeof stage === "function") {
      return [name, layer("sequential", { parameters: undefined }, (x, training) => stage(x, { training }))];
    }
    if (typeof stage?.forward === "function") return [name, stage];
    const reason = `stage ${name} must be a layer or a function, not ${describeValue(stage)}`;
    throw new GgmlError("ARGUMENT", `sequential: ${reason}`);
  });
  const gather = (part: "parameters" | "state"): unknown => {
    const parts = entries.map(([name, stage]) => [name, stage[part]]);
    return Array.isArray(stages) ? parts.map(([, value]) => value) : Object.fromEntries(parts);
  };
  const variables = { parameters: gather("parameters") as StageParameters<S>, state: gather("state") };
  return layer("sequential", variables, (input, training) =>
    entries.reduce(
      (x, [name, stage]) => checkTensor("sequential", `the result of stage ${name}`, stage.forward(x, { training })),
      input,
    ),
  );
}
