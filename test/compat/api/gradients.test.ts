import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import * as g from "ggml-ts/compat";
import { expect, onTestFinished, test } from "vitest";
import { backwardOf, gradientIn, parameter } from "./backward.js";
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

describeEachBackend((open) => {
  /** The gradients of a loss for these tensors. */
  function gradients(ctx: g.GgmlContext, loss: g.GgmlTensor, ...tensors: g.GgmlTensor[]): number[][] {
    const graph = backwardOf(ctx, loss);
    g.ggml_graph_reset(graph);
    compute(open(), graph);
    return tensors.map((tensor) => read(gradientIn(graph, tensor)));
  }
  const weighted = (ctx: g.GgmlContext, y: g.GgmlTensor): g.GgmlTensor =>
    g.ggml_sum(ctx, g.ggml_mul(ctx, y, newTensor(ctx, y.ne, count(g.ggml_nelements(y)))));

  test.each([true, false])("a copied graph inherits nothing from its target (cleared: %s)", (isCleared) => {
    const ctx = context();
    const [x, other] = [parameter(ctx, [3], [1, 2, 3]), parameter(ctx, [3])];
    const squares = g.ggml_sqr(ctx, x);
    const target = backwardOf(ctx, g.ggml_sum(ctx, g.ggml_add(ctx, other, squares)));
    if (isCleared) g.ggml_graph_clear(target);
    expect(g.ggml_graph_get_grad(target, other) === null).toBe(isCleared);
    const loss = g.ggml_sum(ctx, squares);
    g.ggml_set_loss(loss);
    g.ggml_graph_cpy(graphOf(ctx, loss), target);
    expect(g.ggml_graph_get_grad(target, x)).toBeNull();
    g.ggml_build_backward_expand(ctx, target, null);
    const copy = g.ggml_graph_dup(ctx, target, false);
    g.ggml_graph_reset(copy);
    compute(open(), copy);
    expect([loss, gradientIn(copy, x), gradientIn(copy, loss)].map(read)).toEqual([[14], [2, 4, 6], [1]]);
    expect(g.ggml_graph_get_grad(copy, other)).toBeNull();
  });

  test("a copy's gradient has its source's shape", () => {
    const ctx = context();
    const x = parameter(ctx, [3, 2], count(6));
    const y = g.ggml_cpy(ctx, g.ggml_transpose(ctx, x), newTensor(ctx, [6]));
    expect(gradients(ctx, weighted(ctx, y), x)).toEqual([[1, 3, 5, 2, 4, 6]]);
    expect(read(y)).toEqual([1, 4, 2, 5, 3, 6]);

    // The source walks x's axes 2, 3 and 1, innermost first.
    const z = parameter(ctx, [1, 2, 3, 4], count(24));
    const target = g.ggml_permute(ctx, newTensor(ctx, [1, 2, 3, 4]), 0, 2, 1, 3);
    const copied = g.ggml_cpy(ctx, g.ggml_permute(ctx, z, 0, 3, 1, 2), target);
    expect(gradients(ctx, weighted(ctx, copied), z)).toEqual([count(12).flatMap((n) => [n, n + 12])]);
  });

  test("grouped heads are not summed as if tiled", () => {
    const ctx = context();
    const [a, b] = [parameter(ctx, [1, 1, 2], [2, 3]), parameter(ctx, [1, 1, 4], [1, 10, 100, 1000])];
    expect(gradients(ctx, g.ggml_sum(ctx, g.ggml_mul_mat(ctx, a, b)), a, b)).toEqual([
      [11, 1100],
      [2, 2, 3, 3],
    ]);
  });

  test("a rule takes a gradient that is not dense", () => {
    const ctx = context();
    const values = [-2, -1, 0, 0.5, 1, 3];
    const x = parameter(ctx, [3, 2], values);
    const [dx] = gradients(ctx, weighted(ctx, g.ggml_cont(ctx, g.ggml_transpose(ctx, g.ggml_silu(ctx, x)))), x);
    const silu = (v: number): number => v / (1 + Math.exp(-v));
    const slopes = values.map((v) => (silu(v + 1e-6) - silu(v - 1e-6)) / 2e-6);
    expect(dx).toEqual([1, 3, 5, 2, 4, 6].map((weight, i) => expect.closeTo(weight * slopes[i], 4)));
  });

  test("a gather's gradient counts repeats", () => {
    const ctx = context();
    const table = parameter(ctx, [2, 3]);
    const rows = g.ggml_get_rows(ctx, table, newTensor(ctx, [3], [1, 1, 0], g.GGML_TYPE_I32));
    expect(gradients(ctx, g.ggml_sum(ctx, rows), table)).toEqual([[1, 1, 2, 2, 0, 0]]);
  });

  test("a fully masked row has a zero gradient", () => {
    const ctx = context();
    const scores = parameter(ctx, [2, 2]);
    const y = g.ggml_soft_max_ext(ctx, scores, newTensor(ctx, [2, 2], [0, 0, -Infinity, -Infinity]), 1, 0);
    expect(gradients(ctx, weighted(ctx, y), scores)[0].map((v) => v + 0)).toEqual([-0.25, 0.25, 0, 0]);
  });

  test("each tensor and view counts its own uses", () => {
    const ctx = context();
    const x = parameter(ctx, [2, 2], count(4));
    const same = g.ggml_dup(ctx, x);
    const flat = g.ggml_reshape_1d(ctx, same, 4);
    const tail = g.ggml_view_1d(ctx, flat, 2, 8);
    const turned = g.ggml_transpose(ctx, same);
    const loss = [x, flat, tail, turned].map((y) => weighted(ctx, y)).reduce((a, b) => g.ggml_add(ctx, a, b));
    expect(gradients(ctx, loss, tail, flat, turned, same, x)).toEqual([
      [1, 2],
      [1, 2, 4, 6],
      [1, 2, 3, 4],
      [2, 5, 6, 10],
      [3, 7, 9, 14],
    ]);
  });

  test("in-place ops and writes to a cache are differentiated", () => {
    const ctx = context();
    const x = parameter(ctx, [2], [1, 2]);
    const tripled = g.ggml_scale(ctx, x, 3);
    const squared = g.ggml_sqr_inplace(ctx, tripled);
    const cache = newTensor(ctx, [4]);
    const stored = g.ggml_cpy(ctx, squared, g.ggml_view_1d(ctx, cache, 2, 8));
    const graph = backwardOf(ctx, weighted(ctx, cache), [stored]);
    g.ggml_graph_reset(graph);
    compute(open(), graph);
    expect([squared, tripled, x].map((tensor) => read(gradientIn(graph, tensor)))).toEqual([
      [3, 4],
      [18, 48],
      [54, 144],
    ]);
  });

  test("losses add up, in f16 too, and an unused parameter gets zeros", () => {
    const ctx = context();
    const [x, unused] = [parameter(ctx, [2], [1, 2], g.GGML_TYPE_F16), parameter(ctx, [2], [5, 6])];
    const [half, second] = [g.ggml_sum(ctx, g.ggml_sqr(ctx, x)), g.ggml_sum(ctx, g.ggml_cast(ctx, x, g.GGML_TYPE_F32))];
    const aside = g.ggml_neg(ctx, unused);
    g.ggml_set_loss(second);
    const graph = backwardOf(ctx, half, [second, aside]);
    write(gradientIn(graph, unused), [7, 7]);
    g.ggml_graph_reset(graph);
    write(g.ggml_graph_get_grad_acc(graph, second) as g.GgmlTensor, [10]);
    compute(open(), graph);
    expect([x, unused].map((tensor) => read(gradientIn(graph, tensor)))).toEqual([
      [12, 14],
      [0, 0],
    ]);
    expect([half.type, g.ggml_graph_get_grad(graph, aside), g.ggml_graph_get_grad_acc(graph, x)]).toEqual([
      g.GGML_TYPE_F16,
      null,
      null,
    ]);
  });

  test("accumulators keep every micro-batch, and the forward graph trains nothing", () => {
    const [ctx, backend] = [context(), open()];
    const [w, x, total] = [parameter(ctx, [1], [1]), newTensor(ctx, [1]), newTensor(ctx, [1], [99])];
    const loss = g.ggml_scale(ctx, g.ggml_sqr(ctx, g.ggml_mul(ctx, w, x)), 0.5);
    g.ggml_set_loss(loss);
    const forward = graphOf(ctx, loss);
    const backward = g.ggml_graph_dup(ctx, forward, true);
    g.ggml_build_backward_expand(
      ctx,
      backward,
      g.ggml_graph_nodes(forward).map((node) => (node === w ? total : null)),
    );
    expect(g.ggml_graph_get_grad_acc(backward, w)).toBe(total);
    const step = g.ggml_graph_dup(ctx, backward, true);
    g.ggml_build_forward_expand(step, g.ggml_opt_step_sgd(ctx, w, gradientIn(step, w), newTensor(ctx, [2], [0.1, 0])));
    write(x, [2]);
    compute(backend, forward);
    compute(backend, forward);
    expect([loss, w].flatMap(read)).toEqual([2, 1]);
    for (const expected of [
      [5, 0.5],
      [2.5, 0.25],
    ]) {
      g.ggml_graph_reset(backward);
      for (const [i, graph] of [backward, step].entries()) {
        write(x, [i + 1]);
        compute(backend, graph);
      }
      expect([total, w].flatMap(read)).toEqual(expected.map((value) => expect.closeTo(value, 6)));
    }
  });

  test.each([{ batches: [[1], [2]] }, { batches: [[1, 2]] }])("AdamW steps alike over $batches", ({ batches }) => {
    const [ctx, backend] = [context(), open()];
    const [w, x] = [parameter(ctx, [1], [1]), newTensor(ctx, [batches[0].length])];
    const [total, m, v, settings] = [1, 1, 1, 7].map((length) => newTensor(ctx, [length]));
    const loss = g.ggml_scale(ctx, g.ggml_sum(ctx, g.ggml_sqr(ctx, g.ggml_mul(ctx, x, w))), 0.5);
    g.ggml_set_loss(loss);
    const backward = graphOf(ctx, loss);
    g.ggml_build_backward_expand(ctx, backward, [total]);
    const step = graphOf(ctx, g.ggml_opt_step_adamw(ctx, w, total, m, v, settings));
    for (const [i, expected] of [0.89, 0.781572].entries()) {
      g.ggml_graph_reset(backward);
      for (const batch of batches) {
        write(x, batch);
        compute(backend, backward);
      }
      write(settings, [0.1, 0.9, 0.999, 1e-8, 0.1, 1 / (1 - 0.9 ** (i + 1)), 1 / (1 - 0.999 ** (i + 1))]);
      compute(backend, step);
      expect(read(w)[0]).toBeCloseTo(expected, 5);
    }
  });

  test("a gradient can be differentiated", () => {
    const ctx = context();
    const x = parameter(ctx, [2], [1, 2]);
    const graph = backwardOf(ctx, g.ggml_sum(ctx, g.ggml_sqr(ctx, x)));
    const penalty = g.ggml_sum(ctx, g.ggml_sqr(ctx, gradientIn(graph, x)));
    g.ggml_set_loss(penalty);
    g.ggml_build_forward_expand(graph, penalty);
    g.ggml_build_backward_expand(ctx, graph, null);
    g.ggml_graph_reset(graph);
    compute(open(), graph);
    expect(read(gradientIn(graph, x))).toEqual([10, 20]);
  });

  test("the allocator keeps the parameters' gradients, and others that are outputs", () => {
    const [ctx, backend] = [context(true), open()];
    const x = parameter(ctx, [2]);
    const doubled = g.ggml_scale(ctx, x, 2);
    const squared = g.ggml_sqr(ctx, doubled);
    const graph = backwardOf(ctx, g.ggml_sum(ctx, squared));
    expectError(() => g.ggml_graph_reset(graph), "USAGE", /has no memory/);
    g.ggml_set_output(gradientIn(graph, doubled));
    g.ggml_gallocr_alloc_graph(allocatorFor(backend), graph);
    write(x, [1, 2]);
    g.ggml_graph_reset(graph);
    expectError(() => read(gradientIn(graph, x)), "USAGE", /not been computed/);
    compute(backend, graph);
    expect([x, doubled].map((tensor) => read(gradientIn(graph, tensor)))).toEqual([
      [8, 16],
      [4, 8],
    ]);
    expectError(() => read(gradientIn(graph, squared)), "USAGE", /ggml_set_output/);
  });

  test.each(["nothing", "an abort callback", "an eval callback", "a pinned node", "a comparison"])(
    "a graph that overwrites its leaves has the same gradients when %s cuts it",
    (cut) => {
      const [weights, ctx, backend, reference] = [context(), context(true), open(), backendNamed("reference")];
      const [x, state, total] = [
        parameter(weights, [2], [1, 2]),
        newTensor(weights, [2], [3, 5]),
        newTensor(weights, [2]),
      ];
      const b = parameter(weights, [2], [1, 1]);
      const product = g.ggml_mul_inplace(ctx, state, g.ggml_sqr_inplace(ctx, x));
      const shifted = g.ggml_add(ctx, product, b);
      const loss = g.ggml_sum(ctx, g.ggml_sqr(ctx, shifted));
      g.ggml_set_loss(loss);
      const graph = graphOf(ctx, loss);
      g.ggml_build_backward_expand(ctx, graph, [total]);
      const results = [b, shifted].map((tensor) => g.ggml_neg(ctx, gradientIn(graph, tensor)));
      for (const result of results) g.ggml_build_forward_expand(graph, result);

      const sched = g.ggml_backend_sched_new([backend, reference], null, 2, 64, false, false);
      onTestFinished(() => g.ggml_backend_sched_free(sched));
      if (cut === "an abort callback") g.ggml_backend_cpu_set_abort_callback(backend, () => false, null);
      if (cut === "an eval callback") g.ggml_backend_sched_set_eval_callback(sched, () => true, null);
      if (cut === "a pinned node") g.ggml_backend_sched_set_tensor_backend(sched, shifted, reference);
      g.ggml_backend_sched_alloc_graph(sched, graph);
      g.ggml_graph_reset(graph);
      if (cut === "a comparison") {
        const agree = (_: number, t1: g.GgmlTensor, t2: g.GgmlTensor): boolean => {
          expect(read(t2)).toEqual(read(t1));
          return true;
        };
        g.ggml_backend_compare_graph_backend(backend, reference, graph, agree, null);
      } else g.ggml_backend_sched_graph_compute(sched, graph);
      expect([loss, state, total, ...results].map(read)).toEqual([[457], [3, 20], [48, 840], [-8, -42], [-8, -42]]);
    },
  );
});

