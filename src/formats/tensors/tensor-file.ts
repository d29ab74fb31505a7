/// <reference lib="esnext.disposable" preserve="true" />
import { GgmlError } from "../../base/errors.js";
import { type ArrayOf, allocateArray, hasOwnArrayType } from "../../dtypes/arrays.js";
import { type DType, elementCount } from "../../dtypes/layout.js";
import type { TensorSource } from "../../dtypes/source.js";
import { type ByteSource, CHUNK_BYTES, closeAll } from "../io/byte-source.js";
import { forTensor, type LazyTensor } from "./lazy-tensor.js";
import { recode } from "./recode.js";
import { TensorTable } from "./table.js";
import type { UnknownTensor } from "./unknown.js";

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
    // One Uint8Array may not be able to span the whole array.
    for (let at = 0; at < data.byteLength; at += 16 * CHUNK_BYTES) {
      await readRange(new Uint8Array(data.buffer, at, Math.min(16 * CHUNK_BYTES, data.byteLength - at)), at);
    }
    return { dtype, shape: [...shape], data } as TensorValues;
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
