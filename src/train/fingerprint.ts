// A fingerprint of what a checkpoint does not store, the data and the frozen weights, so that `fit` can refuse to
// resume with different ones. Stored checkpoints are compared with these numbers, so any change to them needs a new
// version of the checkpoint format.
import { isHostData, toHostBytes } from "../api/host-tensor.js";
import { throwIfAborted } from "../base/errors.js";
import { yieldIfDue } from "../base/host/event-loop.js";
import { fmix32 } from "../base/math.js";
import { isRecord, mapTree } from "../base/values.js";
import { storedBytes } from "../formats/tensors/lazy-tensor.js";
import { type Feed, Tensor, Variable } from "../index.js";
import { type Dataset, isInMemory } from "./dataset.js";
import { computeLoss, deviceOf, type Model } from "./model.js";
import { variablesOf } from "./parameters.js";

/** Items sampled from a data set that is not in memory. They are read again on resuming. */
const SAMPLE_ITEMS = 1024;
/** Hashing this much blocks the event loop for about a millisecond. */
const BLOCK_BYTES = 2 ** 20;
/** Relative to a weight's norm. Weights that a device computed differ in their last bits on another backend. */
const TOLERANCE = 1e-5;

/** A weight's type, and a value that the same weight reproduces within `tolerance`. */
type WeightDigest = readonly [type: string, value: number, tolerance: number];

export interface Fingerprint {
  size: number;
  /** The hash of all items, if they are in memory. */
  items?: number;
  /**
   * The run's first batches. They are hashed as training reads them, since extra reads could disturb a stateful data
   * set.
   */
  batches: { readonly indices: number[]; readonly hash: number }[];
  frozen?: WeightDigest[];
}

/** Each data set's latest fingerprint in this process. Per-epoch augmentation may have changed its values since. */
const lastFingerprints = new WeakMap<object, Fingerprint>();

/** Takes a run's fingerprint, and compares a checkpoint's with it. */
export class Fingerprinter<Batch> {
  /** The data set to train on: a wrapper that hashes the first batches. */
  readonly data: Dataset<Batch>;
  /** The model to train: a wrapper that records the frozen variables used by the loss. */
  readonly model: Model<Batch>;
  readonly #source: Dataset<Batch>;
  readonly #signal: AbortSignal | undefined;
  #fingerprint: Fingerprint;
  #frozen: Variable[] | undefined;
  #itemsToSample = 0;