test("a chain of 100,000 nodes has a gradient", { timeout: 120_000 }, () => {
  const [ctx, backend] = [context(true), backendNamed("reference")];
  const [x, one] = [parameter(ctx, [1]), newTensor(ctx, [1])];
  let y = x;
  for (let i = 0; i < 100_000; i++) y = g.ggml_add(ctx, y, one);
  const graph = backwardOf(ctx, y);
  g.ggml_gallocr_alloc_graph(allocatorFor(backend), graph);
  write(one, [1]);
  g.ggml_graph_reset(graph);
  compute(backend, graph);
  expect([y, gradientIn(graph, x)].flatMap(read)).toEqual([100_000, 1]);
});

test("a pass that cannot be built says why, and changes nothing", () => {
  const ctx = context();
  const x = parameter(ctx, [2]);
  const sum = g.ggml_sum(ctx, x);
  const graph = graphOf(ctx, sum);
  const expand = (accumulators: unknown) => () => g.ggml_build_backward_expand(ctx, graph, accumulators as null);
  expectError(() => backwardOf(ctx, g.ggml_sum(ctx, newTensor(ctx, [2]))), "USAGE", /no parameter.*ggml_set_param/);
  expectError(expand(null), "USAGE", /no loss.*ggml_set_loss/);
  g.ggml_set_loss(sum);
  expectError(expand([newTensor(ctx, [3])]), "SHAPE", /grad_accs\[0\].*ne\[2,1,1,1\].*ne\[3,1,1,1\]/);
  expectError(expand(true), "ARGUMENT", /null or an array/);
  const custom = g.ggml_map_custom1(ctx, sum, () => {}, 1, null);
  g.ggml_set_loss(custom);
  g.ggml_build_forward_expand(graph, custom);
  expectError(expand(null), "GRADIENT", /ggml_map_custom1/);
  expect([g.ggml_graph_n_nodes(graph), g.ggml_graph_get_grad(graph, x)]).toEqual([3, null]);
});

