/// <reference lib="esnext.disposable" preserve="true" />
// The library's own `TensorSource`s: a table of lazy tensors, an open file on top of it, and typed arrays in memory.
import { GgmlError } from "../../base/errors.js";
import { fastCopy } from "../../base/host/copy.js";
import { isRecord } from "../../base/values.js";
import { type ArrayOf, allocateArray, dtypeOfArray, type HostArray, hasOwnArrayType } from "../../dtypes/arrays.js";
import { type DType, elementCount, type TensorInfo, type TensorSource } from "../../dtypes/layout.js";
import { type ByteSource, CHUNK_BYTES, closeAll } from "../io/byte-source.js";
import { describe, quote, shapeText } from "../messages.js";
import {
  checkTensorInfo,
  forTensor,
  isExtent,
  type LazyTensor,
  storedBytes,
  type UnknownTensor,
  unknownTypeError,
} from "./lazy-tensor.js";
import { recode } from "./recode.js";

/** A tensor's values. `dtype` is the stored type; `data` is a Float32Array for f16, bf16 and quantised types. */
export type TensorValues<D extends DType = DType> = D extends DType
  ? {
      readonly dtype: D;
      readonly shape: readonly number[];
      readonly data: D extends "i64" ? BigInt64Array : ArrayOf<D>;
    }
  : never;

/** An open file of named tensors. Only its header has been read. */
export interface TensorFile extends TensorSource, AsyncDisposable {
  /** Decodes a whole tensor into a new array. */
  read(name: string): Promise<TensorValues>;
  /** Releases the file. One that is left open is released when it is garbage collected. */
  close(): Promise<void>;
}

export interface ArrayTensor {
  /** The values. A Uint8Array holds booleans. */
  readonly data: HostArray;
  readonly shape: readonly number[];
  /** The dtype to store the values in. The default is the array's own. */
  readonly dtype?: DType;
}

/** Lazy tensors as a `TensorSource`. Names and byte ranges are checked here, so the readers below need not. */
export class TensorTable implements TensorSource {
  readonly tensors: readonly TensorInfo[];
  protected readonly label: string;
  readonly #byName = new Map<string, LazyTensor | UnknownTensor>();

  constructor(label: string, tensors: readonly LazyTensor[], unknown: readonly UnknownTensor[] = []) {
    for (const tensor of [...tensors, ...unknown]) {
      if (this.#byName.has(tensor.name)) {
        throw new GgmlError("FORMAT", `${label} has a duplicate tensor name, ${quote(tensor.name)}`);
      }
      this.#byName.set(tensor.name, tensor);
    }
    this.label = label;
    this.tensors = tensors.map(({ name, dtype, shape }) => ({ name, dtype, shape: Object.freeze([...shape]) }));
  }

  /** A tensor's zero-copy accessor. A user's own `TensorSource` has none. */
  static borrowFrom(source: TensorSource, name: string): LazyTensor["borrow"] {
    return source instanceof TensorTable ? source.find(name).borrow : undefined;
  }

  async readBytes(name: string, target: Uint8Array, byteOffset: number): Promise<void> {
    const tensor = this.find(name);
    if (!ArrayBuffer.isView(target) || target[Symbol.toStringTag] !== "Uint8Array") {
      throw new GgmlError("ARGUMENT", `readBytes fills a Uint8Array, but got ${describe(target)}`);
    }
    const size = storedBytes(tensor);
    if (!isExtent(byteOffset) || byteOffset + target.length > size) {
      const range = `${target.length} bytes from offset ${describe(byteOffset)}`;
      throw new GgmlError("INDEX", `cannot read ${range} of tensor ${quote(name)}, which has ${size}`);
    }
    if (target.length > 0) await tensor.readRange(target, byteOffset);
  }

