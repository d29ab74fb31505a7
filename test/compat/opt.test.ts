import * as g from "ggml-ts/compat";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { heapUsage } from "../../src/backends/heap.js";
import { GraphStructure } from "../../src/compat/core/lower.js";
import { makePlan } from "../../src/plan/plan.js";
import { context, count, describeEachBackend, graphOf, read, write } from "./api/support.js";
import {
  ADAMW,
  constant,
  datasetOf,
  ENTROPY,
  evaluate,
  F32,
  type Formula,
  MEAN,
  network,
  optFor,
  parameter,
  SGD,
  SQUARES,
  SUM,
  schedulerFor,
  settings,
  summary,
} from "./opt-support.js";

vi.mock(import("../../src/plan/plan.js"), { spy: true });

const UNKNOWN = [Number.NaN, Number.NaN];
/** Either optimiser then moves a weight by 1 for a gradient of 1. */
const UNIT_STEPS = constant(settings(1, { beta1: 0, beta2: 0, eps: 0 }));
const ZERO_TO_FIVE = count(6, 0).map((x) => [x]);

const near = (...values: number[]): unknown[] => values.map((value) => expect.closeTo(value, 5));
const gradient = (opt: g.GgmlOptContext, w: g.GgmlTensor): number[] =>
  read(g.ggml_opt_grad_acc(opt, w) as g.GgmlTensor);

const squaredProduct: Formula = (ctx, x, w) => g.ggml_sqr(ctx, g.ggml_mul(ctx, x, w));

/** Builds a graph anew, for a context with dynamic graphs. */
function prepare(opt: g.GgmlOptContext, formula: Formula, w: g.GgmlTensor, ne = [1, 1]): void {
  const ctx = context(true);
  const inputs = g.ggml_new_tensor(ctx, F32, 2, ne);
  const outputs = formula(ctx, inputs, w);
  g.ggml_opt_prepare_alloc(opt, ctx, graphOf(ctx, outputs), inputs, outputs);
}

