import * as g from "ggml-ts/compat";
import { expect, onTestFinished, test, vi } from "vitest";
import { heapUsage } from "../../src/backends/heap.js";
import { context, count, expectError, newTensor, read } from "./api/support.js";
import {
  datasetOf,
  ENTROPY,
  F32,
  network,
  optFor,
  parameter,
  SGD,
  SQUARES,
  SUM,
  schedulerFor,
  settings,
} from "./opt-support.js";

const sched = (): g.GgmlScheduler => {
  const backend = g.ggml_backend_init_best();
  onTestFinished(() => g.ggml_backend_free(backend));
  return schedulerFor(backend);
};
const numbered = (size: number, shard: number): g.GgmlOptDataset =>
  datasetOf(
    count(size, 0).map((i) => [i, i + 0.5]),
    count(size, 0).map((i) => [100 + i]),
    shard,
  );

/** The datapoints' numbers as batches give them, once tensors and arrays agree and each has its own label. */
function order(dataset: g.GgmlOptDataset, batch: number): number[] {
  const [data, labels] = [newTensor(context(), [2, batch]), newTensor(context(), [batch])];
  const [hostData, hostLabels] = [new Float32Array(2 * batch), new Float32Array(batch)];
  return count(Math.floor(g.ggml_opt_dataset_ndata(dataset) / batch), 0).flatMap((i) => {
    g.ggml_opt_dataset_get_batch(dataset, data, labels, i);
    g.ggml_opt_dataset_get_batch_host(dataset, hostData, hostData.byteLength, hostLabels, i);
    const numbers = read(labels).map((label) => label - 100);
    expect(read(data)).toEqual(numbers.flatMap((n) => [n, n + 0.5]));
    expect([[...hostData], [...hostLabels]]).toEqual([read(data), read(labels)]);
    return numbers;
  });
}

test.each(count(6))("shards of %i come in order, and stay whole when shuffled", (shard) => {
  const dataset = numbered(6, shard);
  const batches = count(6).filter((batch) => batch % shard === 0);
  for (const batch of batches) expect(order(dataset, batch)).toEqual(count(6 - (6 % batch), 0));
  g.ggml_opt_dataset_shuffle(optFor(sched(), SUM), dataset, -1);
  const shuffled = order(dataset, shard);
  expect(shuffled.toSorted()).toEqual(count(6 - (6 % shard), 0));
  expect(shuffled).toEqual(shuffled.flatMap((n, i) => (i % shard === 0 ? count(shard, n) : [])));
});

test("shuffling the front reaches each of its orders about equally often, and leaves the back", () => {
  const [opt, dataset] = [optFor(sched(), SUM), numbered(5, 1)];
  const [data, labels] = [new Float32Array(10), new Float32Array(5)];
  const tally = new Map<string, number>();
  for (const _ of count(1200)) {
    g.ggml_opt_dataset_shuffle(opt, dataset, 3);
    g.ggml_opt_dataset_get_batch_host(dataset, data, data.byteLength, labels, 0);
    tally.set(labels.join(), (tally.get(labels.join()) ?? 0) + 1);
  }
  expect([...tally.keys()].map((key) => key.slice(-7))).toEqual(Array(6).fill("103,104"));
  // Four standard deviations.
  for (const times of tally.values()) expect(Math.abs(times - 200)).toBeLessThan(52);
});

