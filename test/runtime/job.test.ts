import { describe, expect, test } from "vitest";
import { KernelError } from "../../src/backends/cpu/engines/linker.js";
import { wasmEngine } from "../../src/backends/cpu/engines/wasm.js";
import { Job } from "../../src/backends/cpu/threads/job.js";
import { schedule } from "../../src/backends/cpu/threads/job-table.js";
import { heapUsage } from "../../src/backends/heap.js";
import { at } from "../../src/kernels/language/emitter.js";
import type { Kernel } from "../../src/kernels/task.js";
import { engines } from "../support/kernels.js";
import { check, lattice, prepare, put, stage, task, times, word } from "./programs/workloads.mjs";

const withCode = (code: string) => expect.objectContaining({ code });
const tiny = (kernel: Kernel, args: unknown[]) => stage([task(kernel, args, 10)]);

describe.each(engines)("a job on $name", (engine) => {
  test("passes arguments as 64-bit two's complement", () => {
    const echo: Kernel = {
      key: "test/echo",
      emit: (k) =>
        k.i32.store("i32", at(k.argument(0)), k.i32.load("i32", k.argumentAddress(1), { lanes: 2 }), { lanes: 2 }),
    };
    const values = [-1, 2 ** 31, -(2 ** 40) - 3, Number.MAX_SAFE_INTEGER];
    const stages = values.map((value, index) => tiny(echo, [word(0, index * 2), value]));
    const { job, words } = prepare(Job, engine, stages, 8, { threads: 1 });
    job.runSync();
    expect([...new BigInt64Array(words.slice().buffer)]).toEqual(values.map(BigInt));
  });

  test("can be bound again, one region at a time", () => {
    const block = engine.allocate(16);
    const base = engine.addressOf(block);
    const job = new Job(engine, [tiny(put, [word(0, 1), 7, 0]), tiny(put, [word(2, 0), 9, 0])], { threads: 1 });
    const resultWith = (first: number, third: number): number[] => {
      block.clear();
      job.bind([base + first, Number.NaN, base + third]);
      job.runSync();
      return [...new Int32Array(block.bytes(0, 16).slice().buffer)];
    };
    expect(resultWith(0, 8)).toEqual([0, 7, 9, 0]);
    expect(resultWith(0, 12)).toEqual([0, 7, 0, 9]);
    expect(resultWith(4, 0)).toEqual([9, 0, 7, 0]);
  });

  test("names the stage of a kernel error among merged stages, and makes no later call", () => {
    const stages = [
      tiny(put, [word(0, 0), -42, 0]),
      stage([]),
      tiny(check, [word(0, 0)]),
      tiny(put, [word(0, 1), 1, 0]),
    ];
    const { job, words } = prepare(Job, engine, stages, 2, { threads: 4 });
    expect(() => job.run()).toThrow(new KernelError(2, -42));
    expect([...words]).toEqual([-42, 0]);
  });

  test("finishes at once when it is tiny, yet a loop of such runs lets timers fire", async () => {
    const { job } = prepare(Job, engine, [tiny(put, [word(0, 0), 1, 0])], 1, { threads: 4 });
    let fired = false;
    let immediate = 0;
    setTimeout(() => (fired = true), 20);
    while (!fired || immediate === 0) {
      const pending = job.run();
      if (!pending) immediate++;
      await pending;
    }
    expect(immediate).toBeGreaterThan(0);
  });

  test("allocates nothing to run, and leaves nothing when disposed of in mid-run", async () => {
    const { stages, expected } = lattice(50, 4, { rounds: 200_000 });
    const { job, words } = prepare(Job, engine, stages, expected.length, { threads: 2 });
    const before = heapUsage();
    const pending = job.run();
    expect(() => job.runSync()).toThrow(withCode("USAGE"));
    expect(() => job.bind([0])).toThrow(withCode("USAGE"));
    job.dispose();
    expect(heapUsage()).toEqual(before);
    await pending;
    expect(words.join()).toBe(expected.join());
    job.dispose();
    expect(heapUsage().blocks).toBe(before.blocks - 1);
    expect(() => job.run()).toThrow(withCode("DISPOSED"));
  });

  test("refuses what would make a kernel touch the wrong memory", () => {
    const job = new Job(engine, [tiny(put, [word(1, 0), 1, 0])], { threads: 1 });
    expect(() => job.runSync()).toThrow(/before its regions were bound/);
    expect(() => job.bind([64])).toThrow(/region 1 .* undefined/);
    expect(() => job.runSync()).toThrow(/before its regions were bound/);
    const before = heapUsage();
    expect(() => new Job(engine, [tiny(put, [word(0, 0), 0.5, 0])], { threads: 1 })).toThrow(/test\/put .* 0\.5/);
    expect(heapUsage()).toEqual(before);
  });

  test("does nothing if its signal is already aborted", () => {
    const { job, words } = prepare(Job, engine, [tiny(put, [word(0, 0), 1, 0])], 1, { threads: 1, commitFrom: 0 });
    expect(() => job.run(AbortSignal.abort())).toThrow(withCode("ABORTED"));
    expect(words[0]).toBe(0);
  });
});

