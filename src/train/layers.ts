// The seeded factory of layers, and those layers that are one op on a weight and a bias.
import { checkCallback, checkFinite, checkFlag, checkFraction, checkInteger, checkOptions } from "../base/checks.js";
import { describeValue } from "../base/values.js";
import {
  type ConvolutionOptions,
  conv1d,
  conv2d,
  convTranspose1d,
  convTranspose2d,
  type Device,
  dropout,
  GgmlError,
  groupNorm,
  layerNorm,
  type PerAxis,
  randomState,
  rmsNorm,
  type TransposedConvolutionOptions,
  type Variable,
  zeros,
} from "../index.js";
import { type BatchNormLayer, type BatchNormOptions, batchNormLayer } from "./batch-norm.js";
import { type Initializer, init, seededRandom } from "./init.js";
import {
  affineParameters,
  checkChannels,
  type Layer,
  layer,
  type StageParameters,
  type Stages,
  sequential,
  type VariableFactory,
  type WeightAndBias,
} from "./layer.js";
import { type AttentionLayer, type AttentionLayerOptions, attentionLayer } from "./multihead-attention.js";
import {
  GRU,
  type GruState,
  LSTM,
  type LstmState,
  type RecurrentLayer,
  type RecurrentLayerOptions,
  recurrentLayer,
} from "./recurrent.js";

export interface LinearLayerOptions {
  /** Fills the weight. By default it is uniform within `1 / sqrt(fan-in)` of zero, as in PyTorch. */
  readonly init?: Initializer;
  /** False leaves the bias out, and an initialiser fills it. By default it has the weight's default range. */
  readonly bias?: boolean | Initializer;
}

export type ConvolutionLayerOptions = LinearLayerOptions & Omit<ConvolutionOptions, "bias">;

export type TransposedConvolutionLayerOptions = LinearLayerOptions & Omit<TransposedConvolutionOptions, "bias">;

export interface GroupNormOptions {
  /** The default is 1e-5. */
  readonly eps?: number;
  /** False leaves out the weight and the bias. */
  readonly affine?: boolean;
}

const CONVOLUTION_OPTIONS = ["stride", "padding", "dilation", "groups", "init", "bias"] as const;

/** Makes layers on one device, with PyTorch's argument order, shapes and default initialisation. Parameters are f32. */
export class Layers {
  readonly #random: () => number;
  readonly #variables: VariableFactory;

  /** @internal */
  constructor(device: Device, seed: number) {
    this.#random = seededRandom(seed);
    this.#variables = {
      device,
      parameter: (shape, initializer) => this.parameter(shape, initializer),
      randomState: () => randomState(device, this.#random() * 2 ** 32),
    };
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
    return this.#variables.device.variable({ data: allocate(shape, size).map(() => next()), shape });
  }

