import type { DType } from "../dtypes/layout.js";
import type { Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import type { Location } from "../plan/plan.js";
import type { Abilities, Step } from "../plan/step.js";
import type { RemoteBlock } from "./accelerator.js";
import type { Block } from "./memory/heap.js";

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
  demand(node: Node, input: number): "wants" | "accepts" | "refuses";
  /** Packs region 0 in place. */
  packer(dtype: DType, shape: Shape, threads: number): Executable;
  unpack(dtype: DType, rowLength: number, packed: Uint8Array, plain: Uint8Array): void;
}

/** All that a backend has to provide. */
export interface Backend extends Abilities {
  readonly threads: number;
  readonly packing?: Packing;
  /** How many kernels have been generated for it in this process. */
  readonly kernelsGenerated: number;
  allocate(byteLength: number): Block;
  /** Does the slow part of compiling this segment ahead, and yields wherever its caller may pause or give up. */
  warmUp?(segment: Segment): Iterable<undefined>;
  compile(segment: Segment): Executable;
}
