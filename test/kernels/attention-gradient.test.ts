// Attention's fused backward pass against its composition in f64 on the reference backend, which PyTorch's fixtures check.
import { attention, type DType, grad, openDevice, type Tensor, tensor } from "ggml-ts";
import { afterAll, describe, expect, test } from "vitest";
import { gradientSchedule } from "../../src/kernels/attention/gradient-plan.js";
import type { AttentionShape } from "../../src/kernels/attention/plan.js";
import { Dice } from "../support/dice.js";
import { describeEachDevice } from "../support/each-device.js";
import { evaluateGuarded } from "../support/guarded-backend.js";
import { everyTarget } from "../support/kernels.js";

interface Case extends AttentionShape {
  readonly lengths?: number[];
  readonly softcap?: number;
  readonly cacheType?: DType;
  readonly maskType?: DType;
  readonly hasMaskScales?: boolean;
  readonly hasSinks?: boolean;
}

const PLAIN: Case = { batch: 1, heads: 2, kvHeads: 1, queries: 20, keys: 30, headDim: 8, valueDim: 8, causal: true };

const reference = await openDevice({ backend: "reference" });
afterAll(() => reference.dispose());

/** The gradients of Q, K, V and any sinks. The operands are eighths, which every float type holds. */
function gradientsOf(each: Case, isExact = false): Tensor[] {
  const { batch, heads, kvHeads, queries, keys, headDim, valueDim, causal, softcap, lengths } = each;
  const dice = new Dice(queries * keys + 1);
  const random = (shape: number[], dtype: DType = "f32", override?: (index: number) => number | undefined): Tensor => {
    const data = dice.integers(shape, -8, 8).data.map((value, index) => override?.(index) ?? value / 8);
    return tensor({ data, shape }).to(isExact ? "f64" : dtype);
  };
  const cache = (size: number): Tensor => {
    const isDead = (row: number): boolean =>
      Math.floor(row / kvHeads) % keys >= (lengths?.[Math.floor(row / kvHeads / keys)] ?? keys);
    const poison = (index: number): number | undefined => (isDead(Math.floor(index / size)) ? Number.NaN : undefined);
    return random([batch, keys, kvHeads, size], "f32", poison).transpose(1, 2);
  };
  const [q, k, v] = [random([batch, heads, queries, headDim]), cache(headDim), cache(valueDim)];
  // The mask hides every key from the second query.
  const hide = (index: number): number | undefined =>
    index % 5 === 0 || Math.floor(index / keys) % queries === 1 ? -Infinity : undefined;
  const mask = each.maskType && random([dice.pick([1, heads]), queries, keys], each.maskType, hide);
  const maskScales = mask && each.hasMaskScales ? random([heads]).add(1.5) : undefined;
  const sinks = each.hasSinks ? random([heads]).mul(3) : undefined;
  const length = lengths && tensor(Int32Array.from(lengths));
  const [storedKeys, storedValues] = [k, v].map((x) => x.to(isExact ? "f64" : (each.cacheType ?? "f32")));
  const out = attention(q, storedKeys, storedValues, {
    causal,
    window: each.window,
    softcap,
    length,
    mask,
    maskScales,
    sinks,
    scale: 3 / Math.sqrt(headDim),
  });
  return grad(out.mul(random([...out.shape])).sum(), [q, k, v, ...(sinks ? [sinks] : [])]);
}

function randomCase(dice: Dice): Case {
  const [batch, kvHeads, keys] = [dice.int(1, 2), dice.int(1, 2), dice.pick([dice.int(1, 20), dice.int(40, 110)])];
  const size = (): number => dice.pick([dice.int(1, 20), dice.int(1, 20), 32, dice.int(60, 70)]);
  return {
    ...{ batch, heads: kvHeads * dice.int(1, 2), kvHeads, keys, headDim: size(), valueDim: size() },
    queries: dice.pick([dice.int(9, 20), dice.int(30, 75)]),
    causal: dice.oneIn(2),
    lengths: dice.maybe(() => Array.from({ length: batch }, () => dice.int(0, keys))),
    softcap: dice.maybe(() => 1.5),
    cacheType: dice.pick(["f32", "f32", "f16"]),
    maskType: dice.maybe(() => dice.pick(["f32", "f16", "bf16"])),
    hasMaskScales: dice.oneIn(2),
    hasSinks: dice.oneIn(2),
  };
}

