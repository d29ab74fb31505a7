// What loading a model involves, whatever its job.
import { show } from "../base/values.js";
import type { FileSource } from "../gguf.js";
import { type Device, GgmlError, type Weights } from "../index.js";
import type { Architecture, Checkpoint } from "./architecture.js";
import { checkChoice, checkInteger, checkOptions } from "./checks.js";
import { builderFor, type Job } from "./registry.js";
import type { ModelFiles } from "./sources/model-files.js";
import { openModelFiles } from "./sources/open.js";
import type { LinearLayers } from "./weights/linear.js";
import { WeightLoader } from "./weights/load.js";
import { WEIGHT_TYPES, type WeightType } from "./weights/precision.js";
import type { WeightTree } from "./weights/tree.js";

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
