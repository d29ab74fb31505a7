// The fused recurrences and their gradients against the reference backend, on shapes round their tiles, blocks and
// chunks. PyTorch's fixtures check the reference.
import * as g from "ggml-ts";
import { afterAll, describe, expect, test } from "vitest";
import { Dice } from "../support/dice.js";
import { evaluateGuarded } from "../support/guarded-backend.js";
import { everyTarget } from "../support/kernels.js";

const reference = await g.openDevice({ backend: "reference" });
afterAll(() => reference.dispose());

interface Sizes {
  readonly batch: number;
  readonly tokens: number;
  readonly groups: number;
  readonly heads: number;
  readonly valueSize: number;
  readonly keySize: number;
  /** One, or the key size. */
  readonly decays: number;
}

const SIZES: Record<string, Sizes> = {
  "tails of tiles, vectors and chunks": {
    batch: 2,
    tokens: 35,
    groups: 2,
    heads: 4,
    valueSize: 7,
    keySize: 19,
    decays: 19,
  },
  "several blocks of rows": { batch: 1, tokens: 3, groups: 1, heads: 1, valueSize: 58, keySize: 160, decays: 1 },
  "one row to a head": { batch: 1, tokens: 16, groups: 2, heads: 18, valueSize: 1, keySize: 3, decays: 3 },
};

type Operands = Record<string, g.Tensor>;

interface Layer {
  /** Those with a token axis, and the others. */
  readonly sequences: Operands;
  readonly constants: Operands;
  run(operands: Operands): g.RecurrentResult;
}

const { gatedLinearAttention, gatedDeltaRule, rwkv6, rwkv7, selectiveScan } = g;
const LAYERS = { gatedLinearAttention, gatedDeltaRule, rwkv6, rwkv7, selectiveScan };
const NAMES = Object.keys(LAYERS) as (keyof typeof LAYERS)[];

function layerOf(name: (typeof NAMES)[number], sizes: Sizes): Layer & { random(shape: readonly number[]): g.Tensor } {
  const { batch, tokens, groups, heads, valueSize, keySize, decays } = sizes;
  const dice = new Dice(keySize);
  const random = (shape: readonly number[], least = -1, most = 1): g.Tensor =>
    g.tensor({ shape, data: dice.integers(shape).data.map(() => least + (most - least) * dice.next()) });
  const perKey = (count: number): g.Tensor =>
    random([batch, tokens, count, keySize], -(keySize ** -0.5), keySize ** -0.5);
  const [queries, keys, values] = [perKey(groups), perKey(groups), random([batch, tokens, heads, valueSize])];
  const gate = random([batch, tokens, heads], 0.1, 1);
  const common = { queries, keys, values, decay: random([batch, tokens, heads, decays], 0.7, 1) };
  const state = random([batch, heads, valueSize, keySize]);
  const operands: Record<typeof name, [Operands, Operands]> = {
    gatedLinearAttention: [common, { state }],
    gatedDeltaRule: [{ ...common, beta: gate }, { state }],
    rwkv6: [common, { state, bonus: random([heads, keySize]) }],
    rwkv7: [{ ...common, a: perKey(heads), b: perKey(1) }, { state }],
    selectiveScan: [
      { x: values, dt: gate, b: keys, c: queries },
      { state, a: random([heads, decays], -1, 0) },
    ],
  };
  const [sequences, constants] = operands[name];
  return { sequences, constants, random, run: LAYERS[name] as unknown as Layer["run"] };
}

/** The largest difference, over the largest expected magnitude. NaN if either has one. */
function relativeError(actual: ArrayLike<number>, expected: ArrayLike<number>): number {
  const peak = (values: number[]): number => values.reduce((most, x) => Math.max(most, Math.abs(x)), 0);
  return peak(Array.from(expected, (x, i) => x - actual[i])) / peak(Array.from(expected));
}

/** Feeds the tokens in pieces that end at these positions. */
function inPieces({ sequences, constants, run }: Layer, ends: readonly number[]): g.Tensor[] {
  let { state } = constants;
  const outputs = ends.map((end, i) => {
    const piece = Object.entries(sequences).map(([name, x]) => [name, x.slice(1, ends[i - 1] ?? 0, end)]);
    const result = run({ ...Object.fromEntries(piece), ...constants, state });
    state = result.state;
    return result.output;
  });
  return [g.concat(outputs, 1), state];
}

describe.each(NAMES)("%s", (name) => {
  test.each(Object.entries(SIZES))("values and gradients, with %s", async (_, sizes) => {
    const { sequences, constants, run, random } = layerOf(name, sizes);
    const { output, state } = run({ ...sequences, ...constants });
    const loss = output
      .mul(random(output.shape))
      .sum()
      .add(state.mul(random(state.shape)).sum());
    const results = [output, state, ...g.grad(loss, Object.values({ ...sequences, ...constants }))];
    const expected = await reference.evaluate(results);
    for (const engine of everyTarget) {
      const actual = await evaluateGuarded(engine, results, 3);
      for (const [i, { data }] of expected.entries()) {
        expect(relativeError(actual[i], data), `result ${i} on ${engine.target.name}`).toBeLessThan(1e-5);
      }
    }
  });

  test("gives the same bits whole, in pieces, and on any number of threads", async () => {
    const layer = layerOf(name, { batch: 1, tokens: 7, groups: 1, heads: 2, valueSize: 38, keySize: 75, decays: 75 });
    const [whole, pieces] = [inPieces(layer, [7]), inPieces(layer, [1, 4, 5, 7])];
    const exact = (await reference.evaluate([...whole, ...pieces])).map(({ data }) => data);
    expect(exact.slice(2)).toEqual(exact.slice(0, 2));
    for (const engine of everyTarget) {
      expect(await evaluateGuarded(engine, pieces, 1)).toEqual(await evaluateGuarded(engine, whole, 16));
    }
  });
});
