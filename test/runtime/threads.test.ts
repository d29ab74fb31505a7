import { setTimeout as delay } from "node:timers/promises";
import fc from "fast-check";
import { beforeAll, describe, expect, test } from "vitest";
import { KernelError } from "../../src/backends/cpu/engines/linker.js";
import { asleepWord, DONE, NEXT } from "../../src/backends/cpu/threads/control-block.js";
import { Job, type JobOptions } from "../../src/backends/cpu/threads/job.js";
import type { Stage } from "../../src/backends/cpu/threads/job-table.js";
import { control } from "../../src/backends/cpu/threads/thread-pool.js";
import { heapUsage } from "../../src/backends/heap.js";
import { engines } from "../support/kernels.js";
import { check, enlist, lattice, mix, prepare, put, sign, stage, task, times, word } from "./programs/workloads.mjs";

/** Aborts at an exact point of a run, as a real signal could only by luck. */
function abortedWhen(condition: () => boolean): AbortSignal {
  return Object.defineProperty(new AbortController().signal, "aborted", { get: condition });
}

/** The error's code, or "done". */
async function outcome(job: Job, signal?: AbortSignal): Promise<string> {
  try {
    await job.run(signal);
    return "done";
  } catch (error) {
    return error instanceof KernelError ? `fault ${error.detail} in ${error.stage}` : (error as { code: string }).code;
  }
}

