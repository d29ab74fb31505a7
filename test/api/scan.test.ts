// What scan does beyond its values and gradients, which test/ops/cases/loops.ts checks against PyTorch.
import {
  checkpoint,
  customOp,
  dropout,
  type ErrorCode,
  grad,
  ones,
  openDevice,
  randomState,
  scan,
  stack,
  type Tensor,
  tensor,
  zeros,
} from "ggml-ts";
import { expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";
import { values } from "./support.js";

const runningSum = (sum: Tensor, x: Tensor) => [sum.add(x), sum.add(x)] as const;
const failure = (code: ErrorCode, text: string) =>
  expect.objectContaining({ code, message: expect.stringContaining(text) });

await describeEachDevice((device) => {
  test("carries, items and outputs keep their nesting and dtypes", async () => {
    const [last, stacked] = await device.evaluate(
      scan(
        ({ count, best: [peak] }, { x, keep }) => [
          { best: [peak.maximum(x)], count: count.add(keep.to("i32")) },
          { rose: x.gt(peak), rest: [x.to("f16"), null, ones([2])] },
        ],
        { count: zeros([], { dtype: "i32" }), best: [zeros([])] },
        { x: tensor([3, 1, 4]), keep: tensor([1, 0, 1]).gt(0) },
      ),
    );
    expect([last.count.dtype, last.count.item(), last.best[0].item()]).toEqual(["i32", 2, 4]);
    expect([stacked.rose.dtype, values(stacked.rose)]).toEqual(["bool", [1, 0, 1]]);
    expect(stacked.rest.map((each) => each && [each.dtype, each.shape])).toEqual([["f16", [3]], null, ["f32", [3, 2]]]);
  });

  test("a loop of no steps gives its first carry, and passes the gradient on", async () => {
    const first = tensor([1, 2]);
    const [last, sums] = scan(runningSum, first, zeros([0, 2]));
    const results = await device.evaluate([last, sums, grad(last.mul(3).sum().add(sums.sum()), first)]);
    expect(results.map(values)).toEqual([[1, 2], [], [3, 3]]);
    expect(results[1].shape).toEqual([0, 2]);
  });

  test.each([
    ["body", <Body>(body: Body) => body],
    ["checkpointed body", checkpoint as <Body>(body: Body) => Body],
  ])("in a %s, a carry that the loss does not use stays out of the backward pass", async (_, wrap) => {
    const opaque = customOp({ name: "opaque", result: ({ shape }) => ({ shape }), compute: () => {} });
    const [w, unused] = [tensor(2), tensor(1)];
    // `late` reaches the loss only through the next step's `h`, and the square root is of zero at first.
    const step = ({ h, late, metric }: Record<"h" | "late" | "metric", Tensor>, x: Tensor) =>
      [{ h: h.add(late), late: x.mul(w), metric: opaque(metric).add(h.sqrt().mul(unused)) }, null] as const;
    const [last] = scan(wrap(step), { h: w.mul(0), late: zeros([]), metric: zeros([]) }, tensor([3, 4, 5]));
    const gradients = grad(last.h, [w, unused]);
    expect((await device.evaluate(gradients)).map(values)).toEqual([[3 + 4], [0]]);
    expect(gradients.map(({ isUsed }) => isUsed)).toEqual([true, false]);
  });

  test("dropout draws anew at each step, as in a plain loop, and its gradient has the same masks", async () => {
    const xs = ones([4, 64]);
    const run = async (loop: (step: (x: Tensor) => Tensor) => Tensor) => {
      await using state = randomState(device, 7);
      const program = device.compile(() => {
        const ys = loop((x) => dropout(x, 0.5, state));
        return [ys, grad(ys.sum(), xs), dropout(xs, 0.5, state)];
      });
      return [...(await program.run()), ...(await program.run())].map(values);
    };
    const scanned = await run((step) => scan((_, x) => [null, step(x)], null, xs)[1]);
    expect(scanned).toEqual(await run((step) => stack(xs.unbind(0).map(step))));
    expect(scanned[0]).toEqual(scanned[1]);
    expect(scanned[0].slice(0, 64)).not.toEqual(scanned[0].slice(64, 128));
  });

  test("a body's assignments are seen by its next step, and a failed run applies none", async () => {
    await using total = device.variable({ data: [10], shape: [] });
    const program = device.compile((rows: Tensor) => {
      const step = (_: null, row: Tensor) => {
        total.assign(
          total.add(
            tensor([[1], [2], [4]])
              .getRows(row)
              .sum(),
          ),
        );
        return [null, total] as const;
      };
      return scan(step, null, rows)[1];
    });
    expect(values(await program.run(Int32Array.of(2, 0, 1)))).toEqual([14, 15, 17]);
    await expect(program.run(Int32Array.of(2, 3, 1))).rejects.toEqual(failure("INDEX", "getRows: index 3"));
    expect((await total.read()).item()).toBe(17);
  });

  test("a body takes a frozen weight, quantised or not, and a sequence of weights", async () => {
    // Exact in q8_0, as the activations are.
    const swap = Float32Array.from({ length: 32 * 32 }, (_, i) => (i % 32 === ((i >> 5) ^ 1) ? 127 : 0));
    const plain = tensor({ data: swap, shape: [32, 32] });
    const blocks = new Uint8Array(32 * 34);
    for (let row = 0; row < 32; row++) blocks.set([0, 0x3c, ...swap.subarray(32 * row, 32 * row + 32)], 34 * row);
    await using packed = device.variable({ data: swap, shape: [32, 32] }, { frozen: true });
    await using quantized = device.variable({ bytes: blocks, dtype: "q8_0", shape: [32, 32] }, { frozen: true });
    const first = tensor([Array.from({ length: 32 }, (_, i) => (i === 31 ? 127 : i))]);
    const layer = (h: Tensor, w: Tensor) => [h.linear(w).div(127), null] as const;
    const results = await device.evaluate([
      ...[packed, quantized].map((w) => scan((h) => layer(h, w), first, null, { length: 3 })[0]),
      ...["f32", "q8_0"].map((dtype) => scan(layer, first, stack([plain, plain, plain]).to(dtype as "f32"))[0]),
    ]);
    const swapped = Array.from({ length: 32 }, (_, i) => expect.closeTo(i === 30 ? 127 : i ^ 1, 3));
    for (const result of results) expect(values(result)).toEqual(swapped);
  });

  test("capture stacks a name in the body, and the profile counts every step", async () => {
    const program = device.compile(
      (xs: Tensor) => scan((h, x) => [h.add(x).named("h").exp().log(), null], zeros([]), xs)[0],
    );
    const xs = Float32Array.of(1, 2, 3);
    expect(values((await program.capture(xs)).named.h)).toEqual([1, 3, 6].map((sum) => expect.closeTo(sum, 4)));
    expect((await program.profile(xs)).ops.reduce((flops, op) => flops + op.flops, 0)).toBe(3 * 3);
  });
});

test("a long loop leaves the event loop free, and can be aborted", async () => {
  await using device = await openDevice();
  const [last] = scan((h) => [h.add(1), null], zeros([]), null, { length: 2 ** 50 });
  await expect(device.evaluate(last, { signal: AbortSignal.timeout(20) })).rejects.toMatchObject({ code: "ABORTED" });
  expect((await device.evaluate(scan(runningSum, zeros([]), ones([5]))[0])).item()).toBe(5);
});

test("nanCheck names the op that made the NaN, and not those that later steps pass it through", async () => {
  await using device = await openDevice({ debug: { nanCheck: true } });
  const program = device.compile((xs: Tensor) => scan((h, x) => [h.cos().add(x.sqrt()), h.sin()], zeros([]), xs));
  await expect(program.run(Float32Array.of(1, -1, 1, 1))).rejects.toEqual(
    failure("NOT_FINITE", "sqrt is the first op"),
  );
  await program.run(Float32Array.of(1, 1, 1, 1));
  expect((await program.run(new Float32Array(0)))[0].item()).toBe(0);
});

test("a body that makes and writes a variable is refused", async () => {
  await using device = await openDevice();
  const program = device.compile(() =>
    scan((_, x) => [null, dropout(x, 0.5, randomState(device, 1))], null, ones([2])),
  );
  await expect(program.run()).rejects.toEqual(failure("USAGE", "make variables and layers outside it"));
});

const xs = zeros([4, 3]);
const h = zeros([3]);
const loose = scan as (...args: unknown[]) => [Tensor, Tensor];

test.each<[() => unknown, ErrorCode, string]>([
  [() => scan((c, x) => [stack([c, x]), null], h, xs), "SHAPE", "turns f32 [3] into f32 [2, 3]"],
  [() => scan(({ c }) => [{ c: c.gt(0) }, null], { c: h }, xs), "DTYPE", 'carry "c" must keep its dtype and shape'],
  [() => loose((c: Tensor) => [[c], null], h, xs), "ARGUMENT", 'it got the carry, and returned carry "[0]"'],
  [() => loose((c: Tensor) => c, h, xs), "ARGUMENT", "must return [carry, output]"],
  [() => loose(runningSum, 0, xs), "ARGUMENT", "the carry must be a Tensor, not the number 0"],
  [() => loose(h, h, xs), "ARGUMENT", "the body must be a function"],
  [
    () => loose(runningSum, h, [xs, h]),
    "SHAPE",
    'sequence "[1]" has 3 items along its first axis, but sequence "[0]" has 4',
  ],
  [() => scan(runningSum, h, xs, { length: 5 }), "SHAPE", "but the length is 5"],
  [() => scan(runningSum, h, zeros([])), "SHAPE", "has no axis to loop over"],
  [() => loose(runningSum, h, null), "ARGUMENT", "needs a sequence, or else a length"],
  [() => loose(runningSum, h, null, { length: -1 }), "ARGUMENT", "the length"],
  [() => scan((c, x) => [c.add(grad(x.sum(), xs).sum(0)), null], h, xs), "GRADIENT", "no gradient passes"],
  [() => checkpoint(() => null as never)(), "ARGUMENT", "must return a Tensor"],
])("%s is refused", (build, code, text) => expect(build).toThrow(failure(code, text)));

test("a tensor of the body cannot be used after it", async () => {
  await using device = await openDevice();
  let inner = h;
  const [last] = scan(
    (c, x) => {
      inner = c.sub(x);
      return [inner, null];
    },
    h,
    xs,
  );
  const misuses = [inner, inner.add(last), scan((c) => [c.add(inner), null], h, xs)[0], scan(runningSum, inner, xs)[0]];
  for (const misuse of misuses)
    await expect(device.evaluate(misuse)).rejects.toEqual(failure("USAGE", "in the body of a scan is used outside it"));
  expect(() => grad(last.sum(), inner)).toThrow(failure("GRADIENT", "has no gradient outside it"));
});
