import type { DType, Tensor } from "ggml-ts";
import { LAYOUTS } from "../../../src/dtypes/layout.js";
import type { Sketch } from "../sketch.js";
import {
  anyAxis,
  extent,
  floatType,
  fresh,
  indices,
  type Move,
  narrower,
  operand,
  QUANTIZED,
  real,
  realFrom,
  short,
  times,
  withRank,
} from "./operands.js";

const positive = (s: Sketch, shape: readonly number[]): Tensor => fresh(s, shape, { fill: "positive" });

function affine(s: Sketch, size: number): object {
  const [weight, bias] = times(2, () => s.dice.maybe(() => real(s, operand(s, [size]))));
  return { weight, bias, eps: s.dice.maybe(() => 0.125) };
}

const rope: Move = (s, x) => {
  const { dice } = s;
  const input = real(s, withRank(s, x, 1));
  const offset = dice.pick([0, 0, 0, 1, 4]);
  const most = (input.shape[input.rank - 1] - offset) >> 1;
  const pairs = dice.oneIn(2) ? most : dice.int(1, most);
  const coordinates = dice.oneIn(5) && pairs < 40 ? times(pairs, () => dice.int(0, 2)) : undefined;
  const shape = [...narrower(s, input.shape.slice(0, -1)), ...(coordinates ? [3] : [])];
  const scaled = dice.oneIn(4) && { positionScale: 0.25, yarn: dice.maybe(() => ({ originalLength: 64 })) };
  return s.call("rope", input, fresh(s, shape, { dtype: dice.pick(["i32", "f32"]), fill: [0, 40] }), {
    offset,
    dimensions: 2 * pairs,
    interleaved: dice.oneIn(2),
    frequencyFactors: dice.oneIn(4) ? positive(s, [pairs]) : undefined,
    magnitude: dice.maybe(() => 0.5),
    coordinates,
    ...scaled,
  });
};

export const LAYERS: Move[] = [
  rope,
  (s, x) => {
    const input = real(s, withRank(s, x, 1));
    return s.call(s.dice.pick(["rmsNorm", "layerNorm"]), input, affine(s, input.shape[input.rank - 1]));
  },
  (s, x) => {
    const input = real(s, withRank(s, x, 2));
    const channels = input.shape[1];
    const groups = s.dice.pick([1, 2, 3, 4, channels].filter((count) => channels % count === 0));
    if (s.dice.oneIn(2)) return s.call("groupNorm", input, groups, affine(s, channels));
    return s.call("batchNorm", input, fresh(s, [channels]), positive(s, [channels]), affine(s, channels));
  },
  (s, x) => {
    const input = real(s, withRank(s, x, 1));
    if (s.dice.oneIn(3)) return s.call("l2Normalize", input, { axis: anyAxis(s, input) });
    const target = s.dice.oneIn(3)
      ? positive(s, input.shape)
      : indices(s, input.shape.slice(0, -1), input.shape[input.rank - 1]);
    return s.call("crossEntropy", input, target, { reduction: s.dice.pick(["mean", "sum", "none"]) });
  },
];

const cacheType = (s: Sketch): DType =>
  s.dice.oneIn(3) ? s.dice.pick(["q8_0", "q8_0", "q4_0", s.dice.pick(QUANTIZED)]) : floatType(s);

/** Keys or values. Some are a cache that the program has just written to, and some hold NaN past the live length. */
function cacheOf(s: Sketch, x: Tensor, shape: readonly number[], dtype: DType, length: Tensor | undefined): Tensor {
  const keys = shape[shape.length - 2];
  if (s.dice.oneIn(3)) {
    const [cache, count] = [s.leaf(shape, { dtype, kind: "variable" }), s.dice.int(1, 3)];
    s.method(cache, "setRows", indices(s, [count], keys), realFrom(s, x, shape.with(-2, count)));
    return cache;
  }
  const values = fresh(s, shape, { dtype });
  if (!length || !s.dice.oneIn(3)) return values;
  return s.let`where(arange(${keys}).unsqueeze(-1).lt(${length}.reshape(${[...length.shape, 1, 1, 1]})), ${values}, NaN)`;
}

