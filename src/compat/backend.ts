import { describeValue } from "../api/tree.js";
import type { Backend } from "../backends/backend.js";
import { Executor } from "../backends/executor.js";
import { type BackendName, selectBackend } from "../backends/select.js";
import { GgmlError } from "../base/errors.js";
import { bindingsOf, lower } from "./lower.js";
import type { GgmlTensor } from "./tensor.js";

/** C's `ggml_backend_buffer_type_t`. All of them are host memory. */
export class GgmlBufferType {
  /** @internal */
  readonly core: Backend;

  /** @internal */
  constructor(core: Backend) {
    this.core = core;
  }
}

const bufferTypes = new Map<string, GgmlBufferType>();

/** C's `ggml_backend_t`. */
export class GgmlBackend {
  /** @internal */
  readonly bufferType: GgmlBufferType;
  #executor: Executor;
  #isFreed = false;

  /** @internal */
  constructor(name: BackendName | "auto") {
    this.#executor = new Executor(selectBackend(name).backend);
    if (!bufferTypes.has(this.core.name)) bufferTypes.set(this.core.name, new GgmlBufferType(this.core));
    this.bufferType = bufferTypes.get(this.core.name) as GgmlBufferType;
  }

  /** @internal */
  get executor(): Executor {
    if (this.#isFreed) throw new GgmlError("DISPOSED", "the backend has been freed");
    return this.#executor;
  }

  /** @internal */
  get core(): Backend {
    return this.executor.backend;
  }

  /** @internal */
  setThreads(threads: number): void {
    const { backend } = selectBackend(this.core.name as BackendName, threads);
    if (backend.threads === this.core.threads) return;
    this.#executor.dispose();
    this.#executor = new Executor(backend);
  }

  /** @internal Computes these tensors in order. */
  compute(caller: string, nodes: readonly GgmlTensor[]): void {
    const results = nodes.filter((node) => node.operation !== undefined);
    // A result that is neither kept nor left to an allocator would be computed for nobody.
    for (const node of results) if (node.buffer === null) node.allocated(caller);
    const lowered = lower(results, (root) => root.storage !== undefined);
    this.executor.runSync(lowered.recipe, bindingsOf(caller, lowered));
    for (const node of results) node.isSet = true;
  }

  /** @internal */
  free(): void {
    this.#executor.dispose();
    this.#isFreed = true;
  }
}

export function checkBackend(caller: string, backend: unknown): GgmlBackend {
  if (backend instanceof GgmlBackend) return backend;
  throw new GgmlError("ARGUMENT", `${caller}: expected a backend, but got ${describeValue(backend)}`);
}

let best: GgmlBackend | undefined;

/** The best CPU backend, for contexts and for computing without a backend. */
export function defaultBackend(): GgmlBackend {
  best ??= new GgmlBackend("auto");
  return best;
}
