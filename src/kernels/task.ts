// What a kernel family hands to the runtime (kernel calls, grouped into tasks), and how work is split into tasks.
import type { DType } from "../dtypes/layout.js";
import type { Emitter } from "./language/emitter.js";

/** Code to generate. Extents and strides are arguments where they can be, so that few kernels serve all shapes. */
export interface Kernel {
  /** The cache key. It names everything that the code depends on, apart from the target. */
  readonly key: string;
  readonly emit: (k: Emitter) => void;
}

/** An address that is resolved when a job is bound: a byte offset into one of the job's regions. */
export interface Pointer {
  readonly region: number;
  readonly offset: number;
}

/** The region of a matmul's result that only its epilogue reads, and that tasks keep in scratch memory. */
export const NOT_STORED = -1;

/** An integer or a pointer. A float is passed as its bits: see `floatBits`. */
export type Argument = number | Pointer;

export interface Call {
  readonly kernel: Kernel;
  readonly args: readonly Argument[];
  /** The base of each region that `args` name, as a pointer in the work's regions. By default, the same regions. */
  readonly bases?: readonly Pointer[];
}

/** Calls that one thread makes in order. They may pass data to each other through that thread's scratch memory. */
export interface Task {
  readonly calls: readonly Call[];
  /** A rough time on one core, in nanoseconds. */
  readonly cost: number;
}

/**
 * Tasks that may run in any order, or at once. Each thread starts with an equal share of consecutive tasks. So if they
 * are listed in the order of their results, a thread mostly reads what it wrote itself in the step before.
 */
export interface Work {
  readonly tasks: readonly Task[];
  readonly scratchBytes: number;
  /** The base of each region that the calls name, as a pointer in the job's regions. By default, the same regions. */
  readonly bases?: readonly Pointer[];
}

/** Elements in memory. Strides count elements, also for quantised types. */
export interface Strided {
  readonly pointer: Pointer;
  readonly strides: readonly number[];
}

export interface Operand<Type extends DType = DType> extends Strided {
  readonly dtype: Type;
}

export function offsetBy(pointer: Pointer, bytes: number): Pointer {
  return { region: pointer.region, offset: pointer.offset + bytes };
}

/** Resolves a pointer whose regions start at these bases. */
export function resolvePointer(bases: readonly Pointer[] | undefined, pointer: Pointer): Pointer {
  return bases === undefined ? pointer : offsetBy(bases[pointer.region], pointer.offset);
}

export function mergeWork(works: readonly Work[]): Work {
  return {
    tasks: works.flatMap((work) => work.tasks),
    scratchBytes: works.reduce((max, work) => Math.max(max, work.scratchBytes), 0),
  };
}

const asFloat = new Float32Array(1);
const asBits = new Int32Array(asFloat.buffer);

export function floatBits(value: number): number {
  asFloat[0] = value;
  return asBits[0];
}

/** In nanoseconds. Below this, handing a task to another core costs more than it saves. */
const MIN_TASK_COST = 4_000;
/** The calling thread computes too, and can return to its event loop only between tasks. */
export const MAX_TASK_COST = 2_000_000;
/** Threads claim tasks dynamically, so a few tasks each make up for a slow core. */
const TASKS_PER_THREAD = 4;
/** Extra tasks for load balancing are made only while each stays about this long. */
const BALANCED_TASK_COST = 50_000;

/** Nanoseconds for each byte that comes from memory, or goes there. */
export const MEMORY_COST = 0.08;

/** How many tasks to split work of this cost into. */
export function taskCount(cost: number, threads: number): number {
  const forResponsiveness = Math.ceil(cost / MAX_TASK_COST);
  if (threads === 1) return Math.max(1, forResponsiveness);
  if (cost < MIN_TASK_COST * threads) return Math.max(1, Math.floor(cost / MIN_TASK_COST));
  const forBalance = Math.min(TASKS_PER_THREAD, Math.ceil(cost / threads / BALANCED_TASK_COST));
  return threads * Math.max(forBalance, Math.ceil(forResponsiveness / threads));
}

/** Deals tasks to the threads' shares in turn, so that they start in about the order given. */
export function dealTasks(tasks: readonly Task[], threads: number): Task[] {
  const dealt: Task[] = [];
  for (let first = 0; first < threads; first++)
    for (let i = first; i < tasks.length; i += threads) dealt.push(tasks[i]);
  return dealt;
}

const TAPER_ROUNDS = 2;

/** Halves the last task of each thread's share again and again, so that cores of unequal speed still finish together. */
export function taperTasks<T>(parts: readonly T[], threads: number, halves: (part: T) => T[]): T[] {
  return splitRange(parts.length, threads).flatMap(({ start, length }) => {
    const share = parts.slice(start, start + length);
    for (let i = 0; i < TAPER_ROUNDS && threads > 1; i++) share.push(...halves(share.pop() as T));
    return share;
  });
}

export interface Range {
  readonly start: number;
  readonly length: number;
}

/** Splits `0..extent` into at most `parts` near-equal ranges that start at multiples of `grain`. */
export function splitRange(extent: number, parts: number, grain = 1): Range[] {
  const grains = Math.ceil(extent / grain);
  const count = Math.min(parts, grains);
  return Array.from({ length: count }, (_, part) => {
    const start = Math.floor((part * grains) / count) * grain;
    const end = Math.min(extent, Math.floor(((part + 1) * grains) / count) * grain);
    return { start, length: end - start };
  });
}

export function boxSize(box: readonly Range[]): number {
  return box.reduce((size, { length }) => size * length, 1);
}

/** Splits a box into about `parts` smaller ones, along its outermost axes first. */
export function splitBox(extents: readonly number[], parts: number, grains: readonly number[] = []): Range[][] {
  let boxes: Range[][] = [[]];
  for (const [axis, extent] of extents.entries()) {
    const ranges = splitRange(extent, Math.max(1, Math.ceil(parts / boxes.length)), grains[axis]);
    boxes = boxes.flatMap((box) => ranges.map((range) => [...box, range]));
  }
  return boxes;
}
