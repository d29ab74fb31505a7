import {
  arange,
  attention,
  binaryCrossEntropyWithLogits,
  concat,
  conv1d,
  crossEntropy,
  customGradient,
  type ErrorCode,
  einsum,
  full,
  GgmlError,
  grad,
  irfft,
  layerNorm,
  rfft,
  rmsNorm,
  rope,
  stack,
  stft,
  stopGradient,
  type Tensor,
  tensor,
  where,
  zeros,
} from "ggml-ts";
import { describe, expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";

const f32 = (...shape: number[]): Tensor => zeros(shape);
const i32 = (...shape: number[]): Tensor => zeros(shape, { dtype: "i32" });
/** What only JavaScript would let through. */
const untyped = (value: unknown): never => value as never;
const [x, heads, signal] = [f32(2, 3), f32(4, 5, 8), f32(2, 4, 9)];

/** The op that the message starts with, a call, and what else the message says. */
type Mistake = [op: string, call: () => unknown, ...mentions: string[]];

const MISTAKES: Partial<Record<ErrorCode, Mistake[]>> = {
  SHAPE: [
    ["einsum", () => einsum("ijk", x), '"ijk" needs rank 3', "operand 0", "[2, 3]"],
    ["einsum", () => einsum("ij...k", x), "rank 3 or more"],
    ["einsum", () => einsum("ij,jk", x, x), '"j" has size 3 in operand 0', "2 in operand 1"],
    ["einsum", () => einsum("...,...", x, f32(4)), 'axis -1 of "..."', "[4]"],
    ["einsum", () => einsum("ii", f32(1, 3)), '"i" is repeated', "[1, 3]"],
    ["indexSelect", () => x.indexSelect(0, i32(2, 2)), "vector", "[2, 2]"],
    ["narrow", () => x.narrow(0, i32(2), 1), "one element", "[2]"],
    ["narrowScatter", () => x.narrowScatter(f32(3, 2), 1, i32()), "[3, 2]", "[2, 2]"],
    ["scatter", () => x.scatter(1, i32(3, 1), 0), "[3, 1]", "[2, 3]", "axis 1"],
    ["scatterAdd", () => x.scatterAdd(1, i32(2, 4), x), "[2, 4]", "values of shape [2, 3]"],
    ["rfft", () => rfft(f32(2, 0)), "empty", "[2, 0]"],
    ["irfft", () => irfft(x), "[..., bins, 2]", "[2, 3]"],
    ["irfft", () => irfft(f32(1, 2)), "at least 2 bins"],
    ["stft", () => stft(x, 4, { center: false }), "shorter than one frame", "[2, 3]"],
    ["stft", () => stft(f32(9), 4, { window: f32(3) }), "winLength", "[4]", "[3]"],
    ["crossEntropy", () => crossEntropy(x, i32(2), { weight: f32(2) }), "each class", "[3]", "[2]"],
    ["binaryCrossEntropyWithLogits", () => binaryCrossEntropyWithLogits(x, f32(3)), "same shape", "[3]"],
    ["binaryCrossEntropyWithLogits", () => binaryCrossEntropyWithLogits(x, x, { posWeight: f32(2) }), "posWeight"],
    ["argmax", () => f32(2, 0).argmax(1), "empty axis", "[2, 0]"],
    ["argmax", () => f32(2 ** 31 + 1).argmax(0), "too long for i32", "[2147483649]"],
    ["cumsum", () => x.cumsum(2), "axis 2", "[2, 3]"],
    ["topk", () => x.topk(4), "k is 4", "[2, 3]"],
    ["repeat", () => x.repeat([2]), "[2, 3]", "[2]"],
    ["pad", () => x.pad([3, 0], { mode: "reflect" }), "shorter", "[2, 3]"],
    ["pad", () => x.pad([-2, -2]), "crops more", "3"],
    ["pad", () => f32(2, 0).pad([1, 0], { mode: "circular" }), "empty", "[2, 0]"],
    ["tril", () => f32(3).tril(), "2 axes", "[3]"],
    ["diag", () => heads.diag(), "[4, 5, 8]"],
    ["sliceScatter", () => x.sliceScatter(f32(3), 1, 0, 2), "[3]", "[2, 2]"],
    ["asStridedScatter", () => x.asStridedScatter(f32(2), [2, 2], [1, 1]), "overlap"],
    ["add", () => x.add(f32(2)), "[2, 3]", "[2]", "broadcast"],
    ["gt", () => x.gt(f32(3, 2)), "[2, 3]", "[3, 2]"],
    ["clamp", () => x.clamp({ min: f32(4) }), "[2, 3]", "[4]"],
    ["where", () => where(x.gt(0), f32(4), 0), "[2, 3]", "[4]"],
    ["sum", () => x.sum(2), "axis 2", "[2, 3]", "-2 to 1"],
    ["mean", () => x.mean([1, -1]), "[1, -1]", "twice"],
    ["max", () => f32(2, 0).max(1), "[2, 0]", "empty"],
    ["var", () => x.var(0.5), "axis 0.5"],
    ["softmax", () => x.softmax(-3), "axis -3", "[2, 3]"],
    ["logSoftmax", () => f32().logSoftmax(), "no axes"],
    ["reshape", () => x.reshape([4, -1]), "[2, 3]", "[4, -1]"],
    ["reshape", () => x.reshape([-1, -1]), "-1"],
    ["reshape", () => x.reshape([0, -1]), "[0, -1]"],
    ["reshape", () => x.reshape(untyped(6)), "array"],
    ["flatten", () => x.flatten(1, 0), "[2, 3]"],
    ["squeeze", () => x.squeeze(0), "axis 0", "[2, 3]"],
    ["unsqueeze", () => x.unsqueeze(3), "axis 3", "-3 to 2"],
    ["unsqueeze", () => f32(1, 1, 1, 1, 1, 1, 1, 1).unsqueeze(0), "at most 8"],
    ["permute", () => x.permute([0]), "[2, 3]", "[0]"],
    ["permute", () => x.permute([0, 0]), "twice"],
    ["transpose", () => f32(3).transpose(), "[3]"],
    ["expand", () => x.expand([4, 3]), "[2, 3]", "[4, 3]"],
    ["flip", () => x.flip(2), "axis 2"],
    ["split", () => x.split([1, 1], 1), "[1,1]", "[2, 3]"],
    ["asStrided", () => x.asStrided([2, 3], [3, 1], 1), "1 to 6", "only 6"],
    ["asStrided", () => x.asStrided([2], [-1]), "-1 to 0"],
    ["asStrided", () => x.asStrided([2, 3], [1]), "[2, 3]", "strides"],
    ["to", () => x.to("q8_0"), "32", "[2, 3]"],
    ["concat", () => concat([x, f32(2, 4)]), "[2, 3]", "[2, 4]", "axis 0"],
    ["stack", () => stack([x, f32(3)]), "[2, 3]", "[3]"],
    ["matmul", () => x.matmul(f32(4, 3)), "[2, 3]", "[4, 3]", "linear"],
    ["matmul", () => f32(2, 1, 3).matmul(f32(4, 3, 1)), "[2, 1, 3]", "[4, 3, 1]", "batch"],
    ["matmul", () => x.matmul(f32()), "[]"],
    ["linear", () => x.linear(f32(3, 4)), "[2, 3]", "[3, 4]", "matmul"],
    ["linear", () => x.linear(f32(4, 3), f32(3)), "[4]", "[3]"],
    ["getRows", () => f32(3).getRows(i32(1)), "[3]"],
    ["getRows", () => heads.getRows(i32(3, 2)), "[4, 5, 8]", "[3, 2]"],
    ["withRows", () => x.withRows(i32(1), f32(1, 4)), "[1, 3]", "[1, 4]"],
    ["withRowsAdded", () => x.withRowsAdded(i32(2), f32(3, 3)), "[2, 3]", "[3, 3]"],
    ["gather", () => x.gather(1, i32(3, 1)), "[2, 3]", "[3, 1]"],
    ["rmsNorm", () => rmsNorm(x, { weight: f32(2) }), "weight", "[2]", "[2, 3]"],
    ["layerNorm", () => layerNorm(x, { bias: f32(4, 2, 3) }), "bias", "[4, 2, 3]"],
    ["rope", () => rope(x, i32(2)), "even", "[2, 3]"],
    ["rope", () => rope(heads, i32(5), { dimensions: 10 }), "10", "[4, 5, 8]"],
    ["rope", () => rope(heads, i32(4)), "[4]", "[4, 5]", "unsqueeze"],
    ["rope", () => rope(heads, i32(5), { frequencyFactors: f32(8) }), "[4]", "[8]"],
    ["attention", () => attention(x, x, x), "3 axes", "[2, 3]"],
    ["attention", () => attention(heads, f32(4, 5, 7), heads), "[4, 5, 8]", "[4, 5, 7]"],
    ["attention", () => attention(heads, heads, f32(4, 6, 8)), "[4, 6, 8]", "positions"],
    ["attention", () => attention(heads, f32(3, 5, 8), f32(3, 5, 8)), "[3, 5, 8]", "multiple"],
    ["attention", () => attention(heads, heads, heads, { mask: f32(5, 4) }), "[4, 5, 5]", "[5, 4]"],
    ["attention", () => attention(heads, heads, heads, { length: i32(2) }), "length", "[2]"],
    ["conv1d", () => conv1d(signal, f32(6, 3, 2)), "[2, 4, 9]", "[6, 3, 2]", "channels"],
    ["conv1d", () => conv1d(signal, f32(6, 4, 10)), "kernel of 10"],
    ["conv1d", () => conv1d(signal, f32(5, 2, 2), { groups: 2 }), "2 groups"],
    ["conv1d", () => conv1d(signal, f32(6, 4, 2), { bias: f32(4) }), "[6]", "[4]"],
    [
      "conv1d",
      () => conv1d(f32(297_328, 1, 1), f32(512, 1, 10)),
      "[297328, 1, 1]",
      "[512, 1, 10]",
      "input's axes look reversed",
    ],
    ["conv1d", () => conv1d(f32(1, 1, 403), f32(10, 1, 512)), "weight's axes look reversed", "[512, 1, 10]"],
    ["crossEntropy", () => crossEntropy(x, i32(3)), "[2, 3]", "[2]", "[3]"],
    ["crossEntropy", () => crossEntropy(x, f32(2)), "Int32Array"],
    ["grad", () => grad(x, x), "[2, 3]", "sum"],
    ["zeros", () => zeros([2, -1]), "-1"],
    ["tensor", () => tensor([[1, 2], [3]]), "ragged"],
    ["tensor", () => tensor({ data: [1, 2], shape: [3] }), "2 values", "[3]"],
  ],
  DTYPE: [
    ["where", () => where(x, x, x), "bool", "f32"],
    ["matmul", () => i32(2, 2).matmul(x), "i32"],
    ["getRows", () => x.getRows(f32(1)), "integers", "f32"],
    ["gather", () => x.gather(0, x), "integers"],
    ["attention", () => attention(heads, i32(4, 5, 8), heads), "keys", "i32"],
    ["attention", () => attention(heads, heads, heads, { length: f32() }), "length", "f32"],
    ["attention", () => attention(heads, heads, heads, { mask: i32(5, 5) }), "mask", "i32"],
    ["conv1d", () => conv1d(i32(2, 4, 9), f32(6, 4, 2)), "input", "i32"],
    ["crossEntropy", () => crossEntropy(i32(2, 3), i32(2)), "logits", "i32"],
    ["grad", () => grad(i32(), x), "loss", "i32"],
    ["grad", () => grad(x.sum(), { ids: i32(2) }), '"ids"', "i32"],
    ["tensor", () => tensor([1.5], { dtype: "i32" }), "1.5", "i32"],
    ["to", () => x.to(untyped("float32")), "float32"],
    ["zeros", () => zeros([1], untyped({ dtype: "int" })), "int"],
    ["full", () => full([1], 1.5, { dtype: "i32" }), "1.5", "i32"],
    ["full", () => full([1], 300, { dtype: "i8" }), "300", "i8"],
  ],
  ARGUMENT: [
    ["einsum", () => einsum("i1", x), '"1" in "i1" is no subscript'],
    ["einsum", () => einsum("..i", x), '"." in "..i"'],
    ["einsum", () => einsum("ij-i", x), '"-" in "ij-i"'],
    ["einsum", () => einsum("...i...", x), "more than one ellipsis"],
    ["einsum", () => einsum("ij->i->", x), 'more than one "->"'],
    ["einsum", () => einsum("ij,jk", x), 'is 2 in "ij,jk", but 1'],
    ["einsum", () => einsum("ij->ii", x), '"i" twice'],
    ["einsum", () => einsum("ij->k", x), '"k", which no operand has'],
    ["einsum", () => einsum(untyped(x), x), "must be a string"],
    ["narrow", () => x.narrow(1, i32(), 4), "length", "from 0 to 3"],
    ["norm", () => x.norm(untyped("fro")), "p must be a number"],
    ["rfft", () => rfft(x, { n: 0 }), "n must be"],
    ["rfft", () => rfft(x, { n: 2 ** 31 }), "from 1 to 33554432"],
    ["rfft", () => rfft(x, { norm: untyped("none") }), "backward, forward, ortho"],
    ["stft", () => stft(f32(9), 4, { padMode: untyped("wrap") }), "padMode must be", "wrap"],
    ["stft", () => stft(f32(9), 4, { winLength: 5 }), "winLength", "from 1 to 4"],
    ["crossEntropy", () => crossEntropy(x, i32(2), { labelSmoothing: 2 }), "from 0 to 1"],
    ["crossEntropy", () => crossEntropy(x, x, { ignoreIndex: 0 }), "class indices"],
    ["pad", () => x.pad([1]), "two amounts", "[1]"],
    ["pad", () => x.pad([1, 1], { mode: untyped("wrap") }), "circular", "wrap"],
    ["pad", () => x.pad([1, 1], { mode: "reflect", value: 1 }), "only for constant"],
    ["roll", () => x.roll([1, 1], 0), "2 shifts", "1 axes"],
    ["oneHot", () => i32(2).oneHot(0), "classes", "0"],
    ["mul", () => x.mul(untyped([1, 2, 3])), "tensor()"],
    ["mul", () => x.mul(untyped("2")), "a string"],
    ["matmul", () => x.matmul(untyped(Promise.resolve(x))), "await"],
    ["stopGradient", () => stopGradient(untyped(undefined)), "undefined"],
    ["sum", () => x.sum(0, untyped({ keepdim: true })), '"keepdim"', "keepDims"],
    ["sum", () => x.sum(0, untyped(true)), "object"],
    ["var", () => x.var(0, { correction: Number.NaN }), "correction"],
    ["clamp", () => x.clamp(untyped(0)), "min, max"],
    ["gelu", () => x.gelu(untyped({ approximate: "fast" })), "fast", "tanh"],
    ["named", () => x.named(untyped(1)), "string"],
    ["slice", () => x.slice(0, 0, 2, -1), "step", "-1"],
    ["slice", () => x.slice(0, 0.5), "start", "0.5"],
    ["split", () => x.split(0), "at least 1"],
    ["concat", () => concat([]), "at least one"],
    ["stack", () => stack(untyped(x)), "array"],
    ["rmsNorm", () => rmsNorm(x, untyped(f32(3))), "weight, bias, eps"],
    ["layerNorm", () => layerNorm(x, untyped({ eps: "1e-5" })), "eps"],
    ["rope", () => rope(heads, i32(5), { base: 0 }), "base", "0"],
    ["attention", () => attention(heads, heads, heads, untyped({ isCausal: true })), '"isCausal"'],
    ["attention", () => attention(heads, heads, heads, { length: -1 }), "length", "-1"],
    ["conv1d", () => conv1d(signal, f32(6, 4, 2), { stride: 0 }), "stride", "0"],
    ["conv1d", () => conv1d(signal, f32(6, 4, 2), { padding: [1, 2] }), "padding", "[1, 2]"],
    ["conv1d", () => conv1d(signal, f32(6, 4, 2), { padding: "same", stride: 2 }), "same", "stride"],
    ["crossEntropy", () => crossEntropy(x, i32(2), untyped({ reduction: "avg" })), "avg", "mean"],
    ["grad", () => grad(x.sum(), undefined), "parameters"],
    ["grad", () => grad(x.sum(), { layers: [1] }), '"layers[0]"'],
    ["arange", () => arange(5, { step: 0 }), "steps of 0"],
    ["arange", () => arange(-5, { step: 0 }), "steps of 0"],
  ],
  INDEX: [
    ["narrow", () => x.narrow(1, -1, 2), "length 2 from -1", "[2, 3]"],
    ["select", () => x.select(1, 3), "index 3", "[2, 3]"],
  ],
  GRADIENT: [
    [
      "gradient of customGradient",
      () =>
        grad(
          customGradient(
            (a: Tensor) => a,
            () => [],
          )(x).sum(),
          x,
        ),
      "array of 1",
    ],
    [
      "gradient of customGradient",
      () =>
        grad(
          customGradient(
            (a: Tensor) => a,
            () => [f32(3)],
          )(x).sum(),
          x,
        ),
      "[3]",
      "[2, 3]",
    ],
    [
      "gradient of customGradient",
      () =>
        grad(
          customGradient(
            (a: Tensor) => a.mul(x),
            (g) => [g],
          )(f32(2, 3)).sum(),
          x,
        ),
      "captured",
    ],
  ],
};

async function expectError(code: string, [op, call, ...mentions]: Mistake): Promise<void> {
  const error = await (async () => call())().then(
    () => undefined,
    (thrown) => thrown,
  );
  expect(error).toBeInstanceOf(GgmlError);
  expect(error.message).toMatch(new RegExp(`^${op}: `));
  for (const mention of mentions) expect(error.message).toContain(mention);
  expect(error.code).toBe(code);
}

const titled = (mistakes: Mistake[]) =>
  mistakes.map((each) => [`${each[0]}: ${each.slice(2).join(" ")}`, each] as const);

describe.each(Object.entries(MISTAKES))("while building, %s", (code, mistakes) => {
  test.each(titled(mistakes))("%s", (_, mistake) => expectError(code, mistake));
});

await describeEachDevice((device) => {
  const at = (...data: number[]): Tensor => tensor(Int32Array.from(data));
  /** A list that is long enough for a kernel to check it by vectors. */
  const zerosBut = (position: number, index: number): Tensor => tensor(new Int32Array(37).with(position, index));
  const picked = (indices: Tensor): Tensor => x.getRows(indices).sum();
  const outOfRange: Mistake[] = [
    ["getRows", () => x.getRows(at(0, 2)), "index 2", "size 2"],
    ["getRows", () => x.getRows(at(-1)), "index -1"],
    ["getRows", () => x.getRows(tensor([2 ** 32], { dtype: "i64" })), "out of range"],
    ["getRows", () => zeros([2, 32], { dtype: "q4_0" }).getRows(at(2 ** 31 - 1)), "index 2147483647"],
    ["getRows", () => f32(0, 3).getRows(at(0)), "index 0", "size 0"],
    ["gradient of getRows", () => grad(picked(at(5)), x), "index 5"],
    ["getRows", () => x.getRows(tensor([0, 1 - 2 ** 32], { dtype: "i64" })), "index -2147483648"],
    ["getRows", () => x.getRows(tensor([2 ** 31], { dtype: "i64" })), "index 2147483647"],
    ["getRows", () => x.getRows(tensor([-1], { dtype: "i64" })), "index -1"],
    ["oneHot", () => at(0, 4).oneHot(4), "index 4", "size 4"],
    ["withRows", () => x.withRows(at(2), f32(3)), "index 2"],
    ["withRowsAdded", () => x.withRowsAdded(at(-2), f32(3)), "index -2"],
    ["gather", () => x.gather(1, at(0, 3).unsqueeze(1)), "index 3", "size 3"],
    ["crossEntropy", () => crossEntropy(x, at(1, 3)), "index 3", "size 3"],
    ["gradient of crossEntropy", () => grad(crossEntropy(x, at(1, -1)), x), "index -1", "size 3"],
    ["indexSelect", () => x.indexSelect(1, at(0, 3)), "index 3", "size 3"],
    ["indexSelect", () => x.indexSelect(1, zerosBut(0, -1)), "index -1"],
    ["scatter", () => f32(3).scatter(0, zerosBut(20, 3), 1), "index 3", "size 3"],
    ["scatterAdd", () => f32(3).scatterAdd(0, zerosBut(36, 7), 1), "index 7", "size 3"],
    ["scatter", () => f32(0).scatter(0, at(0), 1), "out of range", "[0]"],
    ["scatterAdd", () => f32(2, 0).scatterAdd(1, i32(2, 1), 1), "out of range", "[2, 0]"],
    ["narrow", () => x.narrow(1, at(2), 2), "index 3", "size 3"],
    ["narrow", () => x.narrow(1, at(-4), 1), "index -4", "size 3"],
    ["narrow", () => f32(100).narrow(0, at(31), 70), "index 100", "size 100"],
    ["narrow", () => f32(100).narrow(0, at(2 ** 31 - 1), 70), "out of range"],
    ["narrowScatter", () => x.narrowScatter(f32(2, 2), 1, at(-1)), "index 3", "size 3"],
    ["attention", () => attention(heads, heads, heads, { length: at(6) }), "length 6", "0 to 5"],
    ["attention", () => attention(heads, heads, heads, { length: at(-1) }), "length -1"],
    ["attention", () => attention(heads, heads, heads, { length: 7 }), "length 7"],
    ["attention", () => attention(heads.to("f64"), heads, heads, { length: at(6) }), "length 6", "0 to 5"],
    ["gradient of attention", () => grad(attention(heads, heads, heads, { length: 6 }).sum(), heads), "0 to 5"],
  ];

  test.each(titled(outOfRange))("while running, %s", async (_, [op, build, ...mentions]) => {
    await expectError("INDEX", [op, () => device.evaluate(build()), ...mentions]);
    expect((await device.evaluate(picked(at(1)).add(1))).item()).toBe(1);
  });
});