describe.each(engines)("threads on $name", (engine) => {
  const make = (stages: Stage[], length: number, options: JobOptions) => prepare(Job, engine, stages, length, options);

  beforeAll(async () => expect(await enlist(Job, engine, 6)).toBe(6));

  test("no more threads take part than a job allows", async () => {
    const tasks = times(64, (index) => task(sign, [word(0, index), 200_000], 2_000_000));
    const { job, words } = make([stage(tasks)], 64, { threads: 2 });
    await job.run();
    expect(new Set(words).size).toBeLessThanOrEqual(2);
  });

  test.each([1, 4])("a run on %i can be cancelled at each of 100 stages, and run again", async (threads) => {
    const { stages, expected } = lattice(100, 4, { rounds: 500 });
    const { job, words } = make(stages, expected.length, { threads });
    const outcomes = new Set<string>();
    for (let row = 1; row <= 100; row++) {
      words.fill(0);
      outcomes.add(
        await outcome(
          job,
          abortedWhen(() => words[row * 4] !== 0),
        ),
      );
      const left = words.slice();
      expect(left.every((value, index) => value === 0 || value === expected[index])).toBe(true);
      if (threads === 1) expect(left.findLastIndex(Boolean)).toBe(row * 4);
      if (row % 10 === 0) await delay(2);
      expect(words.join()).toBe(left.join());

      words.fill(0);
      await job.run();
      expect(words.join()).toBe(expected.join());
    }
    outcomes.delete("done");
    expect([...outcomes]).toEqual(["ABORTED"]);
  });

  test.each([1, 4])("a timer can abort a long run on %i", async (threads) => {
    const { job } = make([stage(times(50_000, () => task(put, [word(0, 0), 1, 1_000_000])))], 1, { threads });
    await expect(job.run(AbortSignal.timeout(10))).rejects.toMatchObject({
      code: "ABORTED",
      cause: { name: "TimeoutError" },
    });
  });

  test.each([1, 4])("on %i, the stages from commitFrom run whole or not at all", async (threads) => {
    const { stages, expected } = lattice(20, 4);
    const { job, words } = make(stages, expected.length, { threads, commitFrom: 10 });
    const outcomes: string[] = [];
    for (let attempt = 0; attempt < 240; attempt++) {
      const cell = 4 + (attempt % 80);
      words.fill(0);
      outcomes.push(
        await outcome(
          job,
          abortedWhen(() => words[cell] !== 0),
        ),
      );
      if (cell >= 44) expect(outcomes.at(-1)).toBe("done");
      expect(words.slice(44).join()).toBe(
        (outcomes.at(-1) === "done" ? expected.slice(44) : new Int32Array(40)).join(),
      );
    }
    expect(outcomes).toContain("ABORTED");
  });

  test.each([1, 4])("on %i, nothing commits after a kernel error, even without a barrier", async (threads) => {
    const slowFault = {
      calls: [...task(put, [word(0, 0), -5, 200_000]).calls, ...task(check, [word(0, 0)]).calls],
      cost: 1e5,
    };
    const writes = stage(
      times(8, (index) => task(put, [word(0, 2 + index), 1, 0])),
      false,
    );
    const { job, words } = make([stage([slowFault, task(put, [word(0, 1), 1, 0])]), writes], 10, {
      threads,
      commitFrom: 1,
    });
    for (let attempt = 0; attempt < 50; attempt++) expect(await outcome(job)).toBe("fault -5 in 0");
    expect([...words.slice(2)]).toEqual(times(8, () => 0));
  });

  test("jobs of 1 and 6 threads alternate, with and without waiting", async () => {
    const { stages, expected } = lattice(10, 12, { cost: 200_000 });
    const jobs = [1, 6].map((threads) => make(stages, expected.length, { threads }));
    for (let run = 0; run < 200; run++) {
      const { job, words } = jobs[run % 2];
      words.fill(0);
      if (run % 4 < 2) await job.run();
      else job.runSync();
      expect(words.join()).toBe(expected.join());
    }
  });

  test.each([5_000, 200_000])(
    "1,000 small stages, said to cost %i ns a task, are right on 16 threads",
    async (cost) => {
      const { stages, expected } = lattice(1000, 16, { rounds: 100, cost });
      const { job, words } = make(stages, expected.length, { threads: 16 });
      await job.run();
      expect(words.join()).toBe(expected.join());
    },
  );

  test("any mix of stages gives what running them in order does", async () => {
    const shape = fc.record({ width: fc.nat(3), barrier: fc.boolean(), cost: fc.constantFrom(10, 4000, 90_000) });
    const property = fc.asyncProperty(fc.array(shape, { maxLength: 30, size: "max" }), async (shapes) => {
      const expected = [0];
      let settled = 0;
      const stages = shapes.map(({ width, barrier, cost }) => {
        if (barrier) settled = expected.length - 1;
        const [a, b] = [settled, Math.max(0, settled - 1)];
        const tasks = times(width, () => {
          const to = expected.push((3 * expected[a] + expected[b] + expected.length) | 0) - 1;
          return task(mix, [word(0, to), word(0, a), word(0, b), to, (to * 7919) % 20_000], cost);
        });
        return stage(tasks, barrier);
      });
      const { job, words, dispose } = make(stages, expected.length, { threads: 3 });
      await job.run();
      expect([...words]).toEqual(expected);
      dispose();
    });
    await fc.assert(property, { numRuns: 300 });
  });

  test.each([2 ** 31 - 50, -50])("work item numbers wrap around from %i", async (start) => {
    const { stages, expected } = lattice(25, 4);
    const { job, words } = make(stages, expected.length, { threads: 4 });
    control[NEXT] = start;
    control[DONE] = start;
    await job.run();
    expect(words.join()).toBe(expected.join());
    expect(control[DONE]).toBe((start + 100) | 0);
  });

  test("a worker that sleeps until the work item numbers have wrapped around does not go back to its last job", async () => {
    const tasks = times(16, (index) => task(sign, [word(0, index), 2_000_000], 2_000_000));
    const [last, next] = times(2, () => make([stage(tasks)], 16, { threads: 2 }));
    do await last.job.run();
    while (new Set(last.words).size < 2);
    while (Atomics.load(control, asleepWord(1)) === 0) await delay(1);
    last.words.fill(0);
    control[NEXT] -= 16;
    control[DONE] -= 16;
    await next.job.run();
    expect([last.words.some(Boolean), next.words.every(Boolean)]).toEqual([false, true]);
  });

  test("jobs queue for the workers, a queued one can be aborted, and a synchronous one goes alone", async () => {
    const { stages, expected } = lattice(50, 4, { rounds: 200_000 });
    const [first, dropped, second, blocking] = times(4, () => make(stages, expected.length, { threads: 2 }));
    const controller = new AbortController();
    const outcomes = [outcome(first.job), outcome(dropped.job, controller.signal), outcome(second.job)];
    controller.abort();
    blocking.job.runSync();
    expect(await Promise.all(outcomes)).toEqual(["done", "ABORTED", "done"]);
    for (const { words } of [first, second, blocking]) expect(words.join()).toBe(expected.join());
    expect(dropped.words.some(Boolean)).toBe(false);
  });

  test("workers follow a heap that grows, and keep their scratch memory until the run ends", async () => {
    const { stages, expected } = lattice(50, 4, { rounds: 200_000 });
    const running = make(stages, expected.length, { threads: 2 });
    const pending = running.job.run();
    const { blocks, wasmBytes } = heapUsage();
    const greedy = make(
      [...stages, { work: { tasks: [], scratchBytes: wasmBytes / 8 }, barrier: false }],
      expected.length,
      { threads: 2 },
    );
    expect(heapUsage().blocks).toBe(blocks + 3);
    await pending;
    expect(heapUsage().blocks).toBe(blocks + 2);
    await greedy.job.run();
    for (const { words } of [running, greedy]) expect(words.join()).toBe(expected.join());
  });
});
