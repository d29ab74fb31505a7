// The heap that all of a thread's devices share. Its main segment is a shared WebAssembly memory, which native code
// addresses too. Blocks that need no 32-bit address can spill to further SharedArrayBuffers. Each segment is managed by
// best fit, and where the native host is loaded it asks for huge pages and returns freed memory to the OS.
import { GgmlError } from "../base/errors.js";
import { FreeRanges } from "../base/free-ranges.js";
import { nativeHostIfLoaded } from "../base/host/native.js";
import { roundDown, roundUp } from "../base/math.js";

export interface Block {
  readonly byteLength: number;
  /** The address in the WebAssembly memory; undefined if the block has spilled. */
  readonly wasmAddress: number | undefined;
  /** The address for native code; undefined until the native host is loaded. */
  readonly nativeAddress: number | undefined;
  /** A view, valid until the block is freed. A block may be longer than the longest view that the runtime allows. */
  bytes(offset: number, length: number): Uint8Array;
  /** Fills the block with zeros. Its contents start unspecified. */
  clear(): void;
  /** Idempotent. */
  free(): void;
}

interface HeapUsage {
  readonly blocks: number;
  /** In live blocks, each rounded up to whole cache lines. */
  readonly usedBytes: number;
  /** The size of the WebAssembly memory, which never shrinks. */
  readonly wasmBytes: number;
  /** The total size of the spill segments. */
  readonly spillBytes: number;
}

export const PAGE = 4096;
const CACHE_LINE = 64;
const LARGE_BLOCK = 64 * 2 ** 10;
const WASM_PAGE = 64 * 2 ** 10;
const WASM_LIMIT = 2 ** 32;
const INITIAL_WASM_BYTES = 2 ** 20;
/** Blocks that may spill leave the rest of the WebAssembly memory to those that may not. */
const SPILL_FROM = 2 ** 31;
const SPILL_SEGMENT = 2 ** 30;

let wasm: { readonly memory: WebAssembly.Memory; readonly segment: HeapSegment } | undefined;
const spills = new Set<HeapSegment>();
let blocks = 0;

/** A block aligned to a cache line, or to a page if it is large. With `spill`, WebAssembly may be unable to reach it. */
export function allocate(byteLength: number, options?: { spill?: boolean }): Block {
  if (!Number.isInteger(byteLength) || byteLength < 0) {
    throw new GgmlError("ARGUMENT", `cannot allocate ${byteLength} bytes: a size is a whole number, 0 or more`);
  }
  const alignment = byteLength >= LARGE_BLOCK ? PAGE : CACHE_LINE;
  const preferred = options?.spill
    ? (allocateInWasm(byteLength, alignment, SPILL_FROM) ?? allocateInSpill(byteLength, alignment))
    : undefined;
  const block = preferred ?? allocateInWasm(byteLength, alignment, WASM_LIMIT);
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

/** The runtime reports a failed allocation as a RangeError. */
function unlessOutOfMemory<T>(reserve: () => T): T | undefined {
  try {
    return reserve();
  } catch (error) {
    if (error instanceof RangeError) return undefined;
    throw error;
  }
}

function openWasm(): NonNullable<typeof wasm> {
  if (wasm) return wasm;
  const limits = { initial: INITIAL_WASM_BYTES / WASM_PAGE, maximum: WASM_LIMIT / WASM_PAGE, shared: true };
  const memory = unlessOutOfMemory(() => new WebAssembly.Memory(limits));
  if (!memory) {
    const advice = "in Node, is ulimit -v set? In a browser, close other tabs, or try a 64-bit device";
    throw new GgmlError("OUT_OF_MEMORY", `cannot reserve address space for a WebAssembly memory; ${advice}`);
  }
  wasm = { memory, segment: new HeapSegment(memory.buffer) };
  return wasm;
}

/** Allocates in the WebAssembly memory, unless its usage or its size would then exceed `limit` bytes. */
function allocateInWasm(byteLength: number, alignment: number, limit: number): Block | undefined {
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
      unlessOutOfMemory(() => memory.grow(Math.ceil((bytes - segment.capacity) / WASM_PAGE)));
    if ((growTo(generous) ?? growTo(needed)) === undefined) return undefined;
    segment.extend(memory.buffer);
    start = segment.take(length, alignment);
  }
  return start === undefined ? undefined : new HeapBlock(segment, start, byteLength);
}

function allocateInSpill(byteLength: number, alignment: number): Block | undefined {
  const length = footprint(byteLength);
  for (const segment of spills) {
    const start = segment.take(length, alignment);
    if (start !== undefined) return new HeapBlock(segment, start, byteLength);
  }
  const buffer = unlessOutOfMemory(() => new SharedArrayBuffer(Math.max(SPILL_SEGMENT, roundUp(length, PAGE)) + PAGE));
  if (!buffer) return undefined;
  spills.add(new HeapSegment(buffer));
  return allocateInSpill(byteLength, alignment);
}

function footprint(byteLength: number): number {
  return roundUp(Math.max(1, byteLength), CACHE_LINE);
}

class HeapBlock implements Block {
  readonly byteLength: number;
  readonly #start: number;
  #segment: HeapSegment | undefined;
  /** The memory is fresh, and no address or view of it has been handed out, so `clear` can skip it. */
  #isZero: boolean;

  constructor(segment: HeapSegment, start: number, byteLength: number) {
    this.#isZero = start >= segment.zeroFrom;
    segment.zeroFrom = Math.max(segment.zeroFrom, start + footprint(byteLength));
    this.#segment = segment;
    this.#start = start;
    this.byteLength = byteLength;
    blocks++;
  }

