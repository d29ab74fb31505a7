// Loads declared weights (stored.ts) from a checkpoint onto a device. Tensors are concatenated and converted as they
// stream in, so only those being read are in host memory.
import { yieldIfDue } from "../../base/host/event-loop.js";
import {
  type Device,
  type DType,
  type LoadOptions,
  type Tensor,
  type TensorInfo,
  type TensorSource,
  type Variable,
  Weights,
} from "../../index.js";
import { convertTensors, storedBytes } from "../../tensor-files.js";
import { CheckpointTensors, concatShape, type ResolvedTensor, type TensorSpec } from "./checkpoint-tensors.js";
import { LinearLayers } from "./linear-layers.js";
import { type DeclarationContext, prepareTree, type WeightRole, type WeightTree } from "./stored.js";

export const WEIGHT_TYPES = ["f32", "f16", "bf16", "q8_0", "q4_0"] as const;

/** What a model's matrices can be converted to while they load. */
export type WeightType = (typeof WEIGHT_TYPES)[number];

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
    const tensors = new CheckpointTensors(checkpoint, this.#isGguf, optionalPrefix);
    const ties: [TensorSpec, TensorSpec][] = [];
    const aliases = new Map<string, string>();
    const retained = new Set<string>();
    let loaded: Weights;
    const layerOf = new Map<string, DeclarationContext["layer"]>();
    const experts = new Set<string>();
    function request(
      this: DeclarationContext,
      role: WeightRole,
      parts: readonly TensorSpec[],
      axis = 0,
    ): () => Variable[] {
      const resolved = parts.map((part) => tensors.resolve(part));
      const keys = runsOf(resolved, (part) => dtypeFor(role, part, type)).map((run) => {
        const joined = concatSource(run, axis);
        const source = converted(joined, dtypeFor(role, joined.tensors[0], type));
        sources.set(source.tensors[0].name, source);
        return source.tensors[0].name;
      });
      for (const key of keys) if (!layerOf.has(key)) layerOf.set(key, this.layer);
      if (role === "experts") for (const key of keys) experts.add(key);
      if (!this.isTemporary) for (const key of keys) retained.add(key);
      return () => keys.map((key) => loaded.get(aliases.get(key) ?? key));
    }
    const context: DeclarationContext = {
      isGguf: this.#isGguf,
      linearLayers: this.linearLayers,
      request,
      has: (name: string): boolean => tensors.has(name),
      tie: (original: TensorSpec, copy: TensorSpec): void => void ties.push([original, copy]),
      materialize: (tensor: Tensor): Promise<Variable> => this.#materialize(tensor),
    };
    await yieldIfDue();
    const resolve = prepareTree(context, tree);
    await yieldIfDue();
    const unused = await tensors.unused(ignore, options.signal);
    checkUnused({ used: [...tensors.used], unused, hasIgnoreList: ignore !== undefined, needsHead });
    for (const tie of ties) {
      const [original, copy] = tie.map((spec) => tensors.resolve(spec).name);
      if (original === copy || !(await tensors.isCopy(tie, options.signal))) continue;
      aliases.set(copy, original);
      sources.delete(copy);
    }
    const count = Math.max(1, ...[...layerOf.values()].map((layer) => layer?.count ?? 0));
    const onCpu = ({ name }: TensorInfo): boolean => {
      const layer = layerOf.get(name) ?? { index: 0, count };
      // The GPU has no kernel for experts, and would hand them all back at each step.
      return experts.has(name) || staysOnCpu(layer.index, layer.count, this.#gpuLayers);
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

/** @internal A KV cache is f32 if all the weights are, or with `prefersF32` if none is quantised. Otherwise it is f16. */
export function cacheTypeFor(weights: readonly Weights[], prefersF32 = false): "f32" | "f16" {
  const precise = prefersF32 ? ["f32", "f16", "bf16"] : ["f32"];
  return weights.every(({ tensors }) => tensors.every(({ dtype }) => precise.includes(dtype))) ? "f32" : "f16";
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
  if ((stored.shape.at(-1) as number) % QUANT_BLOCK_SIZE !== 0) return stored.dtype === "f32" ? "f16" : stored.dtype;
  return role === "vocabulary" ? "q8_0" : type;
}

function converted(source: TensorSource, dtype: DType): TensorSource {
  return source.tensors.every((each) => each.dtype === dtype) ? source : convertTensors(source, () => dtype);
}

/** @internal One tensor: these parts concatenated along an axis, in their common dtype or else in f32. */
export function concatSource(parts: readonly ResolvedTensor[], axis = 0): TensorSource {
  const dtype = parts.every((each) => each.dtype === parts[0].dtype) ? parts[0].dtype : "f32";
  const sources = parts.map((part) =>
    converted({ tensors: [part], readBytes: (_name, target, at) => part.readRange(target, at) }, dtype),
  );
  const gathers = parts.every((part) => part.dtype === dtype && part.gathersReads);
  // Each index of the earlier axes has a run of bytes from every part.
  const outer = parts.length === 1 ? 1 : parts[0].shape.slice(0, axis).reduce((count, extent) => count * extent, 1);
  const runs = sources.map(({ tensors }) => storedBytes(tensors[0]) / outer);
  const period = runs.reduce((sum, bytes) => sum + bytes, 0);

  return {
    tensors: [{ name: parts.map(({ name }) => name).join(" + "), dtype, shape: concatShape(parts, axis) }],
    gathersReads: (): boolean => gathers,
    async readBytes(_name: string, target: Uint8Array, byteOffset: number): Promise<void> {
      const reads: Promise<void>[] = [];
      let start = -(byteOffset % period); // Where each run starts, counted from the start of the target.
      for (let index = Math.floor(byteOffset / period); start < target.length; index++) {
        for (const [i, source] of sources.entries()) {
          const [from, to] = [Math.max(start, 0), Math.min(start + runs[i], target.length)];
          const offset = index * runs[i] + from - start;
          if (from < to) reads.push(source.readBytes(source.tensors[0].name, target.subarray(from, to), offset));
          if (!gathers) await reads.pop();
          start += runs[i];
        }
      }
      // Even after a failure, the target is in use until every read has ended.
      for (const read of await Promise.allSettled(reads)) if (read.status === "rejected") throw read.reason;
    },
  };
}
