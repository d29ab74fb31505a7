// The backend interface. A backend compiles a segment of a plan into an executable, which is bound to memory and run.
// An accelerator is a backend with memory of its own, and always works beside a host backend.
import type { DType } from "../dtypes/layout.js";
import type { Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import type { Signature } from "../ops/leaves.js";
import type { DynamicSize } from "../plan/dynamic.js";
import type { Capabilities, Location, Step } from "../plan/step.js";
import type { Block } from "./heap.js";

/** Consecutive steps of a plan that are assigned to one backend. */
export interface Segment {
  readonly steps: readonly Step[];
  /** The index in `steps` from which an abort is ignored; it may lie past the end. */
  readonly commitFrom: number;
  locate(node: Node): Location;
  /** Whether a node's storage is in the backend's packed layout. */
  isPacked(node: Node): boolean;
}

/** The memory behind a plan's regions, on each side. A region that the plan does not use may be missing. */
export interface Regions {
  readonly host: readonly (Block | undefined)[];
  readonly remote?: readonly (RemoteBlock | undefined)[];
}

export interface Executable {
  bind(host: Regions["host"], remote?: Regions["remote"]): void;
  /**
   * Lets other threads begin, if it can. `run` or `runSync` must follow, to finish the run. The result tells whether
   * they have done all of the work.
   */
  start?(): () => boolean;
  /** Returns undefined if it finished synchronously. */
  run(signal?: AbortSignal): Promise<void> | undefined;
  runSync(): void;
  dispose(): void;
}

/** An executable, as one part of a run. */
export interface Launch {
  readonly executable: Executable;
  /** False once the commit phase has begun, and for packing a weight. */
  readonly abortable: boolean;
  readonly steps?: readonly Step[];
}

/** Whether a kernel is faster with a weight packed, takes either layout, or needs the plain one. */
export type PackingPreference = "packed" | "either" | "plain";

/** A backend's layout for prepacked frozen weights. It only reorders bytes within panels of whole rows. */
export interface Packing {
  /** The elements in a row, which may span several trailing axes. */
  rowLength(shape: Shape): number;
  /** The rows in a panel; undefined for a tensor that cannot be packed. */
  panelRows(dtype: DType, shape: Shape): number | undefined;
  /** The preference of one use of a frozen weight: as this input of this node. */
  preference(node: Node, input: number): PackingPreference;
  /** Packs each weight in place, in the region with its index. Yields while it compiles, as `warmUp` does. */
  packer(weights: readonly Signature[], threads: number): Generator<undefined, Executable>;
  unpack(dtype: DType, rowLength: number, packed: Uint8Array, plain: Uint8Array): void;
}

export interface Backend extends Capabilities {
  readonly threads: number;
  readonly packing?: Packing;
  /** How many kernels have been generated for it in this process. */
  readonly kernelsGenerated: number;
  allocate(byteLength: number): Block;
  /** Whether the segment can be compiled for any `DynamicSize` with this bound. */
  isResizable?(segment: Segment, bound: number): boolean;
  /** Does the slow part of `compile` in advance, and yields wherever the caller may pause or abort. */
  warmUp?(segment: Segment, dynamic?: DynamicSize): Iterable<undefined>;
  compile(segment: Segment, dynamic?: DynamicSize): Executable;
}

/** A block of an accelerator's memory. */
export interface RemoteBlock {
  readonly byteLength: number;
  /** Whether the block is an up-to-date mirror of a frozen weight, which need not be uploaded again. */
  isCurrent: boolean;
  /** Whether the allocation has failed, which is reported asynchronously. */
  readonly hasFailed: boolean;
  /** Copies the bytes at once. The offset is a multiple of four; so is the length, unless nothing follows. */
  write(offset: number, bytes: Uint8Array): void;
  read(target: Uint8Array, offset: number): Promise<void>;
  /** Waits for the writes so far, and throws if they or the allocation failed. */
  settled(): Promise<void>;
  /** Idempotent. */
  free(): void;
}

/** A range of bytes to copy, which has the same region and offset on both sides. */
export interface Transfer {
  readonly region: number;
  readonly offset: number;
  readonly byteLength: number;
}

/** One submission to an accelerator: uploads, then steps, then downloads. Any of the three may be empty. */
export interface RemoteSegment extends Segment {
  readonly uploads: readonly Transfer[];
  readonly downloads: readonly Transfer[];
}

export interface AdapterInfo {
  /** The adapter's name, as its driver reports it. */
  readonly name: string;
  /** Whether the adapter is emulated on the CPU, in which case its speed says nothing about a GPU's. */
  readonly isSoftware: boolean;
}

/** A backend with memory of its own, such as a GPU. The host's backends take the steps that it does not support. */
export interface Accelerator extends Capabilities {
  readonly adapter: AdapterInfo;
  readonly kernelsGenerated: number;
  /** The block is zero-filled. */
  allocate(byteLength: number): RemoteBlock;
  compile(segment: RemoteSegment): Executable;
  dispose(): void;
}
