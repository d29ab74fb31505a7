// Layers: plain objects of parameters and a forward function, made by a seeded factory.
import { checkCallback, checkFinite, checkFlag, checkFraction, checkInteger, checkOptions } from "../base/checks.js";
import { describeValue } from "../base/values.js";
import {
  type ConvolutionOptions,
  conv1d,
  conv2d,
  type Device,
  dropout,
  GgmlError,
  layerNorm,
  type PerAxis,
  randomState,
  rmsNorm,
  type Tensor,
  type Variable,
  zeros,
} from "../index.js";
import { type Initializer, init, seededRandom } from "./init.js";
import { checkTensor } from "./parameters.js";

export interface ForwardOptions {
  /** Turns dropout on. The default is false. */
  readonly training?: boolean;
}

/** A module of a network. There is no base class: any object with these members is a layer. */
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

export interface WeightAndBias {
  readonly weight: Variable;
  readonly bias?: Variable;
}

export interface LinearLayerOptions {
  /** Fills the weight. By default it is uniform within `1 / sqrt(fan-in)` of zero, as in PyTorch. */
  readonly init?: Initializer;
  /** False leaves the bias out, and an initialiser fills it. By default it has the weight's default range. */
  readonly bias?: boolean | Initializer;
}

export type ConvolutionLayerOptions = LinearLayerOptions & Omit<ConvolutionOptions, "bias">;

/** Makes layers on one device, with PyTorch's argument order, shapes and default initialisation. Parameters are f32. */
export class Layers {
  readonly #device: Device;
  readonly #random: () => number;

  /** @internal */
  constructor(device: Device, seed: number) {
    this.#device = device;
    this.#random = seededRandom(seed);
  }

  /** A variable for a layer of your own. */
  parameter(shape: readonly number[], initializer: Initializer): Variable {
    if (typeof initializer !== "function") {
      throw new GgmlError(
        "ARGUMENT",
        `parameter: needs an initialiser, such as init.normal(), not ${describeValue(initializer)}`,
      );
    }
    const { size } = zeros(shape);
    const next = initializer(shape, this.#random);
    if (typeof next !== "function") {
      throw new GgmlError("ARGUMENT", `an initialiser must return a function, not ${describeValue(next)}`);
    }
    return this.#device.variable({ data: allocate(shape, size).map(() => next()), shape });
  }

  /** Its weight is `[outputs, inputs]`. */
  linear(inputs: number, outputs: number, options: LinearLayerOptions = {}): Layer<WeightAndBias> {
    const owner = "linear";
    options = checkOptions(options, ["init", "bias"], owner);
    const shape = [checkInteger([owner, "outputs"], outputs, 1), checkInteger([owner, "inputs"], inputs, 1)];
    const parameters = this.#weightAndBias(owner, shape, options);
    return layer(owner, { parameters }, (x) => x.linear(parameters.weight, parameters.bias));
  }

  /** Over `[batch, inputs, length]`. Its weight is `[outputs, inputs / groups, kernel]`. */
  conv1d(
    inputs: number,
    outputs: number,
    kernel: PerAxis,
    options: ConvolutionLayerOptions = {},
  ): Layer<WeightAndBias> {
    return this.#convolution(1, inputs, outputs, kernel, options);
  }

  /** As `conv1d`, over `[batch, inputs, height, width]`. */
  conv2d(
    inputs: number,
    outputs: number,
    kernel: PerAxis,
    options: ConvolutionLayerOptions = {},
  ): Layer<WeightAndBias> {
    return this.#convolution(2, inputs, outputs, kernel, options);
  }

  /** Over the last axis. The default `eps` is 1e-5. */
  layerNorm(size: number, options: { readonly eps?: number; readonly bias?: boolean } = {}): Layer<WeightAndBias> {
    const { eps, bias = true } = checkOptions(options, ["eps", "bias"], "layerNorm");
    return this.#norm("layerNorm", size, eps, checkFlag(["layerNorm", "bias"], bias));
  }

  /** Over the last axis, with no bias. The default `eps` is 1e-5. */
  rmsNorm(size: number, options: { readonly eps?: number } = {}): Layer<{ readonly weight: Variable }> {
    return this.#norm("rmsNorm", size, checkOptions(options, ["eps"], "rmsNorm").eps, false);
  }

  /** Gives a row of its `[count, size]` weight for each integer. By default the weight is standard normal. */
  embedding(
    count: number,
    size: number,
    options: { readonly init?: Initializer } = {},
  ): Layer<{ readonly weight: Variable }> {
    const owner = "embedding";
    const { init: initializer = init.normal() } = checkOptions(options, ["init"], owner);
    checkCallback([owner, "init"], initializer);
    const weight = this.parameter(
      [checkInteger([owner, "count"], count, 1), checkInteger([owner, "size"], size, 1)],
      initializer,
    );
    return layer(owner, { parameters: { weight } }, (ids) => weight.getRows(ids));
  }

  /** Does nothing unless `training` is set. Its `state` is a random state of its own. */
  dropout(p = 0.5): Layer<undefined> {
    if (p !== 1) checkFraction(["dropout", "the probability"], p);
    const state = randomState(this.#device, this.#random() * 2 ** 32);
    return layer("dropout", { parameters: undefined, state }, (x, training) => (training ? dropout(x, p, state) : x));
  }

  /** Applies stages in order. Its parameters and state are theirs, in an array or by name, as the stages were given. */
  sequential<const S extends Stages>(stages: S): Layer<StageParameters<S>> {
    return sequential(stages);
  }

  #weightAndBias(owner: string, shape: readonly number[], options: LinearLayerOptions): WeightAndBias {
    const bound = 1 / Math.sqrt(shape.slice(1).reduce((fanIn, extent) => fanIn * extent));
    const defaultInit = init.uniform(-bound, bound);
    const { init: initializer = defaultInit, bias = true } = options;
    checkCallback([owner, "init"], initializer);
    if (typeof bias !== "boolean") checkCallback([owner, "bias"], bias);
    const weight = this.parameter(shape, initializer);
    return bias === false
      ? { weight }
      : { weight, bias: this.parameter([shape[0]], bias === true ? defaultInit : bias) };
  }

  #convolution(
    axes: 1 | 2,
    inputs: number,
    outputs: number,
    kernel: PerAxis,
    options: ConvolutionLayerOptions,
  ): Layer<WeightAndBias> {
    const owner = `conv${axes}d`;
    options = checkOptions(options, ["stride", "padding", "dilation", "groups", "init", "bias"], owner);
    const { stride, padding, dilation, groups = 1 } = options;
    const extents: readonly number[] = Array.isArray(kernel) ? kernel : Array(axes).fill(kernel);
    for (const [name, count] of Object.entries({ inputs, outputs, groups })) checkInteger([owner, name], count, 1);
    for (const extent of extents) checkInteger([owner, "the kernel's size"], extent, 1);
    if (extents.length !== axes) {
      throw new GgmlError(
        "ARGUMENT",
        `${owner}: the kernel is one size, or ${axes} in an array, not [${extents.join(", ")}]`,
      );
    }
    if (inputs % groups !== 0 || outputs % groups !== 0) {
      throw new GgmlError(
        "ARGUMENT",
        `${owner}: ${groups} groups must divide both ${inputs} inputs and ${outputs} outputs`,
      );
    }
    const parameters = this.#weightAndBias(owner, [outputs, inputs / groups, ...extents], options);
    const settings = { stride, padding, dilation, groups, bias: parameters.bias };
    return layer(owner, { parameters }, (x) => (axes === 1 ? conv1d : conv2d)(x, parameters.weight, settings));
  }

