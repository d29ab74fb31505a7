import { getEventListeners } from "node:events";
import { setImmediate as turn } from "node:timers/promises";
import { type Tensor, tensor } from "ggml-ts";
import { expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";
import { abortedAtLook, f32, failure, held, i32, longProgram, values } from "./support.js";

await describeEachDevice((device) => {
  const long = longProgram(device);

  test("runs, writes and reads happen in call order", async () => {
    const digits = device.variable(0);
    const append = device.compile((digit: Tensor) => digits.assign(digits.mul(10).add(digit)));
    const calls = [long.program.run(), append.run(1), append.run(2), held(digits)];
    calls.push(digits.write(7), append.run(3), held(digits));
    expect((await Promise.all(calls)).filter(Array.isArray)).toEqual([[12], [73]]);
  });

  test.each(["idle", "busy"])("host data is copied at the call on a device that is %s", async (state) => {
    const double = device.compile((x: Tensor) => x.mul(2));
    const variable = device.variable({ shape: [2] });
    const calls: ((data: Float32Array) => Promise<number[]>)[] = [
      (data) => double.run(data).then(values),
      (data) => double.run({ bytes: Buffer.from(data.buffer), shape: [2], dtype: "f32" }).then(values),
      (data) => variable.write(data).then(() => double.run(variable).then(values)),
      (data) => device.evaluate(tensor(data).mul(2)).then(values),
      (data) => double.run(device.variable(data)).then(values),
    ];
    const busy = device.compile(() => variable.add(1));
    for (const call of calls) {
      const before = state === "busy" ? busy.run() : undefined;
      const data = f32(1, 2);
      const result = call(data);
      data.fill(9);
      expect(await result).toEqual([2, 4]);
      await before;
    }
  });

  test("each result has memory of its own", async () => {
    const program = device.compile((x: Tensor) => [x, x.neg(), x.neg()]);
    const input = f32(1, 2);
    const results = await program.run(input);
    await program.run(f32(5, 6));
    expect(results.map(values)).toEqual([
      [1, 2],
      [-1, -2],
      [-1, -2],
    ]);
    expect(new Set([input, ...results.map(({ data }) => data)].map(({ buffer }) => buffer)).size).toBe(4);
    for (const { data } of results) expect(data.buffer).toBeInstanceOf(ArrayBuffer);

    const variable = device.variable(input);
    (await variable.read()).data.fill(0);
    expect(await held(variable)).toEqual([1, 2]);
  });

  test("the event loop turns during a long run", async () => {
    await long.program.run();
    const run = long.program.run();
    expect(await Promise.race([run, turn("turned")])).toBe("turned");
    expect((await run).item()).toBe(long.steps);
  });

  test("a loop of tiny runs, reads or writes lets a timer fire", async () => {
    const variable = device.variable(1);
    const [tiny, empty] = [device.compile(() => variable.add(1)), device.compile(() => {})];
    for (const call of [() => tiny.run(), () => empty.run(), () => variable.read(), () => variable.write(2)]) {
      const timer = AbortSignal.timeout(1);
      for (let i = 0; i < 200_000 && !timer.aborted; i++) await call();
      expect(timer.aborted).toBe(true);
    }
  });

  test("inputs and outputs nest, and a result can be an input", async () => {
    const program = device.compile(({ pair, deep }: { pair: Tensor[]; deep: { data: Tensor; none?: Tensor } }) => ({
      list: [pair[0].add(pair[1]), { product: pair[0].mul(deep.data) }] as const,
      none: deep.none,
    }));
    const { list, none } = await program.run({ pair: [f32(1, 2), { data: [3], shape: [1, 1] }], deep: { data: 4 } });
    expect([list[0].shape, values(list[0]), values(list[1].product), none]).toEqual([
      [1, 2],
      [4, 5],
      [4, 8],
      undefined,
    ]);
    const again = await program.run({ pair: [list[0], 1], deep: { data: list[1].product } });
    expect(values(again.list[1].product)).toEqual([16, 40]);
  });

  test("inputs may be unused, or used only for nothing", async () => {
    const program = device.compile(({ x, y }) => [x.slice(0, 0, 0).mul(2), y.add(1)]);
    expect((await program.run({ x: f32(1, 2), y: 3, unused: f32(7) })).map(values)).toEqual([[], [4]]);
    expect((await program.run({ x: f32(), y: f32() })).map(values)).toEqual([[], []]);
  });

  test("an aborted signal stops a run before it starts", async () => {
    const before = await held(long.runs);
    const signal = AbortSignal.abort("enough");
    await expect(long.program.run({}, { signal })).rejects.toMatchObject({ code: "ABORTED", cause: "enough" });
    expect(await failure(device.evaluate(tensor(1), { signal }))).toMatch(/^ABORTED/);
    expect(await held(long.runs)).toEqual(before);
  });

  test("aborting queued runs rejects them at once, and keeps the others in order", async () => {
    await long.runs.write(0);
    const controller = new AbortController();
    const { signal } = controller;
    const first = long.program.run();
    const dropped = Promise.all(Array.from({ length: 20 }, () => failure(long.program.run({}, { signal }))));
    const after = held(long.runs);
    expect(getEventListeners(signal, "abort")).toHaveLength(1);
    controller.abort();
    expect(await Promise.race([first, dropped])).toEqual(Array(20).fill("ABORTED: the operation was aborted"));
    expect(await after).toEqual([1]);
  });

  test("finished runs leave no listener on their signal", async () => {
    const { signal } = new AbortController();
    await Promise.all([1, 2, 3].map((n) => device.evaluate(tensor(n).neg(), { signal })));
    expect(getEventListeners(signal, "abort")).toEqual([]);
  });

  test("aborting during a run applies none of its assignments", async () => {
    await long.runs.write(0);
    const controller = new AbortController();
    const run = long.program.run({}, { signal: controller.signal });
    setImmediate(() => controller.abort());
    expect(await failure(run)).toMatch(/^ABORTED/);
    expect(await held(long.runs)).toEqual([0]);
    expect((await long.program.run()).item()).toBe(long.steps);
  });

  test("wherever an abort falls, all assignments are applied or none", async () => {
    const all = [1, 70_000, 3].map((size) => device.variable({ shape: [size] }));
    const step = device.compile(() => {
      for (const variable of all) variable.assign(variable.max().add(1));
    });
    const outcomes: string[] = [];
    for (let look = 0; outcomes.at(-1) !== "no error"; look++) {
      outcomes.push(await failure(step.run({}, { signal: abortedAtLook(look) })));
      const seen = new Set((await Promise.all(all.map(held))).flat());
      expect([...seen]).toEqual([outcomes.at(-1) === "no error" ? 1 : 0]);
    }
    expect(outcomes.length).toBeGreaterThan(2);
  });

  test("a failed run leaves assigned variables untouched, and later runs unharmed", async () => {
    const [count, row] = [device.variable(0), device.variable({ shape: [1, 2] })];
    const program = device.compile((index: Tensor) => {
      count.assign(count.add(1));
      row.assign(
        tensor([
          [1, 2],
          [3, 4],
        ]).getRows(index),
      );
    });
    const [failed, between, next] = [failure(program.run(i32(2))), [count, row].map(held), program.run(i32(1))];
    expect(await failed).toMatch(/^INDEX: getRows.*2/);
    expect(await Promise.all(between)).toEqual([[0], [0, 0]]);
    await next;
    expect([await held(count), await held(row)]).toEqual([[1], [3, 4]]);
  });
});
