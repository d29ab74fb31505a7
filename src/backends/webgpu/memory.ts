// GPU memory: blocks that span several buffers, and reading them back to the host through staging buffers.
import { GgmlError } from "../../base/errors.js";
import { roundUp } from "../../base/math.js";
import type { RemoteBlock } from "../backend.js";
import { type GpuContext, outOfMemory, USAGE } from "./context.js";

/** No GPU has more, and allocating that page by page would take long to fail. */
const MAX_BLOCK_BYTES = 2 ** 38;

/** `GPUMapMode.READ` */
const READ = 1;

/** GPU memory of any size, as a sequence of pages: buffers that can each be bound whole. */
export class GpuBlock implements RemoteBlock {
  readonly byteLength: number;
  isCurrent = false;
  /** Set until the allocation and the writes are known to have succeeded or failed. */
  pending: Promise<void> | undefined;
  readonly #context: GpuContext;
  #pages: GPUBuffer[] | undefined = [];
  #failure: GgmlError | undefined;

  constructor(context: GpuContext, byteLength: number) {
    const { device, target } = context;
    context.checkAlive();
    if (byteLength > MAX_BLOCK_BYTES) throw outOfMemory(`${byteLength} bytes`);
    this.byteLength = byteLength;
    this.#context = context;
    const usage = USAGE.storage | USAGE.copyFrom | USAGE.copyTo;
    this.#captureErrors(() => {
      for (let start = 0; start < byteLength; start += target.pageBytes) {
        const size = Math.min(target.pageBytes, roundUp(byteLength - start, 16));
        this.#pages?.push(device.createBuffer({ size, usage }));
      }
    });
  }

  get hasFailed(): boolean {
    return this.#failure !== undefined;
  }

  /** Throws if the block has failed or has been freed. */
  get pages(): readonly GPUBuffer[] {
    if (this.#failure) throw this.#failure;
    if (this.#pages) return this.#pages;
    throw new GgmlError("DISPOSED", `a block of ${this.byteLength} bytes was used after it was freed`);
  }

  /** Splits a range at page boundaries. `done` counts the bytes before each part. */
  *parts(offset: number, length: number): Iterable<{ page: GPUBuffer; start: number; length: number; done: number }> {
    const { pageBytes } = this.#context.target;
    for (let done = 0; done < length; ) {
      const start = (offset + done) % pageBytes;
      const part = Math.min(length - done, pageBytes - start);
      yield { page: this.pages[Math.floor((offset + done) / pageBytes)], start, length: part, done };
      done += part;
    }
  }

  write(offset: number, bytes: Uint8Array): void {
    this.#context.checkAlive();
    this.#captureErrors(() => this.enqueueWrite(offset, bytes));
  }

  /** For a caller that captures errors itself. */
  enqueueWrite(offset: number, bytes: Uint8Array): void {
    for (const { page, start, length, done } of this.parts(offset, bytes.length)) {
      let part = bytes.subarray(done, done + length);
      // WebGPU writes whole words, and some implementations refuse shared memory.
      if (length % 4 !== 0 || !(bytes.buffer instanceof ArrayBuffer)) {
        part = new Uint8Array(roundUp(length, 4));
        part.set(bytes.subarray(done, done + length));
      }
      this.#context.device.queue.writeBuffer(page, start, part as Uint8Array<ArrayBuffer>);
    }
  }

  async read(target: Uint8Array, offset: number): Promise<void> {
    await this.pending;
    const readback = new Readback(this.#context);
    readback.add(this, offset, target.length, (bytes, done) => target.set(bytes, done));
    await readback.submit("reading a variable", () => {});
  }

  async settled(): Promise<void> {
    await this.read(new Uint8Array(Math.min(4, this.byteLength)), 0);
  }

  free(): void {
    for (const page of this.#pages ?? []) page.destroy();
    this.#pages = undefined;
  }

  #captureErrors(calls: () => void): void {
    const outcome = this.#context.captureErrors(`${this.byteLength} bytes`, calls);
    const pending = Promise.all([this.pending, outcome]).then(([, failure]) => {
      if (this.pending === pending) this.pending = undefined;
      this.#failure ??= failure;
      // The pages that were allocated are now useless, and other blocks may need the memory.
      if (failure) this.free();
    });
    this.pending = pending;
  }
}

interface ReadbackCopy {
  readonly page: GPUBuffer;
  /** A word-aligned range of the page, in which the wanted bytes start at `skip`. */
  readonly start: number;
  readonly size: number;
  readonly skip: number;
  readonly length: number;
  readonly staging: Staging;
  readonly stagingOffset: number;
  onBytes(bytes: Uint8Array): void;
}

interface Staging {
  size: number;
  buffer?: GPUBuffer;
}

/** One submission, which ends by copying some ranges to the host. */
export class Readback {
  readonly #context: GpuContext;
  readonly #copies: ReadbackCopy[] = [];
  readonly #stagings: Staging[] = [];

  constructor(context: GpuContext) {
    this.#context = context;
  }

  /** `onBytes` gets the range in parts, valid only during the call. Ranges arrive in order, until a call throws. */
  add(block: GpuBlock, offset: number, byteLength: number, onBytes: (bytes: Uint8Array, done: number) => void): void {
    for (const { page, start, length, done } of block.parts(offset, byteLength)) {
      const skip = start % 4;
      const size = roundUp(skip + length, 4);
      let staging = this.#stagings.at(-1);
      if (staging === undefined || staging.size + size > this.#context.target.pageBytes) {
        staging = { size: 0 };
        this.#stagings.push(staging);
      }
      const range = { start: start - skip, size, skip, length };
      const deliver = (bytes: Uint8Array): void => onBytes(bytes, done);
      this.#copies.push({ page, ...range, staging, stagingOffset: staging.size, onBytes: deliver });
      staging.size += size;
    }
  }

  async submit(what: string, encode: (encoder: GPUCommandEncoder) => void): Promise<void> {
    const context = this.#context;
    const { device } = context;
    context.checkAlive();
    let mapping: Promise<PromiseSettledResult<unknown>[]> | undefined;
    try {
      const failure = await context.captureErrors(what, () => {
        for (const each of this.#stagings) {
          each.buffer = device.createBuffer({ size: each.size, usage: USAGE.mapRead | USAGE.copyTo });
        }
        const encoder = device.createCommandEncoder();
        encode(encoder);
        for (const { page, start, size, staging, stagingOffset } of this.#copies) {
          encoder.copyBufferToBuffer(page, start, staging.buffer as GPUBuffer, stagingOffset, size);
        }
        device.queue.submit([encoder.finish()]);
        mapping = Promise.allSettled(this.#stagings.map(({ buffer }) => buffer?.mapAsync(READ)));
      });
      const refused = (mapping && (await context.waitFor(mapping)))?.find((outcome) => outcome.status === "rejected");
      if (failure) throw failure;
      // Mapping takes memory on the host, and the lack of it is a RangeError.
      if (refused?.reason instanceof RangeError) throw outOfMemory(this.#description(), refused.reason);
      if (refused) throw await context.explain(what, refused.reason);
      const mapped = this.#mapped();
      for (const { staging, stagingOffset, skip, length, onBytes } of this.#copies) {
        onBytes(new Uint8Array(mapped.get(staging) as ArrayBuffer, stagingOffset + skip, length));
      }
    } finally {
      for (const { buffer } of this.#stagings) buffer?.destroy();
    }
  }

  #mapped(): Map<Staging, ArrayBuffer> {
    try {
      return new Map(this.#stagings.map((each) => [each, (each.buffer as GPUBuffer).getMappedRange()]));
    } catch (cause) {
      throw cause instanceof RangeError
        ? outOfMemory(this.#description(), cause)
        : this.#context.failure("a read", cause);
    }
  }

  #description(): string {
    return `reading ${this.#stagings.reduce((total, { size }) => total + size, 0)} bytes back`;
  }
}
