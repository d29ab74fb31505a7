// Runs an architecture without loading it, to learn the GGUF file that it describes: the metadata from the settings that
// it reads, and the tensors from the weights that it declares. A second run, on that file's header, proves that it loads.
import { GgmlError } from "../base/errors.js";
import type { TensorInfo, TensorSource } from "../dtypes/layout.js";
import { type GgufInput, ggufValue } from "../formats/gguf/metadata.js";
import { quote, withContext } from "../formats/messages.js";
import type { LazyTensor } from "../formats/tensors/lazy-tensor.js";
import { Config } from "../formats/transformers/config.js";
import { FolderTensor } from "../formats/transformers/rearrange.js";
import { checkNoHead, isBuffer } from "../formats/transformers/variants.js";
import { type Tensor, type Variable, zeros } from "../index.js";
import type { Checkpoint } from "../models/architecture.js";
import { checkGgufFeatures } from "../models/files.js";
import { checkLoadOptions } from "../models/registry.js";
import { CheckpointTensors, concatShape, nameIn, type TensorSpec } from "../models/weights/checkpoint-tensors.js";
import { LinearLayers } from "../models/weights/linear-layers.js";
import { prepareTree, type WeightRole } from "../models/weights/stored.js";
import type { MetadataKeys } from "./model-files.js";

export const KEEP_NAMES =
  "To keep every tensor under its own name, convert the weights from a folder without config.json";

type Build = (checkpoint: Checkpoint) => Promise<object>;

export interface DeclaredTensor extends LazyTensor {
  readonly role: WeightRole;
}

export interface Declaration {
  /** The weights that it gives are all zero. */
  readonly network: { readonly vocabularySize?: number; readonly contextLength?: number };
  /** By their names in GGUF. */
  readonly tensors: readonly DeclaredTensor[];
}

/** Thrown where the weights are not those of the config's model at all, such as an adapter's in the same folder. */
export class UnrelatedWeights extends Error {}

/** @param open Gives the weights. It is called once the architecture has accepted the config. */
export async function runDeclaration(
  build: Build,
  { config, ggufShapes }: Omit<Checkpoint, "load">,
  open: () => Promise<TensorSource>,
  signal: AbortSignal | undefined,
): Promise<Declaration> {
  const declared = new Map<string, DeclaredTensor>();
  async function load(tree: unknown, options?: Parameters<Checkpoint["load"]>[1]): Promise<unknown> {
    const { optionalPrefix, ignore } = checkLoadOptions(options);
    const source = await open();
    const tensors = new CheckpointTensors(source, config.isGguf, optionalPrefix);
    const ties: [TensorSpec, TensorSpec][] = [];
    let resolve: () => unknown;
    try {
      resolve = prepareTree(
        {
          isGguf: config.isGguf,
          linearLayers: new LinearLayers(),
          has: (name: string): boolean => tensors.has(name),
          request(role: WeightRole, parts: readonly TensorSpec[], axis = 0): () => Variable[] {
            for (const part of parts) {
              const name = nameIn(true, part.name);
              const tensor = tensors.resolve(part);
              declared.set(name, { ...(config.isGguf ? tensor : inGgufOrder(tensor, part)), name, role });
            }
            return () => [zeros(concatShape(parts, axis)) as Variable];
          },
          tie: (original: TensorSpec, copy: TensorSpec): void => void ties.push([original, copy]),
          materialize: async (tensor: Tensor): Promise<Variable> => tensor as Variable,
        },
        tree,
      );
    } catch (error) {
      const hasPrefix = optionalPrefix !== "" && source.tensors.some(({ name }) => name.startsWith(optionalPrefix));
      const isMissing = error instanceof GgmlError && error.code === "NOT_FOUND";
      throw isMissing && tensors.used.size === 0 && !hasPrefix && !config.isGguf ? new UnrelatedWeights() : error;
    }
    checkUnused(await tensors.unused(ignore, signal), ignore !== undefined);
    for (const tie of config.isGguf ? [] : ties) {
      if (await tensors.isCopy(tie, signal)) declared.delete(nameIn(true, tie[1].name));
    }
    return resolve();
  }
  const network = await build({ config, ggufShapes, load } as Checkpoint);
  return { network, tensors: [...declared.values()] };
}

function inGgufOrder(tensor: LazyTensor, { ggufRow }: TensorSpec): LazyTensor {
  if (ggufRow === undefined) return tensor;
  const order = new Array<number>(tensor.shape[0]).fill(-1);
  for (const row of order.keys()) order[ggufRow(row)] = row;
  return new FolderTensor(tensor).take(0, order).lazy;
}

/** The loader can leave a tensor out, since it stays in the folder. A converted file would have lost it. */
function checkUnused(unused: readonly string[], hasIgnoreList: boolean): void {
  const unexpected = unused.filter((name) => !isBuffer(name));
  if (unexpected.length === 0) return;
  checkNoHead(unexpected);
  const fix = hasIgnoreList ? KEEP_NAMES : 'Declare it, or list it in the "ignore" option of load';
  throw new GgmlError("UNSUPPORTED", `the GGUF form of this model has no place for ${quote(unexpected[0])}. ${fix}`);
}

/**
 * The metadata, without the architecture's prefix, of what has been read from config.json.
 * @param build Loads GGUF files of the architecture `name`.
 */
export async function declaredKeys(
  build: Build,
  name: string,
  { log }: Config,
  tensors: readonly TensorInfo[],
): Promise<MetadataKeys> {
  if (log.obstacles.length > 0) throw new GgmlError("UNSUPPORTED", log.obstacles[0]);
  const values = [...log.common, ...log.ggufKeys].map(([key, { value }]) => [`${name}.${key}`, value]);
  const config = new Config("the converted file", Object.fromEntries(values), { isGguf: true, prefix: `${name}.` });
  const ggufShapes = new Map(tensors.map((tensor) => [tensor.name, tensor.shape]));
  const header = { tensors, readBytes: async (): Promise<void> => {} };
  const advice = "give each setting both of its keys, or read it from config.transformers";
  try {
    const { network } = await runDeclaration(build, { config, ggufShapes }, async () => header, undefined);
    checkGgufFeatures(config, name, network.contextLength ?? Number.POSITIVE_INFINITY);
  } catch (cause) {
    if (!(cause instanceof GgmlError)) throw cause;
    const problem = `the architecture ${quote(name)} would not load its own GGUF file: ${cause.message}`;
    throw new GgmlError("UNSUPPORTED", cause.code === "FORMAT" ? `${problem}; ${advice}` : problem, { cause });
  }

  const keys: MetadataKeys = {};
  for (const [key, { value, isSignificant }] of log.common) {
    if (config.log.read.has(key)) keys[key] = value as GgufInput;
    else if (isSignificant) {
      const problem = `the architecture reads ${quote(key)} from config.json, but not from GGUF, which would lose it`;
      throw new GgmlError("UNSUPPORTED", `${problem}; ${advice}`);
    }
  }
  for (const [key, { value, type }] of log.ggufKeys) {
    keys[key] = withContext(quote(key), () => (type ? ggufValue(type, value as number) : (value as GgufInput)));
  }
  return keys;
}
