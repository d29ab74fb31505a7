import { show } from "../../base/values.js";
import { Config } from "../../formats/transformers/config.js";
import {
  ADAPTER_CONFIG,
  adapterFolderError,
  checkLayerSettings,
  checkNoHead,
  checkWeightSettings,
  isBuffer,
  isCausalIn,
} from "../../formats/transformers/variants.js";
import { GgmlError, type ModelFolder, type TensorFile } from "../../gguf.js";
import { readTokenizer } from "../tokenizers/huggingface.js";
import type { Tokenizer } from "../tokenizers/tokenizer.js";
import { OUTPUT_LAYER, type TensorUse } from "../weights/load.js";
import type { ModelFiles } from "./model-files.js";

const GENERATION = "generation_config.json";

export async function folderFiles(folder: ModelFolder): Promise<ModelFiles> {
  if (await folder.has(ADAPTER_CONFIG)) throw adapterFolderError();
  const config = new Config("config.json", await folder.json("config.json"));
  const architecture = config.text("model_type");
  const configs = (await folder.has(GENERATION))
    ? [new Config(GENERATION, await folder.json(GENERATION)), config]
    : [config];
  let file: TensorFile | undefined;
  return {
    folder,
    architecture,
    config,
    ggufShapes: undefined,
    startToken: configs.flatMap((each) => each.tokens("bos_token_id")).at(0),
    endTokens: configs.flatMap((each) => each.tokens("eos_token_id")),
    tokenizer: (): Promise<Tokenizer> => readTokenizer(folder),
    async weights(): Promise<TensorFile> {
      checkWeightSettings(config);
      file ??= await folder.weights();
      return file;
    },
    isCausal: (): boolean => isCausalIn(config),
    checkSettings: (contextLength: number): void => checkLayerSettings(config, contextLength),
    checkUnused: (tensors: TensorUse): void => checkUnused(tensors, architecture),
    close: async (): Promise<void> => file?.close(),
  };
}

/**
 * Without a list of what to ignore, a part that stands beside the network, such as a pooler or a vision tower, may be
 * left out, with a warning. A part of a module or a layer that is used may not, and nor may the model's head.
 */
function checkUnused({ used, unused, isComplete, needsHead }: TensorUse, architecture: string): void {
  const moduleOf = (name: string): string => name.slice(0, name.lastIndexOf(".") + 1);
  const layerOf = (name: string): string | undefined => /^(.*?\.)?\d+\./.exec(name)?.[0];
  const parts = new Set(used.flatMap((name) => [moduleOf(name), layerOf(name) ?? []].flat()));
  const isUsed = (part: string | undefined): boolean => part !== undefined && parts.has(part);
  // A config may count fewer layers than are stored, and transformers then runs only those.
  const isPastLastLayer = (name: string): boolean =>
    !isUsed(layerOf(name)) && isUsed(layerOf(name)?.replace(/\d+\.$/, "0."));
  const strays = unused.filter((name) => !isBuffer(name) && !isPastLastLayer(name));
  if (strays.length === 0) return;
  checkNoHead(strays);
  const fault = (name: string): string =>
    `the weights have the tensor ${show(name)}, which ${architecture} with its config does not use`;
  const fix = 'declare it, or list it in the "ignore" option of load if it makes no difference';
  const refused = strays.find(
    (name) => isComplete || isUsed(moduleOf(name)) || isUsed(layerOf(name)) || (needsHead && name === OUTPUT_LAYER),
  );
  if (refused === undefined) console.warn(`ggml-ts: warning: ${fault(strays[0])}; ${fix}`);
  else {
    const advice = isComplete ? "it may be a quantised model or a variant that is not supported" : fix;
    throw new GgmlError("UNSUPPORTED", `${fault(refused)}; ${advice}`);
  }
}
