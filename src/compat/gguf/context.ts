import { type ErrorCode, GgmlError } from "../../base/errors.js";
import { describeValue } from "../../base/values.js";
import type { TensorInfo } from "../../dtypes/layout.js";
import { ALIGNMENT_KEY, alignUp, DEFAULT_ALIGNMENT } from "../../formats/gguf/format.js";
import type { StoredValue } from "../../formats/gguf/metadata.js";
import { quote } from "../../formats/messages.js";
import { storedBytes } from "../../formats/tensors/lazy-tensor.js";
import { GGML_LOG_LEVEL_ERROR, GGUF_VERSION } from "../constants.js";
import { handleCheck } from "../core/arguments.js";
import { logLines } from "../core/log.js";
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
  /** Keeps other values from passing for one. */
  declare protected readonly opaque: never;
  /** @internal */
  version: number = GGUF_VERSION;
  /** @internal In the file that it was read from. */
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

  /** @internal Removes a key, and gives its old id or -1. With a value, the key comes back as the last one. */
  replaceKey(key: string, value: StoredValue | undefined): number {
    const { alignment } = this;
    const id = this.findKey(key);
    if (id >= 0) this.keys.splice(id, 1);
    if (value) this.keys.push({ key, value });
    if (this.alignment !== alignment) this.placeTensors(0);
    return id;
  }

  /** @internal */
  addTensor(entry: TensorEntry): void {
    this.tensorIds.set(entry.info.name, this.tensors.push(entry) - 1);
  }

  /** @internal Puts each tensor from `first` on straight after the one before it. */
  placeTensors(first: number): void {
    const { alignment, tensors } = this;
    for (let id = first; id < tensors.length; id++) {
      const before = tensors[id - 1];
      tensors[id].offset = before ? before.offset + alignUp(storedBytes(before.info), alignment) : 0;
    }
  }
}

export const checkGguf = handleCheck(GgufContext, "GGUF context");

export function checkString(caller: string, name: string, text: string): string {
  if (typeof text === "string") return text;
  throw new GgmlError("ARGUMENT", `${caller}: ${name} must be a string, but it is ${describeValue(text)}`);
}

export function tensorIdOf(caller: string, ctx: GgufContext, name: string): number {
  const id = checkGguf(caller, ctx).tensorIds.get(checkString(caller, "the name", name));
  if (id !== undefined) return id;
  throw new GgmlError("NOT_FOUND", `${caller}: there is no tensor ${quote(name)}; add it with gguf_add_tensor`);
}

const FILE_FAULTS: readonly ErrorCode[] = ["FORMAT", "UNSUPPORTED", "IO", "NOT_FOUND"];

/** Logs a file's fault and gives null, as C does. A fault of the calling program still throws. */
export function unlessFileFails<T>(caller: string, action: () => T): T | null {
  try {
    return action();
  } catch (error) {
    if (!(error instanceof GgmlError && FILE_FAULTS.includes(error.code))) throw error;
    logLines([`${caller}: ${error.message}`], GGML_LOG_LEVEL_ERROR);
    return null;
  }
}