/** Of the largest gradient. Scores are a few units, so f32 is good to some tens of 2^-24. */
const TOLERANCE = 4e-6;

function expectClose(actual: ArrayLike<number>[], expected: ArrayLike<number>[], where: string): void {
  const arrays = expected.map((values) => Array.from(values));
  const peak = arrays.flat().reduce((most, value) => Math.max(most, Math.abs(value)), 1);
  for (const [i, values] of arrays.entries()) {
    const wrong = values.findIndex((value, index) => !(Math.abs(value - actual[i][index]) <= TOLERANCE * peak));
    expect(wrong, `${where}: gradient ${i} has ${actual[i][wrong]} for ${values[wrong]}`).toBe(-1);
  }
}

const expectedOf = async (each: Case): Promise<ArrayLike<number>[]> =>
  (await reference.evaluate(gradientsOf(each, true))).map(({ data }) => data);

const SPLIT: Case = { ...PLAIN, heads: 3, queries: 200, keys: 70, causal: false, lengths: [60], hasSinks: true };

test.each<[string, Case]>([
  ...Array.from({ length: 10 }, (_, seed): [string, Case] => [`random shape ${seed}`, randomCase(new Dice(seed + 1))]),
  ...Array.from({ length: 5 }, (_, seed): [string, Case] => [
    `random shape ${seed} under a window`,
    { ...randomCase(new Dice(seed + 21)), window: 1 + 4 * seed },
  ]),
  ...[true, false].map((causal): [string, Case] => [
    `a window over several blocks, causal: ${causal}`,
    { ...PLAIN, heads: 1, queries: 150, keys: 160, lengths: [145], causal, window: 37 },
  ]),
  ["a group in several parts", SPLIT],
])("%s matches the composition", async (_, each) => {
  const expected = await expectedOf(each);
  for (const engine of everyTarget)
    expectClose(await evaluateGuarded(engine, gradientsOf(each), 3), expected, engine.name);
});

describe.each(everyTarget)("on $name $target.name", (engine) => {
  test("the thread count does not change the rounding", async () => {
    expect(gradientSchedule(engine.target, SPLIT).parts).toBeGreaterThan(1);
    const outputs = gradientsOf(SPLIT);
    expect(await evaluateGuarded(engine, outputs, 7)).toEqual(await evaluateGuarded(engine, outputs, 1));
  });
});

await describeEachDevice(
  (device) => {
    test("a long sequence takes several stages, and memory in proportion to its tokens", async () => {
      const [tokens, size] = [4400, 32];
      const [q, k, v] = [0, 1, 2].map((seed) => tensor(new Dice(seed + 1).integers([1, tokens, size])).div(8));
      const program = device.compile(() => grad(attention(q.mul(0), k, v, { causal: true }).sum(), [v, k]));
      const shape = { ...PLAIN, heads: 1, queries: tokens, keys: tokens, headDim: size, valueDim: size };
      expect(gradientSchedule(everyTarget[0].target, shape).stages).toBeGreaterThan(1);
      expect((await program.explain()).arenaBytes).toBeLessThan(32 * 4 * tokens * size);
      // With equal scores, query t gives 1 / (t + 1) to each key up to its own.
      const expected = new Float64Array(tokens * size);
      for (let [key, total] = [tokens - 1, 0]; key >= 0; key--) {
        total += 1 / (key + 1);
        expected.fill(total, key * size, (key + 1) * size);
      }
      expectClose([(await program.run())[0].data], [expected], "dV");
    });

    test("a length out of range rejects a run that needs only the gradients", async () => {
      await expect(device.evaluate(gradientsOf({ ...PLAIN, lengths: [31] }))).rejects.toMatchObject({ code: "INDEX" });
    });
  },
  ({ backend, threads }) => backend !== "reference" && threads > 1,
);
