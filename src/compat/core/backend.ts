import { MAX_THREADS } from "../../backends/cpu/threads/board.js";
import { Executor } from "../../backends/executor.js";
import { selectBackend } from "../../backends/select.js";
import { GGML_DEFAULT_N_THREADS } from "../constants.js";
import type { GgmlTensor } from "../tensor.js";
import { handleCheck } from "./arguments.js";
import { bestDevice, type GgmlDevice } from "./device.js";
import { lower } from "./lower.js";
import { resultsOf } from "./pass.js";

/** Gives true to stop the graph that is being computed. */
export type GgmlAbortCallback<Data = unknown> = (data: Data) => boolean;

/** C's `ggml_backend_t`. It owns the plans of the graphs that it has computed, and the arena that they share. */
export class GgmlBackend {
  /** @internal */
  readonly device: GgmlDevice;
  /** @internal */
  shouldAbort: (() => boolean) | undefined;
  /** @internal */
  isFreed = false;
  #executor: Executor;
  #threads: number;
  #usesReference = false;

  /** @internal */
  constructor(device: GgmlDevice) {
    this.device = device;
    this.#executor = new Executor(device.core);
    this.#threads = device.core.threads;
  }

  /** @internal As in C, a count of 0 or less means the default. */
  configure({ threads = this.#threads, usesReference = this.#usesReference }): void {
    const count = threads <= 0 ? GGML_DEFAULT_N_THREADS : Math.min(threads, MAX_THREADS);
    if (count === this.#threads && usesReference === this.#usesReference) return;
    const { backend } = selectBackend(usesReference ? "reference" : this.device.name, count);
    this.#executor.dispose();
    this.#executor = new Executor(backend);
    this.#threads = count;
    this.#usesReference = usesReference;
  }

  /** @internal Computes these tensors in order, as one plan. Only those with memory keep their values. */
  compute(caller: string, nodes: readonly GgmlTensor[]): void {
    checkBackend(caller, this);
    const results = nodes.filter((node) => node.operation !== undefined);
    if (results.length === 0) return;
    // A result that is neither kept nor left to an allocator would be computed for nobody.
    for (const node of results) if (node.buffer === null) node.allocated(caller);
    const { recipe, sources } = lower(results, (root) => root.storage !== undefined);
    const bindings = sources.map((source) => (source instanceof Uint8Array ? source : source.allocated(caller)));
    this.#executor.runSync(recipe, bindings);
    for (const node of results) for (const result of resultsOf(node)) result.isSet = true;
  }

  /** @internal */
  free(): void {
    this.#executor.dispose();
    this.isFreed = true;
  }
}

export const checkBackend = handleCheck(GgmlBackend, "backend");

let shared: GgmlBackend | undefined;

/** For computing without a backend. It outlives contexts, so that a loop which makes one each time plans only once. */
export function defaultBackend(): GgmlBackend {
  shared ??= new GgmlBackend(bestDevice());
  return shared;
}
