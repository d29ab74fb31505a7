import { checkBackend, defaultBackend, type GgmlBackend } from "./backend.js";
import { GGML_STATUS_SUCCESS } from "./constants.js";
import { checkContext, type GgmlContext } from "./context.js";
import { checkGraph, type GgmlGraph } from "./graph.js";

export function ggml_backend_graph_compute(backend: GgmlBackend, cgraph: GgmlGraph): number {
  const caller = "ggml_backend_graph_compute";
  checkBackend(caller, backend).compute(caller, checkGraph(caller, cgraph).toCompute);
  return GGML_STATUS_SUCCESS;
}

export function ggml_graph_compute_with_ctx(ctx: GgmlContext, cgraph: GgmlGraph, n_threads: number): number {
  const caller = "ggml_graph_compute_with_ctx";
  checkContext(caller, ctx);
  defaultBackend().setThreads(n_threads);
  defaultBackend().compute(caller, checkGraph(caller, cgraph).toCompute);
  return GGML_STATUS_SUCCESS;
}
