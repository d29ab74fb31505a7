// The loading that all tasks share: open the model's files, find its architecture, and let that declare and load its
// weights.
import { checkChoice, checkInteger } from "../base/checks.js";
import { throwIfAborted } from "../base/errors.js";
import type { GenerationDefaults } from "../formats/transformers/generation.js";
import { type Device, GgmlError, type Weights } from "../index.js";
import type { FileSource } from "../tensor-files.js";
import type { Architecture, Checkpoint, LanguageNetwork } from "./architecture.js";
import { type ModelFiles, openModelFiles } from "./files.js";
import { type Build, builderFor, checkLoadOptions, type Task } from "./registry.js";
import type { Tokenizer } from "./tokenizers/tokenizer.js";
import type { LinearLayers } from "./weights/linear-layers.js";
import { WEIGHT_TYPES, WeightLoader, type WeightType } from "./weights/load.js";
import type { WeightTree } from "./weights/stored.js";

export interface LoadNetworkOptions {
  /** Converts or quantises the matrices while they load. By default they stay as they are stored. */
  readonly type?: WeightType;
  /** On a GPU device, how many of the last layers run there. The rest run on the CPU. The default is all. */
  readonly gpuLayers?: number;
  /** Aborting rejects the call with the code ABORTED, and leaves nothing on the device. */
  readonly signal?: AbortSignal;
  /** Counts bytes: those of `file` while it downloads, and then, with no `file`, those put on the device. */
  readonly onProgress?: (progress: { readonly file?: string; readonly loaded: number; readonly total: number }) => void;
}

/** @internal */
export const LOAD_OPTIONS = ["type", "gpuLayers", "signal", "onProgress"] as const;

/** @internal */
export interface LoadedNetwork<Network> {
  readonly device: Device;
  readonly architecture: string;
  /** The architecture's name in GGUF, by which an adapter names its model. */
  readonly ggufArchitecture: string;
  readonly network: Network;
  readonly gpuLayers: number;
  readonly weights: readonly Weights[];
  readonly linearLayers: LinearLayers;
}

/** @internal A loaded language model. */
export interface LoadedModel extends LoadedNetwork<LanguageNetwork> {
  readonly tokenizer: Tokenizer;
  /** BOS, which stands in for an empty prompt. */
  readonly startToken: number | undefined;
  readonly endTokens: readonly number[];
  /** False for bidirectional attention, where the tokens that are fed together all see each other. */
  readonly isCausal: boolean;
  readonly defaults: GenerationDefaults;
  /** As the files give them. A fine-tuning checkpoint identifies its model by these. */
  readonly hyperparameters: Readonly<Record<string, unknown>>;
}

type NetworkFor<T extends Task> = Awaited<ReturnType<NonNullable<Architecture[T]>>>;

/**
 * @internal The weights are read in the background, from when the architecture declares them until this resolves.
 * @param readExtras Reads the task's small files, such as the tokenizer. If the weights may have to be downloaded, it
 * runs before they are opened, so an error in those files costs no large download.
 * @param assemble Makes the model, while the reads are still in flight. `reading` aborts when they end.
 * @param extend Adds to the architecture's network, and to the weights that it declares.
 */
export async function loadNetwork<
  T extends Task,
  Extras,
  Model extends { dispose(): Promise<void> },
  Network extends object = NetworkFor<T>,
>(
  device: Device,
  source: FileSource,
  task: T,
  { type, gpuLayers, signal, onProgress }: LoadNetworkOptions,
  readExtras: (files: ModelFiles) => Promise<Extras>,
  assemble: (loaded: LoadedNetwork<Network> & Extras, reading: AbortSignal) => Model | Promise<Model>,
  extend?: (build: Build<NetworkFor<T>>, folder: ModelFiles["folder"]) => Build<Network>,
): Promise<Model> {
  if (typeof device?.compile !== "function") {
    throw new GgmlError("ARGUMENT", "a model is loaded with a device first, such as await openDevice()");
  }
  if (type !== undefined) checkChoice("type", type, WEIGHT_TYPES);
  if (gpuLayers !== undefined && checkInteger("gpuLayers", gpuLayers, 0) > 0 && device.info.backend !== "webgpu") {
    throw new GgmlError("ARGUMENT", `gpuLayers needs the webgpu backend, and this device is ${device.info.backend}`);
  }
  const onGpu = gpuLayers ?? Number.POSITIVE_INFINITY;
  const files = await openModelFiles(source, { signal, onProgress });
  const { architecture, config, ggufShapes, checkUnused } = files;
  const loader = new WeightLoader(device, ggufShapes !== undefined, onGpu);
  let model: Model | undefined;
  try {
    const { build, ggufName } = await builderFor(architecture, config.isGguf, task, config);
    let extras = files.mayDownload ? await readExtras(files) : undefined;
    // The architecture asks for its weights once it has accepted the config.
    const load = async (tree: WeightTree, options?: Parameters<Checkpoint["load"]>[1]): Promise<unknown> => {
      const { optionalPrefix, ignore } = checkLoadOptions(options);
      return loader.load(await files.weights(), tree, {
        type,
        optionalPrefix,
        ignore,
        needsHead: task === "language",
        checkUnused,
        signal,
        onProgress,
      });
    };
    let network: Network;
    try {
      const whole = extend?.(build as Build<NetworkFor<T>>, files.folder) ?? build;
      network = (await whole({ config, ggufShapes, load } as Checkpoint)) as Network;
    } finally {
      // An error in the small files is the one reported, wherever the model is.
      extras ??= await readExtras(files);
    }
    files.checkSettings("contextLength" in network ? Number(network.contextLength) : Number.POSITIVE_INFINITY);
    const reading = new AbortController();
    const endReading = (): void => reading.abort();
    loader.finished().then(endReading, endReading);
    const loaded = {
      ...extras,
      device,
      architecture,
      ggufArchitecture: ggufName,
      network,
      gpuLayers: onGpu,
      weights: loader.weights,
      linearLayers: loader.linearLayers,
    };
    model = await assemble(loaded, reading.signal);
    await loader.wait();
    // The reads may have ended before the other work did.
    throwIfAborted(signal);
    return model;
  } catch (error) {
    await loader.abandon(error);
    await model?.dispose();
    throw error;
  } finally {
    await files.close();
  }
}
