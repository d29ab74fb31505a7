import { roundUp } from "../../../base/free-ranges.js";
import { allocate, type Block, wasmAddressOf } from "../../memory/heap.js";
import { PAGE } from "../../memory/segment.js";

/** Every thread's scratch memory, shared by all jobs. Thread `i` has `stride` bytes at `address + i * stride`. */
export interface Scratch {
  readonly block: Block;
  readonly address: number;
  readonly stride: number;
  readonly threads: number;
}

let current: Scratch | undefined;
let pinned: Scratch | undefined;

/** Grows the scratch memory if it is too small. It never shrinks. */
export function reserveScratch(byteLength: number, threadCount: number): Scratch {
  // A spare page keeps one core's prefetcher off the next core's lines.
  const stride = Math.max(roundUp(byteLength, PAGE) + PAGE, current?.stride ?? 0);
  const threads = Math.max(threadCount, current?.threads ?? 0);
  if (current?.stride === stride && current.threads === threads) return current;
  const block = allocate(stride * threads);
  if (current !== pinned) current?.block.free();
  current = { block, address: wasmAddressOf(block), stride, threads };
  return current;
}

/** Valid until the next job is made. */
export function currentScratch(): Scratch {
  return current ?? reserveScratch(0, 1);
}

/** Valid until it is unpinned, since workers go on using it while the caller makes other jobs. */
export function pinScratch(): Scratch {
  pinned = currentScratch();
  return pinned;
}

export function unpinScratch(): void {
  if (pinned !== current) pinned?.block.free();
  pinned = undefined;
}