  protected find(name: string): LazyTensor {
    const tensor = this.#byName.get(name);
    if (tensor && "typeId" in tensor) throw unknownTypeError(`read ${this.label}`, tensor);
    if (tensor) return tensor;
    const names = [...this.#byName.keys()];
    const similar = names.filter((other) => other.includes(String(name)) || String(name).includes(other));
    const examples = (similar.length > 0 ? similar : names).slice(0, 5).map(quote).join(", ");
    const hint = names.length === 0 ? "it has none at all" : `its ${names.length} include ${examples}`;
    throw new GgmlError("NOT_FOUND", `${this.label} has no tensor named ${describe(name)}; ${hint}`);
  }
}

export class OpenTensorFile extends TensorTable implements TensorFile {
  readonly #sources: readonly ByteSource[];
  #closing: Promise<void> | undefined;
  declare [Symbol.asyncDispose]: () => Promise<void>;

  constructor(
    label: string,
    tensors: readonly LazyTensor[],
    sources: readonly ByteSource[],
    unknown?: readonly UnknownTensor[],
  ) {
    super(label, tensors, unknown);
    this.#sources = sources;
  }

  async read(name: string): Promise<TensorValues> {
    const stored = this.find(name);
    const { dtype, shape } = stored;
    const { readRange } = hasOwnArrayType(dtype) ? stored : recode(stored, "f32");
    const data = forTensor(name, () => allocateArray(dtype, elementCount(shape)));
    // The array may be larger than the longest Uint8Array, so it is filled through several views.
    for (let at = 0; at < data.byteLength; at += 16 * CHUNK_BYTES) {
      await readRange(new Uint8Array(data.buffer, at, Math.min(16 * CHUNK_BYTES, data.byteLength - at)), at);
    }
    return { dtype, shape: [...shape], data } as TensorValues;
  }

  gathersReads(): boolean {
    return this.#sources.every((source) => source.isOnDisk);
  }

  close(): Promise<void> {
    this.#closing ??= closeAll(this.#sources);
    return this.#closing;
  }

  protected override find(name: string): LazyTensor {
    if (this.#closing) throw new GgmlError("DISPOSED", `cannot read ${this.label}: it has been closed`);
    return super.find(name);
  }
}

if (Symbol.asyncDispose) OpenTensorFile.prototype[Symbol.asyncDispose] = OpenTensorFile.prototype.close;

/**
 * Wraps typed arrays as a `TensorSource`, to write to a file or to load on a device. The arrays are not copied: they
 * are read when the source is.
 * @example tensorsOf({ weight: { data: new Float32Array(64), shape: [2, 32], dtype: "q8_0" } })
 */
export function tensorsOf(
  arrays: Readonly<Record<string, ArrayTensor>> | ReadonlyMap<string, ArrayTensor>,
): TensorSource {
  if (!isRecord(arrays)) {
    const message = `expected tensors by name, as { name: { data, shape } }, but got ${describe(arrays)}`;
    throw new GgmlError("ARGUMENT", message);
  }
  const named: [string, ArrayTensor][] = arrays instanceof Map ? [...arrays] : Object.entries(arrays);
  const tensors = named.map(([name, array]) => {
    const tensor = tensorOfArray(name, array);
    return recode(tensor, array.dtype ?? tensor.dtype);
  });
  return new TensorTable("the given set of arrays", tensors);
}

function tensorOfArray(name: string, array: ArrayTensor): LazyTensor {
  const dtype = dtypeOfArray(array?.data);
  if (!dtype) {
    const expected = "{ data, shape } with a typed array such as a Float32Array for data";
    throw new GgmlError("ARGUMENT", `tensor ${quote(name)} must be ${expected}, but data is ${describe(array?.data)}`);
  }
  if ("type" in array && array.dtype === undefined) {
    throw new GgmlError("ARGUMENT", `tensor ${quote(name)} has a "type"; call that dtype`);
  }
  const { data, shape } = array;
  checkTensorInfo({ name, dtype, shape });
  const count = elementCount(shape);
  const checkLength = (): void => {
    if (data.length === count) return;
    const reason = `the shape ${shapeText(shape)} takes ${count} values, but its data has ${data.length}`;
    throw new GgmlError("SHAPE", `tensor ${quote(name)}: ${reason}`);
  };
  checkLength();
  const borrow = (): Uint8Array => {
    checkLength(); // A transferred array has length 0.
    return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
  };
  const readRange = async (target: Uint8Array, byteOffset: number): Promise<void> =>
    fastCopy(borrow().subarray(byteOffset, byteOffset + target.length), target);
  return { name, dtype, shape, readRange, borrow };
}
