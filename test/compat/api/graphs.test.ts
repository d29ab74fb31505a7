import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import * as g from "ggml-ts/compat";
import { expect, onTestFinished, test } from "vitest";
import {
  allocatorFor,
  compute,
  context,
  count,
  describeEachBackend,
  expectError,
  graphOf,
  newTensor,
  read,
  typeNamed,
} from "./support.js";

test("a copied graph keeps nothing of what it held", () => {
  const ctx = context();
  const x = newTensor(ctx, [3], count(3));
  const other = g.ggml_neg(ctx, x);
  const loss = g.ggml_set_name(g.ggml_sum(ctx, g.ggml_sqr(ctx, x)), "loss");
  const [source, target] = [graphOf(ctx, loss), graphOf(ctx, other)];
  g.ggml_graph_cpy(source, target);
  g.ggml_build_forward_expand(target, other);
  expect(g.ggml_graph_nodes(target).map(g.ggml_op_desc)).toEqual(["SQR", "SUM", "NEG"]);
  const copy = g.ggml_graph_dup(ctx, source, false);
  g.ggml_graph_clear(source);
  expect([source, copy].map(g.ggml_graph_n_nodes)).toEqual([0, 2]);
  expect(g.ggml_graph_get_tensor(copy, "loss")).toBe(g.ggml_graph_node(copy, -1));
  expectError(() => g.ggml_graph_node(copy, 2), "INDEX", /is 2/);
  g.ggml_graph_compute_with_ctx(ctx, target, 1);
  expect([...read(loss), ...read(other)]).toEqual([14, -1, -2, -3]);
});

test("only the selected branch is computed, and what is merely ordered is not", () => {
  const ctx = context();
  const x = newTensor(ctx, [1], [3]);
  const [neg, sqr, twice] = [g.ggml_neg(ctx, x), g.ggml_sqr(ctx, x), g.ggml_scale(ctx, x, 2)];
  const graph = graphOf(ctx);
  g.ggml_build_forward_order(graph, twice);
  expect(g.ggml_build_forward_select(graph, [neg, sqr], 2, 1)).toBe(sqr);
  g.ggml_graph_compute_with_ctx(ctx, graph, 1);
  expect([g.ggml_graph_n_nodes(graph), ...read(sqr)]).toEqual([3, 9]);
  for (const skipped of [neg, twice]) expectError(() => read(skipped), "USAGE", /not been computed/);
});

test("a compute plan carries threads and an abort callback", () => {
  const ctx = context();
  const x = newTensor(ctx, [1], [1]);
  const graph = graphOf(ctx, g.ggml_scale_inplace(ctx, g.ggml_scale_inplace(ctx, x, 2), 3));
  const plan = g.ggml_graph_plan(graph, 0, g.ggml_threadpool_new(g.ggml_threadpool_params_default(2)));
  expect(plan.n_threads).toBe(2);
  expect([g.ggml_graph_compute(graph, { ...plan, abort_callback: () => true }), ...read(x)]).toEqual([
    g.GGML_STATUS_ABORTED,
    2,
  ]);
  expect([g.ggml_graph_compute(graph, { ...plan, use_ref: true }), ...read(x)]).toEqual([g.GGML_STATUS_SUCCESS, 12]);
});

test("resetting a graph zeroes AdamW's moments", () => {
  const ctx = context();
  const [w, grad, m, v] = count(4).map((value) => newTensor(ctx, [1], [value]));
  g.ggml_set_param(w);
  g.ggml_graph_reset(graphOf(ctx, g.ggml_opt_step_adamw(ctx, w, grad, m, v, newTensor(ctx, [7]))));
  expect([w, grad, m, v].flatMap(read)).toEqual([1, 2, 0, 0]);
});

