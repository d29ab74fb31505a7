import { checkFlag, checkOptions } from "../../base/checks.js";
import { describeValue } from "../../base/values.js";
import { GgmlError, type Tensor } from "../../index.js";
import { checkTensor } from "../settings.js";

export interface ForwardOptions {
  /** Turns dropout on. The default is false. */
  readonly training?: boolean;
}

/** A part of a network. It is a plain object, so any object of this form is one. */
export interface Layer<Parameters = unknown> {
  /** The Variables to train, nested in objects and arrays. */
  readonly parameters: Parameters;
  /** Variables that `forward` itself updates while training, such as random state, nested likewise. */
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
    const fault = `stage ${name} must be a layer or a function, not ${describeValue(stage)}`;
    throw new GgmlError("ARGUMENT", `sequential: ${fault}`);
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