  constructor(model: Model<Batch>, data: Dataset<Batch>, signal: AbortSignal | undefined) {
    this.#source = data;
    this.#signal = signal;
    this.#fingerprint = { size: data.size, batches: [] };
    this.data = { size: data.size, batch: (indices) => this.#batch(indices) };
    const { parameters, state, reduction } = model;
    const loss: Model<Batch>["loss"] = (batch, mode) => {
      const result = model.loss(batch, mode);
      this.#frozen ??= frozenWeightsOf(result, [parameters, state], batch);
      return result;
    };
    this.model = { parameters, state, reduction, loss };
  }

  /** Returns how this run differs from the checkpoint's, or else undefined, and continues from `step`. */
  async begin(step: number, saved: Fingerprint | undefined): Promise<string | undefined> {
    const { size } = this.#source;
    const items = isInMemory(this.#source) ? await this.#hashOfItems() : undefined;
    // A run that failed at its first step has learnt nothing, so it may restart with corrected data.
    if (saved !== undefined && step > 0) {
      if (saved.size !== size) return `other data: it had ${saved.size} items, and this has ${size}`;
      const isSame =
        items !== undefined && saved.items !== undefined ? items === saved.items : await this.#batchesMatch(saved);
      if (!isSame) return "other data of the same size";
      if (saved.frozen?.length && !digestsMatch(saved.frozen, await this.#traceFrozen(saved))) {
        return "another model: the frozen weights differ, in their values or their types";
      }
    }
    this.#fingerprint = step > 0 && saved ? { ...saved, items } : { size, items, batches: [] };
    // Sample only from step 0: with per-epoch augmentation, a new process can reproduce only the first epoch.
    this.#itemsToSample = step === 0 ? Math.min(SAMPLE_ITEMS, size) : 0;
    lastFingerprints.set(this.#source, this.#fingerprint);
    return undefined;
  }

  /** Not abortable, since an abort is followed by a save. */
  async current(): Promise<Fingerprint> {
    if (this.#frozen) this.#fingerprint.frozen ??= await digestWeights(this.#frozen, undefined);
    return this.#fingerprint;
  }

  async #batch(indices: Uint32Array): Promise<Feed<Batch>> {
    if (this.#itemsToSample <= 0) return this.#source.batch(indices);
    const asked = [...indices];
    const batch = await this.#source.batch(indices);
    this.#fingerprint.batches.push({ indices: asked, hash: await hashOf(batch) });
    this.#itemsToSample -= asked.length;
    return batch;
  }

  async #hashOfItems(): Promise<number> {
    const { size } = this.#source;
    const hash = new Hash();
    const first = Object.values((await this.#source.batch(Uint32Array.of(0))) as Record<string, { data: Int32Array }>);
    const itemBytes = first.reduce((total, { data }) => total + data.byteLength, 0);
    const count = Math.min(Math.ceil(BLOCK_BYTES / itemBytes), 4096);
    for (let start = 0; start < size; start += count) {
      throwIfAborted(this.#signal);
      const indices = new Uint32Array(Math.min(count, size - start)).map((_, i) => start + i);
      hash.addText(`${await hashOf(await this.#source.batch(indices))}`);
    }
    return hash.value;
  }

  /** A data set that differs on every read, as with random augmentation, is compared by size alone. */
  async #batchesMatch({ batches }: Fingerprint): Promise<boolean> {
    const text = JSON.stringify(batches);
    if (!isInMemory(this.#source) && JSON.stringify(lastFingerprints.get(this.#source)?.batches) === text) return true;
    const readAgain = async (): Promise<string> => {
      const again: Fingerprint["batches"] = [];
      for (const { indices } of batches) {
        throwIfAborted(this.#signal);
        again.push({ indices, hash: await hashOf(await this.#source.batch(Uint32Array.from(indices))) });
      }
      return JSON.stringify(again);
    };
    const now = await readAgain();
    return now === text || now !== (await readAgain());
  }

  async #traceFrozen({ batches }: Fingerprint): Promise<WeightDigest[]> {
    const indices = Uint32Array.from(batches[0]?.indices ?? [0]);
    const trace = (batch: Batch): void => void computeLoss("fit", this.model, batch, indices.length, true);
    await deviceOf("fit", this.model)
      .compile(trace)
      .explain(await this.#source.batch(indices));
    return digestWeights(this.#frozen ?? [], this.#signal);
  }
}

export function isFingerprint(json: unknown): json is Fingerprint {
  if (!isRecord(json) || !Array.isArray(json.batches)) return false;
  const { size, batches, frozen = [] } = json;
  const isIndex = (index: number): boolean => Number.isInteger(index) && index >= 0 && index < Number(size);
  const isBatch = (batch: unknown): boolean =>
    isRecord(batch) && Array.isArray(batch.indices) && batch.indices.every(isIndex);
  return batches.every(isBatch) && Array.isArray(frozen) && frozen.every(Array.isArray);
}

/** The frozen variables that a loss uses, apart from those in the checkpoint or in the batch. */
function frozenWeightsOf(result: unknown, held: unknown, batch: unknown): Variable[] {
  const others = new Set<unknown>(variablesOf("fit", "parameter", held).keys());
  mapTree(batch, (leaf) => others.add(leaf));
  const loss = isRecord(result) && "loss" in result ? result.loss : result;
  if (!(loss instanceof Tensor)) return [];
  return Variable.usedBy(loss).filter((variable) => variable.frozen && !others.has(variable));
}

/** Sorted, since the order in which a graph uses its weights is not part of the format. */
async function digestWeights(variables: readonly Variable[], signal: AbortSignal | undefined): Promise<WeightDigest[]> {
  const digests: WeightDigest[] = [];
  for (const variable of variables) digests.push(await digestWeight(variable, signal));
  return digests.sort(([typeA, a], [typeB, b]) => (typeA === typeB ? a - b : typeA < typeB ? -1 : 1));
}

/** For f32, a projection on a pseudo-random vector, which rounding barely moves. For any other type, a hash of the bytes. */
async function digestWeight(variable: Variable, signal: AbortSignal | undefined): Promise<WeightDigest> {
  const { dtype, shape } = variable;
  const length = storedBytes({ name: "", dtype, shape });
  const buffer = new Uint8Array(Math.min(length, BLOCK_BYTES));
  const hash = new Hash();
  let [projection, squares] = [0, 0];
  for (let start = 0; start < length; start += BLOCK_BYTES) {
    throwIfAborted(signal);
    const block = buffer.subarray(0, length - start);
    await variable.readBytes(block, start);
    if (dtype !== "f32") {
      hash.add(block);
      continue;
    }
    const values = new Float32Array(buffer.buffer, 0, block.length / 4);
    for (let i = 0; i < values.length; i++) {
      const value = Number.isFinite(values[i]) ? values[i] : 1;
      projection += value * ((fmix32(start / 4 + i + 1) | 0) / 2 ** 31);
      squares += value * value;
    }
  }
  const type = `${dtype} ${shape.join("x")}`;
  return dtype === "f32" ? [type, projection, TOLERANCE * Math.sqrt(squares)] : [type, hash.value, 0];
}

function digestsMatch(saved: readonly WeightDigest[], digests: readonly WeightDigest[]): boolean {
  const matches = ([type, value, tolerance]: WeightDigest, i: number): boolean =>
    type === digests[i][0] && Math.abs(value - digests[i][1]) <= tolerance;
  return saved.length === digests.length && saved.every(matches);
}

/** Hashes a batch's values and shapes, whatever the order of its members. A Variable counts only by its path. */
async function hashOf(batch: unknown): Promise<number> {
  const leaves = new Map<string, unknown>();
  mapTree(batch, (leaf, path) => leaves.set(path, leaf), isHostData);
  const hash = new Hash();
  for (const path of [...leaves.keys()].sort()) {
    const leaf = leaves.get(path);
    hash.addText(path);
    if (leaf instanceof Tensor) continue;
    const { bytes, shape, dtype } = toHostBytes(`fit: the batch's "${path}"`, leaf);
    hash.addText(`${dtype} ${shape}`);
    for (let start = 0; start < bytes.length; start += BLOCK_BYTES) {
      hash.add(bytes.subarray(start, start + BLOCK_BYTES));
      await yieldIfDue();
    }
  }
  return hash.value;
}

/** A 53-bit hash from two multiplicative lanes. It detects accidents, and is not cryptographic. */
class Hash {
  #low = 1;
  #high = 2;

  add(bytes: Uint8Array): void {
    const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
    let [low, high] = [this.#low ^ bytes.length, this.#high];
    for (let at = 0; at < bytes.length; ) {
      const isWhole = at + 4 <= bytes.length;
      const word = isWhole ? view.getInt32(at, true) : bytes[at];
      at += isWhole ? 4 : 1;
      low = Math.imul(low ^ word, 0x9e3779b1);
      low ^= low >>> 15;
      high = Math.imul(high + word, 0x85ebca77);
      high ^= high >>> 13;
    }
    [this.#low, this.#high] = [low, high];
  }

  addText(text: string): void {
    this.add(new TextEncoder().encode(text));
  }

  get value(): number {
    return (this.#high >>> 11) * 2 ** 32 + (this.#low >>> 0);
  }
}
