// The multi-head attention layer: PyTorch's `nn.MultiheadAttention`, with its parameters under their names there.
import { checkFlag, checkInteger, checkOptions } from "../base/checks.js";
import { attention, dropout, GgmlError, ones, type Tensor, type Variable, where } from "../index.js";
import { init } from "./init.js";
import {
  asBatchFirst,
  checkDropout,
  type ForwardOptions,
  inLayoutOf,
  type Layer,
  type VariableFactory,
  type WeightAndBias,
} from "./layer.js";
import { checkTensor } from "./parameters.js";

export interface AttentionLayerOptions {
  /** The probability of dropping an attention weight: 0 by default. Above 0, training stores the score matrix. */
  readonly dropout?: number;
  /** False leaves out the biases of all four projections. */
  readonly bias?: boolean;
  /** The width of the keys. The default is that of the queries. */
  readonly kdim?: number;
  /** The width of the values. The default is that of the queries. */
  readonly vdim?: number;
  /** True by default, unlike in PyTorch. With false, sequences are `[positions, batch, width]`. */
  readonly batchFirst?: boolean;
}

export interface AttentionForwardOptions extends ForwardOptions {
  /** The sequence to attend to. The default is the input. */
  readonly keys?: Tensor;
  /** The default is `keys`. */
  readonly values?: Tensor;
  /** Each query attends to the keys up to its own position. If there are fewer queries than keys, they are the last. */
  readonly causal?: boolean;
  /**
   * Broadcasts to `[batch, heads, queries, keys]`. As in `attention`, a bool mask is true where a query may attend, which
   * is the inverse of `nn.MultiheadAttention`'s `attn_mask`. Any other is added to the scores.
   */
  readonly mask?: Tensor;
  /** `[batch, keys]`. As in PyTorch, a bool one is true for padding, and any other is added to the scores. */
  readonly keyPaddingMask?: Tensor;
}

export interface AttentionParameters {
  /** The three weights below in one, `[3 * width, width]`. It replaces them if all widths are equal. */
  readonly in_proj_weight?: Variable;
  readonly q_proj_weight?: Variable;
  readonly k_proj_weight?: Variable;
  readonly v_proj_weight?: Variable;
  readonly in_proj_bias?: Variable;
  readonly out_proj: WeightAndBias;
}

export interface AttentionLayer extends Layer<AttentionParameters> {
  /** The result has the input's shape. A query that may attend to no key gives the output projection's bias. */
  forward(x: Tensor, options?: AttentionForwardOptions): Tensor;
}

const OWNER = "multiheadAttention";
const FORWARD_OPTIONS = ["training", "keys", "values", "causal", "mask", "keyPaddingMask"] as const;

/** @internal */
export function attentionLayer(
  variables: VariableFactory,
  width: number,
  heads: number,
  options: AttentionLayerOptions,
): AttentionLayer {
  options = checkOptions(options, ["dropout", "bias", "kdim", "vdim", "batchFirst"], OWNER);
  const { dropout: p = 0, bias = true, kdim = width, vdim = width, batchFirst = true } = options;
  for (const [name, count] of Object.entries({ width, heads, kdim, vdim })) checkInteger([OWNER, name], count, 1);
  for (const [name, flag] of Object.entries({ bias, batchFirst })) checkFlag([OWNER, name], flag);
  checkDropout(OWNER, p);
  if (width % heads !== 0) throw new GgmlError("ARGUMENT", `${OWNER}: ${heads} heads must divide the width, ${width}`);
  const parameters = makeParameters(variables, width, kdim, vdim, bias);
  const state = p > 0 ? variables.randomState() : undefined;

  function forward(x: Tensor, given: AttentionForwardOptions = {}): Tensor {
    given = checkOptions(given, FORWARD_OPTIONS, OWNER);
    const { training = false, keys = x, values = keys, causal = false } = given;
    const sequences = [
      asBatchFirst(OWNER, "the input", x, width, batchFirst),
      asBatchFirst(OWNER, "the keys", keys, kdim, batchFirst),
      asBatchFirst(OWNER, "the values", values, vdim, batchFirst),
    ];
    const [[batch, queryCount], [keyBatch, keyCount], [valueBatch, valueCount]] = sequences.map(({ shape }) => shape);
    if (keyBatch !== batch || valueBatch !== batch || keyCount !== valueCount) {
      const rule = "all need the same batch, and the last two the same positions";
      throw new GgmlError(
        "SHAPE",
        `${OWNER}: the input is ${x}, the keys ${keys} and the values ${values}, but ${rule}`,
      );
    }
    const mask = combineMasks(given, [batch, heads, queryCount, keyCount]);
    const [q, k, v] = project(parameters, sequences, keys === x && values === x).map((each) =>
      each.reshape([batch, each.shape[1], heads, width / heads]).transpose(1, 2),
    );
    const mixed =
      checkFlag([OWNER, "training"], training) && state
        ? dropout(attentionWeights(q, k, causal, mask), p, state).matmul(v)
        : attention(q, k, v, { causal, mask });
    const { out_proj } = parameters;
    return inLayoutOf(x, mixed.transpose(1, 2).flatten(2).linear(out_proj.weight, out_proj.bias), batchFirst);
  }
  return { parameters, state, forward };
}

