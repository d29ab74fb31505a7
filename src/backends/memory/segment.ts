import { FreeRanges, roundDown, roundUp } from "../../base/free-ranges.js";
import { nativeHostIfLoaded } from "../../base/host/native.js";

export const PAGE = 4096;
const LARGEST_SYSTEM_PAGE = 64 * 2 ** 10;
const HUGE_PAGE = 2 * 2 ** 20;
/** A program that needs less than this should not pay for zeroing huge pages. */
const SMALL_PAGES_UP_TO = 2 * HUGE_PAGE;
/** Pages go back to the system once use has fallen this far, so that a loop of allocating and freeing keeps its own. */
const TRIM_AFTER = 32 * 2 ** 20;
/** Kernels prefetch up to about this far past their operands. */
const PREFETCH_REACH = 8 * PAGE;

/** One shared buffer, from which blocks are cut. Positions count bytes from the first page boundary in it. */
export class Segment {
  readonly free = new FreeRanges();
  buffer: ArrayBufferLike;
  capacity = 0;
  used = 0;
  /** Nothing from here on was ever part of a block, so it holds the zeros that it came with. */
  blankFrom = 0;
  /** Where position 0 lies in the buffer. */
  readonly #origin: number;
  #address: number | undefined;
  #peak = 0;
  #hugeUpTo = SMALL_PAGES_UP_TO;
  #mappedUpTo = 0;

  constructor(buffer: ArrayBufferLike) {
    const address = nativeHostIfLoaded()?.addressOf(buffer) ?? 0;
    this.#origin = roundUp(address, PAGE) - address;
    this.buffer = buffer;
    this.extend(buffer);
  }

  /** The address of position 0 for native code, once the native host is loaded. */
  get address(): number | undefined {
    if (this.#address === undefined) {
      const host = nativeHostIfLoaded();
      if (host) this.#address = host.addressOf(this.buffer) + this.#origin;
    }
    return this.#address;
  }

  /** Takes a longer buffer over the same memory. */
  extend(buffer: ArrayBufferLike): void {
    const capacity = roundDown(buffer.byteLength - this.#origin, PAGE);
    this.free.give(this.capacity, capacity - this.capacity);
    this.buffer = buffer;
    this.capacity = capacity;
  }

  take(length: number, alignment: number): number | undefined {
    const start = this.free.take(length, alignment);
    if (start === undefined) return undefined;
    this.used += length;
    this.#peak = Math.max(this.#peak, this.used);
    this.#preferHugePages();
    this.#mapAround(start + length);
    return start;
  }

  give(start: number, length: number): void {
    this.free.give(start, length);
    this.used -= length;
    if (this.#peak - this.used >= TRIM_AFTER) this.trim();
  }

  trim(): void {
    for (const { start, length } of this.free.atLeast(HUGE_PAGE)) this.#discard(start, start + length);
    this.#peak = this.used;
  }

  bytes(start: number, length: number): Uint8Array {
    return new Uint8Array(this.buffer, this.#origin + start, length);
  }

  /** Both ends are multiples of 8. */
  zero(start: number, end: number): void {
    const [from, to] = this.#discard(start, end) ?? [end, end];
    // On shared memory, `fill` stores one element at a time: wide ones are faster.
    new Float64Array(this.buffer, this.#origin + start, (from - start) / 8).fill(0);
    new Float64Array(this.buffer, this.#origin + to, (end - to) / 8).fill(0);
  }

  /** Gives the system the whole huge pages in a range, where it can, and says which part now reads as zeros. */
  #discard(start: number, end: number): [number, number] | undefined {
    const base = this.address;
    if (base === undefined) return undefined;
    const from = roundUp(base + start, HUGE_PAGE);
    const to = roundDown(base + end, HUGE_PAGE);
    return from < to && nativeHostIfLoaded()?.discard(from, to - from) ? [from - base, to - base] : undefined;
  }

  /**
   * Each prefetch from a page that was never touched walks the page tables in vain, which makes small kernels several
   * times slower. Reading such a page maps it to the system's zeros, and takes no memory.
   */
  #mapAround(end: number): void {
    const from = Math.max(this.#mappedUpTo, roundUp(end, PAGE) - PREFETCH_REACH);
    const to = Math.min(this.capacity, roundUp(end, PAGE) + PREFETCH_REACH);
    for (let page = from; page < to; page += PAGE) Atomics.load(this.bytes(page, 1), 0);
    this.#mappedUpTo = Math.max(this.#mappedUpTo, to);
  }

  /** Covers the segment rather than each block, since a small model's matrices are each less than a huge page. */
  #preferHugePages(): void {
    const base = this.address;
    if (this.#hugeUpTo >= this.capacity || base === undefined) return;
    // The system takes only whole pages of its own size, which may be larger than ours.
    const [from, to] = [this.#hugeUpTo, this.capacity].map((at) => roundDown(base + at, LARGEST_SYSTEM_PAGE));
    nativeHostIfLoaded()?.preferHugePages(from, to - from);
    this.#hugeUpTo = this.capacity;
  }
}
