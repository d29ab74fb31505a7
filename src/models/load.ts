// What loading a model involves, whatever its job.

import { checkChoice, checkInteger, checkOptions } from "../base/checks.js";
import { show } from "../base/values.js";
import type { FileSource } from "../gguf.js";
import { type Device, GgmlError, type Weights } from "../index.js";
import type { Architecture, Checkpoint } from "./architecture.js";
import { bert } from "./architectures/bert.js";
import { gpt2 } from "./architectures/gpt2.js";
import { llama, qwen2, qwen3 } from "./architectures/llama.js";
import { wav2vec2 } from "./architectures/wav2vec2.js";
import type { ModelFiles } from "./files.js";
import { openModelFiles } from "./files.js";
import { WEIGHT_TYPES, WeightLoader, type WeightType } from "./weights/load.js";
import type { LinearLayers, WeightTree } from "./weights/stored.js";

export interface LoadNetworkOptions {
  /** Converts the matrices while they load. By default they stay as they are stored. */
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

type NetworkFor<J extends Job> = Awaited<ReturnType<NonNullable<Architecture[J]>>>;

/**
 * @internal
 * @param readRest Reads the job's small files, such as the tokenizer. A fault in them costs no large download.
 */
export async function loadNetwork<J extends Job, Rest>(
  device: Device,
  source: FileSource,
  job: J,
  { type, gpuLayers, signal, onProgress }: LoadNetworkOptions,
  readRest: (files: ModelFiles) => Promise<Rest>,
): Promise<LoadedNetwork<NetworkFor<J>> & Rest> {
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
  try {
    const build = builderFor(architecture, job);
    const rest = await readRest(files);
    // The architecture asks for its weights once it has accepted the config.
    const load = async (tree: WeightTree, options: Parameters<Checkpoint["load"]>[1] = {}): Promise<unknown> => {
      const { optionalPrefix = "", ignore } = checkOptions(options, ["optionalPrefix", "ignore"]);
      if (ignore !== undefined && !(Array.isArray(ignore) && ignore.every((each) => each instanceof RegExp))) {
        throw new GgmlError("ARGUMENT", `ignore must be an array of regular expressions, not ${show(ignore)}`);
      }
      return loader.load(await files.weights(), tree, {
        type,
        optionalPrefix,
        ignore,
        needsHead: job === "language",
        checkUnused,
        signal,
        onProgress,
      });
    };
    const network = (await build({ config, ggufShapes, load } as Checkpoint)) as NetworkFor<J>;
    files.checkSettings("contextLength" in network ? network.contextLength : Number.POSITIVE_INFINITY);
    return {
      ...rest,
      device,
      architecture,
      network,
      gpuLayers: onGpu,
      weights: loader.weights,
      linearLayers: loader.linearLayers,
    };
  } catch (error) {
    await loader.dispose();
    throw error;
  } finally {
    await files.close();
  }
}

export type Job = keyof Architecture;

const USES: Readonly<Record<Job, string>> = {
  language: 'generate text (loadModel, or "ggml-ts run")',
  embedding: 'embed text (loadEmbeddingModel, or "ggml-ts embed")',
  speech: 'transcribe speech (loadSpeechModel, or "ggml-ts transcribe")',
};
const JOBS = Object.keys(USES) as Job[];

const architectures = new Map<string, Architecture>([
  ["gpt2", { language: gpt2 }],
  ["llama", { language: llama }],
  ["qwen2", { language: qwen2 }],
  ["qwen3", { language: qwen3 }],
  ["bert", { embedding: bert }],
  ["wav2vec2", { speech: wav2vec2 }],
]);

/**
 * Teaches the loaders the models whose `model_type` in config.json, or `general.architecture` in GGUF, is `name`. It
 * takes the place of any architecture with that name for the same job, so it outlasts one that a release adds.
 * @example registerArchitecture("olmo", { language: olmo });
 */
export function registerArchitecture(name: string, architecture: Architecture): void {
  if (typeof name !== "string" || name === "") {
    throw new GgmlError("ARGUMENT", `registerArchitecture takes a name first, not ${show(name)}`);
  }
  architecture = checkOptions(architecture, JOBS);
  const builders = Object.values(architecture);
  if (builders.length === 0 || builders.some((build) => typeof build !== "function")) {
    throw new GgmlError("ARGUMENT", `an architecture has a function for one or more of ${JOBS.join(", ")}`);
  }
  architectures.set(name, { ...architectures.get(name), ...architecture });
}

/** @internal */
export function builderFor<J extends Job>(name: string, job: J): NonNullable<Architecture[J]> {
  const architecture = architectures.get(name);
  const build = architecture?.[job];
  if (build) return build;
  const known = [...architectures].filter(([, each]) => each[job]).map(([name]) => show(name));
  const uses = JOBS.filter((other) => architecture?.[other]).map((other) => USES[other]);
  const fault = architecture ? `can only ${uses.join(" or ")}` : "is not known; add it with registerArchitecture";
  throw new GgmlError(
    "UNSUPPORTED",
    `the architecture ${show(name)} ${fault}. The ${job} models are ${known.join(", ")}`,
  );
}
