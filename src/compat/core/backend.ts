// Backends, and executing a graph on them.
//
// A graph runs as one plan where possible. It is cut into segments where the backend changes or a callback must be
// called. An unallocated result that crosses a cut gets temporary storage until its last use.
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
import { allocateStorage, copyBytes, freeStorage, GgmlTensor } from "./tensor.js";

/** Returns true to stop the graph that is being computed. */
export type GgmlAbortCallback<Data = unknown> = (data: Data) => boolean;

/** A cut prevents fusion, so this limits how often a segment polls the abort callback. */
const MAX_ABORT_POLLS = 16;

/**
 * C's `ggml_backend_t`. It owns its plan cache and the arena that those plans share.
 * `Status` is the result of a compute: a number, or on WebGPU a promise of one.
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
  /** @internal Whether it opened its GPU device, and so must dispose of it. */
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

  /** @internal Runs these nodes in order, as one plan. Only tensors with storage keep their values. */
  compute(caller: string, nodes: readonly GgmlTensor[]): Promise<void> | undefined {
    checkBackend(caller, this);
    this.#checkIdle();
    const results = nodes.filter((node) => node.operation !== undefined);
    if (results.length === 0) return undefined;
    // A result with neither storage nor an allocator could never be read, so it is an error.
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

/** A CPU or WebGPU backend, for calls that compute nothing. */
export type GgmlAnyBackend = GgmlBackend<unknown>;

export const checkBackend = handleCheck<GgmlAnyBackend>(GgmlBackend, "backend");

/** For synchronous calls, which cannot wait for a GPU. */
export function checkCpuBackend(caller: string, backend: GgmlAnyBackend): GgmlBackend {
  if (checkBackend(caller, backend).device.accelerator === undefined) return backend as GgmlBackend;
  throw new GgmlError("UNSUPPORTED", `${caller}: this call is synchronous, and so needs a CPU backend, not WebGPU`);
}

let sharedBackend: GgmlBackend | undefined;

/** Serves `ggml_graph_compute`. It outlives contexts, so a loop that makes a context per step plans only once. */
export function defaultBackend(): GgmlBackend {
  sharedBackend ??= new GgmlBackend(bestDevice());
  return sharedBackend;
}

/** C's `struct ggml_threadpool`. */
export class GgmlThreadpool {
  /** Makes the type nominal. */
  declare protected readonly brand: never;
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

/** Consecutive nodes of a graph. */
export interface Segment {
  readonly backend: GgmlAnyBackend;
  readonly nodes: readonly GgmlTensor[];
  /** Called after the segment, while its last node and that node's sources are readable. Returns false to stop. */
  readonly observe?: (node: GgmlTensor) => boolean;
}

export function computeOn<Status>(caller: string, backend: GgmlBackend<Status>, nodes: readonly GgmlTensor[]): Status {
  const status = computeSegments(caller, nodes, [{ backend: checkBackend(caller, backend), nodes }]);
  return (backend.device.accelerator ? Promise.resolve(status) : status) as Status;
}

/** Computes `nodes`, which the segments cover in order. Each segment is requested only when it is due. */
export function computeSegments(
  caller: string,
  nodes: readonly GgmlTensor[],
  segments: Iterable<Segment>,
): MaybeAsyncStatus {
  return drive(execute(caller, nodes, segments));
}

/** A status, or a promise of one once a segment has run on a GPU. */
type MaybeAsyncStatus = number | Promise<number>;

type Execution = Generator<Promise<void>, number, undefined>;

function* execute(caller: string, nodes: readonly GgmlTensor[], segments: Iterable<Segment>): Execution {
  const temporaries = new Set<GgmlTensor>();
  let last: Map<GgmlTensor, number> | undefined;
  let done = 0;
  let isCut = false;
  const isNeededLater = (root: GgmlTensor): boolean => {
    if (done === nodes.length) return false;
    last ??= lastUses(nodes);
    return (last.get(root) as number) >= done;
  };
  try {
    for (const segment of cutForPolling(segments)) {
      done += segment.nodes.length;
      if (!isCut && done < nodes.length) {
        isCut = true;
        snapshotLeaves(caller, nodes);
      }
      const lastNode = segment.nodes[segment.nodes.length - 1];
      const observed = segment.observe ? rootsTouchedBy(lastNode) : [];
      for (const node of segment.nodes.flatMap(resultsOf)) {
        if (node.storage !== undefined || node.owner === null) continue;
        if (!observed.includes(node) && !isNeededLater(node)) continue;
        allocateStorage(node, node.owner.type.device);
        temporaries.add(node);
      }
      const pending = segment.backend.compute(caller, segment.nodes);
      if (pending) yield pending;
      if (segment.backend.shouldAbort?.()) return GGML_STATUS_ABORTED;
      if (segment.observe && !segment.observe(lastNode)) break;
      for (const temporary of temporaries)
        if (!isNeededLater(temporary) && temporaries.delete(temporary)) freeStorage(temporary);
    }
    return GGML_STATUS_SUCCESS;
  } finally {
    for (const temporary of temporaries) freeStorage(temporary);
    if (isCut) freeSnapshots(nodes);
  }
}

/** Steps an execution synchronously until it yields a promise, so that CPU and GPU graphs share one loop. */
function drive(execution: Execution, next = execution.next()): MaybeAsyncStatus {
  if (next.done) return next.value;
  return next.value.then(
    () => drive(execution),
    (error) => drive(execution, execution.throw(error)),
  );
}

function* cutForPolling(segments: Iterable<Segment>): Generator<Segment> {
  for (const { backend, nodes, observe } of segments) {
    const length = backend.shouldAbort ? Math.ceil(nodes.length / MAX_ABORT_POLLS) : nodes.length;
    for (let start = 0; start < nodes.length; start += length) {
      const isLast = start + length >= nodes.length;
      yield { backend, nodes: nodes.slice(start, start + length), observe: isLast ? observe : undefined };
    }
  }
}

/** Snapshots the leaves that are overwritten before a backward pass, which recomputes from them after a cut. */
export function snapshotLeaves(caller: string, nodes: readonly GgmlTensor[]): void {
  const end = nodes.findLastIndex((node) => node.pass);
  const before = new Set(nodes.slice(0, Math.max(end, 0)).filter((node) => node.operation !== undefined));
  for (const root of rootsWrittenBy([...before])) {
    if (before.has(root) || root.storage === undefined || (root.operation && !root.isSet)) continue;
    root.snapshot = new GgmlTensor(root.type, root.ne);
    allocateStorage(root.snapshot, root.owner?.type.device ?? bestDevice());
    copyBytes(caller, root, root.snapshot);
  }
}

export function freeSnapshots(nodes: readonly GgmlTensor[]): void {
  for (const root of rootsWrittenBy(nodes)) {
    if (root.snapshot) freeStorage(root.snapshot);
    root.snapshot = undefined;
  }
}

/** For each root, the index of the last node that reads or writes it. */
export function lastUses(nodes: readonly GgmlTensor[]): Map<GgmlTensor, number> {
  const last = new Map<GgmlTensor, number>();
  for (const [index, node] of nodes.entries()) for (const root of rootsTouchedBy(node)) last.set(root, index);
  return last;
}

export function rootsTouchedBy(node: GgmlTensor): GgmlTensor[] {
  return [node, ...node.src].filter((tensor) => tensor !== null).map((tensor) => tensor.root);
}
