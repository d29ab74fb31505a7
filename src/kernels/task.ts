import type { Emitter } from "./language/emitter.js";

/** Code to generate. Extents and strides are arguments where they can be, so that few kernels serve all shapes. */
export interface Kernel {
  /** Names everything that the code depends on, apart from the target. */
  readonly key: string;
  emit(k: Emitter): void;
}

/** An address that is known only when a job is bound: so many bytes into one of its regions. */
export interface Pointer {
  readonly region: number;
  readonly offset: number;
}

/** A safe integer or a pointer. A float travels as its bits: see `floatBits`. */
export type Argument = number | Pointer;

export interface Call {
  readonly kernel: Kernel;
  readonly args: readonly Argument[];
  /** Where each region of its pointers starts among its work's. Without these, its regions are the work's. */
  readonly bases?: readonly Pointer[];
}

/** Calls that one thread makes in order. They may pass data to each other through that thread's scratch memory. */
export interface Task {
  readonly calls: readonly Call[];
  /** A rough time on one core, in nanoseconds. */
  readonly cost: number;
}

/** Tasks that may run in any order, or at once. */
export interface Work {
  readonly tasks: readonly Task[];
  readonly scratchBytes: number;
  /** Where each region of its pointers starts among a job's. Without these, its regions are the job's. */
  readonly bases?: readonly Pointer[];
}

/** Elements in memory. Strides count elements, also for quantised types. */
export interface Strided {
  readonly pointer: Pointer;
  readonly strides: readonly number[];
}

export function offsetBy(pointer: Pointer, bytes: number): Pointer {
  return { region: pointer.region, offset: pointer.offset + bytes };
}

/** Where a pointer leads, if its regions start at these places. */
export function resolvePointer(places: readonly Pointer[] | undefined, pointer: Pointer): Pointer {
  return places === undefined ? pointer : offsetBy(places[pointer.region], pointer.offset);
}

export function mergeWork(works: readonly Work[]): Work {
  return {
    tasks: works.flatMap((work) => work.tasks),
    scratchBytes: works.reduce((most, work) => Math.max(most, work.scratchBytes), 0),
  };
}

const asFloat = new Float32Array(1);
const asBits = new Int32Array(asFloat.buffer);

export function floatBits(value: number): number {
  asFloat[0] = value;
  return asBits[0];
}

/** Below this much work (in nanoseconds), handing a task to another core costs more than it saves. */
const SMALLEST_TASK = 4_000;
/** The calling thread computes too, and can return to its event loop only between tasks. */
const LARGEST_TASK = 2_000_000;
/** Tasks are claimed as threads come free, so that a few each even out a slow core. */
const TASKS_PER_THREAD = 4;
const COMFORTABLE_TASK = 50_000;

/** Nanoseconds for each byte that comes from memory, or goes there. */
export const MEMORY_COST = 0.08;

/** How many tasks to cut work of this cost into. */
export function taskCount(cost: number, threads: number): number {
  const forResponsiveness = Math.ceil(cost / LARGEST_TASK);
  if (threads === 1) return Math.max(1, forResponsiveness);
  if (cost < SMALLEST_TASK * threads) return Math.max(1, Math.floor(cost / SMALLEST_TASK));
  const forBalance = Math.min(TASKS_PER_THREAD, Math.ceil(cost / threads / COMFORTABLE_TASK));
  return threads * Math.max(forBalance, Math.ceil(forResponsiveness / threads));
}

const TAPERINGS = 2;

/** Cuts each thread's last piece smaller and smaller, so that cores of unequal speed still finish together. */
export function taperTasks<T>(pieces: readonly T[], threads: number, halves: (piece: T) => T[]): T[] {
  const result = [...pieces];
  for (let turn = 0; turn < TAPERINGS && threads > 1; turn++) result.push(...result.splice(-threads).flatMap(halves));
  return result;
}

export interface Range {
  readonly start: number;
  readonly length: number;
}

/** Cuts `0..extent` into at most `pieces` near-equal ranges that start at multiples of `grain`. */
export function splitRange(extent: number, pieces: number, grain = 1): Range[] {
  const grains = Math.ceil(extent / grain);
  const count = Math.min(pieces, grains);
  return Array.from({ length: count }, (_, piece) => {
    const start = Math.floor((piece * grains) / count) * grain;
    const end = Math.min(extent, Math.floor(((piece + 1) * grains) / count) * grain);
    return { start, length: end - start };
  });
}

export function boxSize(box: readonly Range[]): number {
  return box.reduce((size, { length }) => size * length, 1);
}

/** Cuts a box into about `pieces` smaller ones, along its outermost axes first. */
export function splitBox(extents: readonly number[], pieces: number, grains: readonly number[] = []): Range[][] {
  let boxes: Range[][] = [[]];
  for (const [axis, extent] of extents.entries()) {
    const ranges = splitRange(extent, Math.max(1, Math.ceil(pieces / boxes.length)), grains[axis]);
    boxes = boxes.flatMap((box) => ranges.map((range) => [...box, range]));
  }
  return boxes;
}
