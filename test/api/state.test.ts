import { grad, type Tensor, tensor, type Variable, Weights } from "ggml-ts";
import { adamW } from "ggml-ts/train";
import { expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";
import { f32, held, i32, values } from "./support.js";

await describeEachDevice((device) => {
  const vector = (...numbers: number[]): Variable => device.variable(f32(...numbers));
  const column = (...data: number[]): Variable => device.variable({ data, shape: [data.length, 1] });
  const setRow = (variable: Variable, row: number, value: Tensor): void =>
    variable.setRows(tensor(i32(row)), value.reshape([1, 1]));

  test("passed numbers are data, captured numbers are constants, and variables are read at each run", async () => {
    const variable = vector(1);
    let constant = 10;
    const program = device.compile((x: Tensor) => x.mul(constant).add(variable));
    expect((await program.run(2)).item()).toBe(21);
    const { plans } = device.stats;
    constant = 1000;
    await variable.write(f32(5));
    expect((await program.run(3)).item()).toBe(35);
    expect(device.stats.plans).toBe(plans);
  });

  test("a variable passed twice is one piece of state", async () => {
    const program = device.compile(([a, b]: Variable[]) => {
      a.assign(a.add(1));
      b.assign(b.mul(10));
    });
    const [x, y] = [vector(1), vector(2)];
    for (const pair of [
      [x, y],
      [x, x],
      [y, x],
    ])
      await program.run(pair);
    expect([await held(x), await held(y)]).toEqual([[300], [21]]);
  });

  test("a variable that is both passed and captured is one piece of state", async () => {
    const [captured, other] = [vector(1), vector(100)];
    const program = device.compile((passed: Variable) => {
      passed.assign(passed.add(1));
      captured.assign(captured.mul(2));
      return passed;
    });
    const results = [];
    for (const passed of [captured, other, captured]) results.push((await program.run(passed)).item());
    expect(results).toEqual([4, 101, 18]);
  });

  test("such a variable gets its gradient under either name", async () => {
    const [captured, other] = [vector(3), vector(5)];
    const forCaptured = device.compile((passed: Variable) => grad(passed.square().sum(), captured));
    const forPassed = device.compile((passed: Variable) => grad(captured.square().sum(), passed));
    for (const program of [forCaptured, forPassed]) {
      expect([(await program.run(captured)).item(), (await program.run(other)).item()]).toEqual([6, 0]);
    }
  });

  test("writes follow program order, and earlier values stay readable", async () => {
    const variable = vector(1, 2);
    const program = device.compile(() => {
      const old = variable.reshape([2]);
      variable.assign(variable.add(10));
      const middle = variable.reshape([2]);
      variable.assign(variable.flip(0).mul(2));
      return [old, middle, variable, old.add(variable)];
    });
    expect((await program.run()).map(values)).toEqual([
      [1, 2],
      [11, 12],
      [24, 22],
      [25, 24],
    ]);
    expect(await held(variable)).toEqual([24, 22]);
  });

  test("variables can swap, rotate and be transposed onto themselves", async () => {
    const all = [vector(1), vector(2), vector(3)];
    const rotate = device.compile((variables: Variable[]) => {
      const old = variables.map((each) => each.mul(1));
      for (const [i, each] of variables.entries()) each.assign(old[(i + 1) % old.length]);
    });
    await rotate.run(all);
    expect(await Promise.all(all.map(held))).toEqual([[2], [3], [1]]);

    const [a, b] = [
      [1, 2, 3, 4],
      [5, 6, 7, 8],
    ].map((data) => device.variable({ data, shape: [2, 2] }));
    const swap = device.compile(() => {
      const old = a.reshape([2, 2]);
      a.assign(b);
      b.assign(old);
    });
    await swap.run();
    await device.compile(() => b.assign(b.transpose())).run();
    expect([await held(a), await held(b)]).toEqual([
      [5, 6, 7, 8],
      [1, 3, 2, 4],
    ]);
  });

  test("the value from before setRows stays readable", async () => {
    const cache = column(1, 2, 3);
    const program = device.compile(() => {
      const old = cache.flatten();
      setRow(cache, 0, cache.select(0, 2));
      const middle = cache.flatten();
      setRow(cache, 2, cache.sum());
      return [old, middle, cache.flatten().sub(old)];
    });
    expect((await program.run()).map(values)).toEqual([
      [1, 2, 3],
      [3, 2, 3],
      [2, 0, 5],
    ]);
    expect(await held(cache)).toEqual([3, 2, 8]);
  });

  test("setRows mixes with assign, in either order and across variables", async () => {
    const [a, b, c, copy] = [column(1, 2), column(1, 2), column(1, 2), column(0, 0)];
    const program = device.compile((x: Tensor) => {
      setRow(a, 0, x);
      a.assign(a.mul(2));
      b.assign(b.mul(2));
      setRow(b, 0, x);
      copy.assign(c);
      setRow(c, 1, x);
    });
    await program.run(7);
    expect(await Promise.all([a, b, c, copy].map(held))).toEqual([
      [14, 4],
      [7, 4],
      [1, 7],
      [1, 2],
    ]);
  });

  test("equal updates to two caches both happen", async () => {
    const [a, b] = [column(1, 2), column(0, 0)];
    const program = device.compile((x: Tensor) => {
      b.assign(a);
      setRow(a, 0, x);
      setRow(b, 0, x);
    });
    await program.run(7);
    expect([await held(a), await held(b)]).toEqual([
      [7, 2],
      [7, 2],
    ]);
  });

  test("one program serves many caches with one trace and one plan", async () => {
    let traces = 0;
    const append = device.compile(({ cache, at, x }: { cache: Variable; at: Tensor; x: Tensor }) => {
      traces++;
      cache.setRows(at, x.reshape([1, 1]));
      return cache.sum();
    });
    const caches = Array.from({ length: 40 }, () => column(0, 0, 0));
    const { plans } = device.stats;
    for (const at of [0, 2]) {
      const sums = await Promise.all(caches.map((cache, x) => append.run({ cache, at: i32(at), x })));
      expect(sums.map((sum) => sum.item())).toEqual(caches.map((_, x) => (at === 0 ? x : 2 * x)));
    }
    expect(await held(caches[7])).toEqual([7, 0, 7]);
    expect([traces, device.stats.plans - plans]).toEqual([1, 1]);
  });

  test("grad and adamW take Weights, where a tied weight counts once", async () => {
    const tied = vector(3);
    const weights = new Weights({ "in.weight": tied, "out.weight": tied, unused: vector(1) });
    const optimizer = adamW(weights, { learningRate: 0.5, weightDecay: 0, eps: 1e-20 });
    const step = device.compile(() => {
      const loss = weights.get("in.weight").mul(weights.get("out.weight")).sum();
      const { model } = grad(loss, { model: weights });
      optimizer.step(grad(loss, weights));
      return model;
    });
    const gradients = Object.entries(await step.run()).map(([name, gradient]) => [name, gradient.item()]);
    expect(gradients).toEqual([
      ["in.weight", 6],
      ["out.weight", 6],
      ["unused", 0],
    ]);
    // Adam's first step moves a parameter by the learning rate.
    expect((await tied.read()).item()).toBeCloseTo(2.5, 5);
    expect(optimizer.state.has("mean.in.weight")).toBe(true);
  });
});