test("a graph is printed to the log, and drawn for Graphviz", () => {
  const ctx = context(true);
  const graph = graphOf(ctx, g.ggml_relu(ctx, g.ggml_set_name(newTensor(ctx, [5]), 'the "x"')));
  const lines: string[] = [];
  const folder = mkdtempSync(join(tmpdir(), "dot-"));
  onTestFinished(() => rmSync(folder, { recursive: true }));
  g.ggml_log_set((_, text, sink) => sink.push(text), lines);
  g.ggml_graph_print(graph);
  g.ggml_log_set(null, null);
  expect(lines.join("")).toMatch(/n_nodes = 1\n.*5,.*RELU.*\nn_leafs = 1\n.*the "x"/);
  g.ggml_graph_dump_dot(graph, null, join(folder, "graph.dot"));
  expect(readFileSync(join(folder, "graph.dot"), "utf8")).toMatch(
    /^digraph.*t0 \[label="the \\"x\\".*RELU.*t0 -> t1.*\}\n$/s,
  );
  expectError(() => g.ggml_graph_dump_dot(graph, null, folder), "IO", /cannot write/);
});

describeEachBackend((open, name) => {
  test.each(["F32", "F16", "BF16"] as const)("a sum of %s follows the strides", (type) => {
    const ctx = context();
    const sum = g.ggml_sum(ctx, g.ggml_transpose(ctx, newTensor(ctx, [3, 2], count(6), typeNamed(type))));
    compute(open(), graphOf(ctx, sum));
    expect(read(sum)).toEqual([21]);
  });

  test("an axis of size 1 does not make a view look dense", () => {
    const [ctx, backend] = [context(), open()];
    for (const threads of count(4)) {
      const copies = [
        [8, 1],
        [1, 8],
      ].map((ne) => g.ggml_cont(ctx, g.ggml_transpose(ctx, newTensor(ctx, ne, count(8)))));
      g.ggml_backend_cpu_set_n_threads(backend, threads);
      compute(backend, graphOf(ctx, ...copies));
      expect(copies.map(read)).toEqual([count(8), count(8)]);
    }
  });

  test("writes and reads through views follow the graph's order, on every run", () => {
    const [ctx, backend] = [context(), open()];
    const x = newTensor(ctx, [4], count(4));
    const before = g.ggml_sum(ctx, x);
    const doubled = g.ggml_scale_inplace(ctx, g.ggml_view_1d(ctx, x, 2, 8), 2);
    const shifted = g.ggml_cpy(ctx, g.ggml_view_1d(ctx, x, 2, 4), g.ggml_view_1d(ctx, x, 2, 0));
    const after = g.ggml_sum(ctx, x);
    const plan = g.ggml_backend_graph_plan_create(backend, graphOf(ctx, before, doubled, shifted, after));
    expectError(() => doubled.data, "USAGE", /not been computed/);
    g.ggml_backend_graph_plan_compute(backend, plan);
    expect([before, x, after].map(read)).toEqual([[10], [2, 6, 6, 8], [22]]);
    g.ggml_backend_graph_plan_compute(backend, plan);
    expect([before, x, after].map(read)).toEqual([[22], [6, 12, 12, 16], [46]]);
  });

  test("a KV cache is written where it lies", () => {
    const [weights, backend] = [context(true), open()];
    const galloc = allocatorFor(backend);
    const rows = 4096;
    const [keys, values] = [0, 1].map(() => newTensor(weights, [32, rows], [], g.GGML_TYPE_F16));
    const buffer = g.ggml_backend_alloc_ctx_tensors(weights, backend);
    for (const position of count(3, 0)) {
      const ctx = context(true);
      const [x, index] = [newTensor(ctx, [32]), newTensor(ctx, [1], [], g.GGML_TYPE_I64)];
      const live = (cache: g.GgmlTensor) =>
        g.ggml_cast(ctx, g.ggml_view_2d(ctx, cache, 32, position + 1, cache.nb[1], 0), g.GGML_TYPE_F32);
      const total = g.ggml_sum(ctx, g.ggml_add(ctx, live(keys), live(values)));
      const stores = [
        g.ggml_cpy(ctx, x, g.ggml_view_1d(ctx, keys, 32, position * keys.nb[1])),
        g.ggml_set_rows(
          ctx,
          g.ggml_view_2d(ctx, values, 32, rows / 2, values.nb[1], 0),
          g.ggml_scale(ctx, x, 10),
          index,
        ),
      ];
      const graph = graphOf(ctx, ...stores, total);
      g.ggml_gallocr_alloc_graph(galloc, graph);
      g.ggml_set_f32(x, position + 1);
      g.ggml_set_i32(index, position);
      compute(backend, graph);
      expect(read(total)).toEqual([32 * 11 * [1, 3, 6][position]]);
      // A copy of even half a cache would need 128 KiB.
      expect(g.ggml_gallocr_get_buffer_size(galloc, 0)).toBeLessThan(16_384);
    }
    expect([keys, values].map((cache) => g.ggml_get_f32_nd(cache, 31, 1, 0, 0))).toEqual([2, 20]);
    g.ggml_backend_buffer_free(buffer);
  });

  test.each(["F32", "Q8_0"] as const)("%s weights are packed, and can still be read and written", (type) => {
    const [weights, ctx, backend] = [context(true), context(), open()];
    const w = newTensor(weights, [32, 20], [], typeNamed(type));
    const buffer = g.ggml_backend_alloc_ctx_tensors(weights, backend) as g.GgmlBuffer;
    g.ggml_backend_buffer_set_usage(buffer, g.GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    // Every block peaks at 127, so that Q8_0 holds it exactly.
    const floats = new Float32Array(640).map((_, i) => (i % 32 === 0 ? 127 : Math.floor(i / 32)));
    const [bytes, readBack] = [0, 1].map(() => new Uint8Array(g.ggml_nbytes(w)));
    g.ggml_get_type_traits(w.type).from_float_ref?.(floats, bytes, 640);
    g.ggml_backend_tensor_set(w, bytes, 0, bytes.length);
    const y = g.ggml_mul_mat(ctx, w, g.ggml_set_f32(newTensor(ctx, [32]), 127));
    const expected = count(20, 0).map((row) => 127 * (127 + 31 * row));
    compute(backend, graphOf(ctx, y));
    expect([read(y), w.data === null]).toEqual([expected, name !== "reference"]);
    g.ggml_backend_tensor_get(w, readBack, 0, bytes.length);
    expect(readBack).toEqual(bytes);
    expect(g.ggml_get_f32_nd(w, 5, 19, 0, 0)).toBe(19);
    g.ggml_backend_tensor_memset(w, 0, 0, w.nb[1]);
    compute(backend, graphOf(ctx, y));
    expect(read(y)).toEqual(expected.with(0, 0));
    g.ggml_backend_buffer_free(buffer);
  });

  test("rows set through a view land in its root, and are checked against the view", () => {
    const [ctx, backend] = [context(), open()];
    const root = newTensor(ctx, [2, 4, 2]);
    const indices = newTensor(ctx, [1, 2], [1, 0], g.GGML_TYPE_I32);
    const view = g.ggml_view_3d(ctx, root, 2, 2, 2, root.nb[1], root.nb[2], root.nb[1]);
    const graph = graphOf(ctx, g.ggml_set_rows(ctx, view, newTensor(ctx, [2, 1, 2], count(4)), indices));
    compute(backend, graph);
    expect(read(root)).toEqual([0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 3, 4, 0, 0, 0, 0]);
    g.ggml_set_i32(indices, 2);
    expectError(() => compute(backend, graph), "INDEX", /ggml_set_rows.*2/);
  });

  test("an index out of range throws, and the backend stays usable", () => {
    const [ctx, backend] = [context(), open()];
    const index = g.ggml_new_i32(ctx, 2);
    const row = g.ggml_get_rows(ctx, newTensor(ctx, [2, 2], count(4)), index);
    expectError(() => compute(backend, graphOf(ctx, row)), "INDEX", /ggml_get_rows.*2/);
    g.ggml_set_i32(index, 1);
    compute(backend, graphOf(ctx, row));
    expect(read(row)).toEqual([3, 4]);
  });
});
