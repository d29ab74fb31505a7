// Data sets: the interface that `fit` reads, one over typed arrays, and splitting and batching.
import { type Checked, checkFlag, checkFraction, checkInteger, checkOptions } from "../base/checks.js";
import { describeValue } from "../base/values.js";
import { type Feed, GgmlError, type HostValues, type NumberArray, type Tensor } from "../index.js";
import { indexRange, shuffled, splitIndices } from "./shuffle.js";

/** Items by index. `Batch` is what a model gets: tensors whose first axis counts the items. Any such object will do. */
export interface Dataset<Batch = Record<string, Tensor>> {
  readonly size: number;
  /** Returns those items, in the form that a program's `run` takes. */
  batch(indices: Uint32Array): Feed<Batch> | Promise<Feed<Batch>>;
}

type ColumnArray = NumberArray | Uint16Array;

/** One field of every item. The first axis counts the items, and a bare array has one number for each. */
export type Column = ColumnArray | { readonly data: ColumnArray; readonly shape: readonly number[] };

export interface BatchOptions {
  /** The default is 32. The last batch holds what is left. */
  readonly batchSize?: number | null;
  /** The default is true. Each epoch then has its own order, determined by the seed. */
  readonly shuffle?: boolean | null;
  /** A whole number. The default is 0. */
  readonly seed?: number | null;
}

/** The `batch` functions of in-memory data sets. Keyed by function, so a copy with another `batch` does not count. */
const inMemory = new WeakSet<object>();

const MAX_ITEMS = 2 ** 32;

const ARRAY_NAMES = ["Float32", "Float64", "Int32", "Int16", "Uint16", "Int8", "Uint8"].map((kind) => `${kind}Array`);

/**
 * A data set over typed arrays, which are not copied. Only a batch is widened: integers reach the model as i32, and
 * floats as f32. So keep images as bytes, and scale them in the model.
 * @example dataset({ images: { data: pixels, shape: [60000, 784] }, labels })
 */
export function dataset<Name extends string>(columns: Readonly<Record<Name, Column>>): Dataset<Record<Name, Tensor>> {
  const entries = ArrayBuffer.isView(columns) ? [] : Object.entries<Column>(columns ?? {});
  if (entries.length === 0) {
    throw new GgmlError("ARGUMENT", "dataset: needs arrays by name, such as { images: { data, shape }, labels }");
  }
  const tables = entries.map(([name, column]) => checkColumn(name, column));
  const [{ name: first, shape }] = tables;
  const mismatched = tables.find((table) => table.shape[0] !== shape[0]);
  if (mismatched !== undefined) {
    const counts = `"${first}" has ${shape[0]} items, but "${mismatched.name}" has ${mismatched.shape[0]}`;
    throw new GgmlError("SHAPE", `dataset: ${counts}; pass { data, shape } where an item has several values`);
  }
  const data: Dataset<Record<Name, Tensor>> = {
    size: shape[0],
    batch(indices) {
      checkIndices(indices, shape[0]);
      const parts = tables.map((table) => [table.name, gather(table, indices)]);
      return Object.fromEntries(parts) as Feed<Record<Name, Tensor>>;
    },
  };
  inMemory.add(data.batch);
  return data;
}

/** @internal Whether every batch is cheap to read, and has the same values each time. */
export function isInMemory(data: Dataset<unknown>): boolean {
  return inMemory.has(data.batch);
}

/** Holds out a fraction of the items: a seeded random choice, or without `shuffle` the last ones. Nothing is copied. */
export function splitDataset<Batch>(
  data: Dataset<Batch>,
  validationShare: number,
  options: Omit<BatchOptions, "batchSize"> = {},
): { training: Dataset<Batch>; validation: Dataset<Batch> } {
  const owner = "splitDataset";
  const { shuffle, seed } = batchSettings(owner, checkOptions(options, ["shuffle", "seed"], owner));
  const { size } = checkDataset(owner, "the data", data);
  const kept = size - Math.round(size * checkFraction([owner, "the share"], validationShare));
  if (kept === 0 || kept === size) {
    throw new GgmlError("ARGUMENT", `${owner}: a share of ${validationShare} of ${size} items leaves one part empty`);
  }
  const order = shuffle ? shuffled(size, seed, -1) : indexRange(size);
  const subset = (members: Uint32Array): Dataset<Batch> => {
    const batch: Dataset<Batch>["batch"] = (indices) =>
      data.batch(Uint32Array.from(checkIndices(indices, members.length), (i) => members[i]));
    if (isInMemory(data)) inMemory.add(batch);
    return { size: members.length, batch };
  };
  return { training: subset(order.subarray(0, kept)), validation: subset(order.subarray(kept)) };
}

