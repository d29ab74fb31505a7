// Loads declared weights (stored.ts) from a checkpoint onto a device. Tensors are concatenated, transposed and
// converted as they stream in, so only those being read are in host memory.
import { yieldIfDue } from "../../base/host/event-loop.js";
import { type FindTensor, isCopy, tensorFinder, transposed } from "../../formats/transformers/rearrange.js";
import {
  type Device,
  type DType,
  GgmlError,
  type LoadOptions,
  type Tensor,
  type TensorInfo,
  type TensorSource,
  type Variable,
  Weights,
} from "../../index.js";
import { convertTensors, storedBytes } from "../../tensor-files.js";
import {
  type DeclarationContext,
  LinearLayers,
  prepareTree,
  type TensorSpec,
  type WeightRole,
  type WeightTree,
} from "./stored.js";

export const WEIGHT_TYPES = ["f32", "f16", "bf16", "q8_0", "q4_0"] as const;

/** What a model's matrices can be converted to while they load. */
export type WeightType = (typeof WEIGHT_TYPES)[number];

export const OUTPUT_LAYER = "lm_head.weight";

/** A checkpoint's tensors, by their names in it. */
export interface TensorUse {
  readonly used: readonly string[];
  /** Those that the architecture neither declares nor ignores. */
  readonly unused: readonly string[];
  /** Whether the architecture has listed all that it ignores. */
  readonly hasIgnoreList: boolean;
  /** Whether the network's result comes from an output layer, as a language model's does. */
  readonly needsHead: boolean;
}

interface WeightOptions extends Pick<LoadOptions, "signal" | "onProgress"> {
  readonly type: WeightType | undefined;
  readonly optionalPrefix: string;
  readonly ignore: readonly RegExp[] | undefined;
  readonly needsHead: boolean;
  /** Called before any tensor is read. */
  checkUnused(tensors: TensorUse): void;
}

/** @internal Puts a model's weights on a device, and owns them. */
export class WeightLoader {
  readonly linearLayers = new LinearLayers();
  readonly weights: Weights[] = [];
  readonly #reads: Awaited<ReturnType<Device["startLoad"]>>["reads"][] = [];
  readonly #device: Device;
  readonly #isGguf: boolean;
  readonly #gpuLayers: number;

  constructor(device: Device, isGguf: boolean, gpuLayers: number) {
    this.#gpuLayers = gpuLayers;
    this.#device = device;
    this.#isGguf = isGguf;
  }

