// A backend with memory of its own, such as a GPU. The host's backends take the steps that it leaves.
import type { Abilities } from "../plan/step.js";
import type { Executable, Segment } from "./backend.js";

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

export interface Accelerator extends Abilities {
  readonly adapter: AdapterInfo;
  readonly kernelsGenerated: number;
  /** Full of zeros. */
  allocate(byteLength: number): RemoteBlock;
  compile(segment: RemoteSegment): Executable;
  dispose(): void;
}
