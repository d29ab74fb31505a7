import { checkOptions } from "../base/checks.js";
import { show } from "../base/values.js";
import { Config } from "../formats/transformers/config.js";
import { VOCABULARY_FILES } from "../formats/transformers/tokenizer.js";
import {
  ADAPTER_CONFIG,
  adapterFolderError,
  checkLayerSettings,
  checkNoHead,
  checkWeightSettings,
  isBuffer,
  isCausalIn,
} from "../formats/transformers/variants.js";
import type { FileSource, GgufMetadata, ModelFolder, TransferOptions } from "../gguf.js";
import { GgmlError, type GgufFile, openGguf, openModelFolder, type TensorFile } from "../gguf.js";
import type { TensorSource } from "../index.js";
import type { Checkpoint } from "./architecture.js";
import { readGgufTokenizer } from "./tokenizers/gguf.js";
import { readTokenizer } from "./tokenizers/huggingface.js";
import type { Tokenizer } from "./tokenizers/tokenizer.js";
import type { TensorUse } from "./weights/load.js";
import { OUTPUT_LAYER } from "./weights/load.js";

/** What a Hugging Face folder and a GGUF file both hold. */
export interface ModelFiles extends Pick<Checkpoint, "config" | "ggufShapes"> {
  /** One of these is set, for what only one kind of model needs. */
  readonly folder?: ModelFolder;
  readonly metadata?: GgufMetadata;
  readonly architecture: string;
  readonly startToken: number | undefined;
  readonly endTokens: readonly number[];
  tokenizer(): Promise<Tokenizer>;
  weights(): Promise<TensorSource>;
  /** Whether a token attends only to itself and those before it, in a language model. */
  isCausal(): boolean;
  /** Refuses settings that would change the result, and that the architecture has not read. */
  checkSettings(contextLength: number): void;
  /** Refuses tensors that the architecture leaves out, unless they are known to make no difference. */
  checkUnused(tensors: TensorUse): void;
  close(): Promise<void>;
}

export async function openModelFiles(source: FileSource, options: TransferOptions): Promise<ModelFiles> {
  const opened = await openSource(source, ["model.safetensors", "model.safetensors.index.json"], options);
  if ("folder" in opened) return folderFiles(opened.folder);
  const { file } = opened;
  try {
    return ggufFiles(file);
  } catch (error) {
    await file.close();
    throw error;
  }
}

/**
 * Opens what a model's source names. A GGUF file need not have the extension, so whatever is not a folder is taken for one.
 * @param signs A repository with none of these files is taken for one of GGUF files, which often has a config.json too.
 */
export async function openSource(
  source: FileSource,
  signs: readonly string[],
  options: TransferOptions,
): Promise<{ readonly folder: ModelFolder } | { readonly file: GgufFile }> {
  const folder = await folderAt(source, options);
  if (!folder) return { file: await openGguf(source, options) };
  if (!/^hf:[^/]+\/[^/]+(\/pr\/\d+)?\/?$/.test(String(source))) return { folder };
  for (const name of signs) if (await folder.has(name)) return { folder };
  try {
    return { file: await openGguf(source, options) };
  } catch (cause) {
    if (!(cause instanceof GgmlError) || cause.code !== "NOT_FOUND") throw cause;
    throw new GgmlError("NOT_FOUND", `${source} has no ${signs[0]}, and no GGUF file loads: ${cause.message}`, {
      cause,
    });
  }
}

async function folderAt(source: FileSource, options: TransferOptions): Promise<ModelFolder | undefined> {
  if (typeof source !== "string" && !(source instanceof URL)) return undefined;
  try {
    return await openModelFolder(source, options);
  } catch (error) {
    if (error instanceof GgmlError && error.code === "ARGUMENT") return undefined;
    throw error;
  }
}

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

const LABEL = "the GGUF file";

/**
 * Keys that turn a feature on, with the values that leave it off. An architecture reads those that it implements.
 * Any other key is ignored on purpose: it describes the file or what its tensors show, or llama.cpp reads it only for
 * architectures of another kind.
 */
