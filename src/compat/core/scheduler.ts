import { GgmlError } from "../../base/errors.js";
import { GGML_BACKEND_BUFFER_USAGE_WEIGHTS } from "../constants.js";
import { GgmlGraphAllocator, type Placement } from "./allocator.js";
import { handleCheck } from "./arguments.js";
import { computeRuns, type GgmlAnyBackend, GgmlBackend, type Run } from "./backend.js";
import { type GgmlBufferType, referenceDevice } from "./device.js";
import type { GgmlGraph } from "./graph.js";
import { hasKernels } from "./lower.js";
import type { GgmlTensor } from "./tensor.js";

interface Split extends Placement {
  readonly graph: GgmlGraph;
  readonly nodes: readonly GgmlTensor[];
  readonly backendOf: ReadonlyMap<GgmlTensor, GgmlAnyBackend>;
}

/** C's `ggml_backend_sched_t`. Computing gives a promise of its status if one of its backends is WebGPU. */
export class GgmlScheduler<Status = number> {
  /** Only for the type checker. */
  declare protected readonly status: Status;
  /** @internal In order of preference. */
  readonly backends: readonly GgmlAnyBackend[];
  /** @internal */
  readonly bufferTypes: readonly GgmlBufferType[];
  /** @internal */
  readonly allocator: GgmlGraphAllocator;
  /** @internal */
  observer: ((node: GgmlTensor, ask: boolean) => boolean) | undefined;
  /** @internal Of the last graph. */
  splitCount = 0;
  /**
   * Stands for the reference, where the caller listed none. Its runs are handed to the first backend, which leaves to
   * the reference only the steps that it lacks: the rest of such an op stays fast, and its weights stay packed.
   */
  readonly #reference = new GgmlBackend(referenceDevice());
  readonly #pinned = new Map<GgmlTensor, GgmlAnyBackend>();
  #latest: Split | undefined;
  #allocated: Split | undefined;

  /** @internal */
  constructor(backends: readonly GgmlAnyBackend[], bufferTypes: readonly GgmlBufferType[]) {
    this.backends = backends;
    this.bufferTypes = bufferTypes;
    this.allocator = new GgmlGraphAllocator(bufferTypes);
  }

  /** @internal */
  get isFreed(): boolean {
    return this.allocator.isFreed;
  }

  /** @internal The backend whose buffer and plans serve this one. */
  indexOf(caller: string, backend: GgmlAnyBackend): number {
    const index = backend === this.#reference ? 0 : this.backends.indexOf(backend);
    if (index >= 0) return index;
    throw new GgmlError("ARGUMENT", `${caller}: the backend is not one of those given to ggml_backend_sched_new`);
  }

  /** @internal */
  pin(caller: string, tensor: GgmlTensor, backend: GgmlAnyBackend): void {
    this.indexOf(caller, backend);
    this.#pinned.set(tensor, backend);
    this.#allocated = undefined;
  }

  /** @internal */
  backendOf(tensor: GgmlTensor): GgmlAnyBackend | null {
    return this.#pinned.get(tensor) ?? this.#latest?.backendOf.get(tensor) ?? null;
  }

  /** @internal A leaf goes with its first user, and a view with what it shows. */
  split(caller: string, graph: GgmlGraph): Split {
    const nodes = graph.toCompute;
    const backendOf = new Map(this.#pinned);
    const runs: { buffer: number; nodes: GgmlTensor[] }[] = [];
    const splits: GgmlAnyBackend[] = [];
    let waiting: GgmlTensor[] = [];
    for (const node of nodes) {
      waiting.push(node);
      if (node.operation === undefined) continue;
      const backend =
        this.#pinned.get(node) ??
        this.#withWeights(node) ??
        this.backends.find(({ device }) => hasKernels(device, node)) ??
        this.#reference;
      if (splits.at(-1) !== backend) splits.push(backend);
      // Splits that one backend computes are one run, so that nothing needs memory just to cross between them.
      const buffer = this.indexOf(caller, backend);
      if (runs.at(-1)?.buffer !== buffer) runs.push({ buffer, nodes: [] });
      for (const each of waiting) runs[runs.length - 1].nodes.push(each);
      waiting = [];
      for (const tensor of [node, ...node.src]) {
        if (tensor !== null && !backendOf.has(tensor.source)) backendOf.set(tensor.source, backend);
      }
    }
    if (runs.length === 0 && waiting.length > 0) runs.push({ buffer: 0, nodes: [] });
    for (const each of waiting) runs[runs.length - 1].nodes.push(each);
    for (const tensor of [...graph.leafs, ...graph.nodes]) {
      if (!backendOf.has(tensor)) backendOf.set(tensor, backendOf.get(tensor.source) ?? this.backends[0]);
    }
    const bufferOf = (root: GgmlTensor): number => this.indexOf(caller, backendOf.get(root) ?? this.backends[0]);
    this.splitCount = Math.max(splits.length, runs.length);
    this.#latest = { graph, nodes, backendOf, runs, bufferOf };
    return this.#latest;
  }

  /** @internal */
  allocate(caller: string, graph: GgmlGraph): Split {
    this.#allocated = undefined;
    const split = this.split(caller, graph);
    this.allocator.allocate(caller, graph, split);
    this.#allocated = split;
    return split;
  }

  /** @internal Allocates, unless just this graph was allocated last. */
  ensureAllocated(caller: string, graph: GgmlGraph): Split {
    const nodes = graph.toCompute;
    const known = this.#allocated;
    const isCurrent =
      known?.graph === graph &&
      known.nodes.length === nodes.length &&
      known.nodes.every((node, i) => node === nodes[i]);
    return isCurrent ? known : this.allocate(caller, graph);
  }

  /** @internal */
  compute(caller: string, graph: GgmlGraph): Status {
    const split = this.ensureAllocated(caller, graph);
    const outcome = computeRuns(caller, split.nodes, this.#observedRuns(split));
    return (this.backends.some(({ device }) => device.accelerator) ? Promise.resolve(outcome) : outcome) as Status;
  }

  /** @internal The last graph's outputs can still be read, until another is allocated. */
  reset(): void {
    this.#pinned.clear();
    this.#latest = undefined;
    this.#allocated = undefined;
  }

  /** @internal */
  free(): void {
    this.reset();
    this.allocator.free();
    this.#reference.free();
  }

  /** Beside a GPU, an op goes to the backend in whose buffer its weight lies. */
  #withWeights(node: GgmlTensor): GgmlAnyBackend | undefined {
    if (!this.backends.some(({ device }) => device.accelerator)) return undefined;
    const weight = node.src.find((source) => source?.root.owner?.usage === GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    const type = weight?.root.owner?.type;
    return this.backends.find(({ device }) => device === type?.device && hasKernels(device, node));
  }

  *#observedRuns({ runs }: Split): Generator<Run> {
    const { observer } = this;
    for (const { buffer, nodes } of runs) {
      const backend = this.backends[buffer];
      let start = 0;
      for (let end = 1; observer !== undefined && end <= nodes.length; end++) {
        if (!observer(nodes[end - 1], true)) continue;
        yield { backend, nodes: nodes.slice(start, end), observe: (node) => observer(node, false) };
        start = end;
      }
      yield { backend, nodes: nodes.slice(start) };
    }
  }
}

export const checkScheduler = handleCheck<GgmlScheduler<unknown>>(GgmlScheduler, "scheduler");
