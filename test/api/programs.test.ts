import { attention, grad, type Tensor, type Variable } from "ggml-ts";
import { expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";
import { f32, failure, held, i32, values } from "./support.js";

await describeEachDevice((device) => {
  test("a new shape or dtype retraces, and the latest 32 traces are kept", async () => {
    const traced: string[] = [];
    const sum = device.compile((x: Tensor) => {
      traced.push(`${x.dtype} ${x.shape}`);
      return x.sum();
    });
    const run = async (size: number) => expect((await sum.run(new Float32Array(size).fill(1))).item()).toBe(size);
    await run(1);
    await run(1);
    await sum.run(i32(1));
    expect(traced).toEqual(["f32 1", "i32 1"]);
    // More shapes than the device keeps plans for, all queued at once.
    await Promise.all(Array.from({ length: 70 }, (_, i) => run(i + 1)));
    traced.length = 0;
    for (const size of [70, 39, 38, 1]) await run(size);
    expect(traced).toEqual(["f32 38", "f32 1"]);
  });

  test("programs of one structure share a plan, its kernels and the arena", async () => {
    const scaledBy = (weight: Variable) => device.compile((x: Tensor) => x.mul(weight).add(0.5));
    expect(values(await scaledBy(device.variable(f32(1, 2))).run(f32(3, 4)))).toEqual([3.5, 8.5]);
    const other = device.variable(f32(5, 6));
    const before = device.stats;
    expect(values(await scaledBy(other).run(f32(3, 4)))).toEqual([15.5, 24.5]);
    expect(device.stats).toEqual(before);
  });

  type Body = (a: Tensor, b: Tensor) => Tensor;
  const attend =
    (causal: boolean): Body =>
    (a, b) =>
      attention(...([a.mul(0), a.mul(0), b].map((x) => x.reshape([1, 1, 2, 1])) as [Tensor, Tensor, Tensor]), {
        causal,
      });
  test.each<[string, Body, number[], Body, number[]]>([
    ["an edge", (a, b) => a.sub(b).mul(a), [-3, -12], (a, b) => a.sub(b).mul(b), [-12, -48]],
    ["operand order", (a, b) => a.add(b).sub(a), [4, 8], (a, b) => a.sub(a.add(b)), [-4, -8]],
    ["an op", (a, b) => a.maximum(b), [4, 8], (a, b) => a.minimum(b), [1, 2]],
    ["a constant", (a) => a.mul(2), [2, 4], (a) => a.mul(3), [3, 6]],
    [
      "the sign of zero",
      (a) => a.mul(0).reciprocal(),
      [Infinity, Infinity],
      (a) => a.mul(-0).reciprocal(),
      [-Infinity, -Infinity],
    ],
    ["a constant that JSON cannot spell", (a) => a.add(Infinity), [Infinity, Infinity], (a) => a.add(NaN), [NaN, NaN]],
    ["a view's offset", (a) => a.slice(0, 0, 1).neg(), [-1], (a) => a.slice(0, 1, 2).neg(), [-2]],
    ["a view's strides", (a) => a.neg(), [-1, -2], (a) => a.flip(0).neg(), [-2, -1]],
    ["a flag", attend(false), [6, 6], attend(true), [4, 6]],
  ])("graphs that differ only in %s do not share a plan", async (_, first, firstResult, second, secondResult) => {
    const run = async (body: Body) =>
      values(await device.compile(({ a, b }) => body(a, b)).run({ a: f32(1, 2), b: f32(4, 8) }));
    expect([await run(first), await run(second), await run(first)]).toEqual([firstResult, secondResult, firstResult]);
  });

  test("graphs that differ only in which variable they write do not share a plan", async () => {
    const [a, b] = [device.variable(1), device.variable(2)];
    for (const target of [a, b]) await device.compile(() => target.assign(a.add(b))).run();
    expect([await held(a), await held(b)]).toEqual([[3], [5]]);
  });

  test("capture returns named tensors that would otherwise be fused away, and still writes", async () => {
    const runs = device.variable(0);
    const program = device.compile((x: Tensor) => {
      runs.assign(runs.add(1).named("runs"));
      const loss = x.add(1).named("shifted").square().sum();
      return { dx: grad(loss, x).named("dx") };
    });
    const { outputs, named } = await program.capture(f32(1, 2));
    expect(values(outputs.dx)).toEqual([4, 6]);
    expect([named.shifted, named.dx, named.runs].map(values)).toEqual([[2, 3], [4, 6], [1]]);
    expect(Object.keys((await program.capture(f32(1, 2), { names: ["dx"] })).named)).toEqual(["dx"]);
    expect(await failure(program.capture(f32(1, 2), { names: ["dy"] }))).toMatch(/^NOT_FOUND.*"dy"/);
    expect(Object.keys(await program.run(f32(1, 2)))).toEqual(["dx"]);
    expect(await held(runs)).toEqual([3]);
    const ambiguous = device.compile((x: Tensor) => x.named("y").neg().named("y"));
    expect(await failure(ambiguous.capture(1))).toMatch(/^USAGE: two tensors are named "y"/);
  });

  test("explain gives the plan that a run then uses, and runs nothing", async () => {
    const total = device.variable({ shape: [3, 5] });
    const program = device.compile(({ a, b }) => total.assign(a.matmul(b).relu().add(total)));
    const inputs = { a: { data: Array(6).fill(1), shape: [3, 2] }, b: { data: Array(10).fill(1), shape: [2, 5] } };
    const { steps, arenaBytes, liveBytes } = await program.explain(inputs);
    expect(steps.flatMap(({ ops }) => ops)).toEqual(expect.arrayContaining(["matmul", "relu", "add"]));
    expect(new Set(steps.map(({ backend }) => backend))).toEqual(new Set([device.info.backend]));
    expect(liveBytes).toBeGreaterThanOrEqual(4 * 16);
    expect(arenaBytes).toBeGreaterThanOrEqual(liveBytes);
    expect(await held(total)).toEqual(Array(15).fill(0));
    const { plans } = device.stats;
    await program.run(inputs);
    expect([await held(total), device.stats.plans]).toEqual([Array(15).fill(2), plans]);
  });
});
