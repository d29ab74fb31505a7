import {
  bernoulli,
  type Device,
  dropout,
  grad,
  ones,
  openDevice,
  rand,
  randn,
  randomState,
  Tensor,
  tensor,
  type Variable,
} from "ggml-ts";
import { afterAll, describe, expect, test } from "vitest";
import { threefry } from "../../src/ops/random.js";
import { describeEachDevice } from "../support/each-device.js";

async function drawn<T>(device: Device, seed: number, body: (state: Variable) => T) {
  const state = randomState(device, seed);
  return device.compile(() => body(state)).run();
}

const SHAPES = [[], [1], [0, 3], [7], [3, 5, 7], [1024], [1025], [17, 601]];
const everyKind = (state: Variable) =>
  SHAPES.map((shape) => [
    rand(state, shape),
    randn(state, shape),
    bernoulli(state, shape, 0.3),
    dropout(ones(shape), 0.3, state),
  ]);

const reference = await openDevice({ backend: "reference" });
const fastest = await openDevice();
afterAll(() => Promise.all([reference.dispose(), fastest.dispose()]));
const expected = await drawn(reference, 2 ** 53 - 1, everyKind);
const bitsOf = (results: typeof expected) =>
  results
    .flat()
    .map(({ shape, data }) => `${shape} ${Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("hex")}`);

await describeEachDevice((device) => {
  test("Random123's known answer for Threefry-2x32-13, with a key and counter of zero", async () => {
    const [first, second] = [0x9d1c5ec6, 0x8bd50731];
    expect((await drawn(device, 0, (state) => rand(state, []))).item()).toBe((first >>> 8) / 2 ** 24);
    const boxMuller = Math.sqrt(-2 * Math.log(first / 2 ** 32)) * Math.sin(((second | 0) * Math.PI) / 2 ** 32);
    expect((await drawn(device, 0, (state) => randn(state, []))).item()).toBeCloseTo(boxMuller, 6);
  });

  test("Random123's known answer with a key and counter from the digits of pi", async () => {
    const [k0, k1, c0, c1] = [0x13198a2e, 0x03707344, 0x243f6a88, 0x85a308d3].map((w) => tensor(Int32Array.of(w)).node);
    const words = await device.evaluate(threefry([k0, k1], [c0, c1]).map((node) => new Tensor(node)));
    expect(words.map((word) => word.item() >>> 0)).toEqual([0xba3e4725, 0xf27d669e]);
  });

  test("the bits are the reference backend's", async () => {
    expect(bitsOf(await drawn(device, 2 ** 53 - 1, everyKind))).toEqual(bitsOf(expected));
  });

  test("calls and runs continue one sequence, which a failed or aborted run does not advance", async () => {
    const sequence = await drawn(device, 5, (state) => [0, 1, 2, 3].map(() => rand(state, [4])));
    expect(new Set(sequence.flatMap(({ data }) => [...data])).size).toBe(16);
    const state = randomState(device, 5);
    const program = device.compile((row: Tensor) => [rand(state, [1, 4]).getRows(row), rand(state, [4])]);
    const first = await program.run(Int32Array.of(0));
    await expect(program.run(Int32Array.of(1))).rejects.toMatchObject({ code: "INDEX" });
    await expect(program.run(Int32Array.of(0), { signal: AbortSignal.abort() })).rejects.toThrow();
    const second = await program.run(Int32Array.of(0));
    expect([...first, ...second].map(({ data }) => data)).toEqual(sequence.map(({ data }) => data));
  });

  test("the count carries into the high word, in a state that is passed to the run", async () => {
    const state = device.variable(Int32Array.of(-2, 7));
    const program = device.compile((given: Variable) => rand(given, [1]));
    for (const words of [
      [-1, 7],
      [0, 8],
      [1, 8],
    ]) {
      await program.run(state);
      expect([...(await state.read()).data]).toEqual(words);
    }
  });

  test("dropout scales what it keeps, and its gradient has the same mask", async () => {
    const values = Array.from({ length: 64 }, (_, i) => i + 1);
    const x = device.variable({ data: values, shape: [8, 8], dtype: "f16" });
    const { y, dx, all, none } = await drawn(device, 1, (state) => {
      const y = dropout(x.transpose(), 0.75, state).transpose();
      const dx = grad(y.mul(tensor(values).reshape([8, 8])).sum(), x);
      return { y, dx, all: dropout(x, 0, state), none: dropout(x, 1, state) };
    });
    expect(y.dtype).toBe("f16");
    expect(new Set(values.map((value, i) => y.data[i] / value))).toEqual(new Set([0, 4]));
    expect(dx.data).toEqual(y.data);
    expect([[...all.data], [...none.data]]).toEqual([values, values.map(() => 0)]);
  });

  if (device.info.backend !== "reference") {
    test("a draw is one kernel, and one more advances the state", async () => {
      const state = randomState(device, 1);
      for (const draw of [rand, randn, (s: Variable, shape: number[]) => bernoulli(s, shape, 0.5)]) {
        const { steps } = await device.compile(() => draw(state, [100_003])).explain();
        expect(steps.map(({ backend }) => backend)).not.toContain("reference");
        expect(steps.filter(({ shape }) => `${shape}` !== "2")).toHaveLength(1);
      }
    });
  }
});

