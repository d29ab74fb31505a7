// The object behind `gguf_context`, which the other files here read and change.
import { refuseArgument } from "../../base/checks.js";
import type { TensorInfo } from "../../dtypes/layout.js";
import { ALIGNMENT_KEY, alignUp, DEFAULT_ALIGNMENT } from "../../formats/gguf/format.js";
import type { StoredValue } from "../../formats/gguf/metadata.js";
import { storedBytes } from "../../formats/tensors/lazy-tensor.js";
import { GGUF_VERSION } from "../constants.js";
import { handleCheck } from "../core/arguments.js";
import type { GgmlTensor } from "../core/tensor.js";

export interface KeyEntry {
  readonly key: string;
  readonly value: StoredValue;
}

export interface TensorEntry {
  info: TensorInfo;
  offset: number;
  /** Borrowed, as in C: it is read only when the file is written. */
  data: GgmlTensor | ArrayBufferView | undefined;
}

/** C's `struct gguf_context`: a file's keys and the descriptions of its tensors. */
export class GgufContext {
  /** Makes the type nominal. */
  declare protected readonly brand: never;
  /** @internal */
  version: number = GGUF_VERSION;
  /** @internal Offset of the tensor data in the file that was read. */
  dataOffset = 0;
  /** @internal */
  keys: KeyEntry[] = [];
  /** @internal */
  tensors: TensorEntry[] = [];
  /** @internal */
  readonly tensorIds = new Map<string, number>();
  /** @internal */
  isFreed = false;

  /** @internal */
  get alignment(): number {
    return Number(this.keys[this.findKey(ALIGNMENT_KEY)]?.value.value ?? DEFAULT_ALIGNMENT);
  }

  /** @internal */
  findKey(key: string): number {
    return this.keys.findIndex((entry) => entry.key === key);
  }

  /** @internal Removes a key, and returns its old id or -1. With a value, appends the key again. */
  replaceKey(key: string, value: StoredValue | undefined): number {
    const { alignment } = this;
    const id = this.findKey(key);
    if (id >= 0) this.keys.splice(id, 1);
    if (value) this.keys.push({ key, value });
    if (this.alignment !== alignment) this.assignOffsets(0);
    return id;
  }

  /** @internal */
  addTensor(entry: TensorEntry): void {
    this.tensorIds.set(entry.info.name, this.tensors.push(entry) - 1);
  }

  /** @internal Lays out the tensors from `first` on, each at the next aligned offset. */
  assignOffsets(first: number): void {
    const { alignment, tensors } = this;
    for (let id = first; id < tensors.length; id++) {
      const before = tensors[id - 1];
      tensors[id].offset = before ? before.offset + alignUp(storedBytes(before.info), alignment) : 0;
    }
  }
}

export const checkGguf = handleCheck(GgufContext, "GGUF context");

export function checkString(caller: string, name: string, text: string): string {
  return typeof text === "string" ? text : refuseArgument([caller, name], "a string", text);
}