export const attention: Move = (s, x) => {
  const { dice } = s;
  const [batch, groups] = [times(dice.pick([0, 1, 1]), () => dice.int(1, 3)), dice.int(1, 2)];
  const [heads, queries, keys] = [
    groups * dice.pick([1, 1, 2, 3, 5]),
    extent(s),
    dice.oneIn(2) ? extent(s) : dice.int(60, 200),
  ];
  const keyType = cacheType(s);
  const valueType = dice.oneIn(3) ? cacheType(s) : keyType;
  const [depth, width] = [keyType, valueType].map((dtype) => {
    const { blockLength } = LAYOUTS[dtype];
    return blockLength * Math.ceil(dice.pick([1, 3, 8, 16, 17, 24, 32, 40, 64, 80]) / blockLength);
  });
  const length = dice.maybe(() => indices(s, narrower(s, batch), keys + 1));
  const q = realFrom(s, x, [...batch, heads, queries, depth]);
  const k = cacheOf(s, x, [...narrower(s, batch), groups, keys, depth], keyType, length);
  const v = cacheOf(s, x, [...narrower(s, batch), groups, keys, width], valueType, length);
  const maskShape = narrower(s, [...batch, heads, queries, keys]);
  const mask = dice.maybe(() => fresh(s, maskShape, { dtype: dice.oneIn(3) ? "bool" : floatType(s), fill: "mask" }));
  return s.call("attention", q, k, v, {
    length: length ?? dice.maybe(() => dice.int(0, keys)),
    causal: dice.maybe(() => true),
    window: dice.oneIn(3) ? dice.int(1, dice.pick([4, keys + 1])) : undefined,
    scale: dice.maybe(() => dice.pick([0.25, 0.1, -0.2])),
    mask,
    maskScales: mask && dice.maybe(() => (dice.oneIn(2) ? s.call("alibiSlopes", heads) : positive(s, [heads]))),
    softcap: dice.oneIn(4) ? dice.pick([2, 30]) : undefined,
    sinks: dice.oneIn(4) ? fresh(s, [heads]) : undefined,
  });
};

export const recurrence: Move = (s, x) => {
  const { dice } = s;
  const [batch, tokens, groups] = [dice.int(1, 2), dice.oneIn(6) ? 18 : Math.min(4, short(s)), dice.int(1, 2)];
  const [heads, keySize, valueSize] = [groups * dice.int(1, 2), dice.pick([1, 4, 9, 16]), dice.pick([1, 3, 8, 17])];
  const each = (count: number, ...size: number[]): number[] => [batch, tokens, count, ...size];
  const [queries, keys] = times(2, () => fresh(s, each(groups, keySize)));
  const values = realFrom(s, x, each(heads, valueSize));
  const state = dice.maybe(() => fresh(s, [batch, heads, valueSize, keySize]));
  const gate = (): Tensor => positive(s, narrower(s, each(heads, keySize)));
  const common = (): object => ({ queries, keys, values, decay: gate(), state });
  const inputs: Record<string, () => object> = {
    gatedLinearAttention: common,
    gatedDeltaRule: () => ({ ...common(), beta: positive(s, each(heads)) }),
    rwkv6: () => ({ ...common(), bonus: fresh(s, [heads, keySize]) }),
    rwkv7: () => ({ ...common(), a: gate(), b: gate() }),
    selectiveScan: () => {
      const shape = [heads, dice.pick([1, keySize])];
      const a = dice.oneIn(3) ? fresh(s, shape) : s.let`${positive(s, shape)}.neg()`;
      return { x: values, dt: positive(s, each(heads)), a, b: keys, c: queries, state };
    },
  };
  const name = dice.pick(Object.keys(inputs));
  const result = s.call(name, inputs[name]());
  s.let`${result}.state`;
  return s.let`${result}.output`;
};