test("the older gradient API names today's", () => {
  const ctx = context();
  const [x, graph] = [newTensor(ctx, [1]), graphOf(ctx)];
  expectError(() => Reflect.get(x, "grad"), "USAGE", /older form.*ggml_graph_get_grad/);
  expectError(() => Reflect.apply(g.ggml_set_param, null, [ctx, x]), "USAGE", /older form.*ggml_set_param\(tensor\)/);
  expectError(
    () => Reflect.apply(g.ggml_build_backward_expand, null, [ctx, graph, graph, false]),
    "USAGE",
    /older form.*ggml_graph_dup/,
  );
});

test("gradients are printed and drawn", () => {
  const ctx = context();
  const loss = g.ggml_sum(ctx, g.ggml_set_name(parameter(ctx, [2]), "w"));
  const graph = backwardOf(ctx, loss);
  const lines: string[] = [];
  g.ggml_log_set((_, text, sink) => sink.push(text), lines);
  g.ggml_graph_print(graph);
  g.ggml_log_set(null, null);
  expect(lines.join("")).toMatch(/NONE x w\n.*SUM g .*grad for w/s);
  const folder = mkdtempSync(join(tmpdir(), "dot-"));
  onTestFinished(() => rmSync(folder, { recursive: true }));
  g.ggml_graph_dump_dot(graph, graphOf(ctx, loss), join(folder, "graph.dot"));
  expect(readFileSync(join(folder, "graph.dot"), "utf8")).toMatch(
    /(t\d) \[label="w[^\n]*yellow.*\1 -> (t\d) \[label="grad".*SUM[^\n]*green.*\2 \[label="grad for w[^\n]*lightblue/s,
  );
});
