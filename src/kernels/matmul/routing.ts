/**
 * Sorts the assignments of a mixture of experts by expert, at run time, with a counting sort. An assignment is one token
 * with one of its top-k experts, and becomes one sorted row.
 *
 * Each of the sort's tables is a result of its own, and those of the forward pass have an entry for each assignment. So
 * a shorter run of a dynamic axis uses a prefix of each.
 */
import { at, type Emitter, type Word } from "../language/emitter.js";
import { pointerLoop, times } from "../loops.js";
import type { Pointer, Work } from "../task.js";

/** A group is a run of sorted rows for one expert. These are the byte offsets of its i32 fields, and its size. */
export const GROUP = { expert: 0, first: 4, rows: 8, bytes: 12 };
/** A popular expert's rows make several groups, so that no ids make a task long. */
export const MAX_GROUP_ROWS = 384;
/** In nanoseconds. */
const COST_PER_ASSIGNMENT = 5;

/**
 * - "sources": for each sorted row, its token.
 * - "positions": for each assignment, its sorted row.
 * - "groups": `groupCountFor` groups, of which the unused ones come last and have no rows.
 * - "starts": for each expert, its first sorted row; and then the number of rows.
 */
export type RoutingTable = "sources" | "positions" | "groups" | "starts";

/** Enough for any ids, and never more than the assignments. */
export function groupCountFor(assignments: number, experts: number): number {
  const activeExperts = Math.min(assignments, experts);
  return activeExperts + Math.floor((assignments - activeExperts) / MAX_GROUP_ROWS);
}

/** In i32 elements. */
export function routingShape(table: RoutingTable, assignments: number, experts: number): number[] {
  if (table === "starts") return [experts + 1];
  return table === "groups" ? [assignments, GROUP.bytes / 4] : [assignments];
}

interface RouteProblem {
  readonly table: RoutingTable;
  /** Dense i32 `[tokens, topK]`, all in range. */
  readonly ids: Pointer;
  readonly tokens: number;
  readonly topK: number;
  readonly experts: number;
  readonly out: Pointer;
}

export function route({ table, ids, tokens, topK, experts, out }: RouteProblem): Work {
  const kernel = { key: `route to experts: ${table}`, emit: (k: Emitter): void => countingSort(k, table) };
  const call = { kernel, args: [ids, tokens, topK, experts, out, groupCountFor(tokens * topK, experts)] };
  const cost = (tokens * topK + experts) * COST_PER_ASSIGNMENT;
  return { tasks: [{ calls: [call], cost }], scratchBytes: experts * 4 };
}

/** Scratch memory holds a counter for each expert: first its number of assignments, and then its next sorted row. */
function countingSort(k: Emitter, table: RoutingTable): void {
  const [ids, tokens, topK, experts, out, groupCount] = times(6, (index) => k.argument(index));
  const element = (list: Word, index: Word): Word => k.word.add(list, k.word.mul(index, 4));
  const countAssignment = (id: Word): Word => {
    const counter = at(element(k.scratch, k.word.load(at(id))));
    const before = k.word.load(counter);
    k.word.store(counter, k.word.add(before, 1));
    return before;
  };
  pointerLoop(k, experts, [[k.scratch, 4]], ([counter]) => k.word.store(at(counter), k.word.of(0)));
  pointerLoop(k, k.word.mul(tokens, topK), [[ids, 4]], ([id]) => countAssignment(id));
  if (table === "groups") {
    pointerLoop(k, groupCount, [[out, GROUP.bytes]], ([group]) => k.word.store(at(group, GROUP.rows), k.word.of(0)));
  }

  const [expert, first] = times(2, () => k.word.of(0));
  pointerLoop(k, experts, [[k.scratch, 4]], ([counter]) => {
    const rows = k.word.load(at(counter));
    k.word.store(at(table === "starts" ? element(out, expert) : counter), first);
    if (table === "groups") appendGroups(k, out, expert, first, rows);
    k.word.advance(first, rows);
    k.word.advance(expert, 1);
  });
  if (table === "starts") k.word.store(at(element(out, expert)), first);
  if (table === "starts" || table === "groups") return;

  const token = k.word.of(0);
  k.repeat(tokens, () => {
    k.repeat(topK, () => {
      const position = countAssignment(ids);
      if (table === "sources") k.word.store(at(element(out, position)), token);
      else {
        k.word.store(at(out), position);
        k.word.advance(out, 4);
      }
      k.word.advance(ids, 4);
    });
    k.word.advance(token, 1);
  });
}

/** Cuts one expert's rows into groups, and advances the cursor past them. */
function appendGroups(k: Emitter, cursor: Word, expert: Word, first: Word, rows: Word): void {
  const done = k.word.of(0);
  k.repeat(rows, () =>
    k.when([done, "lt", rows], () => {
      k.word.store(at(cursor, GROUP.expert), expert);
      k.word.store(at(cursor, GROUP.first), k.word.add(first, done));
      k.word.store(at(cursor, GROUP.rows), k.word.min(k.word.sub(rows, done), MAX_GROUP_ROWS));
      k.word.advance(cursor, GROUP.bytes);
      k.word.advance(done, MAX_GROUP_ROWS);
    }),
  );
}