  /** Checks every declared weight against the checkpoint, and only then starts to read them. */
  async load(
    checkpoint: TensorSource,
    tree: WeightTree,
    { type, optionalPrefix, ignore, needsHead, checkUnused, ...options }: WeightOptions,
  ): Promise<unknown> {
    const sources = new Map<string, TensorSource>();
    const find = tensorFinder(checkpoint.tensors, optionalPrefix);
    const used = new Set<string>();
    const ties: [TensorInfo, TensorInfo][] = [];
    const aliases = new Map<string, string>();
    const retained = new Set<string>();
    let loaded: Weights;
    const layerOf = new Map<string, DeclarationContext["layer"]>();
    function request(this: DeclarationContext, role: WeightRole, parts: readonly TensorSpec[]): () => Variable[] {
      const runs = parts.length === 1 ? [parts] : runsOf(parts, (part) => dtypeFor(role, partInfo(part, find), type));
      const keys = runs.map((run) => {
        const joined = concatSource(checkpoint, run, find);
        const source = converted(joined, dtypeFor(role, joined.tensors[0], type));
        sources.set(source.tensors[0].name, source);
        return source.tensors[0].name;
      });
      for (const { name } of parts) used.add((find(name) as TensorInfo).name);
      for (const key of keys) layerOf.set(key, this.layer);
      if (!this.isTemporary) for (const key of keys) retained.add(key);
      return () => keys.map((key) => loaded.get(aliases.get(key) ?? key));
    }
    const context: DeclarationContext = {
      isGguf: this.#isGguf,
      linearLayers: this.linearLayers,
      request,
      has: (name: string): boolean => find(name) !== undefined,
      tie: (name: string, copy: string): void => void ties.push([find(name) as TensorInfo, find(copy) as TensorInfo]),
      materialize: (tensor: Tensor): Promise<Variable> => this.#materialize(tensor),
    };
    await yieldIfDue();
    const resolve = prepareTree(context, tree);
    await yieldIfDue();
    // A head that only repeats the embedding need not be declared.
    const head = find(OUTPUT_LAYER);
    for (const tensor of checkpoint.tensors) {
      if (!head || used.has(head.name)) break;
      if (used.has(tensor.name) && (await isCopy(checkpoint, [tensor, head], options.signal))) used.add(head.name);
    }
    const isUnused = (name: string): boolean => !used.has(name) && !ignore?.some((each) => name.search(each) >= 0);
    const unused = checkpoint.tensors.map(({ name }) => name).filter(isUnused);
    checkUnused({ used: [...used], unused, hasIgnoreList: ignore !== undefined, needsHead });
    for (const [original, copy] of ties) {
      if (original === copy || !(await isCopy(checkpoint, [original, copy], options.signal))) continue;
      aliases.set(copy.name, original.name);
      sources.delete(copy.name);
    }
    const count = Math.max(1, ...[...layerOf.values()].map((layer) => layer?.count ?? 0));
    const onCpu = ({ name }: TensorInfo): boolean => {
      const layer = layerOf.get(name) ?? { index: 0, count };
      return staysOnCpu(layer.index, layer.count, this.#gpuLayers);
    };
    const { weights, reads } = await this.#device.startLoad(
      {
        tensors: [...sources.values()].flatMap((source) => source.tensors),
        readBytes: (name, target, offset) => (sources.get(name) as TensorSource).readBytes(name, target, offset),
        gathersReads: (name) => sources.get(name)?.gathersReads?.(name) ?? false,
      },
      { ...options, onCpu },
    );
    loaded = weights;
    this.#reads.push(reads);
    const subset = (isRetained: boolean): Weights =>
      new Weights(new Map([...loaded].filter(([key]) => retained.has(key) === isRetained)));
    this.weights.push(subset(true));
    try {
      return await resolve();
    } catch (error) {
      reads.cancel(error);
      throw error;
    } finally {
      await subset(false).dispose();
    }
  }

