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
import type { TensorUse } from "../weights/load.js";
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

/** An architecture that lists nothing to ignore may leave whole modules out, but never a part of one that it uses. */
function checkUnused({ used, unused, isComplete }: TensorUse, architecture: string): void {
  const moduleOf = (name: string): string => name.slice(0, name.lastIndexOf(".") + 1);
  const layerOf = (name: string): string | undefined => /^.*?\.\d+\./.exec(name)?.[0];
  const [modules, layers] = [new Set(used.map(moduleOf)), new Set(used.map(layerOf))];
  // A config may count fewer layers than are stored, and transformers then runs only those.
  const isPastLastLayer = (name: string): boolean =>
    !layers.has(layerOf(name)) && layers.has(layerOf(name)?.replace(/\d+\.$/, "0."));
  const strays = unused.filter(
    (name) => !isBuffer(name) && (isComplete ? !isPastLastLayer(name) : modules.has(moduleOf(name))),
  );
  if (strays.length === 0) return;
  checkNoHead(strays);
  const fault = `the weights have the tensor ${show(strays[0])}, which ${architecture} with its config does not use`;
  throw new GgmlError("UNSUPPORTED", `${fault}; it may be a quantised model or a variant that is not supported`);
}
