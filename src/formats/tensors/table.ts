import { GgmlError } from "../../base/errors.js";
import type { TensorInfo, TensorSource } from "../../dtypes/source.js";
import { describe, quote } from "../messages.js";
import { isExtent, type LazyTensor, storedBytes } from "./lazy-tensor.js";
import { type UnknownTensor, unknownTypeError } from "./unknown.js";

/** Lazy tensors as a TensorSource: the one place where names and ranges are checked. */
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

  /** Only our own sources can lend a tensor's bytes. */
  static heldIn(source: TensorSource, name: string): LazyTensor["held"] {
    return source instanceof TensorTable ? source.find(name).held : undefined;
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
    const alike = names.filter((other) => other.includes(String(name)) || String(name).includes(other));
    const examples = (alike.length > 0 ? alike : names).slice(0, 5).map(quote).join(", ");
    const hint = names.length === 0 ? "it has none at all" : `its ${names.length} include ${examples}`;
    throw new GgmlError("NOT_FOUND", `${this.label} has no tensor named ${describe(name)}; ${hint}`);
  }
}
