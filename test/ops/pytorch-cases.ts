// Our side of each case in test/oracles/ops.py, under the same name.
import {
  type AttentionOptions,
  arange,
  attention,
  type ConvolutionOptions,
  concat,
  conv1d,
  crossEntropy,
  customGradient,
  full,
  grad,
  layerNorm,
  ones,
  type RopeOptions,
  rmsNorm,
  rope,
  stack,
  stopGradient,
  type Tensor,
  tensor,
  where,
  zeros,
} from "ggml-ts";
import { weightedSum } from "./pytorch-fixture.js";

type Case = (...inputs: Tensor[]) => Tensor;

function overAxes(name: "sum" | "mean" | "max" | "min" | "logsumexp"): Record<string, Case> {
  return {
    [`${name} -1`]: (x) => x[name](-1),
    [`${name} 0`]: (x) => x[name](0),
    [`${name} 1 kept`]: (x) => x[name](1, { keepDims: true }),
    [`${name} 0 and 2`]: (x) => x[name]([0, 2]),
  };
}

const convolving =
  (options: ConvolutionOptions): Case =>
  (x, weight, bias) =>
    conv1d(x, weight, { ...options, bias });
const rotating =
  (options: RopeOptions): Case =>
  (x, positions, frequencyFactors) =>
    rope(x, positions, { ...options, frequencyFactors });
const attending =
  (options: AttentionOptions): Case =>
  (q, k, v, mask) =>
    attention(q, k, v, { ...options, mask });
const gradientOf =
  (forward: Case): Case =>
  (x, ...rest) =>
    grad(weightedSum(forward(x, ...rest)), x);