const FEATURES: Readonly<Record<string, readonly unknown[]>> = {
  "attention.clamp_kqv": [0],
  "attention.max_alibi_bias": [0],
  "attention.output_scale": [0, 1],
  "attention.rope_pattern": [1, true],
  "attention.scale": [0],
  "attention.temperature_scale": [0],
  "attention.value_scale": [0, 1],
  attn_logit_softcapping: [0],
  classifier_free_guidance: [false],
  embedding_scale: [0, 1],
  expert_count: [0],
  final_logit_softcapping: [0],
  hidden_activation: [],
  logit_scale: [0, 1],
  nextn_predict_layers: [0],
  num_loops: [1],
  residual_scale: [0, 1],
  "rope.scaling.alpha": [0],
  swiglu_clamp: [0],
  use_parallel_residual: [false],
};

export function ggufFiles(file: GgufFile): ModelFiles {
  const { metadata, tensors } = file;
  const values = Object.fromEntries(
    [...metadata].map(([key, value]) => [key, typeof value === "bigint" ? Number(value) : value]),
  );
  if (values["general.type"] === "adapter") {
    throw new GgmlError(
      "FORMAT",
      `${LABEL} is an adapter; load the model that it adapts, and give this file as its lora`,
    );
  }
  const folded = Object.keys(values).find((key) => key.startsWith("prism.hadamard."));
  if (folded !== undefined) {
    const fault = `${LABEL} has ${show(folded)}: its weights are stored with a Hadamard transform folded in`;
    throw new GgmlError("UNSUPPORTED", `${fault}, which is not supported; use a file of the model without one`);
  }
  const architecture = new Config(LABEL, values).text("general.architecture");
  const config = new Config(LABEL, values, `${architecture}.`);
  const vocabulary = new Config(LABEL, values, "tokenizer.ggml.");
  return {
    metadata,
    architecture,
    config,
    ggufShapes: new Map(tensors.map(({ name, shape }) => [name, shape])),
    startToken: vocabulary.tokens("bos_token_id").at(0),
    endTokens: vocabulary.tokens("eos_token_id"),
    tokenizer: (): Promise<Tokenizer> => readGgufTokenizer(metadata),
    weights: async (): Promise<GgufFile> => file,
    isCausal: (): boolean => config.flag("attention.causal", true),
    checkSettings: (contextLength: number): void => checkFeatures(config, architecture, contextLength),
    checkUnused: ({ unused }: TensorUse): void => checkAllUsed(unused, architecture),
    close: (): Promise<void> => file.close(),
  };
}

function checkFeatures(config: Config, architecture: string, contextLength: number): void {
  function check(key: string, isOff: (value: unknown) => boolean): void {
    const value = config.unread(key) ?? [];
    // A setting that varies by layer is an array.
    const on = (typeof value === "object" ? Array.from(value as ArrayLike<unknown>) : [value]).find((v) => !isOff(v));
    if (on === undefined) return;
    const fault = `${LABEL} has ${show(on)} for ${show(`${architecture}.${key}`)}`;
    throw new GgmlError("UNSUPPORTED", `${fault}, which is not supported for ${architecture}`);
  }
  for (const [key, off] of Object.entries(FEATURES)) check(key, (value) => off.includes(value));
  check("attention.sliding_window", (window) => window === 0 || Number(window) >= contextLength);
}

/** In GGUF a tensor's presence turns a feature on, so leaving one out would silently compute another model. */
function checkAllUsed(unused: readonly string[], architecture: string): void {
  if (unused.length === 0) return;
  checkNoHead(unused);
  const fault = `${LABEL} has the tensor ${show(unused[0])}, which ${architecture} with its settings does not use`;
  throw new GgmlError("UNSUPPORTED", `${fault}; it may be a variant that is not supported`);
}

/**
 * Loads a model's tokenizer without its weights, from a GGUF file, a Hugging Face folder or `hf:owner/name`.
 * @example const ids = (await loadTokenizer("model.gguf")).encode("Hello, world");
 */
export async function loadTokenizer(source: FileSource, options: TransferOptions = {}): Promise<Tokenizer> {
  options = checkOptions(options, ["signal", "onProgress"]);
  const opened = await openSource(source, VOCABULARY_FILES, options);
  if ("folder" in opened) return readTokenizer(opened.folder);
  const { file } = opened;
  try {
    return await readGgufTokenizer(file.metadata);
  } finally {
    await file.close();
  }
}
