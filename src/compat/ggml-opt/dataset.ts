// ggml-opt.h: data sets. Shuffling changes only the order in which shards are read, never the tensors.
import { checkInteger } from "../../base/checks.js";
import { GgmlError } from "../../base/errors.js";
import { asOp } from "../../graph/node.js";
import { indexRange, shuffled } from "../../train/shuffle.js";
import { bytesAt, handleCheck } from "../core/arguments.js";
import { denseTensor } from "../core/builder.js";
import { allocateBuffer, checkTensor, type GgmlBuffer, type GgmlTensor } from "../core/tensor.js";
import { ggml_is_contiguous, ggml_set_name } from "../ggml/tensor.js";
import { ggml_backend_buffer_free, ggml_backend_cpu_buffer_type } from "../ggml-backend/buffer.js";
import { checkOptContext, type GgmlOptContext } from "./trainer.js";

/** C's `ggml_opt_dataset_t`. */
export class GgmlOptDataset {
  /** Makes the type nominal. */
  declare protected readonly brand: never;
  /** @internal */
  readonly data: GgmlTensor;
  /** @internal */
  readonly labels: GgmlTensor | null;
  /** @internal In datapoints. */
  readonly shardSize: number;
  /** @internal Indices of the whole shards, in reading order. */
  readonly order: Uint32Array;
  /** @internal */
  readonly buffer: GgmlBuffer;

  /** @internal */
  constructor(data: GgmlTensor, labels: GgmlTensor | null, shardSize: number) {
    this.data = data;
    this.labels = labels;
    this.shardSize = shardSize;
    this.buffer = allocateBuffer(ggml_backend_cpu_buffer_type(), labels ? [data, labels] : [data]);
    this.order = indexRange(Math.floor(this.size / shardSize));
  }

  /** @internal */
  get size(): number {
    return this.data.ne[1];
  }

  /** @internal */
  get isFreed(): boolean {
    return this.buffer.isFreed;
  }
}

export const checkDataset = handleCheck(GgmlOptDataset, "data set");

/** With `ne_label` 0 it has no labels. A shard is `ndata_shard` datapoints that stay together when it is shuffled. */
export function ggml_opt_dataset_init(
  type_data: number,
  type_label: number,
  ne_datapoint: number,
  ne_label: number,
  ndata: number,
  ndata_shard: number,
): GgmlOptDataset {
  const caller = "ggml_opt_dataset_init";
  for (const [name, count] of Object.entries({ ne_datapoint, ndata, ndata_shard }))
    checkInteger([caller, name], count, 1);
  const table = (name: string, type: number, width: number): GgmlTensor =>
    asOp(caller, () => ggml_set_name(denseTensor(type, [width, ndata]), name));
  const labels = checkInteger([caller, "ne_label"], ne_label, 0) > 0 ? table("labels", type_label, ne_label) : null;
  return new GgmlOptDataset(table("data", type_data, ne_datapoint), labels, ndata_shard);
}

export function ggml_opt_dataset_free(dataset: GgmlOptDataset | null): void {
  if (dataset === null || dataset?.isFreed) return;
  ggml_backend_buffer_free(checkDataset("ggml_opt_dataset_free", dataset).buffer);
}

export function ggml_opt_dataset_ndata(dataset: GgmlOptDataset): number {
  return checkDataset("ggml_opt_dataset_ndata", dataset).size;
}

/** Its `ne` is `[ne_datapoint, ndata]`. */
export function ggml_opt_dataset_data(dataset: GgmlOptDataset): GgmlTensor {
  return checkDataset("ggml_opt_dataset_data", dataset).data;
}

/** Its `ne` is `[ne_label, ndata]`. */
export function ggml_opt_dataset_labels(dataset: GgmlOptDataset): GgmlTensor | null {
  return checkDataset("ggml_opt_dataset_labels", dataset).labels;
}

/** Datapoints from `idata` on stay put; pass -1 to move them all. Every new context repeats the same shuffles. */
export function ggml_opt_dataset_shuffle(opt_ctx: GgmlOptContext, dataset: GgmlOptDataset, idata: number): void {
  const caller = "ggml_opt_dataset_shuffle";
  checkOptContext(caller, opt_ctx);
  const { order, shardSize } = checkDataset(caller, dataset);
  const count = prefixLength(caller, dataset, "idata", idata);
  const shards = idata < 0 ? order.length : divideExactly(caller, ["idata", count], ["ndata_shard", shardSize]);
  order.set(shuffled(shards, 0, opt_ctx.shuffles++).map((index) => order[index]));
}