test.each([1, 4])("a WebAssembly trap on %i threads fails that run alone", (threads) => {
  const { stages, expected } = lattice(4, 4);
  const trapping = new Job(wasmEngine(), stages, { threads });
  trapping.bind([2 ** 32 - 4096]);
  expect(() => trapping.runSync()).toThrow(withCode("BACKEND"));
  expect(() => trapping.runSync()).toThrow(/stage 0 crashed: .*out of bounds/);
  const { job, words } = prepare(Job, wasmEngine(), stages, expected.length, { threads });
  job.runSync();
  expect(words.join()).toBe(expected.join());
});

describe("a schedule", () => {
  const costing = (costs: number[], barrier = true) =>
    stage(
      costs.map((cost) => task(put, [], cost)),
      barrier,
    );
  const outline = ({ items }: ReturnType<typeof schedule>) =>
    items.map(({ waitFor, stage }) => `${stage} after ${waitFor}`);

  test("merges small stages only where order can stand in for their barriers", () => {
    const stages = [costing([9e4, 9e4]), costing([1], false), costing([1]), costing([1]), costing([9e4], false)];
    expect(outline(schedule(stages, 2, 2))).toEqual(["0 after 0", "0 after 0", "1 after 0", "2 after 3", "4 after 4"]);
  });

  test("gives each thread consecutive items, with the same part of each stage that may overlap", () => {
    const stages = [costing([9e4, 9e4, 9e4, 9e4]), costing([9e4, 9e4], false), costing([9e4, 9e4])];
    const { items } = schedule(stages, 2, 2);
    expect(items.map(({ position }) => position)).toEqual([0, 1, 3, 4, 2, 5, 6, 7]);
    expect(items.map(({ peers }) => peers)).toEqual([6, 6, 6, 6, 6, 6, 2, 2]);
  });

  test("keeps the barrier of an empty stage, and never merges across the commit", () => {
    const stages = [costing([9e4]), costing([]), costing([1], false), costing([1], false)];
    const planned = schedule(stages, 2, 2, 3);
    expect(outline(planned)).toEqual(["0 after 0", "2 after 1", "3 after 2"]);
    expect(planned.commit).toBe(2);
  });

  test("asks for no more threads than pay", () => {
    const threadsFor = (costs: number[], threads: number, cores: number) =>
      schedule([costing(costs)], threads, cores).parallelism;
    expect(threadsFor([4000, 4000], 8, 8)).toBe(1);
    expect(threadsFor([9e4, 9e4, 9e4], 8, 8)).toBe(3);
    expect(
      threadsFor(
        times(16, () => 5000),
        16,
        2,
      ),
    ).toBe(2);
    expect(
      threadsFor(
        times(16, () => 1e6),
        16,
        2,
      ),
    ).toBe(16);
  });
});
