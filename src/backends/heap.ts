import { GgmlError } from "../base/errors.js";
import { FreeRanges } from "../base/free-ranges.js";
import { nativeHostIfLoaded } from "../base/host/native.js";
import { roundDown, roundUp } from "../base/math.js";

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
export class HeapSegment {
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

/**
 * The heap that all of a thread's devices share: a shared WebAssembly memory, which native code addresses too, and
 * further shared buffers for devices that can do without WebAssembly's 32-bit addresses.
 */

export interface Block {
  readonly byteLength: number;
  /** Where it lies in the WebAssembly memory, unless it has spilled. */
  readonly wasmAddress: number | undefined;
  /** Where it lies for native code, once the native host is loaded. */
  readonly nativeAddress: number | undefined;
  /** A view, valid until the block is freed. A block may be longer than the longest view that the runtime allows. */
  bytes(offset: number, length: number): Uint8Array;
  /** Fills it with zeros. Until then its contents are unspecified. */
  clear(): void;
  /** Idempotent. */
  free(): void;
}

export interface HeapUsage {
  readonly blocks: number;
  /** In live blocks, each rounded up to whole cache lines. */
  readonly usedBytes: number;
  /** The size of the WebAssembly memory, which never shrinks. */
  readonly wasmBytes: number;
  /** The size of the further buffers. */
  readonly spillBytes: number;
}

const CACHE_LINE = 64;
const LARGE_BLOCK = 64 * 2 ** 10;
const WASM_PAGE = 64 * 2 ** 10;
const WASM_LIMIT = 2 ** 32;
const FIRST_WASM_BYTES = 2 ** 20;
/** Blocks that may spill leave the rest of the WebAssembly memory to those that may not. */
const SPILL_FROM = 2 ** 31;
const SPILL_SEGMENT = 2 ** 30;

let wasm: { readonly memory: WebAssembly.Memory; readonly segment: HeapSegment } | undefined;
const spills = new Set<HeapSegment>();
let blocks = 0;

function footprint(byteLength: number): number {
  return roundUp(Math.max(1, byteLength), CACHE_LINE);
}

class HeapBlock implements Block {
  readonly byteLength: number;
  readonly #start: number;
  #segment: HeapSegment | undefined;
  /** Its memory is new, and nobody has been given a way to write to it. */
  #isBlank: boolean;

  constructor(segment: HeapSegment, start: number, byteLength: number) {
    this.#isBlank = start >= segment.blankFrom;
    segment.blankFrom = Math.max(segment.blankFrom, start + footprint(byteLength));
    this.#segment = segment;
    this.#start = start;
    this.byteLength = byteLength;
    blocks++;
  }

  get wasmAddress(): number | undefined {
    return this.#exposed() === wasm?.segment ? this.#start : undefined;
  }

  get nativeAddress(): number | undefined {
    const base = this.#exposed().address;
    return base === undefined ? undefined : base + this.#start;
  }

