import * as core from "ggml-ts";
import { ones, openDevice, type Tensor, type Variable } from "ggml-ts";
import * as train from "ggml-ts/train";
import { type Initializer, init, layers, stateDict } from "ggml-ts/train";
import { afterAll, expect, test } from "vitest";

const device = await openDevice();
afterAll(() => device.dispose());
const nn = layers(device);
const valuesOf = async (x: Tensor | undefined) => (x ? [...(await device.evaluate(x)).data] : []);

/** For thousands of values. A bound says that they are uniform, and its absence that they are normal. */
async function expectSpread(
  variable: Tensor | undefined,
  spread: { mean?: number; deviation?: number; bound?: number },
) {
  const values = await valuesOf(variable);
  const { mean = 0, bound, deviation = (bound as number) / Math.sqrt(3) } = spread;
  const scores = values.map((value) => (value - mean) / deviation);
  const moment = (power: number) => scores.reduce((sum, z) => sum + z ** power, 0) / scores.length;
  const error = 4 / Math.sqrt(values.length);
  expect(Math.abs(moment(1))).toBeLessThan(error);
  expect(Math.abs(moment(2) - 1)).toBeLessThan(Math.SQRT2 * error);
  const widest = Math.max(...scores.map(Math.abs));
  if (bound === undefined) expect(widest).toBeGreaterThan(3);
  else expect(widest / Math.sqrt(3)).toBeCloseTo(1, 2);
}

// The formulas of torch.nn.init, for a fan-in of 40 x 6 and a fan-out of 100 x 6.
test.each<[string, Initializer, Parameters<typeof expectSpread>[1]]>([
  ["uniform", init.uniform(1, 5), { mean: 3, bound: 2 }],
  ["normal", init.normal(-1, 0.02), { mean: -1, deviation: 0.02 }],
  ["kaimingUniform", init.kaimingUniform(), { bound: Math.sqrt(6 / 240) }],
  ["kaimingNormal", init.kaimingNormal({ mode: "fanOut", gain: 3 }), { deviation: 3 / Math.sqrt(600) }],
  ["xavierUniform", init.xavierUniform({ gain: 2 }), { bound: 2 * Math.sqrt(6 / 840) }],
  ["xavierNormal", init.xavierNormal(), { deviation: Math.sqrt(2 / 840) }],
])("init.%s", (_, initializer, spread) => expectSpread(layers(device).parameter([100, 40, 2, 3], initializer), spread));

test("layers start as PyTorch's do", async () => {
  const { linear, conv, embedding, layerNorm, rmsNorm } = nn.sequential({
    linear: nn.linear(4, 5000),
    conv: nn.conv2d(6, 4000, [2, 3], { groups: 2 }),
    embedding: nn.embedding(100, 100),
    layerNorm: nn.layerNorm(2),
    rmsNorm: nn.rmsNorm(2),
  }).parameters;
  for (const variable of [linear.weight, linear.bias]) await expectSpread(variable, { bound: 1 / 2 });
  for (const variable of [conv.weight, conv.bias]) await expectSpread(variable, { bound: 1 / Math.sqrt(18) });
  await expectSpread(embedding.weight, { deviation: 1 });
  expect((await Promise.all([layerNorm.weight, layerNorm.bias, rmsNorm.weight].map(valuesOf))).flat()).toEqual([
    1, 1, 0, 0, 1, 1,
  ]);
});

test("so do transposed convolutions, attention, and the norms over channels", async () => {
  const transposed = nn.convTranspose2d(2, 4000, [2, 3], { groups: 2 }).parameters;
  for (const each of [transposed.weight, transposed.bias]) await expectSpread(each, { bound: 1 / Math.sqrt(12_000) });
  const joined = nn.multiheadAttention(64, 4).parameters;
  await expectSpread(joined.in_proj_weight, { bound: Math.sqrt(6 / 256) });
  await expectSpread(joined.out_proj.weight, { bound: 1 / 8 });
  await expectSpread(nn.multiheadAttention(64, 4, { vdim: 86 }).parameters.v_proj_weight, { bound: 1 / 5 });
  for (const bias of [joined.in_proj_bias, joined.out_proj.bias])
    expect(new Set(await valuesOf(bias))).toEqual(new Set([0]));
  const norms = [...stateDict(nn.sequential([nn.groupNorm(1, 1), nn.batchNorm(1)]))];
  expect((await Promise.all(norms.map(([, each]) => valuesOf(each)))).flat()).toEqual([1, 0, 1, 0, 0, 1, 0]);
});

