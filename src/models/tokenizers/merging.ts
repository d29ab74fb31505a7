interface Piece {
  text: string;
  readonly position: number;
  previous?: Piece;
  next?: Piece;
  /** The merge with `next` that is still possible. Any other merge of this piece in the queue is out of date. */
  merge?: Merge;
}

interface Merge {
  readonly rank: number;
  readonly left: Piece;
}

const precedes = (a: Merge, b: Merge): boolean =>
  a.rank === b.rank ? a.left.position < b.left.position : a.rank < b.rank;

/** A binary heap. */
class MergeQueue {
  readonly #heap: Merge[] = [];

  add(merge: Merge): void {
    const heap = this.#heap;
    let at = heap.length;
    for (let parent = (at - 1) >> 1; at > 0 && precedes(merge, heap[parent]); parent = (at - 1) >> 1) {
      heap[at] = heap[parent];
      at = parent;
    }
    heap[at] = merge;
  }

  take(): Merge | undefined {
    const heap = this.#heap;
    const last = heap.pop();
    if (last === undefined || heap.length === 0) return last;
    const first = heap[0];
    let at = 0;
    for (let child = 1; child < heap.length; child = 2 * at + 1) {
      if (child + 1 < heap.length && precedes(heap[child + 1], heap[child])) child++;
      if (!precedes(heap[child], last)) break;
      heap[at] = heap[child];
      at = child;
    }
    heap[at] = last;
    return first;
  }
}

/** A repeated merge keeps its last rank, as in transformers. */
export function pairRanks(
  merges: readonly (readonly [string, string])[],
): (left: string, right: string) => number | undefined {
  const byLeft = new Map<string, Map<string, number>>();
  merges.forEach(([left, right], rank) => {
    byLeft.set(left, (byLeft.get(left) ?? new Map<string, number>()).set(right, rank));
  });
  return (left, right) => byLeft.get(left)?.get(right);
}

/** Starts from characters and joins neighbours, the lowest rank first and then the leftmost, in O(n log n). */
export function mergeByRank(
  text: Iterable<string>,
  rankOf: (left: string, right: string) => number | undefined,
  join = (left: string, right: string): string => left + right,
): string[] {
  const queue = new MergeQueue();
  const link = (left: Piece, right: Piece | undefined): void => {
    const rank = right && rankOf(left.text, right.text);
    left.next = right;
    if (right) right.previous = left;
    left.merge = rank === undefined ? undefined : { rank, left };
    if (left.merge) queue.add(left.merge);
  };

  const pieces: Piece[] = [];
  for (const char of text) {
    pieces.push({ text: char, position: pieces.length, previous: undefined, next: undefined, merge: undefined });
  }
  for (let i = 1; i < pieces.length; i++) link(pieces[i - 1], pieces[i]);

  for (let merge = queue.take(); merge; merge = queue.take()) {
    const { left } = merge;
    const right = left.next;
    if (left.merge !== merge || !right) continue;
    left.text = join(left.text, right.text);
    right.merge = undefined;
    link(left, right.next);
    if (left.previous) link(left.previous, left);
  }

  const merged: string[] = [];
  for (let piece: Piece | undefined = pieces[0]; piece; piece = piece.next) merged.push(piece.text);
  return merged;
}
