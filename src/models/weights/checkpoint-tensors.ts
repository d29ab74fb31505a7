// Finds the tensors that an architecture declares in its checkpoint, checks them, and tells which were left unused. The
// loader and the converter both read through this, so they cannot disagree.
import { isCopy, tensorFinder } from "../../formats/transformers/lookup.js";
import { joinMxfp4 } from "../../formats/transformers/mxfp4.js";
import { FolderTensor, type LazyTensor, stackTensors } from "../../formats/transformers/rearrange.js";
import { GgmlError, type TensorInfo, type TensorSource } from "../../index.js";
import { tensorsOf } from "../../tensor-files.js";

/** A name in the checkpoint; or, where the formats differ, the one in transformers and the one in GGUF. */
export type Name = string | readonly [transformers: string, gguf: string];

/** Makes a declared tensor from those of a Hugging Face folder. */
export type FromFolder = (folder: FolderTensors) => FolderTensor;

/** A folder's tensors, as one declaration sees them. */
export interface FolderTensors {
  /** The declared tensor's name in transformers. */
  readonly name: string;
  /** Its declared shape, which is GGUF's. */
  readonly shape: readonly number[];
  has(name: string): boolean;
  /** A stored tensor, which must have this shape. By default it is the declared one, with the declared shape. */
  read(shape?: readonly number[], name?: string): FolderTensor;
  /**
   * The declared shape's worth of an MXFP4 tensor, which is stored as `NAME_blocks` and `NAME_scales` and stays
   * quantised: every `step`th row of each matrix, from row `start`. By default that is all.
   */
  readMxfp4(name: string, rows?: { readonly start: number; readonly step: number }): FolderTensor;
  /** Joins tensors of one shape along a new first axis. */
  stack(tensors: readonly FolderTensor[]): FolderTensor;
  /** A tensor of the declared shape that GGUF stores, but that transformers computes from the config. */
  constant(values: ArrayLike<number>): FolderTensor;
}

/** @internal A declared tensor. */
export interface TensorSpec {
  readonly name: Name;
  readonly shape: readonly number[];
  readonly from?: FromFolder;
  /** Only the converter applies this. */
  readonly ggufRow?: (row: number) => number;
}

/** @internal */
export function nameIn(isGguf: boolean, name: Name): string {
  return typeof name === "string" ? name : name[isGguf ? 1 : 0];
}

/** @internal */
export function withSuffix(name: Name, suffix: string): Name {
  return typeof name === "string" ? name + suffix : [name[0] + suffix, name[1] + suffix];
}

/** @internal */
export function concatShape(parts: readonly Pick<TensorSpec, "shape">[], axis: number): readonly number[] {
  const extent = parts.reduce((sum, { shape }) => sum + shape[axis], 0);
  return parts.length === 1 ? parts[0].shape : parts[0].shape.with(axis, extent);
}

/** @internal */
export const OUTPUT_LAYER = "lm_head.weight";

/** @internal A declared tensor, ready to be read. Tensors with the same name have the same contents. */
export interface ResolvedTensor extends LazyTensor {
  /** Whether it is read straight from a file that joins reads which are issued together. */
  readonly gathersReads?: boolean;
}

/** @internal */
export class CheckpointTensors {
  /** The names, in the checkpoint, of the tensors that declarations have read. */
  readonly used = new Set<string>();
  readonly #source: TensorSource;
  readonly #isGguf: boolean;
  readonly #find: (name: string) => TensorInfo | undefined;

  /** @param optionalPrefix A prefix of the declared names that the checkpoint may leave out. */
  constructor(source: TensorSource, isGguf: boolean, optionalPrefix: string) {
    this.#source = source;
    this.#isGguf = isGguf;
    this.#find = tensorFinder(source.tensors, optionalPrefix);
  }

  has(name: string): boolean {
    return this.#find(name) !== undefined;
  }

