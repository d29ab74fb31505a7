import { GgmlError, throwIfAborted } from "../base/errors.js";
import { yieldIfDue } from "../base/host/event-loop.js";
import { describeValue, isRecord } from "../base/values.js";
import type { TensorInfo, TensorSource } from "../dtypes/layout.js";
import { checkDType } from "../ops/checks.js";
import type { Device } from "./device.js";
import { Variable } from "./variable.js";

/** Variables by name. It is a source of tensors itself, so it can be saved to a file or loaded on another device. */
export class Weights implements TensorSource, Iterable<[string, Variable]> {
  readonly #variables: ReadonlyMap<string, Variable>;

  constructor(variables: Readonly<Record<string, Variable>> | Iterable<readonly [string, Variable]>) {
    if (!isRecord(variables) && !Array.isArray(variables))
      throw new GgmlError("ARGUMENT", `Weights takes Variables by name, not ${describeValue(variables)}`);
    this.#variables = new Map(Symbol.iterator in variables ? variables : Object.entries(variables));
    for (const [name, variable] of this.#variables) {
      if (!(variable instanceof Variable))
        throw new GgmlError("ARGUMENT", `"${name}" must be a Variable, not ${describeValue(variable)}`);
    }
  }

  get tensors(): readonly TensorInfo[] {
    return [...this.#variables].map(([name, { dtype, shape }]) => ({ name, dtype, shape }));
  }

  has(name: string): boolean {
    return this.#variables.has(name);
  }

  /** Throws if there is no such tensor, and names the nearest. */
  get(name: string): Variable {
    const variable = this.#variables.get(name);
    if (variable !== undefined) return variable;
    const nearest = [...this.#variables.keys()]
      .sort((a, b) => likeness(b, String(name)) - likeness(a, String(name)))
      .slice(0, 3);
    const hint =
      nearest.length === 0
        ? "there are none"
        : `the nearest are ${nearest.map((each) => JSON.stringify(each)).join(", ")}`;
    throw new GgmlError("NOT_FOUND", `there is no tensor "${name}"; ${hint}`);
  }

  [Symbol.iterator](): Iterator<[string, Variable]> {
    return this.#variables.entries();
  }

  async readBytes(name: string, target: Uint8Array, byteOffset: number): Promise<void> {
    await this.get(name).readBytes(target, byteOffset);
  }

  /** Disposes of every variable. */
  async dispose(): Promise<void> {
    await Promise.all([...this.#variables.values()].map((variable) => variable.dispose()));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }
}

/** How many runs of three characters two names share, less a little for the longer name. */
function likeness(name: string, wanted: string): number {
  const shared = [...wanted].filter((_, i) => name.includes(wanted.slice(i, i + 3))).length;
  return shared - name.length / 100;
}

export interface LoadOptions {
  /** Loaded variables are frozen unless this is false, or is a function that says false for that tensor. */
  readonly frozen?: boolean | ((tensor: TensorInfo) => boolean);
  /** On a GPU device, keeps these tensors in the CPU's memory. See `VariableOptions.onCpu`. */
  readonly onCpu?: boolean | ((tensor: TensorInfo) => boolean);
  readonly signal?: AbortSignal;
  /** Called as bytes arrive. */
  readonly onProgress?: (progress: { readonly loaded: number; readonly total: number }) => void;
}

/** Small enough for steady progress and prompt cancelling, large enough to read at the disk's speed. */
const CHUNK_BYTES = 16 * 2 ** 20;
/** As many as Node's file system has threads. */
const MOST_READERS = 4;

/** Each reader takes a run of neighbouring tensors, so that they seldom wait for the same fresh page. */
async function fill(
  { runtime, info }: Device,
  source: TensorSource,
  variables: ReadonlyMap<string, Variable>,
  { signal, onProgress }: LoadOptions,
): Promise<void> {
  const total = [...variables.values()].reduce((sum, variable) => sum + variable.storage.byteLength, 0);
  const readers = total > CHUNK_BYTES ? Math.min(info.threads, MOST_READERS) : 1;
  const shares = Array.from({ length: readers }, (): [string, Variable][] => []);
  let before = 0;
  for (const [name, variable] of variables) {
    shares[Math.floor((readers * before) / (total + 1))].push([name, variable]);
    before += variable.storage.byteLength;
  }

  let loaded = 0;
  const failures: unknown[] = [];
  const read = async (share: readonly [string, Variable][]): Promise<void> => {
    for (const [name, { storage }] of share) {
      for (let offset = 0; offset < storage.byteLength; offset += CHUNK_BYTES) {
        const length = Math.min(CHUNK_BYTES, storage.byteLength - offset);
        await runtime.holding(() => storage.fill(offset, length, (target) => source.readBytes(name, target, offset)));
        if (failures.length > 0) return;
        loaded += length;
        onProgress?.({ loaded, total });
        await yieldIfDue();
        runtime.checkOpen();
        throwIfAborted(signal);
      }
    }
  };
  // Even after a failure, no memory may be freed until every read has ended.
  await Promise.all(shares.map((share) => read(share).catch((error) => failures.push(error))));
  if (failures.length > 0) throw failures[0];
}

/** @internal Reads straight into the device's memory. Nothing stays allocated if it fails. */
export async function loadWeights(device: Device, source: TensorSource, options: LoadOptions): Promise<Weights> {
  if (!Array.isArray(source?.tensors) || typeof source.readBytes !== "function") {
    const hint = source instanceof Promise ? "is an await missing?" : "open a file with openGguf or openSafetensors";
    throw new GgmlError("ARGUMENT", `load needs a source of tensors, not ${describeValue(source)}; ${hint}`);
  }
  const { frozen = true, onCpu = false, signal } = options;
  throwIfAborted(signal);
  const variables = new Map<string, Variable>();
  try {
    for (const tensor of source.tensors) {
      const { name, shape } = tensor;
      if (variables.has(name)) throw new GgmlError("ARGUMENT", `the source has two tensors named "${name}"`);
      const isFrozen = typeof frozen === "function" ? frozen(tensor) : frozen;
      const spec = { name, shape, dtype: checkDType(tensor.dtype), frozen: isFrozen };
      variables.set(name, device.allocate(spec, typeof onCpu === "function" ? onCpu(tensor) : onCpu));
    }
    await fill(device, source, variables, options);
    return new Weights(variables);
  } catch (error) {
    await new Weights(variables).dispose();
    throw error;
  }
}
