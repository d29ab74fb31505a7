// The map, transpose and row kernels as plans use them, but with every tensor in guarded memory of its own.
import { layerNorm, openDevice, rmsNorm, rope, tensor } from "ggml-ts";
import { afterAll, describe, expect, test } from "vitest";
import { computeGuarded } from "../support/guarded-graphs.js";
import { engines } from "../support/kernels.js";
import { Dice, randomGraph } from "../support/random-graphs.js";

const reference = await openDevice({ backend: "reference" });
afterAll(() => reference.dispose());

const seeds = (count: number) => Array.from({ length: count }, (_, seed) => 1000 + seed);

describe.each(engines)("$name", (engine) => {
  test.each(seeds(80))("random graph %i", async (seed) => {
    const outputs = randomGraph(new Dice(seed), [], 14);
    const expected = (await reference.evaluate(outputs)).map(({ data }) => data.join());
    expect(computeGuarded(engine, outputs, seed % 2 ? 3 : 1).map(String)).toEqual(expected);
  });

  test.each(seeds(30))("norms, softmax, RoPE and activations on random shape %i", async (seed) => {
    const dice = new Dice(seed);
    const shape = dice.shape();
    const x = tensor(dice.integers(shape, -40, 40))
      .div(9)
      .permute(dice.shuffled([...shape.keys()]));
    const weight = tensor(dice.integers(x.shape.slice(-1)));
    const dimensions = 2 * Math.floor(weight.size / 2);
    const outputs = [
      x.softmax(dice.int(0, x.rank - 1)),
      x.logSoftmax(dice.int(0, x.rank - 1)),
      layerNorm(x, { weight, bias: weight, eps: 0.1 }),
      rmsNorm(x, { weight }),
      x.gelu().add(x.silu()).mul(x.tanh()),
      rope(x, tensor(dice.int(0, 20)), { dimensions, interleaved: seed % 2 === 0 }),
    ];
    const expected = await reference.evaluate(outputs);
    for (const [i, actual] of computeGuarded(engine, outputs, seed % 2 ? 3 : 1).entries()) {
      const errors = actual.map((value, at) => Math.abs(value - expected[i].data[at]) / (1 + Math.abs(value)));
      expect(
        errors.reduce((a, b) => Math.max(a, b)),
        `output ${i}`,
      ).toBeLessThan(2e-6);
    }
  });

  test.each([
    [[300_007], 0],
    [[70_001, 3], 0],
    [[3, 70_001], 1],
    [[5, 40, 4_099], undefined],
  ])("a long sum of shape %j", (shape, axis) => {
    const [sums] = computeGuarded(
      engine,
      [tensor({ data: new Float32Array(shape.reduce((a, b) => a * b)).fill(0.1), shape }).sum(axis)],
      3,
    );
    const count = axis === undefined ? shape.reduce((a, b) => a * b) : shape[axis];
    for (const sum of sums) expect(Math.abs(sum / (count * Math.fround(0.1)) - 1)).toBeLessThan(1e-5);
  });
});