  resolve({ name, shape, from }: TensorSpec): ResolvedTensor {
    const own = nameIn(this.#isGguf, name);
    if (this.#isGguf || from === undefined) return this.read(own, shape);
    const made = from({
      name: own,
      shape,
      has: (other: string): boolean => this.has(other),
      read: (stored = shape, other = own): FolderTensor => new FolderTensor(this.read(other, stored)),
      readMxfp4: (other, rows = { start: 0, step: 1 }): FolderTensor =>
        new FolderTensor(joinMxfp4(shape, rows, (suffix, part) => this.read(other + suffix, part, true))),
      stack: (tensors): FolderTensor => new FolderTensor(stackTensors(tensors.map(({ lazy }) => lazy))),
      constant(values): FolderTensor {
        const source = tensorsOf({ [own]: { data: Float32Array.from(values), shape } });
        return new FolderTensor({ ...source.tensors[0], readRange: (to, at) => source.readBytes(own, to, at) });
      },
    });
    if (!(made instanceof FolderTensor) || String(made.shape) !== String(shape)) {
      const given = made instanceof FolderTensor ? `one of shape [${made.shape.join(", ")}]` : "none";
      throw new GgmlError(
        "SHAPE",
        `"from" must give "${own}" as a tensor of shape [${shape.join(", ")}], not ${given}`,
      );
    }
    return { name: `${nameIn(true, name)} from ${own}`, dtype: made.lazy.dtype, shape, readRange: made.lazy.readRange };
  }

  /** A stored tensor, which must have this shape, and hold floats or, with `isBytes`, unsigned bytes. */
  read(declared: string, shape: readonly number[], isBytes = false): ResolvedTensor {
    const found = this.#find(declared);
    if (found === undefined) {
      const problem = `the model's weights lack the tensor "${declared}", which its config calls for`;
      throw new GgmlError("NOT_FOUND", problem);
    }
    const { name, dtype } = found;
    // There is no unsigned dtype, so such bytes are read as i16.
    if (isBytes && dtype !== "i16") throw new GgmlError("DTYPE", `tensor "${name}" must be stored as U8, not ${dtype}`);
    if (!isBytes && /^(i\d+|bool)$/.test(dtype)) {
      const fix = "use the model's unquantised weights, and ask for the type q8_0 or q4_0";
      throw new GgmlError("UNSUPPORTED", `tensor "${name}" is stored as ${dtype}, not as floats; ${fix}`);
    }
    // ggml has no rank, so llama.cpp's quantiser drops a tensor's leading axes of 1.
    const spell = (extents: readonly number[]): string => String(extents).replace(this.#isGguf ? /^(1,)+/ : "", "");
    if (spell(found.shape) !== spell(shape)) {
      const shapes = `has shape [${found.shape.join(", ")}], but the model's config calls for [${shape.join(", ")}]`;
      throw new GgmlError("SHAPE", `tensor "${name}" ${shapes}; do the config and the weights belong together?`);
    }
    this.used.add(name);
    const readRange = (target: Uint8Array, at: number): Promise<void> => this.#source.readBytes(name, target, at);
    const tensor = { name, dtype, shape, readRange, gathersReads: this.#source.gathersReads?.(name) };
    return dtype === "f64" ? new FolderTensor(tensor).map((value) => value).lazy : tensor;
  }

  /** Whether two declared tensors hold the same bytes. */
  isCopy(specs: readonly [TensorSpec, TensorSpec], signal: AbortSignal | undefined): Promise<boolean> {
    const [first, second] = specs.map(({ name }) => this.#find(nameIn(this.#isGguf, name)) as TensorInfo);
    return isCopy(this.#source, [first, second], signal);
  }

  /** The names of the tensors that no declaration has read, and that `ignore` does not match. */
  async unused(ignore: readonly RegExp[] | undefined, signal: AbortSignal | undefined): Promise<string[]> {
    const { used } = this;
    // A head that only repeats the embedding need not be declared.
    const head = this.#find(OUTPUT_LAYER);
    for (const tensor of this.#source.tensors) {
      if (!head || used.has(head.name)) break;
      if (used.has(tensor.name) && (await isCopy(this.#source, [tensor, head], signal))) used.add(head.name);
    }
    const isUnused = (name: string): boolean => !used.has(name) && !ignore?.some((each) => name.search(each) >= 0);
    return this.#source.tensors.map(({ name }) => name).filter(isUnused);
  }
}
