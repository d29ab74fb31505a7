/** Enough rows for products to run at full speed, and few enough that the activations stay in cache. */
const MOST_TOKENS = 1024;
/** Below this, a second batch costs more than the padding that it would save. */
const FEW_TOKENS = 64;

export interface Batch {
  /** The texts' indices. */
  readonly members: number[];
  /** What they are padded to. */
  readonly length: number;
}

/** Groups texts of like lengths. Each shape is planned once, so lengths are rounded up, by an eighth at most when long. */
export function batchesOf(lengths: readonly number[], contextLength: number): Batch[] {
  const batches: Batch[] = [];
  for (const index of [...lengths.keys()].sort((a, b) => lengths[b] - lengths[a])) {
    const step = Math.max(4, 2 ** (Math.ceil(Math.log2(lengths[index])) - 4));
    const length = Math.min(Math.ceil(lengths[index] / step) * step, contextLength);
    const last = batches.at(-1);
    const tokens = last ? (last.members.length + 1) * last.length : Number.POSITIVE_INFINITY;
    const fits = last && (tokens <= FEW_TOKENS || (tokens <= MOST_TOKENS && length >= 0.8 * last.length));
    if (fits) last.members.push(index);
    else batches.push({ members: [index], length });
  }
  return batches;
}
