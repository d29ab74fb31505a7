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
export function* batchesOf(lengths: readonly number[], contextLength: number): Generator<Batch, void> {
  // A counting sort, since comparing would stall the event loop for a million texts.
  const byLength = new Map<number, number[]>();
  for (let index = 0; index < lengths.length; index++) {
    const peers = byLength.get(lengths[index]);
    if (peers) peers.push(index);
    else byLength.set(lengths[index], [index]);
  }
  let batch: Batch | undefined;
  for (const [exact, indices] of [...byLength].sort(([a], [b]) => b - a)) {
    const step = Math.max(4, 2 ** (Math.ceil(Math.log2(exact)) - 4));
    const length = Math.min(Math.ceil(exact / step) * step, contextLength);
    for (const index of indices) {
      if (batch && !hasRoom(batch, length)) {
        yield batch;
        batch = undefined;
      }
      batch ??= { members: [], length };
      batch.members.push(index);
    }
  }
  if (batch) yield batch;
}

function hasRoom(batch: Batch, length: number): boolean {
  const tokens = (batch.members.length + 1) * batch.length;
  return tokens <= FEW_TOKENS || (tokens <= MOST_TOKENS && length >= 0.8 * batch.length);
}