function makeParameters(
  variables: VariableFactory,
  width: number,
  kdim: number,
  vdim: number,
  hasBias: boolean,
): AttentionParameters {
  const xavier = (outputs: number, inputs: number): Variable =>
    variables.parameter([outputs, inputs], init.xavierUniform());
  const zeros = (size: number): Variable => variables.parameter([size], init.constant(0));
  const bound = 1 / Math.sqrt(width);
  return {
    ...(kdim === width && vdim === width
      ? { in_proj_weight: xavier(3 * width, width) }
      : {
          q_proj_weight: xavier(width, width),
          k_proj_weight: xavier(width, kdim),
          v_proj_weight: xavier(width, vdim),
        }),
    ...(hasBias && { in_proj_bias: zeros(3 * width) }),
    out_proj: {
      weight: variables.parameter([width, width], init.uniform(-bound, bound)),
      ...(hasBias && { bias: zeros(width) }),
    },
  };
}

/** The queries, keys and values. Self-attention takes one matmul for the three. */
function project(parameters: AttentionParameters, sequences: readonly Tensor[], isSelf: boolean): Tensor[] {
  const { in_proj_weight: joined, in_proj_bias: bias, q_proj_weight, k_proj_weight, v_proj_weight } = parameters;
  const width = sequences[0].shape[2];
  if (joined && isSelf) return sequences[0].linear(joined, bias).split(width, -1);
  const weights = joined?.split(width) ?? ([q_proj_weight, k_proj_weight, v_proj_weight] as Tensor[]);
  const biases = bias?.split(width);
  return sequences.map((x, i) => x.linear(weights[i], biases?.[i]));
}

/** One additive mask for scores of this shape, if any is given. */
function combineMasks({ mask, keyPaddingMask }: AttentionForwardOptions, shape: readonly number[]): Tensor | undefined {
  const [batch, , , keys] = shape;
  if (mask !== undefined) {
    const { rank, shape: extents } = checkTensor(OWNER, "mask", mask);
    if (rank > 4 || extents.some((extent, i) => extent !== 1 && extent !== shape[4 - rank + i])) {
      const wanted = `[batch, heads, queries, keys], which is [${shape.join(", ")}]`;
      throw new GgmlError("SHAPE", `${OWNER}: mask must broadcast to ${wanted}, but is ${mask}`);
    }
  }
  const allowed = mask && additive("mask", mask, 0, -Infinity);
  if (keyPaddingMask === undefined) return allowed;
  const given = checkTensor(OWNER, "keyPaddingMask", keyPaddingMask);
  if (String(given.rank === 1 ? [1, given.size] : given.shape) !== String([batch, keys])) {
    throw new GgmlError(
      "SHAPE",
      `${OWNER}: keyPaddingMask must be [${batch}, ${keys}], for [batch, keys], not ${given}`,
    );
  }
  const padding = additive("keyPaddingMask", given, -Infinity, 0).reshape([batch, 1, 1, keys]);
  return allowed?.add(padding) ?? padding;
}

function additive(name: string, mask: Tensor, ifTrue: number, ifFalse: number): Tensor {
  if (mask.dtype === "bool") return where(mask, ifTrue, ifFalse);
  if (/^b?f\d/.test(mask.dtype)) return mask;
  throw new GgmlError("DTYPE", `${OWNER}: ${name} must be bool or floating-point, not ${mask.dtype}; try ne(0)`);
}

/** The softmax of the scores, which dropout needs and `attention` never stores. */
function attentionWeights(q: Tensor, k: Tensor, causal: boolean, mask: Tensor | undefined): Tensor {
  const [[, , queries, size], [, , keys]] = [q.shape, k.shape];
  const scores = q.mul(1 / Math.sqrt(size)).matmul(k.transpose());
  const masked = mask ? scores.add(mask) : scores;
  if (!causal) return masked.softmax();
  return where(ones([queries, keys], { dtype: "bool" }).tril(keys - queries), masked, -Infinity).softmax();
}