/** The size of `data_batch` says how many datapoints a batch has. With `labels_batch` null, labels are left out. */
export function ggml_opt_dataset_get_batch(
  dataset: GgmlOptDataset,
  data_batch: GgmlTensor,
  labels_batch: GgmlTensor | null,
  ibatch: number,
): void {
  loadBatch("ggml_opt_dataset_get_batch", dataset, data_batch, labels_batch, ibatch);
}

/** The same, into typed arrays. `nb_data_batch` counts bytes. */
export function ggml_opt_dataset_get_batch_host(
  dataset: GgmlOptDataset,
  data_batch: ArrayBufferView,
  nb_data_batch: number,
  labels_batch: ArrayBufferView | null,
  ibatch: number,
): void {
  const caller = "ggml_opt_dataset_get_batch_host";
  const data = bytesAt(caller, data_batch, nb_data_batch);
  const shards = shardsOf(caller, dataset, nb_data_batch, ibatch);
  if (labels_batch) {
    const table = labelsOf(caller, dataset);
    gather(caller, table, shards, bytesAt(caller, labels_batch, shards.length * dataset.shardSize * table.nb[1]));
  }
  gather(caller, dataset.data, shards, data);
}

export function loadBatch(
  caller: string,
  dataset: GgmlOptDataset,
  data: GgmlTensor,
  labels: GgmlTensor | null,
  index: number,
): void {
  const shards = shardsOf(caller, dataset, checkTensor(caller, data).byteLength, index);
  const pairs = [[data, dataset.data], ...(labels ? [[labels, labelsOf(caller, dataset)]] : [])];
  const targets = pairs.map(([batch, table]) => batchBytes(caller, batch, table, shards.length * dataset.shardSize));
  for (const [i, [batch, table]] of pairs.entries()) {
    gather(caller, table, shards, targets[i]);
    batch.source.isSet = true;
  }
}

/** @internal Checks a count of leading datapoints. A negative count means all of them. */
export function prefixLength(caller: string, { size }: GgmlOptDataset, name: string, count: number): number {
  if (count < 0) return size;
  if (checkInteger([caller, name], count, 0) <= size) return count;
  throw new GgmlError("INDEX", `${caller}: ${name} is ${count}, but the data set has ${size} datapoints`);
}

/** The shards of the batch at `index`, where each batch holds `bytes` of data. */
function shardsOf(caller: string, dataset: GgmlOptDataset, bytes: number, index: number): Uint32Array {
  const { data, order, shardSize } = checkDataset(caller, dataset);
  const size = divideExactly(caller, ["the batch's size in bytes", bytes], ["a datapoint's", data.nb[1]]);
  const count = divideExactly(caller, ["the batch's datapoints", size], ["ndata_shard", shardSize]);
  const end = (checkInteger([caller, "ibatch"], index, 0) + 1) * count;
  if (end <= order.length) return order.subarray(end - count, end);
  const batches = Math.floor(order.length / count);
  throw new GgmlError("INDEX", `${caller}: ibatch is ${index}, but there are ${batches} whole batches of ${size}`);
}

function labelsOf(caller: string, { labels }: GgmlOptDataset): GgmlTensor {
  if (labels !== null) return labels;
  throw new GgmlError("ARGUMENT", `${caller}: labels are needed, but the data set was made with ne_label 0`);
}

/** The bytes of a batch tensor, which must hold exactly `size` of a table's rows. */
function batchBytes(caller: string, batch: GgmlTensor, table: GgmlTensor, size: number): Uint8Array {
  if (checkTensor(caller, batch).type !== table.type) {
    throw new GgmlError("DTYPE", `${caller}: ${batch} must have the type of the data set's ${table}`);
  }
  if (!ggml_is_contiguous(batch) || batch.byteLength !== size * table.nb[1]) {
    throw new GgmlError("SHAPE", `${caller}: ${batch} must be contiguous, and hold ${size} rows of ${table}`);
  }
  return batch.allocated(caller).bytes(batch.view_offs, batch.byteLength);
}

function gather(caller: string, table: GgmlTensor, shards: Uint32Array, target: Uint8Array): void {
  const storage = table.readable(caller);
  const bytes = target.length / shards.length;
  for (let i = 0; i < shards.length; i++) storage.read(target.subarray(i * bytes, (i + 1) * bytes), shards[i] * bytes);
}

type NamedCount = readonly [name: string, count: number];

/** @internal Exact division. A remainder is an error that names both counts. */
export function divideExactly(caller: string, [wholeName, whole]: NamedCount, [partName, part]: NamedCount): number {
  if (whole % part === 0) return whole / part;
  throw new GgmlError("SHAPE", `${caller}: ${wholeName} (${whole}) must be a multiple of ${partName} (${part})`);
}
