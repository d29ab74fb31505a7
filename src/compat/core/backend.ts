import type { Backend } from "../../backends/backend.js";
import { MAX_THREADS } from "../../backends/cpu/threads/control-block.js";
import { Executor } from "../../backends/executor.js";
import { type CpuBackendName, selectBackend } from "../../backends/select.js";
import { GgmlError } from "../../base/errors.js";
import { GGML_DEFAULT_N_THREADS, GGML_STATUS_ABORTED, GGML_STATUS_SUCCESS } from "../constants.js";
import { handleCheck } from "./arguments.js";
import { bestDevice, type GgmlDevice } from "./device.js";
import { resultsOf } from "./functionalize.js";
import { lower, rootsWrittenBy } from "./lower.js";
import { copyBytes, GgmlTensor, giveMemory, takeMemory } from "./tensor.js";

/** Gives true to stop the graph that is being computed. */
export type GgmlAbortCallback<Data = unknown> = (data: Data) => boolean;

/**
 * C's `ggml_backend_t`. It owns the plans of the graphs that it has computed, and the arena that they share.
 * `Status` is what computing gives: a number, or on WebGPU a promise of one.
 */
export class GgmlBackend<Status = number> {
  /** Only for the type checker. */
  declare protected readonly status: Status;
  /** @internal */
  readonly device: GgmlDevice;
  /** @internal */
  shouldAbort: (() => boolean) | undefined;
  /** @internal */
  isFreed = false;
  /** @internal Whether it opened its GPU, and so closes it. */
  ownsDevice = false;
  #executor: Executor;
  #threads: number;
  #usesReference = false;
  #isBusy = false;

  /** @internal */
  constructor(device: GgmlDevice) {
    this.device = device;
    this.#executor = this.#executorFor(device.core);
    this.#threads = device.core.threads;
  }

  /** @internal As in C, a count of 0 or less means the default. */
  configure({ threads = this.#threads, usesReference = this.#usesReference }): void {
    const count = threads <= 0 ? GGML_DEFAULT_N_THREADS : Math.min(threads, MAX_THREADS);
    if (count === this.#threads && usesReference === this.#usesReference) return;
    const { backend } = selectBackend(usesReference ? "reference" : (this.device.core.name as CpuBackendName), count);
    this.#checkIdle();
    this.#executor.dispose();
    this.#executor = this.#executorFor(backend);
    this.#threads = count;
    this.#usesReference = usesReference;
  }

  /** @internal Computes these tensors in order, as one plan. Only those with memory keep their values. */
  compute(caller: string, nodes: readonly GgmlTensor[]): Promise<void> | undefined {
    checkBackend(caller, this);
    this.#checkIdle();
    const results = nodes.filter((node) => node.operation !== undefined);
    if (results.length === 0) return undefined;
    // A result that is neither kept nor left to an allocator would be computed for nobody.
    for (const node of results) if (node.buffer === null) node.allocated(caller);
    const { keyed, sources } = lower(results, (root) => root.storage !== undefined);
    const bindings = sources.map((source) => (source instanceof Uint8Array ? source : source.allocated(caller)));
    const markSet = (): void => {
      for (const node of results) for (const result of resultsOf(node)) result.isSet = true;
    };
    if (this.device.accelerator === undefined) {
      this.#executor.runSync(keyed, bindings);
      markSet();
      return undefined;
    }
    this.#isBusy = true;
    return this.#executor
      .run(keyed, bindings)
      .then(markSet)
      .finally(() => {
        this.#isBusy = false;
      });
  }

  /** @internal */
  free(): void {
    this.#checkIdle();
    this.#executor.dispose();
    if (this.ownsDevice) this.device.accelerator?.dispose();
    this.isFreed = true;
  }

  #executorFor(backend: Backend): Executor {
    const { accelerator } = this.device;
    return new Executor(backend, undefined, accelerator && { accelerator, partialOffload: false });
  }

  #checkIdle(): void {
    if (this.#isBusy) throw new GgmlError("USAGE", "the backend is still computing; on WebGPU, await each computation");
  }
}

/** A backend of either kind, for the calls that compute nothing. */
export type GgmlAnyBackend = GgmlBackend<unknown>;

export const checkBackend = handleCheck<GgmlAnyBackend>(GgmlBackend, "backend");

/** For the calls that cannot wait. */
export function checkCpuBackend(caller: string, backend: GgmlAnyBackend): GgmlBackend {
  if (checkBackend(caller, backend).device.accelerator === undefined) return backend as GgmlBackend;
  throw new GgmlError("UNSUPPORTED", `${caller}: this call is synchronous, and so needs a CPU backend, not WebGPU`);
}

let shared: GgmlBackend | undefined;

/** For computing without a backend. It outlives contexts, so that a loop which makes one each time plans only once. */
export function defaultBackend(): GgmlBackend {
  shared ??= new GgmlBackend(bestDevice());
  return shared;
}

/** C's `struct ggml_threadpool`. */
export class GgmlThreadpool {
  /** Keeps other values from passing for one. */
  declare protected readonly opaque: never;
  /** @internal */
  readonly threads: number;
  /** @internal */
  isFreed = false;

  /** @internal */
  constructor(threads: number) {
    this.threads = threads;
  }
}

export const checkThreadpool = handleCheck(GgmlThreadpool, "thread pool");

// A graph is computed as one plan where it can be. It is cut into runs where the backend changes, or where a callback
// must be heard. A result that has no memory, and crosses a cut, is lent some until its last use.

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
