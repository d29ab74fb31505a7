import { roundUp } from "../../base/math.js";
import type { GpuBlock } from "./block.js";
import { type GpuContext, outOfMemory, USAGE } from "./context.js";

interface Copy {
  readonly page: GPUBuffer;
  /** Whole words of the page, of which the wanted bytes start at `skip`. */
  readonly start: number;
  readonly size: number;
  readonly skip: number;
  readonly length: number;
  readonly staging: Staging;
  readonly place: number;
  take(bytes: Uint8Array): void;
}

interface Staging {
  size: number;
  buffer?: GPUBuffer;
}

/** `GPUMapMode.READ` */
const READ = 1;

/** One submission, which ends by bringing some bytes to the host. */
export class Readback {
  readonly #context: GpuContext;
  readonly #copies: Copy[] = [];
  readonly #stagings: Staging[] = [];

  constructor(context: GpuContext) {
    this.#context = context;
  }

  /** `take` gets the range in parts, each valid only during the call. Ranges are taken in order, until one throws. */
  add(block: GpuBlock, offset: number, byteLength: number, take: (bytes: Uint8Array, done: number) => void): void {
    for (const { page, start, length, done } of block.parts(offset, byteLength)) {
      const skip = start % 4;
      const size = roundUp(skip + length, 4);
      let staging = this.#stagings.at(-1);
      if (staging === undefined || staging.size + size > this.#context.target.pageBytes) {
        staging = { size: 0 };
        this.#stagings.push(staging);
      }
      const place = staging.size;
      this.#copies.push({
        page,
        start: start - skip,
        size,
        skip,
        length,
        staging,
        place,
        take: (bytes) => take(bytes, done),
      });
      staging.size += size;
    }
  }

  async submit(what: string, encode: (encoder: GPUCommandEncoder) => void): Promise<void> {
    const context = this.#context;
    const { device } = context;
    context.checkAlive();
    let mapping: Promise<PromiseSettledResult<unknown>[]> | undefined;
    try {
      const failure = await context.watch(what, () => {
        for (const each of this.#stagings) {
          each.buffer = device.createBuffer({ size: each.size, usage: USAGE.mapRead | USAGE.copyTo });
        }
        const encoder = device.createCommandEncoder();
        encode(encoder);
        for (const { page, start, size, staging, place } of this.#copies) {
          encoder.copyBufferToBuffer(page, start, staging.buffer as GPUBuffer, place, size);
        }
        device.queue.submit([encoder.finish()]);
        mapping = Promise.allSettled(this.#stagings.map(({ buffer }) => buffer?.mapAsync(READ)));
      });
      const refused = (mapping && (await context.waitFor(mapping)))?.find((outcome) => outcome.status === "rejected");
      if (failure) throw failure;
      // Mapping takes memory on the host, and the lack of it is a RangeError.
      if (refused?.reason instanceof RangeError) throw outOfMemory(this.#demand(), refused.reason);
      if (refused) throw await context.explain(what, refused.reason);
      const mapped = this.#mapped();
      for (const { staging, place, skip, length, take } of this.#copies) {
        take(new Uint8Array(mapped.get(staging) as ArrayBuffer, place + skip, length));
      }
    } finally {
      for (const { buffer } of this.#stagings) buffer?.destroy();
    }
  }

  #mapped(): Map<Staging, ArrayBuffer> {
    try {
      return new Map(this.#stagings.map((each) => [each, (each.buffer as GPUBuffer).getMappedRange()]));
    } catch (cause) {
      throw cause instanceof RangeError ? outOfMemory(this.#demand(), cause) : this.#context.failure("a read", cause);
    }
  }

  #demand(): string {
    return `reading ${this.#stagings.reduce((total, { size }) => total + size, 0)} bytes back`;
  }
}