  /** Its weight is `[outputs, inputs]`. */
  linear(inputs: number, outputs: number, options: LinearLayerOptions = {}): Layer<WeightAndBias> {
    const owner = "linear";
    options = checkOptions(options, ["init", "bias"], owner);
    const shape = [checkInteger([owner, "outputs"], outputs, 1), checkInteger([owner, "inputs"], inputs, 1)];
    const parameters = this.#weightAndBias(owner, shape, outputs, options);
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

  /** Over `[batch, inputs, length]`. Its weight is `[inputs, outputs / groups, kernel]`. */
  convTranspose1d(
    inputs: number,
    outputs: number,
    kernel: PerAxis,
    options: TransposedConvolutionLayerOptions = {},
  ): Layer<WeightAndBias> {
    return this.#transposedConvolution(1, inputs, outputs, kernel, options);
  }

  /** As `convTranspose1d`, over `[batch, inputs, height, width]`. */
  convTranspose2d(
    inputs: number,
    outputs: number,
    kernel: PerAxis,
    options: TransposedConvolutionLayerOptions = {},
  ): Layer<WeightAndBias> {
    return this.#transposedConvolution(2, inputs, outputs, kernel, options);
  }

  /**
   * Over `[batch, channels, ...]`, so it is PyTorch's `BatchNorm1d`, `2d` and `3d`. With `training`, it normalises by
   * the batch's statistics and assigns the running ones in its `state`. Otherwise it normalises by those.
   */
  batchNorm(channels: number, options: BatchNormOptions = {}): BatchNormLayer {
    return batchNormLayer(this.#variables, channels, options);
  }

  /** Over each group of neighbouring channels of `[batch, channels, ...]`. */
  groupNorm(groups: number, channels: number, options: GroupNormOptions = {}): Layer<Partial<WeightAndBias>> {
    const owner = "groupNorm";
    const { eps = 1e-5, affine = true } = checkOptions(options, ["eps", "affine"], owner);
    checkFinite([owner, "eps"], eps, 0);
    if (checkInteger([owner, "channels"], channels, 1) % checkInteger([owner, "groups"], groups, 1) !== 0) {
      throw new GgmlError("ARGUMENT", `${owner}: ${groups} groups must divide the ${channels} channels`);
    }
    const parameters = checkFlag([owner, "affine"], affine) ? affineParameters(this.#variables, channels) : {};
    return layer(owner, { parameters }, (x) =>
      groupNorm(checkChannels(owner, x, channels), groups, { ...parameters, eps }),
    );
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

  /** Over `[batch, positions, width]`: self-attention, or cross-attention if `forward` is given `keys`. */
  multiheadAttention(width: number, heads: number, options: AttentionLayerOptions = {}): AttentionLayer {
    return attentionLayer(this.#variables, width, heads, options);
  }

  /** Over `[batch, positions, inputs]`, with a hidden state and a cell state of this size. */
  lstm(inputs: number, size: number, options: RecurrentLayerOptions = {}): RecurrentLayer<LstmState> {
    return recurrentLayer(LSTM, this.#variables, inputs, size, options);
  }

  /** Over `[batch, positions, inputs]`, with a hidden state of this size. */
  gru(inputs: number, size: number, options: RecurrentLayerOptions = {}): RecurrentLayer<GruState> {
    return recurrentLayer(GRU, this.#variables, inputs, size, options);
  }

  /** Does nothing unless `training` is set. Its `state` is a random state of its own. */
  dropout(p = 0.5): Layer<undefined> {
    if (p !== 1) checkFraction(["dropout", "the probability"], p);
    const state = this.#variables.randomState();
    return layer("dropout", { parameters: undefined, state }, (x, training) => (training ? dropout(x, p, state) : x));
  }

  /** Applies stages in order. Its parameters and state are theirs, in an array or by name, as the stages were given. */
  sequential<const S extends Stages>(stages: S): Layer<StageParameters<S>> {
    return sequential(stages);
  }

  #weightAndBias(owner: string, shape: readonly number[], outputs: number, options: LinearLayerOptions): WeightAndBias {
    const bound = 1 / Math.sqrt(shape.slice(1).reduce((fanIn, extent) => fanIn * extent));
    const defaultInit = init.uniform(-bound, bound);
    const { init: initializer = defaultInit, bias = true } = options;
    checkCallback([owner, "init"], initializer);
    if (typeof bias !== "boolean") checkCallback([owner, "bias"], bias);
    const weight = this.parameter(shape, initializer);
    return bias === false
      ? { weight }
      : { weight, bias: this.parameter([outputs], bias === true ? defaultInit : bias) };
  }

  #convolution(
    axes: 1 | 2,
    inputs: number,
    outputs: number,
    kernel: PerAxis,
    options: ConvolutionLayerOptions,
  ): Layer<WeightAndBias> {
    const owner = `conv${axes}d`;
    options = checkOptions(options, CONVOLUTION_OPTIONS, owner);
    const { stride, padding, dilation, groups = 1 } = options;
    const extents = checkConvolution(owner, axes, inputs, outputs, groups, kernel);
    const parameters = this.#weightAndBias(owner, [outputs, inputs / groups, ...extents], outputs, options);
    const settings = { stride, padding, dilation, groups, bias: parameters.bias };
    return layer(owner, { parameters }, (x) => (axes === 1 ? conv1d : conv2d)(x, parameters.weight, settings));
  }

  #transposedConvolution(
    axes: 1 | 2,
    inputs: number,
    outputs: number,
    kernel: PerAxis,
    options: TransposedConvolutionLayerOptions,
  ): Layer<WeightAndBias> {
    const owner = `convTranspose${axes}d`;
    options = checkOptions(options, [...CONVOLUTION_OPTIONS, "outputPadding"], owner);
    const { stride, padding, outputPadding, dilation, groups = 1 } = options;
    const extents = checkConvolution(owner, axes, inputs, outputs, groups, kernel);
    // PyTorch takes the fan-in from axis 1 here too, although that axis counts outputs.
    const parameters = this.#weightAndBias(owner, [inputs, outputs / groups, ...extents], outputs, options);
    const settings = { stride, padding, outputPadding, dilation, groups, bias: parameters.bias };
    const convolve = axes === 1 ? convTranspose1d : convTranspose2d;
    return layer(owner, { parameters }, (x) => convolve(x, parameters.weight, settings));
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

/** Returns the kernel's size on each axis. */
function checkConvolution(
  owner: string,
  axes: number,
  inputs: number,
  outputs: number,
  groups: number,
  kernel: PerAxis,
): readonly number[] {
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
  return extents;
}

function allocate(shape: readonly number[], size: number): Float32Array {
  try {
    return new Float32Array(size);
  } catch (cause) {
    const need = `a parameter of shape [${shape.join(", ")}] needs ${4 * size} bytes`;
    throw new GgmlError("OUT_OF_MEMORY", `${need}, which cannot be allocated`, { cause });
  }
}
