// The registry of architectures, and the loading that all tasks share: open the model's files, find its architecture,
// and let that declare and load its weights.

import { checkChoice, checkInteger, checkOptions, refuseArgument } from "../base/checks.js";
import { throwIfAborted } from "../base/errors.js";
import { show } from "../base/values.js";
import type { GenerationDefaults } from "../formats/transformers/generation.js";
import { type Device, GgmlError, type Weights } from "../index.js";
import type { FileSource } from "../tensor-files.js";
import type { Architecture, Checkpoint, LanguageNetwork } from "./architecture.js";
import { bert } from "./architectures/bert.js";
import { gpt2 } from "./architectures/gpt2.js";
import { llama, qwen2, qwen3 } from "./architectures/llama.js";
import { wav2vec2 } from "./architectures/wav2vec2.js";
import { type ModelFiles, openModelFiles } from "./files.js";
import type { Tokenizer } from "./tokenizers/tokenizer.js";
import { WEIGHT_TYPES, WeightLoader, type WeightType } from "./weights/load.js";
import type { LinearLayers, WeightTree } from "./weights/stored.js";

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

type Task = keyof Architecture;

const TASK_USAGE: Readonly<Record<Task, string>> = {
  language: 'generate text (loadModel, or "ggml-ts run")',
  embedding: 'embed text (loadEmbeddingModel, or "ggml-ts embed")',
  speech: 'transcribe speech (loadSpeechModel, or "ggml-ts transcribe")',
};
const TASKS = Object.keys(TASK_USAGE) as Task[];

const architectures = new Map<string, Architecture>([
  ["gpt2", { language: gpt2 }],
  ["llama", { language: llama }],
  ["qwen2", { language: qwen2 }],
  ["qwen3", { language: qwen3 }],
  ["bert", { embedding: bert }],
  ["wav2vec2", { speech: wav2vec2 }],
]);

/**
 * Registers an architecture for the models whose `model_type` in config.json, or `general.architecture` in GGUF, is
 * `name`. It replaces any of that name for the same task, even one that a later release builds in.
 * @example registerArchitecture("olmo", { language: olmo });
 */
export function registerArchitecture(name: string, architecture: Architecture): void {
  if (typeof name !== "string" || name === "") {
    throw new GgmlError("ARGUMENT", `registerArchitecture takes a name first, not ${show(name)}`);
  }
  architecture = checkOptions(architecture, TASKS);
  const builders = Object.values(architecture);
  if (builders.length === 0 || builders.some((build) => typeof build !== "function")) {
    throw new GgmlError("ARGUMENT", `an architecture has a function for one or more of ${TASKS.join(", ")}`);
  }
  architectures.set(name, { ...architectures.get(name), ...architecture });
}

function builderFor<T extends Task>(name: string, task: T): NonNullable<Architecture[T]> {
  const architecture = architectures.get(name);
  const build = architecture?.[task];
  if (build) return build;
  const known = [...architectures].filter(([, each]) => each[task]).map(([name]) => show(name));
  const uses = TASKS.filter((other) => architecture?.[other]).map((other) => TASK_USAGE[other]);
  const problem = architecture ? `can only ${uses.join(" or ")}` : "is not known; add it with registerArchitecture";
  throw new GgmlError(
    "UNSUPPORTED",
    `the architecture ${show(name)} ${problem}. The ${task} models are ${known.join(", ")}`,
  );
}

type NetworkFor<T extends Task> = Awaited<ReturnType<NonNullable<Architecture[T]>>>;

/**
 * @internal The weights are read in the background, from when the architecture declares them until this resolves.
 * @param readExtras Reads the task's small files, such as the tokenizer. If the weights may have to be downloaded, it
 * runs before they are opened, so an error in those files costs no large download.
 * @param assemble Makes the model, while the reads are still in flight. `reading` aborts when they end.
 */
export async function loadNetwork<T extends Task, Extras, Model extends { dispose(): Promise<void> }>(
  device: Device,
  source: FileSource,
  task: T,
  { type, gpuLayers, signal, onProgress }: LoadNetworkOptions,
  readExtras: (files: ModelFiles) => Promise<Extras>,
  assemble: (loaded: LoadedNetwork<NetworkFor<T>> & Extras, reading: AbortSignal) => Model | Promise<Model>,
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
    const build = builderFor(architecture, task);
    let extras = files.mayDownload ? await readExtras(files) : undefined;
    // The architecture asks for its weights once it has accepted the config.
    const load = async (tree: WeightTree, options: Parameters<Checkpoint["load"]>[1] = {}): Promise<unknown> => {
      const { optionalPrefix = "", ignore } = checkOptions(options, ["optionalPrefix", "ignore"]);
      if (ignore !== undefined && !(Array.isArray(ignore) && ignore.every((each) => each instanceof RegExp))) {
        refuseArgument("ignore", "an array of regular expressions", ignore);
      }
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
    let network: NetworkFor<T>;
    try {
      network = (await build({ config, ggufShapes, load } as Checkpoint)) as NetworkFor<T>;
    } finally {
      // An error in the small files is the one reported, wherever the model is.
      extras ??= await readExtras(files);
    }
    files.checkSettings("contextLength" in network ? network.contextLength : Number.POSITIVE_INFINITY);
    const reading = new AbortController();
    const endReading = (): void => reading.abort();
    loader.finished().then(endReading, endReading);
    const loaded = {
      ...extras,
      device,
      architecture,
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