describeEachBackend((open) => {
  describe.each([
    { optimizer: ADAMW, name: "adamw", accumulated: [0.89, 0.781572] },
    { optimizer: SGD, name: "sgd", accumulated: [0.5, 0.25] },
  ])("$name", ({ optimizer, name, accumulated }) => {
    /** The output is x + w, and w starts at 3. */
    function shift(loss: number, changes: Partial<g.GgmlOptParams> = {}, batch = 1) {
      const w = parameter([1], [3]);
      const model = network(g.ggml_add, w, [1, batch]);
      return { w, opt: optFor(schedulerFor(open()), loss, { ...model, ...UNIT_STEPS, optimizer, ...changes }) };
    }

    test("evaluates without training, and then trains", () => {
      const { w, opt } = shift(SUM);
      const result = g.ggml_opt_result_init();
      expect(g.ggml_opt_optimizer_name(g.ggml_opt_context_optimizer_type(opt))).toBe(name);
      expect(summary(result)).toEqual({ ndata: 0, loss: [0, Number.NaN], accuracy: UNKNOWN });
      for (const x of ZERO_TO_FIVE) evaluate(opt, false, x, result);
      expect(summary(result)).toEqual({ ndata: 6, loss: near(33, Math.sqrt(3.5)), accuracy: UNKNOWN });
      expect([read(w), read(g.ggml_opt_loss(opt) as g.GgmlTensor)]).toEqual([[3], [8]]);
      g.ggml_opt_result_reset(result);
      for (const x of ZERO_TO_FIVE) evaluate(opt, true, x, result);
      expect([read(w), summary(result)]).toEqual([[-3], { ndata: 6, loss: [18, 0], accuracy: UNKNOWN }]);
    });

    test("an epoch trains before the split, validates after it, and reports each batch", () => {
      const { w, opt } = shift(SUM);
      const dataset = datasetOf(ZERO_TO_FIVE);
      for (const epoch of count(3)) {
        const results = [g.ggml_opt_result_init(), g.ggml_opt_result_init()];
        const heard: string[] = [];
        const listen: g.GgmlOptEpochCallback = (train, _opt, _dataset, result, i, max) =>
          heard.push(`${train} ${results.indexOf(result as g.GgmlOptResult)} ${i}/${max}`);
        g.ggml_opt_epoch(opt, dataset, results[0], results[1], 4, listen, listen);
        expect(read(w)).toEqual([3 - 4 * epoch]);
        expect(results.map(summary)).toEqual([
          { ndata: 4, loss: [28 - 16 * epoch, 0], accuracy: UNKNOWN },
          { ndata: 2, loss: near(15 - 8 * epoch, Math.SQRT1_2), accuracy: UNKNOWN },
        ]);
        expect(heard).toEqual([...count(4).map((i) => `true 0 ${i}/4`), "false 1 1/2", "false 1 2/2"]);
      }
    });

    test.each([
      { loss: SUM, batch: 1, divisor: 1 },
      { loss: SUM, batch: 2, divisor: 1 },
      { loss: MEAN, batch: 1, divisor: 6 },
      { loss: MEAN, batch: 2, divisor: 6 },
    ])("loss $loss accumulates over batches of $batch", ({ loss, batch, divisor }) => {
      const { w, opt } = shift(loss, { opt_period: 6 / batch }, batch);
      const step = optimizer === ADAMW ? 1 : 6 / divisor;
      for (const done of count(3, 0)) {
        const result = g.ggml_opt_result_init();
        for (let x = 0; x < 6; x += batch) {
          evaluate(opt, true, count(batch, x), result);
          expect(gradient(opt, w)).toEqual(near((x + batch) / divisor));
        }
        expect([...read(w), summary(result).loss[0]]).toEqual(
          near(3 - (done + 1) * step, (33 - 6 * done * step) / divisor),
        );
      }
    });

    test.each(["static", "dynamic", "one batch of two"])("every micro-batch counts: %s", (mode) => {
      const w = parameter([1], [1]);
      const batches = mode === "one batch of two" ? [[1, 2]] : [[1], [2]];
      const opt = optFor(schedulerFor(open()), MEAN, {
        ...(mode === "dynamic" ? {} : network(squaredProduct, w, [1, batches[0].length])),
        ...constant(settings(0.1, { wd: 0.1 })),
        optimizer,
        opt_period: batches.length,
      });
      const run = (backward: boolean, x: number[]): void => {
        if (mode === "dynamic") prepare(opt, squaredProduct, w);
        evaluate(opt, backward, x);
      };
      const twoSteps = (): number[] =>
        count(2).flatMap((step) => {
          for (const x of batches) {
            run(true, x);
            // Validating in mid-period must not move the period on.
            run(false, x);
          }
          if (step === 1 && batches.length > 1) expect(gradient(opt, w)).toEqual([5]);
          return read(w);
        });
      expect(twoSteps()).toEqual(near(...accumulated));
      run(true, batches[0]);
      write(w, [1]);
      g.ggml_opt_reset(opt, true);
      expect(twoSteps()).toEqual(near(...accumulated));
    });

    test.each(["static", "dynamic"])("validation leaves the weight alone: %s", (mode) => {
      const w = parameter([1], [1]);
      const model = mode === "static" ? network(squaredProduct, w) : {};
      const opt = optFor(schedulerFor(open()), MEAN, { ...model, ...UNIT_STEPS, optimizer });
      expect(g.ggml_opt_static_graphs(opt)).toBe(mode === "static");
      for (const _ of count(2)) {
        if (mode === "dynamic") prepare(opt, squaredProduct, w);
        evaluate(opt, false, [2]);
        expect([read(g.ggml_opt_loss(opt) as g.GgmlTensor), read(w)]).toEqual([[4], [1]]);
      }
    });

    test("fit gives the bits of a shuffled epoch", () => {
      const sched = schedulerFor(open());
      const [byHand, fitted] = [parameter([1], [1]), parameter([1], [1])];
      const opt = optFor(sched, SUM, { ...network(squaredProduct, byHand), optimizer });
      const dataset = datasetOf(ZERO_TO_FIVE);
      for (const idata of [-1, 6]) g.ggml_opt_dataset_shuffle(opt, dataset, idata);
      g.ggml_opt_epoch(opt, dataset, null, null, -1, null, null);
      const { ctx_compute, inputs, outputs } = network(squaredProduct, fitted);
      const defaults = g.ggml_opt_get_default_optimizer_params;
      g.ggml_opt_fit(
        sched,
        ctx_compute,
        inputs,
        outputs,
        datasetOf(ZERO_TO_FIVE),
        SUM,
        optimizer,
        defaults,
        1,
        1,
        0,
        true,
      );
      expect(read(fitted)).toEqual(read(byHand));
      expect(read(fitted)[0]).toBeLessThan(1);
    });

    test("fit finds a line, with a rate that follows the epoch", () => {
      const [a, b] = [parameter([1], [0]), parameter([1], [0])];
      const xs = count(20, -10).map((x) => [x / 5]);
      const dataset = datasetOf(
        xs,
        xs.map(([x]) => [1.2 * x + 3.4]),
      );
      const { ctx_compute, inputs, outputs } = network((c, x) => g.ggml_add(c, g.ggml_mul(c, x, a), b), a, [1, 5]);
      const epochs: number[] = [];
      const schedule = ({ value }: { value: number }): g.GgmlOptOptimizerParams => {
        epochs.push(value);
        return settings(0.3 * 0.98 ** value, { beta1: 0.5 });
      };
      g.ggml_opt_fit(
        schedulerFor(open()),
        ctx_compute,
        inputs,
        outputs,
        dataset,
        SQUARES,
        optimizer,
        schedule,
        60,
        10,
        0,
        true,
      );
      expect([...read(a), ...read(b)]).toEqual([expect.closeTo(1.2, 3), expect.closeTo(3.4, 3)]);
      expect(epochs).toEqual(count(60).flatMap((epoch) => [epoch, epoch]));
    });

    test("trains an f16 weight", () => {
      const w = parameter([1], [3], g.GGML_TYPE_F16);
      for (const opt_period of [1, 2]) {
        const model = network((ctx, x) => g.ggml_add(ctx, w, x), w);
        const opt = optFor(schedulerFor(open()), MEAN, { ...model, ...UNIT_STEPS, optimizer, opt_period });
        for (const _ of count(opt_period)) evaluate(opt, true, [1]);
        expect(read(w)).toEqual([3 - opt_period]);
      }
    });
  });

  test("cross entropy gives predictions and an accuracy, and results weigh batches by their size", () => {
    const opt = optFor(schedulerFor(open()), ENTROPY, { opt_period: 3 });
    const result = g.ggml_opt_result_init();
    // The probabilities are 3/4 and 1/4, and the label is always the first class.
    const [right, wrong] = [
      [Math.log(3), 0],
      [0, Math.log(3)],
    ];
    for (const rows of [[right, right, right], [wrong]]) {
      prepare(opt, g.ggml_add, parameter([1], [0]), [2, rows.length]);
      g.ggml_opt_alloc(opt, false);
      write(g.ggml_opt_inputs(opt) as g.GgmlTensor, rows.flat());
      write(
        g.ggml_opt_labels(opt) as g.GgmlTensor,
        rows.flatMap(() => [1, 0]),
      );
      g.ggml_opt_eval(opt, result);
    }
    const loss = near((3 * Math.log(4 / 3) + Math.log(4)) / 4, (Math.log(3) * Math.sqrt(3)) / 4);
    expect(summary(result)).toEqual({ ndata: 4, loss, accuracy: [0.75, 0.25] });
    const predictions = new Int32Array(4).fill(9);
    g.ggml_opt_result_pred(result, predictions);
    expect([...predictions]).toEqual([0, 0, 0, 1]);
    const last = [g.ggml_opt_pred(opt), g.ggml_opt_ncorrect(opt), g.ggml_opt_outputs(opt)] as g.GgmlTensor[];
    expect(last.map(read)).toEqual([[1], [0], near(...wrong)]);
  });

  test("a step reaches a parameter that only an earlier graph of its period had", () => {
    const [a, b] = [parameter([1], [10]), parameter([1], [10])];
    const opt = optFor(schedulerFor(open()), SUM, { ...UNIT_STEPS, optimizer: SGD, opt_period: 2 });
    for (const [w, x] of [
      [a, 1],
      [b, 2],
      [b, 3],
      [b, 4],
    ] as const) {
      prepare(opt, g.ggml_mul, w);
      evaluate(opt, true, [x]);
    }
    expect([read(a), read(b)]).toEqual([[9], [1]]);
  });

  test("a context for gradients adds them up until it is reset, and never steps", () => {
    const w = parameter([1], [1]);
    const opt = optFor(schedulerFor(open()), SUM, {
      ...network(g.ggml_mul, w),
      build_type: g.GGML_OPT_BUILD_TYPE_GRAD,
    });
    for (const x of count(3)) evaluate(opt, true, [x]);
    expect([gradient(opt, w), read(w)]).toEqual([[6], [1]]);
    g.ggml_opt_reset(opt, false);
    evaluate(opt, true, [4]);
    expect(gradient(opt, w)).toEqual([4]);
  });

  /** Two layers, for points whose class says whether their coordinates differ in sign. */
  function quadrants() {
    const points = count(32).map((i) => [Math.cos(i * 2.4), Math.sin(i * 2.4)].map((x) => x + Math.sign(x) / 2));
    const dataset = datasetOf(
      points,
      points.map(([x, y]) => (x * y > 0 ? [1, 0] : [0, 1])),
    );
    const [first, second] = [
      [2, 8],
      [8, 2],
    ].map((ne) =>
      parameter(
        ne,
        count(16).map((i) => Math.sin(i * i * ne[0])),
      ),
    );
    const layers: Formula = (c, x) => g.ggml_mul_mat(c, second, g.ggml_relu(c, g.ggml_mul_mat(c, first, x)));
    return { dataset, model: network(layers, first, [2, 8]) };
  }

  test("fit learns classes that no line separates, and frees what it took", () => {
    const sched = schedulerFor(open());
    const { dataset, model } = quadrants();
    const { ctx_compute, inputs, outputs } = model;
    const fit = (epochs: number): number => {
      g.ggml_opt_fit(
        sched,
        ctx_compute,
        inputs,
        outputs,
        dataset,
        ENTROPY,
        ADAMW,
        () => settings(0.05),
        epochs,
        8,
        0.25,
        true,
      );
      return heapUsage().usedBytes;
    };
    const accuracy = (): number => {
      const opt = optFor(sched, ENTROPY, { ...model, build_type: g.GGML_OPT_BUILD_TYPE_FORWARD });
      const result = g.ggml_opt_result_init();
      g.ggml_opt_epoch(opt, dataset, null, result, 0, null, null);
      g.ggml_opt_free(opt);
      return summary(result).accuracy[0];
    };
    expect(accuracy()).toBeLessThan(0.8);
    expect(fit(1)).toBe(fit(30));
    expect(accuracy()).toBe(1);
  });

  test.each([1, 3])("with a period of %i, a warm epoch lowers, plans and allocates nothing", (opt_period) => {
    const { dataset, model } = quadrants();
    let steps = 0;
    const backend = open();
    const get_opt_pars = (): g.GgmlOptOptimizerParams => settings(0.1 / ++steps);
    const opt = optFor(schedulerFor(backend), ENTROPY, { ...model, opt_period, get_opt_pars });
    const lower = vi.spyOn(GraphStructure.prototype, "lower");
    const allocate = vi.spyOn(backend.device.core, "allocate");
    onTestFinished(() => void vi.restoreAllMocks());
    const epoch = (): number[] => {
      vi.clearAllMocks();
      g.ggml_opt_epoch(opt, dataset, g.ggml_opt_result_init(), null, 24, null, null);
      return [makePlan, allocate, lower].map((spy) => vi.mocked(spy as () => void).mock.calls.length);
    };
    expect(epoch().slice(0, 2)).not.toContain(0);
    const { usedBytes } = heapUsage();
    expect([epoch(), heapUsage().usedBytes]).toEqual([[0, 0, 0], usedBytes]);
  });

  test("dynamic graphs of one structure share a plan, and their memory is flat", () => {
    const w = parameter([1], [1]);
    const opt = optFor(schedulerFor(open()), SQUARES, { opt_period: 2 });
    const period = (): number[] => {
      vi.clearAllMocks();
      for (const x of count(2)) {
        prepare(opt, squaredProduct, w);
        evaluate(opt, true, [x]);
      }
      return [vi.mocked(makePlan).mock.calls.length, heapUsage().usedBytes];
    };
    const [, usedBytes] = period();
    expect([period(), period()]).toEqual([
      [0, usedBytes],
      [0, usedBytes],
    ]);
  });
});