/**
 * The indices of each batch of an epoch, as `fit` takes them. Epochs count from 0.
 * @example for (const indices of batchIndices(data, epoch, { batchSize: 64 })) await step.run(await data.batch(indices));
 */
export function batchIndices(data: Dataset<unknown>, epoch: number, options: BatchOptions = {}): Uint32Array[] {
  const owner = "batchIndices";
  const given = checkOptions(options, ["batchSize", "shuffle", "seed"], owner);
  const { batchSize, shuffle, seed } = batchSettings(owner, given);
  const { size } = checkDataset(owner, "the data", data);
  checkInteger([owner, "the epoch"], epoch, 0);
  return splitIndices(shuffle ? shuffled(size, seed, epoch) : indexRange(size), batchSize);
}

/** @internal */
export type BatchSettings = Required<Checked<BatchOptions>>;

/** @internal */
export function batchSettings(owner: string, options: Checked<BatchOptions>): BatchSettings {
  const { batchSize = 32, shuffle = true, seed = 0 } = options;
  return {
    batchSize: checkInteger([owner, "batchSize"], batchSize, 1),
    shuffle: checkFlag([owner, "shuffle"], shuffle),
    seed: checkInteger([owner, "seed"], seed, 0),
  };
}

/** @internal */
export function checkDataset<Batch>(owner: string, name: string, data: Dataset<Batch>): Dataset<Batch> {
  if (typeof data?.batch !== "function") {
    const wanted = "the result of dataset(), or { size, batch(indices) }";
    throw new GgmlError("ARGUMENT", `${owner}: ${name} must be ${wanted}, not ${describeValue(data)}`);
  }
  checkInteger([owner, `the size of ${name}`], data.size, 1);
  if (data.size > MAX_ITEMS) {
    const reason = `${name} has ${data.size} items, but indices have 32 bits, for ${MAX_ITEMS}`;
    throw new GgmlError("ARGUMENT", `${owner}: ${reason}; for an endless source, give the items of one epoch`);
  }
  return data;
}

interface NamedColumn {
  readonly name: string;
  readonly data: ColumnArray;
  readonly shape: readonly number[];
}

function checkColumn(name: string, column: Column): NamedColumn {
  const { data, shape } = ArrayBuffer.isView(column) ? { data: column, shape: [column.length] } : { ...column };
  if (!ARRAY_NAMES.includes(data?.[Symbol.toStringTag]) || !Array.isArray(shape)) {
    const wanted = `one of ${ARRAY_NAMES.join(", ")}, alone or as { data, shape }`;
    throw new GgmlError("ARGUMENT", `dataset: "${name}" must be ${wanted}, not ${describeValue(data ?? column)}`);
  }
  for (const extent of shape) checkInteger(["dataset", `each size in the shape of "${name}"`], extent, 1);
  if (shape.length === 0 || shape.reduce((count, extent) => count * extent, 1) !== data.length) {
    const reason = `"${name}" has ${data.length} values, which does not fit the shape [${shape.join(", ")}]`;
    throw new GgmlError("SHAPE", `dataset: ${reason}, whose first axis must count the items`);
  }
  return { name, data, shape: [...shape] };
}

function checkIndices(indices: Uint32Array, size: number): Uint32Array {
  for (const index of indices) {
    if (Number.isInteger(index) && index >= 0 && index < size) continue;
    throw new GgmlError("INDEX", `there is no item ${index} in a data set of ${size}`);
  }
  return indices;
}

function gather({ data, shape }: NamedColumn, indices: Uint32Array): HostValues {
  const width = data.length / shape[0];
  const isFloat = data[Symbol.toStringTag].startsWith("Float");
  const values = new (isFloat ? Float32Array : Int32Array)(indices.length * width);
  for (const [row, index] of indices.entries()) {
    values.set(data.subarray(index * width, (index + 1) * width), row * width);
  }
  return { data: values, shape: [indices.length, ...shape.slice(1)] };
}