test("mistakes are named, and change nothing", () => {
  const [scheduler, w, dataset] = [sched(), parameter([1], [1]), numbered(6, 2)];
  const model = network(g.ggml_add, w, [2, 4]);
  const opt = optFor(scheduler, SUM, model);
  const batch =
    (ne: number[], index = 0, type = F32) =>
    () =>
      g.ggml_opt_dataset_get_batch(dataset, newTensor(context(), ne, [], type), null, index);
  expectError(batch([2, 3]), "SHAPE", /datapoints \(3\) must be a multiple of ndata_shard \(2\)/);
  expectError(batch([2, 4], 1), "INDEX", /ibatch is 1, but there are 1 whole batches of 4/);
  expectError(batch([2, 2], 0, g.GGML_TYPE_I32), "DTYPE", /must have the type/);
  expectError(() => g.ggml_opt_dataset_shuffle(opt, dataset, 8), "INDEX", /idata is 8, but the data set has 6/);
  expectError(() => g.ggml_opt_dataset_init(F32, F32, 1, 1, 0, 1), "ARGUMENT", /ndata must be/);
  expectError(() => g.ggml_opt_epoch(opt, dataset, null, null, -1, null, null), "SHAPE", /ndata \(6\).*\(4\)/);
  const fit =
    (loss: number, logical: number, split: number, alpha = 1) =>
    () =>
      g.ggml_opt_fit(
        scheduler,
        model.ctx_compute,
        model.inputs,
        model.outputs,
        numbered(8, 1),
        loss,
        SGD,
        () => settings(alpha),
        1,
        logical,
        split,
        true,
      );
  expectError(fit(SUM, 6, 0), "SHAPE", /nbatch_logical \(6\) must be a multiple of the batch of inputs \(4\)/);
  expectError(fit(SUM, 4, 0.6), "ARGUMENT", /val_split .* 2 logical batches .* 0.6/);
  expectError(fit(SUM, 4, 0, Number.NaN), "ARGUMENT", /NaN for sgd.alpha/);
  expectError(fit(SQUARES, 4, 0), "SHAPE", /"labels" f32 ne\[2,4,1,1\] must .* hold 4 rows/);
  expectError(fit(7, 4, 0), "ARGUMENT", /7 is not one of the GGML_OPT_LOSS_TYPE/);
  expectError(() => g.ggml_opt_eval(opt, null), "USAGE", /call ggml_opt_alloc before/);
  expectError(() => g.ggml_opt_alloc(optFor(scheduler, SUM), true), "USAGE", /ggml_opt_prepare_alloc/);
  expectError(() => optFor(scheduler, SUM, { inputs: model.inputs }), "ARGUMENT", /set all of/);
  const forward = optFor(scheduler, SUM, { ...model, build_type: g.GGML_OPT_BUILD_TYPE_FORWARD });
  expectError(() => g.ggml_opt_alloc(forward, true), "USAGE", /no backward pass/);
  g.ggml_opt_free(opt);
  expectError(() => g.ggml_opt_alloc(opt, true), "DISPOSED", /has been freed/);
  expect(read(w)).toEqual([1]);
});

test("freeing a data set and a context returns their memory", () => {
  const [scheduler, model] = [sched(), network(g.ggml_add, parameter([1], [1]))];
  const { usedBytes } = heapUsage();
  const [dataset, opt] = [numbered(1000, 1), optFor(scheduler, ENTROPY, model)];
  expect(heapUsage().usedBytes).toBeGreaterThan(usedBytes);
  g.ggml_opt_dataset_free(dataset);
  g.ggml_opt_free(opt);
  expect(heapUsage().usedBytes).toBe(usedBytes);
});

test("fit shows its progress unless it is silent", () => {
  const stderr = vi.spyOn(process.stderr, "write").mockReturnValue(true);
  onTestFinished(() => stderr.mockRestore());
  const { ctx_compute, inputs, outputs } = network(g.ggml_add, parameter([1], [0]), [2, 1]);
  const dataset = datasetOf(Array(4).fill([Math.log(3), 0]), Array(4).fill([1, 0]));
  const fit = (silent: boolean): string => {
    g.ggml_opt_fit(sched(), ctx_compute, inputs, outputs, dataset, ENTROPY, SGD, () => settings(0), 1, 1, 0.5, silent);
    return stderr.mock.calls.map(([text]) => text).join("");
  };
  expect(fit(true)).toBe("");
  const part = (name: string): string =>
    `\r${name} [########--------] 1/2  loss 0.28768  accuracy 100.00%  TIME left  ` +
    `\r${name} [################] 2/2  loss 0.28768±0.00000  accuracy 100.00±0.00%  took TIME  \n`;
  expect(fit(false).replaceAll(/\d:\d\d:\d\d/g, "TIME")).toBe(
    `epoch 1/1\n${part("train")}${part("val  ")}training took TIME\n`,
  );
});
