// The product that ggml's "simple" example computes, through a scheduler. matmul.mjs does the same in the main API.
import * as g from "ggml-ts/compat";

const backend = g.ggml_backend_init_best();
const sched = g.ggml_backend_sched_new([backend], null, 1, g.GGML_DEFAULT_GRAPH_SIZE, false, true);

// Describe the work. ne is innermost first, so a has 4 rows of 2, and b has 3.
const ctx = g.ggml_init({ no_alloc: true });
const a = g.ggml_new_tensor_2d(ctx, g.GGML_TYPE_F32, 2, 4);
const b = g.ggml_new_tensor_2d(ctx, g.GGML_TYPE_F32, 2, 3);
const result = g.ggml_mul_mat(ctx, a, b);
const graph = g.ggml_new_graph(ctx);
g.ggml_build_forward_expand(graph, result);

// Give it memory, fill the inputs, and compute.
g.ggml_backend_sched_alloc_graph(sched, graph);
g.ggml_backend_tensor_set(a, Float32Array.of(2, 8, 5, 1, 4, 2, 8, 6), 0, g.ggml_nbytes(a));
g.ggml_backend_tensor_set(b, Float32Array.of(10, 5, 9, 9, 5, 4), 0, g.ggml_nbytes(b));
g.ggml_backend_sched_graph_compute(sched, graph);

const data = new Float32Array(g.ggml_nelements(result));
g.ggml_backend_tensor_get(result, data, 0, g.ggml_nbytes(result));
const [columns, rows] = result.ne;
for (let row = 0; row < rows; row++) console.log(data.subarray(row * columns, (row + 1) * columns).join(" "));

g.ggml_free(ctx);
g.ggml_backend_sched_free(sched);
g.ggml_backend_free(backend);
