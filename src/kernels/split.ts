/** Below this much work (in nanoseconds), handing a task to another core costs more than it saves. */
const SMALLEST_TASK = 4_000;
/** The calling thread computes too, and can return to its event loop only between tasks. */
const LARGEST_TASK = 2_000_000;
/** Tasks are claimed as threads come free, so that a few each even out a slow core. */
const TASKS_PER_THREAD = 4;
const COMFORTABLE_TASK = 50_000;

/** Nanoseconds for each byte that comes from memory, or goes there. */
export const MEMORY_COST = 0.08;

/** How many tasks to cut work of this cost into. */
export function taskCount(cost: number, threads: number): number {
  const forResponsiveness = Math.ceil(cost / LARGEST_TASK);
  if (threads === 1) return Math.max(1, forResponsiveness);
  if (cost < SMALLEST_TASK * threads) return Math.max(1, Math.floor(cost / SMALLEST_TASK));
  const forBalance = Math.min(TASKS_PER_THREAD, Math.ceil(cost / threads / COMFORTABLE_TASK));
  return threads * Math.max(forBalance, Math.ceil(forResponsiveness / threads));
}

const TAPERINGS = 2;

/** Cuts each thread's last piece smaller and smaller, so that cores of unequal speed still finish together. */
export function tapered<T>(pieces: readonly T[], threads: number, halves: (piece: T) => T[]): T[] {
  const result = [...pieces];
  for (let turn = 0; turn < TAPERINGS && threads > 1; turn++) result.push(...result.splice(-threads).flatMap(halves));
  return result;
}

export interface Range {
  readonly start: number;
  readonly length: number;
}

/** Cuts `0..extent` into at most `pieces` near-equal ranges that start at multiples of `grain`. */
export function splitRange(extent: number, pieces: number, grain = 1): Range[] {
  const grains = Math.ceil(extent / grain);
  const count = Math.min(pieces, grains);
  return Array.from({ length: count }, (_, piece) => {
    const start = Math.floor((piece * grains) / count) * grain;
    const end = Math.min(extent, Math.floor(((piece + 1) * grains) / count) * grain);
    return { start, length: end - start };
  });
}

/** Cuts a box into about `pieces` smaller ones, along its outermost axes first. */
export function splitBox(extents: readonly number[], pieces: number, grains: readonly number[] = []): Range[][] {
  let boxes: Range[][] = [[]];
  for (const [axis, extent] of extents.entries()) {
    const ranges = splitRange(extent, Math.max(1, Math.ceil(pieces / boxes.length)), grains[axis]);
    boxes = boxes.flatMap((box) => ranges.map((range) => [...box, range]));
  }
  return boxes;
}