/** A case that is named for a Tensor method, and is not listed here, calls that method with its other inputs. */
export const CASES: Record<string, Case> = {
  "gelu tanh": (x) => x.gelu({ approximate: "tanh" }),
  "add number": (x) => x.add(1.5),
  "sub whole number": (x) => x.sub(3),
  "mul number": (x) => x.mul(-0.1),
  "div number": (x) => x.div(3),
  "pow 2": (x) => x.pow(2),
  "pow 3": (x) => x.pow(3),
  "pow -0.5": (x) => x.pow(-0.5),
  "maximum number": (x) => x.maximum(0),
  "gt number": (x) => x.gt(0.5),
  "eq number": (x) => x.eq(0.1),
  clamp: (x) => x.clamp({ min: -1, max: 0.5 }),
  "clamp min": (x) => x.clamp({ min: 0 }),
  "clamp tensors": (x, low, high) => x.clamp({ min: low.neg(), max: high }),
  where,
  "where number": (condition, x) => where(condition, x, -2),
  "where numbers": (condition) => where(condition, 1, -Infinity),
  "to f32": (x) => x.to("f32"),
  "to f16": (x) => x.to("f16"),
  "to bf16": (x) => x.to("bf16"),
  "to i32": (x) => x.to("i32"),
  "to bool": (x) => x.to("bool"),

  ...overAxes("sum"),
  ...overAxes("mean"),
  ...overAxes("max"),
  ...overAxes("min"),
  ...overAxes("logsumexp"),
  "var 1 kept, uncorrected": (x) => x.var(1, { correction: 0, keepDims: true }),
  "softmax 1": (x) => x.softmax(1),
  "logSoftmax 1": (x) => x.logSoftmax(1),

  reshape: (x) => x.reshape([4, -1]),
  "flatten 1 to 2": (x) => x.flatten(1, 2),
  "squeeze -2": (x) => x.squeeze(-2),
  unsqueeze: (x) => x.unsqueeze(1).unsqueeze(-1),
  permute: (x) => x.permute([2, 0, 1]),
  "transpose 0 and 2": (x) => x.transpose(0, 2),
  expand: (x) => x.expand([2, 3, 4]),
  slice: (x) => x.slice(1, 1, -1, 2),
  "slice past the end": (x) => x.slice(-1, -3, 99),
  select: (x) => x.select(1, -2),
  flip: (x) => x.flip([0, -1]),
  split: (x) => concat(x.split(3, -1).reverse(), -1),
  "split sizes": (x) => concat(x.split([1, 0, 3]).reverse()),
  asStrided: (x) => x.asStrided([2, 3], [1, 7], 2),
  "asStrided overlapping": (x) => x.asStrided([4, 3, 2], [2, 1, 3], 1),
  "asStrided repeating": (x) => x.asStrided([3, 4], [0, 2]),
  contiguous: (x) => x.transpose().contiguous(),
  named: (x) => x.named("x").exp(),
  concat: (...parts) => concat(parts),
  "concat -2": (...parts) => concat(parts, -2),
  "concat itself": (x) => concat([x, x.exp(), x], 1),
  stack: (...parts) => stack(parts),
  "stack -1": (...parts) => stack(parts, -1),
  tensor: () =>
    tensor([
      [1, 2.5],
      [-3, 4],
    ]),
  zeros: () => zeros([2, 3]),
  ones: () => ones([2, 3], { dtype: "i32" }),
  full: () => full([2, 3], 0.1, { dtype: "f16" }),
  arange: () => arange(5),
  "arange down": () => arange(-1, { start: 2, step: -0.75 }),

  "matmul by its transpose": (x) => x.matmul(x.transpose()),
  "matmul transposed": (a, b) => a.matmul(b.transpose()),
  conv1d: convolving({}),
  "conv1d strided": convolving({ stride: 3, padding: 2 }),
  "conv1d dilated": convolving({ stride: 2, padding: 1, dilation: 3 }),
  "conv1d grouped": convolving({ groups: 2 }),
  "conv1d same": convolving({ padding: "same" }),
  gather: (x, indices) => x.gather(1, indices),
  "gather 0": (x, indices) => x.gather(0, indices),

  rmsNorm: (x, weight) => rmsNorm(x, { weight }),
  layerNorm: (x, weight, bias) => layerNorm(x, { weight, bias }),
  "rmsNorm eps": (x) => rmsNorm(x, { eps: 0.5 }),
  "layerNorm eps": (x) => layerNorm(x, { eps: 0.5 }),
  rope: rotating({}),
  "rope interleaved": rotating({ base: 500, interleaved: true }),
  "rope partial": rotating({ dimensions: 4 }),
  "rope partial, interleaved": rotating({ dimensions: 4, interleaved: true }),
  attention: attending({}),
  "attention scaled": attending({ scale: 2 }),
  "attention causal": attending({ causal: true }),
  "attention of 3 keys": attending({ length: 3 }),
  "attention with lengths": (q, k, v, length) => attention(q, k, v, { length }),
  "attention with lengths, causal": (q, k, v, length) => attention(q, k, v, { length, causal: true }),
  crossEntropy: (logits, target) => crossEntropy(logits, target),
  "crossEntropy sum": (logits, target) => crossEntropy(logits, target, { reduction: "sum" }),
  "crossEntropy none": (logits, target) => crossEntropy(logits, target, { reduction: "none" }),

  "grad of arithmetic": gradientOf((a, b) => a.pow(3).mul(b).div(a.mul(a).add(1))),
  "grad of activations": gradientOf((x) =>
    x
      .tanh()
      .add(x.sigmoid())
      .add(x.silu())
      .add(x.gelu())
      .add(x.gelu({ approximate: "tanh" })),
  ),
  "grad of a product": gradientOf((a, b) => a.matmul(b).sin()),
  "grad of softmax": gradientOf((x) => x.softmax().add(x.logSoftmax(1)).add(x.logsumexp(0))),
  "grad of layerNorm": gradientOf((x, weight) => layerNorm(x, { weight })),
  "grad of rmsNorm": gradientOf((x, weight) => rmsNorm(x, { weight })),
  "grad of rope": gradientOf((x, positions) => rope(x, positions).square()),
  "grad of conv1d": gradientOf((x, weight) => conv1d(x, weight, { padding: 1 }).square()),
  "grad of crossEntropy": gradientOf((logits, target) => crossEntropy(logits, target)),
  stopGradient: (a, b) => a.mul(stopGradient(a.mul(b))),
  customGradient: customGradient(
    (a: Tensor, b: Tensor) => a.mul(b).round(),
    (g, [a, b]) => [g.mul(b), g.mul(a)],
  ),
};

export function caseNamed(name: string): Case {
  return CASES[name] ?? ((x, ...rest) => Reflect.get(x, name).apply(x, rest));
}
