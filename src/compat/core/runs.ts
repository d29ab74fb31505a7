// A graph is computed as one plan where it can be. It is cut into runs where the backend changes, or where a callback
// must be heard. A result that has no memory, and crosses a cut, is lent some until its last use.
import { GGML_STATUS_ABORTED, GGML_STATUS_SUCCESS } from "../constants.js";
import { GgmlTensor } from "../tensor.js";
import { checkBackend, type GgmlAnyBackend, type GgmlBackend } from "./backend.js";
import { copyBytes, giveMemory, takeMemory } from "./buffer.js";
import { bestDevice } from "./device.js";
import { rootsWrittenBy } from "./lower.js";
import { resultsOf } from "./pass.js";

/** Consecutive nodes of a graph. */
export interface Run {
  readonly backend: GgmlAnyBackend;
  readonly nodes: readonly GgmlTensor[];
  /** Called afterwards, while the last node and its sources can be read. It gives false to stop there. */
  readonly observe?: (node: GgmlTensor) => boolean;
}

/** Nothing is fused across a cut, so an abort callback is heard only this often in a run. */
const MOST_POLLS = 16;

export function rootsAround(node: GgmlTensor): GgmlTensor[] {
  return [node, ...node.src].filter((tensor) => tensor !== null).map((tensor) => tensor.root);
}

/** For each root, the index of the last node that involves it. */
export function lastUses(nodes: readonly GgmlTensor[]): Map<GgmlTensor, number> {
  const last = new Map<GgmlTensor, number>();
  for (const [index, node] of nodes.entries()) for (const root of rootsAround(node)) last.set(root, index);
  return last;
}

/** Copies the leaves that are overwritten before a backward pass, which needs them if it is cut off. */
export function keepOriginals(caller: string, nodes: readonly GgmlTensor[]): void {
  const end = nodes.findLastIndex((node) => node.pass);
  const before = new Set(nodes.slice(0, Math.max(end, 0)).filter((node) => node.operation !== undefined));
  for (const root of rootsWrittenBy([...before])) {
    if (before.has(root) || root.storage === undefined || (root.operation && !root.isSet)) continue;
    root.original = new GgmlTensor(root.type, root.ne);
    giveMemory(root.original, root.owner?.type.device ?? bestDevice());
    copyBytes(caller, root, root.original);
  }
}

export function dropOriginals(nodes: readonly GgmlTensor[]): void {
  for (const root of rootsWrittenBy(nodes)) {
    if (root.original) takeMemory(root.original);
    root.original = undefined;
  }
}

function* cutForPolling(runs: Iterable<Run>): Generator<Run> {
  for (const { backend, nodes, observe } of runs) {
    const length = backend.shouldAbort ? Math.ceil(nodes.length / MOST_POLLS) : nodes.length;
    for (let start = 0; start < nodes.length; start += length) {
      const isLast = start + length >= nodes.length;
      yield { backend, nodes: nodes.slice(start, start + length), observe: isLast ? observe : undefined };
    }
  }
}

/** A status, or a promise of one once a GPU has had to be waited for. */
type Outcome = number | Promise<number>;
type Course = Generator<Promise<void>, number, undefined>;

function follow(course: Course, next = course.next()): Outcome {
  if (next.done) return next.value;
  return next.value.then(
    () => follow(course),
    (error) => follow(course, course.throw(error)),
  );
}

/** Computes `nodes`, which the runs cover in order, and gives a status. Each run is asked for when its turn comes. */
export function computeRuns(caller: string, nodes: readonly GgmlTensor[], runs: Iterable<Run>): Outcome {
  return follow(courseOf(caller, nodes, runs));
}

function* courseOf(caller: string, nodes: readonly GgmlTensor[], runs: Iterable<Run>): Course {
  const loans = new Set<GgmlTensor>();
  let last: Map<GgmlTensor, number> | undefined;
  let done = 0;
  let isCut = false;
  const isNeededLater = (root: GgmlTensor): boolean => {
    if (done === nodes.length) return false;
    last ??= lastUses(nodes);
    return (last.get(root) as number) >= done;
  };
  try {
    for (const run of cutForPolling(runs)) {
      done += run.nodes.length;
      if (!isCut && done < nodes.length) {
        isCut = true;
        keepOriginals(caller, nodes);
      }
      const final = run.nodes[run.nodes.length - 1];
      const observed = run.observe ? rootsAround(final) : [];
      for (const node of run.nodes.flatMap(resultsOf)) {
        if (node.storage !== undefined || node.owner === null) continue;
        if (!observed.includes(node) && !isNeededLater(node)) continue;
        giveMemory(node, node.owner.type.device);
        loans.add(node);
      }
      const pending = run.backend.compute(caller, run.nodes);
      if (pending) yield pending;
      if (run.backend.shouldAbort?.()) return GGML_STATUS_ABORTED;
      if (run.observe && !run.observe(final)) break;
      for (const loan of loans) if (!isNeededLater(loan) && loans.delete(loan)) takeMemory(loan);
    }
    return GGML_STATUS_SUCCESS;
  } finally {
    for (const loan of loans) takeMemory(loan);
    if (isCut) dropOriginals(nodes);
  }
}

export function computeOn<Status>(caller: string, backend: GgmlBackend<Status>, nodes: readonly GgmlTensor[]): Status {
  const outcome = computeRuns(caller, nodes, [{ backend: checkBackend(caller, backend), nodes }]);
  return (backend.device.accelerator ? Promise.resolve(outcome) : outcome) as Status;
}
