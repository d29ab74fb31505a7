// The layers of ggml-ts/train, whose parameters and state are leaves of the case.
import { GgmlError, type Tensor } from "ggml-ts";
import type { Layer, Layers } from "ggml-ts/train";
import { DeadEnd, type Sketch } from "../sketch.js";
import { variablesMadeBy } from "../stand-in.js";
import { extent, fresh, indices, type Move, narrower, real, realFrom, short, times, withRank } from "./operands.js";
import { gradient } from "./training.js";

type Maker = Exclude<keyof Layers, "parameter" | "sequential">;

/** The code that makes a layer on new leaves. */
function layerCode(s: Sketch, maker: Maker, args: readonly unknown[]): string {
  const leafFor = ({ dtype, shape, statePath }: ReturnType<typeof variablesMadeBy>[number]): Tensor => {
    if (statePath === undefined) return fresh(s, shape, { dtype });
    const fill = dtype !== "f32" ? ([0, 99] as const) : statePath === "running_var" ? "positive" : undefined;
    return s.leaf(shape, { dtype, kind: "variable", fill });
  };
  try {
    const leaves = variablesMadeBy((nn) => Reflect.apply(nn[maker], nn, args) as Layer).map(leafFor);
    return `layerOn(${s.spellAll([leaves])}, (nn) => nn.${maker}(${s.spellAll(args)}))`;
  } catch (error) {
    throw error instanceof GgmlError ? new DeadEnd() : error;
  }
}

function forward(s: Sketch, maker: Maker, args: readonly unknown[], x: Tensor, options: object = {}): void {
  const training = !s.dice.oneIn(3);
  const y = s.add(`${layerCode(s, maker, args)}.forward(${s.spellAll([x, { training, ...options }])})`);
  if (s.dice.oneIn(2)) gradient(s, y);
}

const unless = ({ dice }: Sketch): false | undefined => (dice.oneIn(4) ? false : undefined);
const size = (s: Sketch): number => Math.max(1, short(s));

const rowLayer: Move = (s, x) => {
  const input = real(s, withRank(s, x, 1));
  const width = input.shape[input.rank - 1];
  const maker = s.dice.pick(["linear", "layerNorm", "rmsNorm", "dropout", "embedding"] as const);
  if (maker === "embedding") return forward(s, maker, [7, width], indices(s, [size(s)], 7));
  const args = {
    linear: [width, extent(s), { bias: unless(s) }],
    layerNorm: [width],
    rmsNorm: [width],
    dropout: [0.25],
  };
  return forward(s, maker, args[maker], input);
};

const channelNorm: Move = (s, x) => {
  const { dice } = s;
  const input = real(s, withRank(s, x, 2));
  const [channels, options] = [input.shape[1], { eps: dice.maybe(() => 0.125), affine: unless(s) }];
  if (dice.oneIn(3)) {
    const groups = dice.pick([1, 2, 3, 4, channels].filter((count) => channels % count === 0));
    return forward(s, "groupNorm", [groups, channels, options], input);
  }
  const tracking = { momentum: dice.pick([undefined, 0.5, 1, null]), trackRunningStats: unless(s) };
  return forward(s, "batchNorm", [channels, { ...options, ...tracking }], input);
};

const convolution: Move = (s, x) => {
  const { dice } = s;
  const [axes, groups, stride] = times(3, () => dice.int(1, 2));
  const [inputs, outputs] = times(2, () => groups * size(s));
  const input = realFrom(s, x, [size(s), inputs, ...times(axes, () => dice.int(3, 9))]);
  const args = [inputs, outputs, times(axes, () => dice.int(1, 3))];
  const options = { groups, stride, bias: unless(s) };
  if (dice.oneIn(3)) {
    const padding = stride === 1 ? "same" : times(axes, () => [dice.int(0, 2), dice.int(0, 2)]);
    return forward(s, axes === 1 ? "conv1d" : "conv2d", [...args, { ...options, padding }], input);
  }
  const padding = { padding: dice.int(0, 1), outputPadding: dice.int(0, stride - 1) };
  return forward(s, axes === 1 ? "convTranspose1d" : "convTranspose2d", [...args, { ...options, ...padding }], input);
};

const multiheadAttention: Move = (s, x) => {
  const { dice } = s;
  const [batch, heads, queries] = [dice.int(1, 2), dice.int(1, 3), extent(s)];
  const [width, batchFirst, isCross] = [heads * dice.pick([1, 3, 8]), unless(s), dice.oneIn(2)];
  const [kdim, vdim] = times(2, () => (isCross ? dice.maybe(() => size(s)) : undefined));
  const keys = isCross ? extent(s) : queries;
  const sequence = (length: number, last = width): Tensor =>
    realFrom(s, x, batchFirst === false ? [length, batch, last] : [batch, length, last]);
  const mask = (shape: number[]): Tensor => fresh(s, shape, { dtype: dice.pick(["bool", "f32"]), fill: "mask" });
  const options = { kdim, vdim, batchFirst, bias: unless(s), dropout: dice.oneIn(3) ? 0.25 : undefined };
  forward(s, "multiheadAttention", [width, heads, options], sequence(queries), {
    ...(isCross && { keys: sequence(keys, kdim), values: sequence(keys, vdim) }),
    causal: dice.maybe(() => true),
    mask: dice.maybe(() => mask(narrower(s, [batch, heads, queries, keys]))),
    keyPaddingMask: dice.maybe(() => mask([batch, keys])),
  });
};

const recurrent: Move = (s, x) => {
  const { dice } = s;
  const [maker, numLayers, directions] = [dice.pick(["lstm", "gru"] as const), dice.int(1, 2), dice.int(1, 2)];
  const [batch, positions, inputs, width] = [size(s), Math.min(4, short(s)), size(s), dice.pick([1, 3, 8, 17])];
  const [batchFirst, dropout] = [unless(s), dice.maybe(() => 0.25)];
  const input = realFrom(s, x, batchFirst === false ? [positions, batch, inputs] : [batch, positions, inputs]);
  const part = (): Tensor => fresh(s, [numLayers * directions, batch, width]);
  const given = {
    training: dice.oneIn(2),
    initial: dice.maybe(() => ({ hidden: part(), cell: maker === "lstm" ? part() : undefined })),
    lengths: dice.maybe(() => indices(s, [batch], positions + 1)),
  };
  const options = { numLayers, bidirectional: directions === 2, batchFirst, dropout, bias: unless(s) };
  const result = s.add(
    `${layerCode(s, maker, [inputs, width, options])}.forwardWithState(${s.spellAll([input, given])})`,
  );
  s.let`${result}.final[${maker === "lstm" ? "cell" : "hidden"}]`;
  const output = s.let`${result}.output`;
  if (dice.oneIn(2)) gradient(s, output);
};

export const MODULES: Move[] = [rowLayer, channelNorm, convolution, multiheadAttention, recurrent];
