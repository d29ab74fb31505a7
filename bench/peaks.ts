// What this machine can do at most: loops that only multiply, or only read, in our own kernel language.

import type { Engine } from "../dist/backends/cpu/engine.js";
import { nativeEngine } from "../dist/backends/cpu/engines/native.js";
import { wasmEngine } from "../dist/backends/cpu/engines/wasm.js";
import { Job } from "../dist/backends/cpu/threads/job.js";
import { at, CACHE_LINE, type Emitter } from "../dist/kernels/language/emitter.js";
import { times } from "../dist/kernels/loops.js";
import { floatBits, type Kernel, type Task } from "../dist/kernels/task.js";
import { MIB, uncachedBytes } from "./machine.js";
import { fastest, type Runnable } from "./measure.js";

export type PeakName = "f32" | "int8" | "read";

export interface Peak extends Runnable {
  readonly name: string;
  /** How much one run does, in GFLOP or GB. */
  readonly amount: number;
}

const TASK_NANOSECONDS = 1e5;
const STEPS_PER_TASK = 50_000;
const UNROLL = 8;
const TASKS_PER_THREAD = 64;
const BYTES_PER_TASK = 4 * MIB;
const PREFETCH_BYTES = 1024;

/** Enough independent sums to hide an instruction's latency. */
function chains({ target }: Pick<Emitter, "target">): number {
  return target.vectorRegisters - 4;
}

function repeatSteps(k: Emitter, step: () => void): void {
  k.repeat(STEPS_PER_TASK / UNROLL, () => void times(UNROLL, step), { hot: true });
}

const FLOAT_PRODUCTS: Kernel = {
  key: "peak of f32 products",
  emit(k) {
    const [a, b] = times(2, (i) => k.f32.broadcast("f32", k.argumentAddress(i)));
    const sums = times(chains(k), (i) => k.f32.of(i));
    const step = (): void => {
      if (k.target.hasFusedMulAdd) for (const sum of sums) k.set(sum, k.f32.mulAdd(a, b, sum));
      // Half of the chains multiply and half add, since a chain that did both would wait for itself.
      else
        for (const [i, sum] of [...sums, ...sums].entries()) k.set(sum, i % 2 ? k.f32.mul(sum, a) : k.f32.add(sum, b));
    };
    repeatSteps(k, step);
    k.f32.store(
      "f32",
      at(k.scratch),
      sums.reduce((total, sum) => k.f32.add(total, sum)),
    );
  },
};

const BYTE_PRODUCTS: Kernel = {
  key: "peak of int8 products",
  emit(k) {
    const [a, b] = times(2, (i) => k.i32.broadcast("i32", k.argumentAddress(i)));
    const sums = times(chains(k), (i) => k.i32.of(i));
    const step = (): void => {
      const { addInt16, maddubs, dotInt8 } = k.packed;
      if (k.target.int8Dot) for (const sum of sums) k.set(sum, dotInt8(a, b, sum));
      // Two multiplies and then two adds, as in the GEMM.
      for (let i = 0; i < sums.length && !k.target.int8Dot; i += 2) {
        const products = times(2, () => maddubs(a, b));
        for (const [j, product] of products.entries()) k.set(sums[i + j], addInt16(sums[i + j], product));
      }
    };
    repeatSteps(k, step);
    k.i32.store(
      "i32",
      at(k.scratch),
      sums.reduce((total, sum) => k.i32.add(total, sum)),
    );
  },
};

function reader(streams: number, prefetches: boolean): Kernel {
  const streamBytes = BYTES_PER_TASK / streams;
  return {
    key: `peak of reading ${streams} ${prefetches}`,
    emit(k) {
      const [cursor, sum] = [k.argument(0), k.i32.of(0)];
      k.repeat(streamBytes / CACHE_LINE, () => {
        for (const start of times(streams, (stream) => stream * streamBytes)) {
          if (prefetches) k.prefetch(at(cursor, start + PREFETCH_BYTES));
          for (let offset = 0; offset < CACHE_LINE; offset += 4 * k.target.lanes) {
            k.set(sum, k.i32.xor(sum, k.i32.load("i32", at(cursor, start + offset))));
          }
        }
        k.word.advance(cursor, CACHE_LINE);
      });
      k.i32.store("i32", at(k.scratch), sum);
    },
  };
}

function runnable(engine: Engine, threads: number, calls: Task["calls"], regions: number[]): Runnable {
  const tasks = calls.map((call) => ({ calls: [call], cost: TASK_NANOSECONDS }));
  const job = new Job(engine, [{ work: { tasks, scratchBytes: CACHE_LINE }, barrier: true }], { threads });
  job.bind(regions);
  return { run: () => job.run() };
}

function products(engine: Engine, threads: number, name: string, kernel: Kernel, perLane: number): Peak {
  const calls = times(threads * TASKS_PER_THREAD, () => ({ kernel, args: [floatBits(1), floatBits(0.7)] }));
  const amount = (2 * calls.length * STEPS_PER_TASK * chains(engine) * engine.target.lanes * perLane) / 1e9;
  return { name, amount, ...runnable(engine, threads, calls, []) };
}

/** How many streams a core needs to fill its bandwidth, and whether prefetching helps, depends on the CPU. */
async function reading(engine: Engine, threads: number): Promise<Peak> {
  const count = Math.ceil(uncachedBytes() / BYTES_PER_TASK);
  const block = engine.allocate(count * BYTES_PER_TASK);
  const offsets = times(count, (i) => i * BYTES_PER_TASK);
  for (const offset of offsets) block.bytes(offset, BYTES_PER_TASK).fill(1);
  const ways = [1, 2, 4]
    .flatMap((streams) => [reader(streams, false), reader(streams, true)])
    .map((kernel) => {
      const calls = offsets.map((offset) => ({ kernel, args: [{ region: 0, offset }] }));
      return runnable(engine, threads, calls, [engine.addressOf(block)]);
    });
  return { name: "RAM", amount: block.byteLength / 1e9, ...(await fastest(ways)) };
}

async function create(name: PeakName, backend: "native" | "wasm", threads: number): Promise<Peak> {
  const engine = backend === "wasm" ? wasmEngine() : nativeEngine();
  if ("unavailable" in engine) throw new Error(engine.unavailable);
  if (name === "read") return reading(engine, threads);
  if (name === "int8" && (engine.target.hasMaddubs || engine.target.int8Dot))
    return products(engine, threads, "int8", BYTE_PRODUCTS, 4);
  return products(engine, threads, backend === "wasm" ? "wasm f32" : "FMA", FLOAT_PRODUCTS, 1);
}

const made = new Map<string, Peak>();

/** It lasts as long as the process. Where there is no loop for int8, the f32 one stands in, under its own name. */
export async function peakOf(name: PeakName, backend: "native" | "wasm", threads: number): Promise<Peak> {
  const key = [name, backend, threads].join();
  const peak = made.get(key) ?? (await create(name, backend, threads));
  made.set(key, peak);
  // WebAssembly is optimised only once it has run.
  await peak.run();
  return peak;
}