describe("distributions", () => {
  const COUNT = 2 ** 20;

  /** How many standard deviations Pearson's statistic lies from its mean, for equally likely cells. */
  function unevenness(cells: number, cellOf: (i: number) => number, count = COUNT): number {
    const counts = new Float64Array(cells);
    for (let i = 0; i < count; i++) counts[cellOf(i)]++;
    const statistic = counts.reduce((sum, seen) => sum + (seen - count / cells) ** 2, 0) / (count / cells);
    return Math.abs(statistic - (cells - 1)) / Math.sqrt(2 * (cells - 1));
  }

  test("rand is even in its high and low bits, and independent across positions, calls and seeds", async () => {
    const [a, b] = (await drawn(fastest, 1, (s) => [rand(s, [2 * COUNT]), rand(s, [COUNT])])).map(({ data }) => data);
    const { data: c } = await drawn(fastest, 2, (state) => rand(state, [COUNT]));
    for (const digit of [(u: number) => Math.floor(u * 64), (u: number) => (u * 2 ** 24) % 64]) {
      const pairs = (cell: (i: number) => [number, number]) => (i: number) => {
        const [u, v] = cell(i);
        return 64 * digit(u) + digit(v);
      };
      for (const lag of [1, 2, 1024]) {
        const first = (i: number) => i + lag * Math.floor(i / lag);
        expect(
          unevenness(
            4096,
            pairs((i) => [a[first(i)], a[first(i) + lag]]),
          ),
        ).toBeLessThan(4);
      }
      for (const other of [b, c])
        expect(
          unevenness(
            4096,
            pairs((i) => [a[i], other[i]]),
          ),
        ).toBeLessThan(4);
    }
  });

  test("randn has the normal moments and tails", async () => {
    const { data } = await drawn(fastest, 3, (state) => randn(state, [COUNT]));
    const near = (statistic: (z: number) => number, mean: number, variance: number) => {
      let sum = 0;
      for (const z of data) sum += statistic(z);
      expect(Math.abs(sum / COUNT - mean)).toBeLessThan(4 * Math.sqrt(variance / COUNT));
    };
    for (const [power, mean, variance] of [
      [1, 0, 1],
      [2, 1, 2],
      [3, 0, 15],
      [4, 3, 96],
    ])
      near((z) => z ** power, mean, variance);
    for (const [bound, tail] of [
      [0.1, 0.460172],
      [0.5, 0.308538],
      [1, 0.158655],
      [2, 0.0227501],
      [3, 0.0013499],
      [4, 0.0000316712],
    ]) {
      for (const sign of [1, -1]) near((z) => Number(sign * z > bound), tail, tail * (1 - tail));
    }
  });

  test("bernoulli and dropout keep their rates", async () => {
    const rates = [0, 0.01, 0.5, 1];
    const { each, kept } = await drawn(fastest, 4, (state) => ({
      each: bernoulli(state, [COUNT, 4], tensor(rates)).sum(0),
      kept: dropout(ones([COUNT]), 0.2, state)
        .ne(0)
        .sum(),
    }));
    for (const [i, p] of [...rates, 0.8].entries()) {
      expect(Math.abs((each.data[i] ?? kept.item()) - p * COUNT)).toBeLessThanOrEqual(
        4 * Math.sqrt(COUNT * p * (1 - p)),
      );
    }
  });
});

test.each<[string, RegExp, (state: Variable) => unknown]>([
  [
    "ARGUMENT",
    /randomState: the seed must be a whole number of at least 0, not 0.5/,
    () => randomState(reference, 0.5),
  ],
  ["ARGUMENT", /rand: the state must be a Variable from randomState.*f32/, () => rand(reference.variable(1), [2])],
  ["SHAPE", /randn: a shape is an array/, (state) => randn(state, [-1])],
  ["SHAPE", /\[3\] do not broadcast to \[2\]/, (state) => bernoulli(state, [2], ones([3]))],
  [
    "ARGUMENT",
    /dropout: the probability must be from 0 to 1, not the number 2/,
    (state) => dropout(ones([2]), 2, state),
  ],
  ["DTYPE", /dropout: the input must be floating/, (state) => dropout(state, 0.5, state)],
])("%s: %s", async (code, message, misuse) => {
  await expect(drawn(reference, 0, misuse)).rejects.toMatchObject({ code, message: expect.stringMatching(message) });
});

test("drawing outside a compiled function says where to draw", () => {
  expect(() => rand(randomState(reference, 0), [2])).toThrow(/rand: advances its state.*device\.compile/);
});
