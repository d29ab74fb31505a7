// The scheduler: assigns each op to a backend, groups consecutive ops into segments, and allocates and runs them.
import { GgmlError } from "../../base/errors.js";
import { GGML_BACKEND_BUFFER_USAGE_WEIGHTS } from "../constants.js";
import { type BufferAssignment, GgmlGraphAllocator } from "./allocator.js";
import { handleCheck } from "./arguments.js";
import { computeSegments, type GgmlAnyBackend, GgmlBackend, type Segment } from "./backend.js";
import { type GgmlBufferType, referenceDevice } from "./device.js";
import type { GgmlGraph } from "./graph.js";
import { hasKernels } from "./lower.js";
import type { GgmlTensor } from "./tensor.js";

interface GraphSplit extends BufferAssignment {
  readonly graph: GgmlGraph;
  readonly nodes: readonly GgmlTensor[];
  readonly backendOf: ReadonlyMap<GgmlTensor, GgmlAnyBackend>;
}

/** C's `ggml_backend_sched_t`. A compute returns a promise of its status if one of the backends is WebGPU. */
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
  /** @internal For the last graph. */
  splitCount = 0;
  /**
   * Reported for ops that no listed backend supports. Those ops really run on the first backend, which falls back to
   * the reference only for the steps that it lacks. The rest of the op stays fast, and its weights stay packed.
   */
  readonly #reference = new GgmlBackend(referenceDevice());
  readonly #pinned = new Map<GgmlTensor, GgmlAnyBackend>();
  #latest: GraphSplit | undefined;
  #allocated: GraphSplit | undefined;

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

  /** @internal Index of the listed backend whose buffer and plan cache serve `backend`. */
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

  /** @internal Assigns backends. A leaf takes its first user's, and a view takes its source's. */
  split(caller: string, graph: GgmlGraph): GraphSplit {
    const nodes = graph.toCompute;
    const backendOf = new Map(this.#pinned);
    const segments: { buffer: number; nodes: GgmlTensor[] }[] = [];
    const splits: GgmlAnyBackend[] = [];
    let unassigned: GgmlTensor[] = [];
    for (const node of nodes) {
      unassigned.push(node);
      if (node.operation === undefined) continue;
      const backend =
        this.#pinned.get(node) ??
        this.#backendOfWeights(node) ??
        this.backends.find(({ device }) => hasKernels(device, node)) ??
        this.#reference;
      if (splits.at(-1) !== backend) splits.push(backend);
      // Splits that run on the same backend form one segment, so that no tensor needs storage just to cross them.
      const buffer = this.indexOf(caller, backend);
      if (segments.at(-1)?.buffer !== buffer) segments.push({ buffer, nodes: [] });
      for (const pending of unassigned) segments[segments.length - 1].nodes.push(pending);
      unassigned = [];
      for (const tensor of [node, ...node.src]) {
        if (tensor !== null && !backendOf.has(tensor.source)) backendOf.set(tensor.source, backend);
      }
    }
    if (segments.length === 0 && unassigned.length > 0) segments.push({ buffer: 0, nodes: [] });
    for (const pending of unassigned) segments[segments.length - 1].nodes.push(pending);
    for (const tensor of [...graph.leafs, ...graph.nodes]) {
      if (!backendOf.has(tensor)) backendOf.set(tensor, backendOf.get(tensor.source) ?? this.backends[0]);
    }
    const bufferOf = (root: GgmlTensor): number => this.indexOf(caller, backendOf.get(root) ?? this.backends[0]);
    this.splitCount = Math.max(splits.length, segments.length);
    this.#latest = { graph, nodes, backendOf, segments, bufferOf };
    return this.#latest;
  }

  /** @internal */
  allocate(caller: string, graph: GgmlGraph): GraphSplit {
    this.#allocated = undefined;
    const split = this.split(caller, graph);
    this.allocator.allocate(caller, graph, split);
    this.#allocated = split;
    return split;
  }

  /** @internal Allocates, unless this same graph was the last one allocated. */
  ensureAllocated(caller: string, graph: GgmlGraph): GraphSplit {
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
    const status = computeSegments(caller, split.nodes, this.#observedSegments(split));
    return (this.backends.some(({ device }) => device.accelerator) ? Promise.resolve(status) : status) as Status;
  }

  /** @internal The last graph's outputs stay readable until another graph is allocated. */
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

  /** With a GPU in the list, an op goes to the backend whose buffer holds its weight. */
  #backendOfWeights(node: GgmlTensor): GgmlAnyBackend | undefined {
    if (!this.backends.some(({ device }) => device.accelerator)) return undefined;
    const weight = node.src.find((source) => source?.root.owner?.usage === GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    const type = weight?.root.owner?.type;
    return this.backends.find(({ device }) => device === type?.device && hasKernels(device, node));
  }

  *#observedSegments({ segments }: GraphSplit): Generator<Segment> {
    const { observer } = this;
    for (const { buffer, nodes } of segments) {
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
