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
  readonly places?: readonly Pointer[];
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
  readonly places?: readonly Pointer[];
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
export function among(places: readonly Pointer[] | undefined, pointer: Pointer): Pointer {
  return places === undefined ? pointer : offsetBy(places[pointer.region], pointer.offset);
}

const asFloat = new Float32Array(1);
const asBits = new Int32Array(asFloat.buffer);

export function floatBits(value: number): number {
  asFloat[0] = value;
  return asBits[0];
}
