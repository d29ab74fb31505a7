// node scenarios.mjs SCENARIO ENGINE: prints the scenario's result as JSON.
import { once } from "node:events";
import { isMainThread, parentPort, Worker } from "node:worker_threads";
import { nativeEngine } from "../../../dist/backends/cpu/engines/native.js";
import { wasmEngine } from "../../../dist/backends/cpu/engines/wasm.js";
import { Job } from "../../../dist/backends/cpu/threads/job.js";
import { selectBackend } from "../../../dist/backends/select.js";
import { enlist, lattice, prepare, put, stage, task, times, word } from "./workloads.mjs";

const [scenario, engineName] = process.argv.slice(2);
const engine = engineName === "native" ? nativeEngine() : wasmEngine();

function prepareLattice(threads) {
  const { stages, expected } = lattice(20, 8, { rounds: 20_000 });
  const { job, words } = prepare(Job, engine, stages, expected.length, { threads });
  return { job, words, isRight: () => words.join() === expected.join() };
}

/** Runs until a sabotaged worker fails a run, and then once more. */
async function survive(run) {
  const { job, words, isRight } = prepareLattice(2);
  for (;;) {
    try {
      await run(job);
    } catch ({ code, message }) {
      words.fill(0);
      await run(job);
      return { code, message, isRight: isRight(), threads: await enlist(Job, engine, 2) };
    }
  }
}

const scenarios = {
  refusal: () => engine.unavailable,
  survive: () => survive((job) => job.run()),
  surviveSync: () => survive((job) => job.runSync()),

  /** What `auto` takes and why, and the error for naming native code. */
  select() {
    const { backend, fallbackReason } = selectBackend("auto");
    try {
      selectBackend("native");
      return { auto: backend.name };
    } catch ({ code }) {
      return { auto: backend.name, fallbackReason, code };
    }
  },

  async runThenIdle() {
    const threads = await enlist(Job, engine, 2);
    await new Promise((resolve) => setTimeout(resolve, 300));
    return threads;
  },

  /** Gives how many MiB the process shrinks by when it frees 128, and whether a block that it clears is zero. */
  freeAndClear() {
    const [kept, freed] = times(2, () => engine.allocate(2 ** 27));
    const [bytes] = [kept, freed].map((block) => block.bytes(0, block.byteLength).fill(1));
    const resident = process.memoryUsage.rss();
    freed.free();
    const returned = (resident - process.memoryUsage.rss()) / 2 ** 20;
    const isKept = Buffer.alloc(bytes.length, 1).equals(bytes);
    kept.clear();
    return { returned, isKept, isZero: Buffer.alloc(bytes.length).equals(bytes) };
  },

  async alone() {
    let started = 0;
    process.on("worker", () => started++);
    const { job, isRight } = prepareLattice(2);
    for (let run = 0; run < 8; run++) {
      await job.run();
      await new Promise((resolve) => setTimeout(resolve, 100));
    }
    return { isRight: isRight(), started };
  },

  /** The caller's task is short and the worker's is long, so that only a sleeping caller holds the process. */
  async waitForWorker() {
    await enlist(Job, engine, 2);
    const tasks = [task(put, [word(0, 0), 1, 20_000_000]), task(put, [word(0, 1), 2, 150_000_000])];
    const { job, words } = prepare(Job, engine, [stage(tasks)], 2, { threads: 2 });
    await job.run();
    return [...words];
  },

  async endWhileWorkersStart() {
    const { job, isRight } = prepareLattice(4);
    await job.run();
    return isRight();
  },

  async exitWhileWorkerLoads() {
    const loading = once(new BroadcastChannel("loading"), "message");
    await prepareLattice(2).job.run();
    await loading;
    process.exit();
  },

  async terminateWhileNestedWorkerLoads() {
    if (!isMainThread) for (const { job } = prepareLattice(2); ; ) await job.run();
    const loading = once(new BroadcastChannel("loading"), "message");
    const worker = new Worker(new URL(import.meta.url), { argv: [scenario, engineName] });
    await loading;
    await worker.terminate();
    process.exit();
  },

  async unloadKernels() {
    let started = 0;
    process.on("worker", () => started++);
    await enlist(Job, engine, 2);
    for (let index = 0; index < 1100; index++) {
      engine.kernels.acquire({ key: `${index}`, emit() {} });
      engine.kernels.release(`${index}`);
    }
    while (started < 2) await enlist(Job, engine, 2, 1);
    return { threads: await enlist(Job, engine, 2), started };
  },

  async exitInMidRun() {
    await enlist(Job, engine, 2);
    const endless = times(20_000, () => task(put, [word(0, 0), 1, 2_000_000], 2_000_000));
    setTimeout(() => process.exit(7), 30);
    await prepare(Job, engine, [stage(endless)], 1, { threads: 2 }).job.run();
  },

  async nested() {
    if (isMainThread)
      return (await once(new Worker(new URL(import.meta.url), { argv: [scenario, engineName] }), "message"))[0];
    const threads = await enlist(Job, engine, 2);
    const { job, isRight } = prepareLattice(2);
    await job.run();
    return { threads, isRight: isRight() };
  },
};

const result = await scenarios[scenario]();
if (isMainThread) console.log(JSON.stringify(result));
else parentPort.postMessage(result);