  get wasmAddress(): number | undefined {
    return this.#expose() === wasm?.segment ? this.#start : undefined;
  }

  get nativeAddress(): number | undefined {
    const base = this.#expose().address;
    return base === undefined ? undefined : base + this.#start;
  }

  bytes(offset: number, length: number): Uint8Array {
    if (!(offset >= 0 && length >= 0 && offset + length <= this.byteLength)) {
      throw new GgmlError("INDEX", `${length} bytes at offset ${offset} lie outside a block of ${this.byteLength}`);
    }
    const segment = this.#expose();
    try {
      return segment.bytes(this.#start + offset, length);
    } catch (cause) {
      throw new GgmlError("OUT_OF_MEMORY", `one array cannot span ${length} bytes; take a part at a time`, { cause });
    }
  }

  clear(): void {
    const segment = this.#live();
    if (!this.#isZero) segment.zero(this.#start, this.#start + footprint(this.byteLength));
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

  #expose(): HeapSegment {
    this.#isZero = false;
    return this.#live();
  }

  #live(): HeapSegment {
    if (this.#segment) return this.#segment;
    throw new GgmlError("DISPOSED", `a block of ${this.byteLength} bytes was used after it was freed`);
  }
}

const MAX_SYSTEM_PAGE = 64 * 2 ** 10;
const HUGE_PAGE = 2 * 2 ** 20;
/** A program that needs less than this should not pay for zeroing huge pages. */
const SMALL_PAGES_UP_TO = 2 * HUGE_PAGE;
/** Free pages are returned once usage is this far below its peak, so that an allocate/free loop does not thrash. */
const TRIM_AFTER = 32 * 2 ** 20;
/** Kernels prefetch up to about this far past their operands. */
const MAX_PREFETCH_DISTANCE = 8 * PAGE;

/** One shared buffer, from which blocks are allocated. Positions are byte offsets from its first page boundary. */
class HeapSegment {
  readonly free = new FreeRanges();
  buffer: ArrayBufferLike;
  capacity = 0;
  used = 0;
  /** Memory from this position on has never been allocated, and so is still zero. */
  zeroFrom = 0;
  /** Where position 0 lies in the buffer. */
  readonly #origin: number;
  #address: number | undefined;
  #peak = 0;
  #hugeUpTo = SMALL_PAGES_UP_TO;
  #prefaultedUpTo = 0;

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

  /** Adopts a longer buffer over the same memory, after `memory.grow`. */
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
    this.#prefaultAround(start + length);
    return start;
  }

  give(start: number, length: number): void {
    this.free.give(start, length);
    this.used -= length;
    if (this.#peak - this.used >= TRIM_AFTER) this.trim();
  }

  trim(): void {
    // Memory that was never allocated must stay zero, which discarding does not promise on every system.
    for (const { start, length } of this.free.atLeast(HUGE_PAGE))
      this.#discard(start, Math.min(start + length, this.zeroFrom));
    this.#peak = this.used;
  }

  bytes(start: number, length: number): Uint8Array {
    return new Uint8Array(this.buffer, this.#origin + start, length);
  }

  /** Both ends are multiples of 8. */
  zero(start: number, end: number): void {
    const zeroed = nativeHostIfLoaded()?.discardLeavesZeros ? this.#discard(start, end) : undefined;
    const [from, to] = zeroed ?? [end, end];
    // On shared memory, `fill` stores one element at a time: wide ones are faster.
    new Float64Array(this.buffer, this.#origin + start, (from - start) / 8).fill(0);
    new Float64Array(this.buffer, this.#origin + to, (end - to) / 8).fill(0);
  }

  /** Releases a range's whole huge pages to the OS, if possible. Returns the part that was released. */
  #discard(start: number, end: number): [number, number] | undefined {
    const base = this.address;
    if (base === undefined) return undefined;
    const from = roundUp(base + start, HUGE_PAGE);
    const to = roundDown(base + end, HUGE_PAGE);
    return from < to && nativeHostIfLoaded()?.discard(from, to - from) ? [from - base, to - base] : undefined;
  }

  /**
   * A prefetch from an untouched page walks the page tables and maps nothing, every time, which makes small kernels
   * several times slower. Reading the page once maps it to the shared zero page, and takes no memory.
   */
  #prefaultAround(end: number): void {
    const from = Math.max(this.#prefaultedUpTo, roundUp(end, PAGE) - MAX_PREFETCH_DISTANCE);
    const to = Math.min(this.capacity, roundUp(end, PAGE) + MAX_PREFETCH_DISTANCE);
    for (let page = from; page < to; page += PAGE) Atomics.load(this.bytes(page, 1), 0);
    this.#prefaultedUpTo = Math.max(this.#prefaultedUpTo, to);
  }

  /** Covers the segment rather than each block, since a small model's matrices are each less than a huge page. */
  #preferHugePages(): void {
    const base = this.address;
    if (this.#hugeUpTo >= this.capacity || base === undefined) return;
    // madvise takes only whole pages of the system's size, which may be larger than `PAGE`.
    const [from, to] = [this.#hugeUpTo, this.capacity].map((at) => roundDown(base + at, MAX_SYSTEM_PAGE));
    nativeHostIfLoaded()?.preferHugePages?.(from, to - from);
    this.#hugeUpTo = this.capacity;
  }
}
