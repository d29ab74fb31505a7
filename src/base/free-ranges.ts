import { roundUp } from "./math.js";

interface FreeRange {
  readonly start: number;
  readonly length: number;
}

/** The free list of a best-fit allocator, which coalesces neighbouring ranges. The heap and the arena both use it. */
export class FreeRanges {
  /** Shortest first, then lowest first. */
  readonly #sorted: FreeRange[] = [];
  readonly #byStart = new Map<number, FreeRange>();
  readonly #byEnd = new Map<number, FreeRange>();

  /** Allocates from the shortest range that fits `length` at this alignment, and returns the start. */
  take(length: number, alignment: number): number | undefined {
    for (let index = this.#lowerBound(length, 0); index < this.#sorted.length; index++) {
      const range = this.#sorted[index];
      const start = roundUp(range.start, alignment);
      const spare = range.start + range.length - (start + length);
      if (spare < 0) continue;
      this.#remove(range);
      this.#insert(range.start, start - range.start);
      this.#insert(start + length, spare);
      return start;
    }
    return undefined;
  }

  give(start: number, length: number): void {
    const before = this.#byEnd.get(start);
    const after = this.#byStart.get(start + length);
    if (before) this.#remove(before);
    if (after) this.#remove(after);
    this.#insert(before?.start ?? start, (before?.length ?? 0) + length + (after?.length ?? 0));
  }

  /** Where the free range that ends at `end` starts; `end` itself if there is none. */
  freeFrom(end: number): number {
    return this.#byEnd.get(end)?.start ?? end;
  }

  atLeast(length: number): FreeRange[] {
    return this.#sorted.slice(this.#lowerBound(length, 0));
  }

  #lowerBound(length: number, start: number): number {
    let low = 0;
    let high = this.#sorted.length;
    while (low < high) {
      const middle = Math.floor((low + high) / 2);
      const range = this.#sorted[middle];
      if ((range.length - length || range.start - start) < 0) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  #insert(start: number, length: number): void {
    if (length === 0) return;
    const range = { start, length };
    this.#sorted.splice(this.#lowerBound(length, start), 0, range);
    this.#byStart.set(start, range);
    this.#byEnd.set(start + length, range);
  }

  #remove(range: FreeRange): void {
    this.#sorted.splice(this.#lowerBound(range.length, range.start), 1);
    this.#byStart.delete(range.start);
    this.#byEnd.delete(range.start + range.length);
  }
}
