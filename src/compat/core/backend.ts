import type { Backend } from "../../backends/backend.js";
import { MAX_THREADS } from "../../backends/cpu/threads/control-block.js";
import { Executor } from "../../backends/executor.js";
import { type CpuBackendName, selectBackend } from "../../backends/select.js";
import { GgmlError } from "../../base/errors.js";
import { GGML_DEFAULT_N_THREADS } from "../constants.js";
import type { GgmlTensor } from "../tensor.js";
import { handleCheck } from "./arguments.js";
import { bestDevice, type GgmlDevice } from "./device.js";
import { lower } from "./lower.js";
import { resultsOf } from "./pass.js";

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
