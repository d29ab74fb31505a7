import { Cursor } from "./cursor.js";
import type { GgufType, GgufValue, ValueKind } from "./value-types.js";

/** A metadata value with its exact type. It comes from `ggufValue` or `metadata.entry`. */
export interface GgufEntry {
  readonly type: GgufType;
  readonly value: GgufValue;
}

/** The bytes are the truth, since a plain value cannot hold invalid UTF-8 or the types of inner arrays. */
export class StoredValue implements GgufEntry {
  readonly type: GgufType;
  readonly value: GgufValue;
  readonly #bytes: Uint8Array;

  /** `bytes` is the checked, little-endian value, without its type number. */
  constructor(kind: ValueKind, bytes: Uint8Array) {
    const cursor = (): Cursor => new Cursor(bytes, 0, { label: "a metadata value", size: bytes.length });
    this.type = kind === "array" ? `${cursor().kind()}[]` : kind;
    this.value = cursor().value(kind);
    this.#bytes = bytes;
    Object.freeze(this);
  }

  get bytes(): Uint8Array {
    return this.#bytes;
  }
}
