import * as g from "ggml-ts/compat";
import { expect, test } from "vitest";
import { heapUsage } from "../../../src/backends/heap.js";
import {
  allocatorFor,
  backendNamed,
  compute,
  context,
  count,
  describeEachBackend,
  expectError,
  graphOf,
  newTensor,
  read,
  write,
} from "./support.js";

function chain(ctx: g.GgmlContext, x: g.GgmlTensor, step: g.GgmlTensor, length: number): g.GgmlTensor {
  return count(length).reduce((sum) => g.ggml_add(ctx, sum, step), x);
}

describeEachBackend((open, name) => {
  test("the allocator never reuses a stale plan", () => {
    const [ctx, backend] = [context(true), open()];
    const galloc = allocatorFor(backend);
    const run = (result: g.GgmlTensor, fill = () => {}) => {
      const graph = graphOf(ctx, result);
      g.ggml_gallocr_alloc_graph(galloc, graph);
      fill();
      compute(backend, graph);
      return read(result);
    };
    const [own, bare] = [newTensor(context(), [2], [1, 2]), newTensor(ctx, [2])];
    expect(run(g.ggml_scale(ctx, own, 2))).toEqual([2, 4]);
    expect(run(g.ggml_scale(ctx, bare, 2), () => write(bare, [3, 4]))).toEqual([6, 8]);
    expect(run(g.ggml_sub(ctx, g.ggml_sqr(ctx, bare), own))).toEqual([8, 14]);
    expect(run(g.ggml_sub(ctx, own, g.ggml_sqr(ctx, bare)))).toEqual([-8, -14]);
    expect(run(g.ggml_add(ctx, own, g.ggml_sqr(ctx, bare)))).toEqual([10, 18]);

    const middle = g.ggml_sqr(ctx, own);
    const last = g.ggml_neg(ctx, middle);
    run(last);
    expectError(() => read(middle), "USAGE", /ggml_set_output/);
    expectError(() => read(bare), "DISPOSED", /one graph at a time/);
    g.ggml_set_output(middle);
    run(last, () => expectError(() => read(middle), "USAGE", /not been computed/));
    expect(read(middle)).toEqual([1, 4]);
    middle.flags &= ~g.GGML_TENSOR_FLAG_OUTPUT;
    expect(run(last)).toEqual([-1, -4]);
    expectError(() => read(middle), "USAGE", /ggml_set_output/);
  });

  test("reusing memory never writes into a leaf", () => {
    const [ctx, backend] = [context(true), open()];
    const [w, ten] = [newTensor(context(), [2], [1, 2]), newTensor(ctx, [2])];
    const sum = g.ggml_add(ctx, w, ten);
    const graph = graphOf(ctx, sum);
    g.ggml_gallocr_alloc_graph(allocatorFor(backend), graph);
    g.ggml_set_f32(ten, 10);
    for (const _ of count(2)) {
      compute(backend, graph);
      expect(read(sum)).toEqual([11, 12]);
    }
  });

  test("a chain of 100,000 nodes needs no stack", () => {
    const [ctx, leaves, backend] = [context(true), context(), open()];
    const end = chain(ctx, g.ggml_new_f32(leaves, 0), g.ggml_new_f32(leaves, 1), 100_000);
    const graph = graphOf(ctx, end);
    g.ggml_gallocr_alloc_graph(allocatorFor(backend), graph);
    compute(backend, graph);
    expect(read(end)).toEqual([100_000]);
  });

  test("a loop over graphs stays flat, and freeing returns everything", () => {
    const lifetime = () => {
      const backend = open();
      const galloc = allocatorFor(backend);
      const used = count(4).map(() => {
        const ctx = g.ggml_init({ no_alloc: true });
        const x = newTensor(ctx, [32, 32]);
        const graph = graphOf(ctx, g.ggml_relu(ctx, g.ggml_mul_mat(ctx, x, x)));
        g.ggml_gallocr_alloc_graph(galloc, graph);
        compute(backend, graph);
        g.ggml_free(ctx);
        return heapUsage().usedBytes;
      });
      expect(new Set(used).size).toBe(1);
      g.ggml_gallocr_free(galloc);
      g.ggml_backend_free(backend);
      return heapUsage().usedBytes;
    };
    // The first takes the threads' scratch memory, which the process keeps.
    const before = lifetime();
    expect(lifetime()).toBe(before);
  });

  test("reserving tells what a graph needs, with memory reused", () => {
    const [ctx, backend] = [context(true), open()];
    const galloc = allocatorFor(backend);
    const x = newTensor(ctx, [64, 64]);
    const graph = graphOf(
      ctx,
      count(20).reduce((y) => g.ggml_mul_mat(ctx, x, y), x),
    );
    const sizes: number[] = [];
    g.ggml_gallocr_reserve_n_size(galloc, graph, null, null, sizes);
    expect(g.ggml_gallocr_get_buffer_size(galloc, 0)).toBe(0);
    g.ggml_gallocr_reserve(galloc, graph);
    g.ggml_gallocr_reserve(galloc, graphOf(ctx, g.ggml_sum(ctx, x)));
    // The input, the output, and two products that take turns.
    expect([sizes[0], g.ggml_gallocr_get_buffer_size(galloc, 0), x.buffer]).toEqual([4 * 16384, 4 * 16384, null]);
  });

  test("an abort callback is polled between nodes, and results survive the cuts", () => {
    const [ctx, leaves, backend] = [context(true), context(), open()];
    const start = g.ggml_sqr(ctx, g.ggml_new_f32(leaves, 2));
    const end = chain(ctx, start, start, 40);
    const graph = graphOf(ctx, end);
    g.ggml_gallocr_alloc_graph(allocatorFor(backend), graph);
    g.ggml_backend_cpu_set_abort_callback(backend, (polls) => --polls.left === 0, { left: 3 });
    expect(g.ggml_backend_graph_compute(backend, graph)).toBe(g.GGML_STATUS_ABORTED);
    expectError(() => read(end), "USAGE", /not been computed/);
    compute(backend, graph);
    expect(read(end)).toEqual([164]);
  });

  test("comparing backends shows each node from both", () => {
    const [ctx, backend] = [context(true), open()];
    const x = newTensor(context(), [2], [1, 2]);
    const square = g.ggml_sqr(ctx, g.ggml_scale_inplace(ctx, x, 2));
    const graph = graphOf(ctx, g.ggml_neg(ctx, g.ggml_transpose(ctx, square)));
    g.ggml_gallocr_alloc_graph(allocatorFor(backend), graph);
    const compare = (...tested: g.GgmlTensor[]) => {
      const seen: string[] = [];
      const see: g.GgmlEvalCallback = (i, t1, t2) => seen.push(`${i}: ${read(t1)} ${read(t2)}`) > 0;
      g.ggml_backend_compare_graph_backend(
        backend,
        backendNamed(name === "wasm" ? "reference" : "wasm"),
        graph,
        see,
        null,
        tested,
        tested.length,
      );
      return seen;
    };
    expect(compare()).toEqual(["0: 2,4 2,4", "1: 4,16 4,16", "3: -4,-16 -4,-16"]);
    expect(compare(square)).toEqual(["1: 16,64 16,64"]);
  });
});

