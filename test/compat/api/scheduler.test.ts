import * as g from "ggml-ts/compat";
import { expect, onTestFinished, test } from "vitest";
import { heapUsage } from "../../../src/backends/heap.js";
import { backendNamed, context, describeEachBackend, expectError, graphOf, newTensor, read, write } from "./support.js";

function scheduler(...backends: g.GgmlBackend[]): g.GgmlScheduler {
  const sched = g.ggml_backend_sched_new(backends, null, backends.length, g.GGML_DEFAULT_GRAPH_SIZE, false, true);
  onTestFinished(() => g.ggml_backend_sched_free(sched));
  return sched;
}

/** x squared, plus 1 in JavaScript, times x squared. Only the reference runs the step in the middle. */
function network() {
  const ctx = context(true);
  const x = newTensor(ctx, [2]);
  const square = g.ggml_sqr(ctx, x);
  const increment = (dst: g.GgmlTensor, a: g.GgmlTensor) =>
    write(
      dst,
      read(a).map((value) => value + 1),
    );
  const custom = g.ggml_map_custom1(ctx, square, increment, 1, null);
  const result = g.ggml_mul(ctx, custom, square);
  const graph = graphOf(ctx, result);
  const run = (sched: g.GgmlScheduler) => {
    g.ggml_backend_sched_alloc_graph(sched, graph);
    write(x, [2, 3]);
    expect(g.ggml_backend_sched_graph_compute(sched, graph)).toBe(g.GGML_STATUS_SUCCESS);
  };
  const places = (sched: g.GgmlScheduler) =>
    [square, custom, result].map((node) =>
      g.ggml_backend_name(g.ggml_backend_sched_get_tensor_backend(sched, node) as g.GgmlBackend),
    );
  return { square, custom, result, graph, run, places };
}

describeEachBackend((open, name) => {
  test.each([[[]], [["reference"]]])("an op without a kernel goes to the reference, with %j listed next", (others) => {
    const { square, custom, result, run, places } = network();
    const backend = open();
    const sched = scheduler(backend, ...others.map(backendNamed));
    run(sched);
    expect([square, custom].map((op) => g.ggml_backend_supports_op(backend, op))).toEqual([true, name === "reference"]);
    expect(places(sched)).toEqual([name, "reference", name]);
    expect([g.ggml_backend_sched_get_n_splits(sched), read(result)]).toEqual([name === "reference" ? 1 : 3, [20, 90]]);
  });

  test("a pin holds until a reset", () => {
    const { result, run, places } = network();
    const backend = open();
    const sched = scheduler(backendNamed("reference"), backend);
    g.ggml_backend_sched_set_tensor_backend(sched, result, backend);
    run(sched);
    expect([places(sched)[2], g.ggml_backend_sched_get_n_splits(sched), read(result)]).toEqual([name, 2, [20, 90]]);
    expect(g.ggml_backend_sched_get_buffer_size(sched, backend)).toBeGreaterThanOrEqual(32);
    g.ggml_backend_sched_reset(sched);
    expect(g.ggml_backend_sched_get_tensor_backend(sched, result)).toBeNull();
    run(sched);
    expect(g.ggml_backend_sched_get_n_splits(sched)).toBe(1);
    expectError(() => g.ggml_backend_sched_set_tensor_backend(sched, result, open()), "ARGUMENT", /not one of/);
  });

  test("the eval callback sees the nodes that it asks for, with their sources, and can stop the graph", () => {
    const { custom, result, run } = network();
    const sched = scheduler(open());
    const seen: number[][] = [];
    const watch: g.GgmlSchedEvalCallback<boolean> = (node, ask, goesOn) => {
      if (ask) return node === custom;
      seen.push(read(node.src[0] as g.GgmlTensor), read(node));
      return goesOn;
    };
    g.ggml_backend_sched_set_eval_callback(sched, watch, false);
    run(sched);
    expect(seen).toEqual([
      [4, 9],
      [5, 10],
    ]);
    expectError(() => read(result), "USAGE", /not been computed/);
    g.ggml_backend_sched_set_eval_callback(sched, watch, true);
    run(sched);
    const used = heapUsage().usedBytes;
    run(sched);
    expect([read(result), heapUsage().usedBytes]).toEqual([[20, 90], used]);
  });

  test("computing allocates a new graph, even one whose context has been freed", () => {
    const sched = scheduler(open());
    const x = g.ggml_new_f32(context(), 3);
    for (const factor of [2, 5]) {
      const ctx = context(true);
      const graph = graphOf(ctx, g.ggml_scale(ctx, x, factor));
      g.ggml_free(ctx);
      g.ggml_backend_sched_graph_compute(sched, graph);
      expect(read(g.ggml_graph_node(graph, -1))).toEqual([3 * factor]);
    }
    g.ggml_backend_sched_free(sched);
    expectError(() => g.ggml_backend_sched_reset(sched), "DISPOSED", /scheduler/);
  });
});