  #norm(owner: "layerNorm" | "rmsNorm", size: number, eps: number | undefined, hasBias: boolean): Layer<WeightAndBias> {
    if (eps !== undefined) checkFinite([owner, "eps"], eps, 0);
    const weight = this.parameter([checkInteger([owner, "size"], size, 1)], init.constant(1));
    const parameters = hasBias ? { weight, bias: this.parameter([size], init.constant(0)) } : { weight };
    const normalize = owner === "layerNorm" ? layerNorm : rmsNorm;
    return layer(owner, { parameters }, (x) => normalize(x, { ...parameters, eps }));
  }
}

/**
 * A factory for layers. The same seed, 0 by default, and the same calls give the same weights and dropout masks.
 * @example
 * const nn = layers(device, { seed: 1 });
 * const network = nn.sequential([nn.linear(784, 500), (x) => x.relu(), nn.dropout(0.2), nn.linear(500, 10)]);
 */
export function layers(device: Device, options: { readonly seed?: number } = {}): Layers {
  if (typeof device?.variable !== "function") {
    throw new GgmlError("ARGUMENT", `layers: needs a device, from await openDevice(), not ${describeValue(device)}`);
  }
  const { seed = 0 } = checkOptions(options, ["seed"], "layers");
  return new Layers(device, checkInteger(["layers", "seed"], seed, 0));
}

function layer<Parameters>(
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

function sequential<S extends Stages>(stages: S): Layer<StageParameters<S>> {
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

function allocate(shape: readonly number[], size: number): Float32Array {
  try {
    return new Float32Array(size);
  } catch (cause) {
    const need = `a parameter of shape [${shape.join(", ")}] needs ${4 * size} bytes`;
    throw new GgmlError("OUT_OF_MEMORY", `${need}, which cannot be allocated`, { cause });
  }
}