test.each(["lstm", "gru"] as const)("every parameter of %s starts within 1 / sqrt(size)", async (kind) => {
  const { weight_ih_l0, bias_ih_l0, bias_hh_l0, weight_hh_l0 } = nn[kind](2, 400).parameters;
  for (const each of [weight_ih_l0, bias_ih_l0, bias_hh_l0]) await expectSpread(each, { bound: 1 / 20 });
  await expectSpread(weight_hh_l0.slice(0, 0, 10), { bound: 1 / 20 });
});

test("a recurrent layer ignores what its padding holds, and refuses a length out of range", async () => {
  const lstm = nn.lstm(1, 2, { bidirectional: true });
  const program = device.compile(({ x, lengths }) =>
    core.grad(lstm.forward(x.reshape([1, -1, 1]), { lengths }).sum(), lstm.parameters.weight_ih_l0_reverse),
  );
  const run = async (length: number, ...x: number[]) =>
    (await program.run({ x: Float32Array.from(x), lengths: Int32Array.of(length) })).data;
  expect(await run(2, 1, 2, Number.NaN)).toEqual(await run(2, 1, 2, 0));
  for (const length of [-1, 4]) await expect(run(length, 1, 2, 3)).rejects.toMatchObject({ code: "INDEX" });
});

test("attention's dropout drops whole weights, and scales the others", async () => {
  const layer = nn.multiheadAttention(1, 1, { dropout: 0.5, bias: false });
  await layer.parameters.in_proj_weight?.write(Float32Array.of(0, 0, 1));
  await layer.parameters.out_proj.weight.write(Float32Array.of(1));
  // Each of the two keys has a weight of a half.
  const keys = core.tensor([[1], [10]]);
  const { data } = await device.compile(() => layer.forward(ones([99, 1]), { keys, training: true })).run();
  expect(new Set(data)).toEqual(new Set([0, 1, 10, 11]));
});

test("options reach the layers", async () => {
  const linear = nn.linear(3, 2, { init: init.constant(2), bias: init.constant(-3) });
  const norm = nn.rmsNorm(2, { eps: 16 });
  const { data } = await device.evaluate(nn.sequential([linear, norm]).forward(ones([3])));
  for (const value of data) expect(value).toBeCloseTo(3 / 5, 6);
  expect(Object.keys(nn.layerNorm(2, { bias: false }).parameters)).toEqual(["weight"]);
});

test("a seed decides weights and masks, and no two layers share either", async () => {
  const made = async (seed: number) => {
    const nn = layers(device, { seed });
    const weights = [nn.linear(3, 3), nn.linear(3, 3)].map(({ parameters }) => valuesOf(parameters.weight));
    const dropouts = [nn.dropout(), nn.dropout()];
    const masks = await device
      .compile(() => dropouts.map((each) => each.forward(ones([64]), { training: true })))
      .run();
    return [...(await Promise.all(weights)), ...masks.map(({ data }) => data)].map(String);
  };
  expect(await made(1)).toEqual(await made(1));
  expect(new Set([...(await made(1)), ...(await made(2)), ...(await made(2 ** 32 + 1))]).size).toBe(12);
});

test("dropout acts only while training, at any depth, and its state is the network's", async () => {
  const inner = nn.dropout(0.5);
  const network = nn.sequential({ block: nn.sequential([(x, { training }) => x.mul(training ? 3 : 5), inner]) });
  expect(network.state).toEqual({ block: [undefined, inner.state] });
  const run = async (training: boolean) =>
    new Set((await device.compile(() => network.forward(ones([99]), { training })).run()).data);
  const before = await valuesOf(inner.state as Variable);
  expect(await run(false)).toEqual(new Set([5]));
  expect(await valuesOf(inner.state as Variable)).toEqual(before);
  expect(await run(true)).toEqual(new Set([0, 6]));
  expect(await valuesOf(inner.state as Variable)).not.toEqual(before);
});

test("no name is exported by both ggml-ts and ggml-ts/train", () => {
  expect(Object.keys(train).filter((name) => name in core)).toEqual([]);
});

const recur = (options: train.RecurrentForwardOptions<train.LstmState>) =>
  nn.lstm(1, 3).forward(ones([2, 4, 1]), options);
const attend = (options: train.AttentionForwardOptions) =>
  nn.multiheadAttention(2, 1).forward(ones([1, 4, 2]), options);

