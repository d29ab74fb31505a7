// Sorts the uses of experts at run time, so that the rows which share a weight can share tiles.
import { at, type Emitter, type Word } from "../language/emitter.js";
import { times } from "../loops.js";
import { type Kernel, offsetBy, type Pointer, type Work } from "../task.js";

/** Adjacent sorted rows that go to one expert. These are the byte offsets of its i32 fields. */
export const GROUP = { expert: 0, first: 4, rows: 8, bytes: 12 };
/** A popular expert's rows make several groups, so that no task grows long whatever the ids are. */
const LARGEST_GROUP = 192;
const USE_COST = 5;

/** A table of i32, with where its parts start. */
export interface Routes {
  /** For each sorted row, the row of activations that it is. */
  readonly sources: number;
  /** For each use, its sorted row. */
  readonly places: number;
  readonly groups: number;
  /** Enough for any ids. Those left over have no rows. */
  readonly groupCount: number;
  readonly length: number;
}

export function routesFor(uses: number, experts: number): Routes {
  const busy = Math.min(uses, experts);
  const groupCount = busy + Math.floor((uses - busy) / LARGEST_GROUP);
  return { sources: 0, places: uses, groups: 2 * uses, groupCount, length: 2 * uses + (groupCount * GROUP.bytes) / 4 };
}

export interface Routing {
  /** Dense i32 `[rows, usesEach]`, all in range. */
  readonly ids: Pointer;
  readonly rows: number;
  readonly usesEach: number;
  readonly experts: number;
  readonly out: Pointer;
}

export function route({ ids, rows, usesEach, experts, out }: Routing): Work {
  const { sources, places, groups, groupCount } = routesFor(rows * usesEach, experts);
  const parts = [sources, places, groups].map((start) => offsetBy(out, start * 4));
  const call = { kernel: countingSort, args: [ids, rows, usesEach, experts, ...parts, groupCount] };
  return { tasks: [{ calls: [call], cost: (rows * usesEach + experts) * USE_COST }], scratchBytes: experts * 4 };
}

function walk(k: Emitter, start: Word, count: Word, step: number, visit: (item: Word) => void): void {
  const item = k.word.of(start);
  k.repeat(count, () => {
    visit(item);
    k.word.advance(item, step);
  });
}

/** Scratch memory holds a counter for each expert: first of its uses, and then of its next sorted row. */
const countingSort: Kernel = {
  key: "route to experts",
  emit(k) {
    const [ids, rows, usesEach, experts, sources, places, groups, groupCount] = times(8, (index) => k.argument(index));
    const element = (list: Word, index: Word): Word => k.word.add(list, k.word.mul(index, 4));
    const countUse = (id: Word): Word => {
      const counter = at(element(k.scratch, k.word.load(at(id))));
      const before = k.word.load(counter);
      k.word.store(counter, k.word.add(before, 1));
      return before;
    };
    walk(k, k.scratch, experts, 4, (counter) => k.word.store(at(counter), k.word.of(0)));
    walk(k, groups, groupCount, GROUP.bytes, (group) => k.word.store(at(group, GROUP.rows), k.word.of(0)));
    walk(k, ids, k.word.mul(rows, usesEach), 4, countUse);

    const [expert, first, row] = times(3, () => k.word.of(0));
    walk(k, k.scratch, experts, 4, (counter) => {
      const left = k.word.load(at(counter));
      k.word.store(at(counter), first);
      k.repeat(left, () =>
        k.when([left, "gt", 0], () => {
          const taken = k.word.min(left, LARGEST_GROUP);
          k.word.store(at(groups, GROUP.expert), expert);
          k.word.store(at(groups, GROUP.first), first);
          k.word.store(at(groups, GROUP.rows), taken);
          k.word.advance(groups, GROUP.bytes);
          k.word.advance(first, taken);
          k.set(left, k.word.sub(left, taken));
        }),
      );
      k.word.advance(expert, 1);
    });

    k.repeat(rows, () => {
      k.repeat(usesEach, () => {
        const place = countUse(ids);
        k.word.store(at(places), place);
        k.word.store(at(element(sources, place)), row);
        for (const cursor of [ids, places]) k.word.advance(cursor, 4);
      });
      k.word.advance(row, 1);
    });
  },
};