  bytes(offset: number, length: number): Uint8Array {
    if (!(offset >= 0 && length >= 0 && offset + length <= this.byteLength)) {
      throw new GgmlError("INDEX", `${length} bytes at offset ${offset} lie outside a block of ${this.byteLength}`);
    }
    const segment = this.#exposed();
    try {
      return segment.bytes(this.#start + offset, length);
    } catch (cause) {
      throw new GgmlError("OUT_OF_MEMORY", `one array cannot span ${length} bytes; take a part at a time`, { cause });
    }
  }

  clear(): void {
    const segment = this.#live();
    if (!this.#isBlank) segment.zero(this.#start, this.#start + footprint(this.byteLength));
  }

  free(): void {
    const segment = this.#segment;
    if (!segment) return;
    this.#segment = undefined;
    blocks--;
    segment.give(this.#start, footprint(this.byteLength));
    // The garbage collector is in no hurry to free a buffer.
    if (segment.used === 0 && spills.delete(segment)) segment.trim();
  }

  #exposed(): HeapSegment {
    this.#isBlank = false;
    return this.#live();
  }

  #live(): HeapSegment {
    if (this.#segment) return this.#segment;
    throw new GgmlError("DISPOSED", `a block of ${this.byteLength} bytes was used after it was freed`);
  }
}

/** The runtime says that it has no memory with a RangeError. */
function unlessExhausted<T>(obtain: () => T): T | undefined {
  try {
    return obtain();
  } catch (error) {
    if (error instanceof RangeError) return undefined;
    throw error;
  }
}

function openWasm(): NonNullable<typeof wasm> {
  if (wasm) return wasm;
  const limits = { initial: FIRST_WASM_BYTES / WASM_PAGE, maximum: WASM_LIMIT / WASM_PAGE, shared: true };
  const memory = unlessExhausted(() => new WebAssembly.Memory(limits));
  if (!memory) {
    const advice = "in Node, is ulimit -v set? In a browser, close other tabs, or try a 64-bit device";
    throw new GgmlError("OUT_OF_MEMORY", `cannot reserve address space for a WebAssembly memory; ${advice}`);
  }
  wasm = { memory, segment: new HeapSegment(memory.buffer) };
  return wasm;
}

/** Finds room in the WebAssembly memory, unless that would put more than `limit` bytes in use, or grow it past that. */
function inWasm(byteLength: number, alignment: number, limit: number): Block | undefined {
  const { memory, segment } = openWasm();
  const length = footprint(byteLength);
  if (segment.used + length > limit) return undefined;
  let start = segment.take(length, alignment);
  if (start === undefined) {
    const needed = roundUp(segment.free.freeFrom(segment.capacity), alignment) + length;
    if (needed > limit) return undefined;
    // Growing interrupts every thread, so do it seldom.
    const generous = Math.max(needed, Math.min(limit, segment.capacity * 1.5));
    const growTo = (bytes: number): number | undefined =>
      unlessExhausted(() => memory.grow(Math.ceil((bytes - segment.capacity) / WASM_PAGE)));
    if ((growTo(generous) ?? growTo(needed)) === undefined) return undefined;
    segment.extend(memory.buffer);
    start = segment.take(length, alignment);
  }
  return start === undefined ? undefined : new HeapBlock(segment, start, byteLength);
}

function inSpill(byteLength: number, alignment: number): Block | undefined {
  const length = footprint(byteLength);
  for (const segment of spills) {
    const start = segment.take(length, alignment);
    if (start !== undefined) return new HeapBlock(segment, start, byteLength);
  }
  const buffer = unlessExhausted(() => new SharedArrayBuffer(Math.max(SPILL_SEGMENT, roundUp(length, PAGE)) + PAGE));
  if (!buffer) return undefined;
  spills.add(new HeapSegment(buffer));
  return inSpill(byteLength, alignment);
}

/** A block aligned to a cache line, or to a page if it is large. With `spill`, WebAssembly may be unable to reach it. */
export function allocate(byteLength: number, options?: { spill?: boolean }): Block {
  if (!Number.isInteger(byteLength) || byteLength < 0) {
    throw new GgmlError("ARGUMENT", `cannot allocate ${byteLength} bytes: a size is a whole number, 0 or more`);
  }
  const alignment = byteLength >= LARGE_BLOCK ? PAGE : CACHE_LINE;
  const preferred = options?.spill
    ? (inWasm(byteLength, alignment, SPILL_FROM) ?? inSpill(byteLength, alignment))
    : undefined;
  const block = preferred ?? inWasm(byteLength, alignment, WASM_LIMIT);
  if (block) return block;
  const advice = options?.spill
    ? "dispose of what is no longer needed, or use a smaller type or batch"
    : "WebAssembly addresses 4 GiB at most, so free what you can, pick a smaller type, or in Node use the native backend";
  const { usedBytes } = heapUsage();
  throw new GgmlError("OUT_OF_MEMORY", `cannot allocate ${byteLength} bytes with ${usedBytes} in use: ${advice}`);
}

/** @internal Its type needs the DOM library, which users may not have. */
export function wasmMemory(): WebAssembly.Memory {
  return openWasm().memory;
}

export function wasmAddressOf(block: Block): number {
  const address = block.wasmAddress;
  if (address !== undefined) return address;
  throw new GgmlError("BACKEND", `a block of ${block.byteLength} bytes lies outside the WebAssembly memory`);
}

export function wasmByteLength(): number {
  return wasm?.segment.capacity ?? 0;
}

export function heapUsage(): HeapUsage {
  let usedBytes = wasm?.segment.used ?? 0;
  let spillBytes = 0;
  for (const segment of spills) {
    usedBytes += segment.used;
    spillBytes += segment.capacity;
  }
  return { blocks, usedBytes, wasmBytes: wasmByteLength(), spillBytes };
}