test.each<[RegExp, () => unknown]>([
  [/layers: needs a device/, () => layers({ seed: 1 } as never)],
  [/linear: inputs must be a whole number of at least 1, not 0/, () => nn.linear(0, 2)],
  [/linear: init must be a function/, () => nn.linear(1, 2, { init: "xavier" as never })],
  [/an initialiser must return a function/, () => nn.linear(1, 2, { init: (() => 1) as never })],
  [/conv2d: 2 groups must divide both 3 inputs and 4 outputs/, () => nn.conv2d(3, 4, 3, { groups: 2 })],
  [/conv2d: the kernel is one size, or 2 in an array/, () => nn.conv2d(1, 1, [3])],
  [/conv1d: there is no option "strides"/, () => nn.conv1d(1, 1, 3, { strides: 2 } as never)],
  [/convTranspose1d: 2 groups must divide/, () => nn.convTranspose1d(2, 3, 1, { groups: 2 })],
  [/groupNorm: 4 groups must divide the 6 channels/, () => nn.groupNorm(4, 6)],
  [/groupNorm: the input must be \[batch, 4, ...\]/, () => nn.groupNorm(2, 4, { affine: false }).forward(ones([1, 6]))],
  [/batchNorm: momentum must be a finite number from 0 to 1/, () => nn.batchNorm(2, { momentum: 9 })],
  [/batchNorm: the input must be \[batch, 2, ...\]/, () => nn.batchNorm(2).forward(ones([2]))],
  [
    /batchNorm: .* more than one value for each channel/,
    () => nn.batchNorm(2).forward(ones([1, 2]), { training: true }),
  ],
  [/multiheadAttention: 3 heads must divide the width, 8/, () => nn.multiheadAttention(8, 3)],
  [/the keys must be \[batch, positions, 3\]/, () => nn.multiheadAttention(2, 1, { kdim: 3 }).forward(ones([1, 4, 2]))],
  [/all need the same batch/, () => attend({ keys: ones([2, 4, 2]) })],
  [/mask must broadcast to .* \[1, 1, 4, 4\]/, () => attend({ mask: ones([4, 3]) })],
  [/mask must be bool or floating-point, not i32/, () => attend({ mask: ones([4, 4], { dtype: "i32" }) })],
  [/keyPaddingMask must be \[1, 4\]/, () => attend({ keyPaddingMask: ones([4, 1]) })],
  [/lstm: numLayers must be a whole number of at least 1/, () => nn.lstm(1, 1, { numLayers: 0 })],
  [/gru: dropout must be a finite number from 0 to 1/, () => nn.gru(1, 1, { dropout: 2 })],
  [/gru: the input must be \[batch, positions, 3\]/, () => nn.gru(3, 1).forward(ones([1, 3, 2]))],
  [/lstm: initial.cell must be a Tensor/, () => recur({ initial: { hidden: ones([1, 2, 3]) } as never })],
  [
    /lstm: initial: options go in an object, { hidden, cell }/,
    () => recur({ initial: [ones([1]), ones([1])] as never }),
  ],
  [/initial.hidden must be .* \[1, 2, 3\]/, () => recur({ initial: { hidden: ones([2, 3]), cell: ones([2, 3]) } })],
  [/lengths must be \[2\], one for each item/, () => recur({ lengths: ones([1]) })],
  [/lengths must be integers, not f32/, () => recur({ lengths: ones([2]) })],
  [/dropout: the probability must be/, () => nn.dropout(20)],
  [/linear: options go in an object/, () => nn.linear(1, 1).forward(ones([1]), true as never)],
  [/sequential: takes its stages in one array/, () => nn.sequential(nn.linear(1, 1) as never)],
  [/sequential: stage 0 must be a layer or a function/, () => nn.sequential(["relu" as never])],
  [/the result of stage 0 must be a Tensor/, () => nn.sequential([(() => {}) as never]).forward(ones([1]))],
  [/init.kaimingNormal: needs a shape \[outputs, inputs/, () => nn.parameter([3], init.kaimingNormal())],
  [/init.uniform: low, 2, is above high, 1/, () => init.uniform(2, 1)],
  [/needs 4000000000000 bytes/, () => nn.linear(1e6, 1e6)],
])("%s", (message, misuse) => {
  expect(misuse).toThrow(expect.objectContaining({ name: "GgmlError", message: expect.stringMatching(message) }));
});
