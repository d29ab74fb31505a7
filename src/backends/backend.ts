import type { DType } from "../dtypes/layout.js";
import type { Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import type { Location } from "../plan/plan.js";
import type { Capabilities, Step } from "../plan/step.js";
import type { Block } from "./heap.js";

/** Consecutive steps of a plan that fall to one backend. */
export interface Segment {
  readonly steps: readonly Step[];
  /** The index in `steps` from which an abort is ignored; it may lie past the end. */
  readonly commitFrom: number;
  locate(node: Node): Location;
  /** Whether a node's storage is in the backend's packed form. */
  isPacked(node: Node): boolean;
}

export interface Executable {
  /** Says where the plan's regions lie. A region that the plan does not use may be missing. */
  bind(regions: readonly (Block | undefined)[], remote?: readonly (RemoteBlock | undefined)[]): void;
  /** Gives undefined if it has finished already. */
  run(signal?: AbortSignal): Promise<void> | undefined;
  runSync(): void;
  dispose(): void;
}

/** A layout in which a backend multiplies frozen weights faster. It reorders bytes within panels of whole rows. */
export interface Packing {
  /** How many elements a row has. It may take in several of the last axes. */
  rowLength(shape: Shape): number;
  /** How many rows a panel has; undefined for a tensor that cannot be packed. */
  panelRows(dtype: DType, shape: Shape): number | undefined;
  /** What one use of a frozen weight, as this input of this node, makes of the packed form. */
  preference(node: Node, input: number): "packed" | "either" | "plain";
  /** Packs region 0 in place. */
  packer(dtype: DType, shape: Shape, threads: number): Executable;
  unpack(dtype: DType, rowLength: number, packed: Uint8Array, plain: Uint8Array): void;
}

/** All that a backend has to provide. */
export interface Backend extends Capabilities {
  readonly threads: number;
  readonly packing?: Packing;
  /** How many kernels have been generated for it in this process. */
  readonly kernelsGenerated: number;
  allocate(byteLength: number): Block;
  /** Does the slow part of compiling this segment ahead, and yields wherever its caller may pause or give up. */
  warmUp?(segment: Segment): Iterable<undefined>;
  compile(segment: Segment): Executable;
}

// A backend with memory of its own, such as a GPU. The host's backends take the steps that it leaves.

export interface RemoteBlock {
  readonly byteLength: number;
  /** Whether it is a copy of a frozen weight that need not be uploaded again. */
  isCurrent: boolean;
  /** Whether it has turned out that there was no room for it. */
  readonly hasFailed: boolean;
  /** Copies the bytes at once. The offset is a multiple of four; so is the length, unless nothing follows. */
  write(offset: number, bytes: Uint8Array): void;
  read(target: Uint8Array, offset: number): Promise<void>;
  /** Waits for the writes so far, and throws if they or the allocation failed. */
  settled(): Promise<void>;
  /** Idempotent. */
  free(): void;
}

/** Bytes that lie at the same place in a region on both sides. */
export interface Transfer {
  readonly region: number;
  readonly offset: number;
  readonly byteLength: number;
}

/** What an accelerator does in one submission: uploads, then steps, then downloads. Any of them may be none. */
export interface RemoteSegment extends Segment {
  readonly uploads: readonly Transfer[];
  readonly downloads: readonly Transfer[];
}

export interface AdapterInfo {
  /** As its driver describes it. */
  readonly name: string;
  /** Whether it is an emulation on the CPU, whose speed says nothing about a GPU's. */
  readonly isSoftware: boolean;
}

export interface Accelerator extends Capabilities {
  readonly adapter: AdapterInfo;
  readonly kernelsGenerated: number;
  /** Full of zeros. */
  allocate(byteLength: number): RemoteBlock;
  compile(segment: RemoteSegment): Executable;
  dispose(): void;
}