  /** Resolves once all the weights have been read. */
  async finished(): Promise<void> {
    for (const { finished } of this.#reads) await finished;
  }

  /** `finished`, for a caller that has nothing else to do. */
  async wait(): Promise<void> {
    for (const reads of this.#reads) await reads.wait();
  }

  /** Stops reading, and frees the weights once no read is in flight. */
  async abandon(reason: unknown): Promise<void> {
    for (const { cancel } of this.#reads) cancel(reason);
    await Promise.allSettled(this.#reads.map(({ finished }) => finished));
    await Promise.all(this.weights.map((each) => each.dispose()));
  }

  async #materialize(tensor: Tensor): Promise<Variable> {
    // Waiting in the device's queue would hold up other models' runs for the whole load.
    await this.wait();
    const computed = this.#device.variable(await this.#device.evaluate(tensor), { frozen: true });
    this.weights.push(new Weights({ computed }));
    return computed;
  }
}

/** The last `gpuLayers` layers go to the GPU. A weight outside the layers goes where the first layer does. */
export function staysOnCpu(layer: number, layers: number, gpuLayers: number): boolean {
  return layer < layers - gpuLayers;
}

/** Splits a list into runs of consecutive items of one kind. */
function runsOf<T>(items: readonly T[], kindOf: (item: T) => unknown): T[][] {
  const kinds = items.map(kindOf);
  const starts = [...kinds.keys()].filter((i) => i === 0 || kinds[i] !== kinds[i - 1]);
  return starts.map((start, i) => items.slice(start, starts[i + 1]));
}

const QUANT_BLOCK_SIZE = 32;

function dtypeFor(role: WeightRole, stored: TensorInfo, type: WeightType | undefined): DType {
  if (role === "exact") return "f32";
  if (type !== "q8_0" && type !== "q4_0") return type ?? stored.dtype;
  if (stored.shape[1] % QUANT_BLOCK_SIZE !== 0) return stored.dtype === "f32" ? "f16" : stored.dtype;
  return role === "vocabulary" ? "q8_0" : type;
}

function converted(source: TensorSource, dtype: DType): TensorSource {
  return source.tensors.every((each) => each.dtype === dtype) ? source : convertTensors(source, () => dtype);
}

/** A part as it is when alone in `concatSource`. */
function partInfo(part: TensorSpec, find: FindTensor): TensorInfo {
  const { name, dtype, shape } = checkTensor(part, find(part.name));
  return { name, dtype: dtype === "f64" ? "f32" : dtype, shape: part.isTransposed ? shape.toReversed() : shape };
}

/** @internal One tensor: these parts concatenated along the first axis, in their common dtype or else in f32. */
export function concatSource(checkpoint: TensorSource, parts: readonly TensorSpec[], find: FindTensor): TensorSource {
  const infos = parts.map((part) => partInfo(part, find));
  const dtype = infos.every((each) => each.dtype === infos[0].dtype) ? infos[0].dtype : "f32";
  const tensors = parts.map(({ name }) => find(name) as TensorInfo);
  const stored: TensorSource = { tensors, readBytes: (name, target, at) => checkpoint.readBytes(name, target, at) };
  const uniform = converted(stored, dtype);
  const readers = uniform.tensors.map((info, i) => {
    const read = (target: Uint8Array, at: number): Promise<void> => uniform.readBytes(info.name, target, at);
    const readRange = parts[i].isTransposed ? transposed({ ...info, readRange: read }).readRange : read;
    return { readRange, byteLength: storedBytes(info) };
  });
  const rows = infos.reduce((total, { shape }) => total + shape[0], 0);
  const gathers =
    uniform === stored && parts.every((part, i) => !part.isTransposed && checkpoint.gathersReads?.(tensors[i].name));

  return {
    tensors: [{ name: tensors.map(({ name }) => name).join(" + "), dtype, shape: infos[0].shape.with(0, rows) }],
    gathersReads: (): boolean => gathers,
    async readBytes(_name: string, target: Uint8Array, byteOffset: number): Promise<void> {
      const reads: Promise<void>[] = [];
      let start = -byteOffset; // Where each part starts, counted from the start of the target.
      for (const { byteLength, readRange } of readers) {
        const from = Math.max(start, 0);
        const to = Math.min(start + byteLength, target.length);
        if (from < to) reads.push(readRange(target.subarray(from, to), from - start));
        if (!gathers) await reads.pop();
        start += byteLength;
      }
      // Even after a failure, the target is in use until every read has ended.
      for (const read of await Promise.allSettled(reads)) if (read.status === "rejected") throw read.reason;
    },
  };
}

function checkTensor({ name, shape }: TensorSpec, found: TensorInfo | undefined): TensorInfo {
  if (found === undefined) {
    throw new GgmlError("NOT_FOUND", `the model's weights lack the tensor "${name}", which its config calls for`);
  }
  if (/^(i\d+|bool)$/.test(found.dtype)) {
    const fix = "use the model's unquantised weights, and ask for the type q8_0 or q4_0";
    throw new GgmlError("UNSUPPORTED", `tensor "${found.name}" is stored as ${found.dtype}, not as floats; ${fix}`);
  }
  if (found.shape.length !== shape.length || found.shape.some((extent, axis) => extent !== shape[axis])) {
    const shapes = `has shape [${found.shape.join(", ")}], but the model's config calls for [${shape.join(", ")}]`;
    throw new GgmlError("SHAPE", `tensor "${found.name}" ${shapes}; do the config and the weights belong together?`);
  }
  return found;
}
