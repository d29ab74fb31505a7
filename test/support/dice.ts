import { uniform } from "../../src/testing/check-gradients.js";

/** Seeded choices. */
export class Dice {
  /** From 0 up to 1. */
  readonly next: () => number;

  constructor(seed: number) {
    this.next = uniform(seed);
  }

  /** From `least` to `most`, both included. */
  int(least: number, most: number): number {
    return least + Math.floor(this.next() * (most - least + 1));
  }

  oneIn(count: number): boolean {
    return this.next() * count < 1;
  }

  pick<const T>(items: readonly T[]): T {
    return items[this.int(0, items.length - 1)];
  }

  /** Half of the time, nothing. */
  maybe<T>(make: () => T): T | undefined {
    return this.oneIn(2) ? make() : undefined;
  }

  shuffled<T>(items: readonly T[]): T[] {
    const left = [...items];
    return items.map(() => left.splice(this.int(0, left.length - 1), 1)[0]);
  }

  integers(shape: readonly number[], least = -4, most = 4): { data: number[]; shape: readonly number[] } {
    const length = shape.reduce((count, extent) => count * extent, 1);
    return { data: Array.from({ length }, () => this.int(least, most)), shape };
  }
}
