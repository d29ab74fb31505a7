import { GgmlError } from "../base/errors.js";
import { checkBackend, GgmlBackend } from "./backend.js";

/** `"reference"`, `"wasm"`, `"native"`, or `"CPU"` for the best of them. Null if there is no such backend here. */
export function ggml_backend_init_by_name(name: string, _params: string | null = null): GgmlBackend | null {
  const wanted = String(name).toLowerCase();
  try {
    return new GgmlBackend(wanted === "cpu" ? "auto" : (wanted as "auto"));
  } catch (error) {
    if (error instanceof GgmlError && (error.code === "ARGUMENT" || error.code === "UNSUPPORTED")) return null;
    throw error;
  }
}

export function ggml_backend_cpu_set_n_threads(backend: GgmlBackend, n_threads: number): void {
  checkBackend("ggml_backend_cpu_set_n_threads", backend).setThreads(n_threads);
}

export function ggml_backend_free(backend: GgmlBackend | null): void {
  backend?.free();
}