test("an allocator refuses a graph whose weights have been freed", () => {
  const [weights, ctx] = [context(), context(true)];
  const graph = graphOf(ctx, g.ggml_neg(ctx, g.ggml_new_f32(weights, 1)));
  g.ggml_free(weights);
  expectError(
    () => g.ggml_gallocr_alloc_graph(allocatorFor(backendNamed("CPU")), graph),
    "DISPOSED",
    /context or buffer/,
  );
});

test("buffer ids place tensors among an allocator's buffers", () => {
  const ctx = context(true);
  const types = ["CPU", "reference"].map((name) => g.ggml_backend_get_default_buffer_type(backendNamed(name)));
  const galloc = g.ggml_gallocr_new_n(types, 2);
  const x = newTensor(ctx, [100]);
  const graph = graphOf(ctx, g.ggml_neg(ctx, x));
  g.ggml_gallocr_reserve_n(galloc, graph, [0], [1]);
  g.ggml_gallocr_alloc_graph(galloc, graph);
  expect([g.ggml_backend_buffer_name(x.buffer as g.GgmlBuffer), g.ggml_gallocr_get_buffer_size(galloc, 1)]).toEqual([
    "reference",
    416,
  ]);
  expectError(() => g.ggml_gallocr_reserve_n(galloc, graph, [2], [0]), "INDEX", /buffer 2, of 2/);
  g.ggml_gallocr_free(galloc);
});
