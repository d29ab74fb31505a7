// Opens a model's files, a Hugging Face folder or a GGUF file, behind one interface. Each format also refuses the
// settings and tensors that the architecture left unread, since ignoring them would silently compute another model.
import { checkOptions } from "../base/checks.js";
import { show } from "../base/values.js";
import { isOnWeb, pathIfLocal } from "../formats/locate.js";
import { Config } from "../formats/transformers/config.js";
import { defaultsFromGguf, defaultsFromJson, type GenerationDefaults } from "../formats/transformers/generation.js";
import { textConfigIn, textTensorsIn } from "../formats/transformers/multimodal.js";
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
import type { TensorSource } from "../index.js";
import {
  type FileSource,
  GgmlError,
  type GgufFile,
  type ModelFolder,
  openGguf,
  openModelFolder,
  type TensorFile,
  type TransferOptions,
} from "../tensor-files.js";
import type { Checkpoint } from "./architecture.js";
import { tasksOf } from "./registry.js";
import { readGgufTokenizer } from "./tokenizers/gguf.js";
import { readTokenizer } from "./tokenizers/huggingface.js";
import type { Tokenizer } from "./tokenizers/tokenizer.js";
import { OUTPUT_LAYER } from "./weights/checkpoint-tensors.js";
import type { TensorUse } from "./weights/load.js";

/** What a Hugging Face folder and a GGUF file both hold. */
export interface ModelFiles extends Pick<Checkpoint, "config" | "ggufShapes"> {
  /** Absent for a GGUF file. */
  readonly folder?: ModelFolder;
  readonly architecture: string;
  readonly startToken: number | undefined;
  readonly endTokens: readonly number[];
  /** Whether reading the weights may download them. */
  readonly mayDownload: boolean;
  tokenizer(): Promise<Tokenizer>;
  generationDefaults(): GenerationDefaults;
  weights(): Promise<TensorSource>;
  /** Whether a token attends only to itself and those before it, in a language model. */
  isCausal(): boolean;
  /** Refuses settings that would change the result, but that the architecture has not read. */
  checkSettings(contextLength: number): void;
  /** Refuses tensors that the architecture leaves out, unless they are known to make no difference. */
  checkUnused(tensors: TensorUse): void;
  close(): Promise<void>;
}

export const WEIGHT_FILES = ["model.safetensors", "model.safetensors.index.json"];

export async function openModelFiles(source: FileSource, options: TransferOptions): Promise<ModelFiles> {
  const opened = await openSource(source, WEIGHT_FILES, options);
  if ("folder" in opened)
    return { ...(await folderFiles(opened.folder)), mayDownload: pathIfLocal(source) === undefined };
  const { file } = opened;
  try {
    // A file on the hub has been downloaded by now.
    return { ...ggufFiles(file), mayDownload: isOnWeb(source) };
  } catch (error) {
    await file.close();
    throw error;
  }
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
    return await readGgufTokenizer(file.storedValues);
  } finally {
    await file.close();
  }
}

/**
 * A GGUF file need not have the extension, so any source that is not a folder is opened as GGUF.
 * @param markers A hub repository with none of these files is opened as GGUF too. Its config.json is no sign, since
 * GGUF repositories often have one.
 */
export async function openSource(
  source: FileSource,
  markers: readonly string[],
  options: TransferOptions,
): Promise<{ readonly folder: ModelFolder } | { readonly file: GgufFile }> {
  const folder = await folderAt(source, options);
  if (!folder) return { file: await openGguf(source, options) };
  if (!/^hf:[^/]+\/[^/]+(\/pr\/\d+)?\/?$/.test(String(source))) return { folder };
  for (const name of markers) if (await folder.has(name)) return { folder };
  try {
    return { file: await openGguf(source, options) };
  } catch (cause) {
    if (!(cause instanceof GgmlError) || cause.code !== "NOT_FOUND") throw cause;
    throw new GgmlError("NOT_FOUND", `${source} has no ${markers[0]}, and no GGUF file loads: ${cause.message}`, {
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

const GENERATION_CONFIG = "generation_config.json";

/**
 * The settings in a config.json, and the tensors that they describe. Of a multimodal model those are the text model's,
 * unless an architecture has been registered for the whole.
 */
export function readModelConfig(json: unknown): { config: Config; ownTensors(all: TensorSource): TensorSource } {
  const whole = new Config("config.json", json);
  const text = textConfigIn(json);
  return text === undefined || tasksOf(whole.transformers.text("model_type"), false).length > 0
    ? { config: whole, ownTensors: (all: TensorSource): TensorSource => all }
    : { config: new Config("config.json", text), ownTensors: textTensorsIn };
}

async function folderFiles(folder: ModelFolder): Promise<Omit<ModelFiles, "mayDownload">> {
  if (await folder.has(ADAPTER_CONFIG)) throw adapterFolderError();
  const { config, ownTensors } = readModelConfig(await folder.json("config.json"));
  const architecture = config.text("model_type");
  const configs = (await folder.has(GENERATION_CONFIG))
    ? [new Config(GENERATION_CONFIG, await folder.json(GENERATION_CONFIG)), config]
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
    // Older folders keep them in config.json, where transformers still looks.
    generationDefaults: (): GenerationDefaults => defaultsFromJson(configs[0]),
    async weights(): Promise<TensorSource> {
      checkWeightSettings(config);
      file ??= await folder.weights();
      return ownTensors(file);
    },
    isCausal: (): boolean => isCausalIn(config),
    checkSettings: (contextLength: number): void => checkLayerSettings(config, contextLength),
    checkUnused: (tensors: TensorUse): void => checkFolderTensors(tensors, architecture),
    close: async (): Promise<void> => file?.close(),
  };
}

/**
 * If the architecture gave no `ignore` list, a separate submodule, such as a pooler or a vision tower, is left out with
 * a warning. An unused tensor in a module or layer that is used is refused, and so is an unused output layer.
 */
function checkFolderTensors({ used, unused, hasIgnoreList, needsHead }: TensorUse, architecture: string): void {
  const moduleOf = (name: string): string => name.slice(0, name.lastIndexOf(".") + 1);
  const layerOf = (name: string): string | undefined => /^(.*?\.)?\d+\./.exec(name)?.[0];
  const parts = new Set(used.flatMap((name) => [moduleOf(name), layerOf(name) ?? []].flat()));
  const isUsed = (part: string | undefined): boolean => part !== undefined && parts.has(part);
  // A config may count fewer layers than are stored, and transformers then runs only those.
  const isPastLastLayer = (name: string): boolean =>
    !isUsed(layerOf(name)) && isUsed(layerOf(name)?.replace(/\d+\.$/, "0."));
  const unexpected = unused.filter((name) => !isBuffer(name) && !isPastLastLayer(name));
  if (unexpected.length === 0) return;
  checkNoHead(unexpected);
  const problem = (name: string): string =>
    `the weights have the tensor ${show(name)}, which ${architecture} with its config does not use`;
  const fix = 'declare it, or list it in the "ignore" option of load if it makes no difference';
  const refused = unexpected.find(
    (name) => hasIgnoreList || isUsed(moduleOf(name)) || isUsed(layerOf(name)) || (needsHead && name === OUTPUT_LAYER),
  );
  if (refused === undefined) console.warn(`ggml-ts: warning: ${problem(unexpected[0])}; ${fix}`);
  else {
    const advice = hasIgnoreList ? "it may be a quantised model or a variant that is not supported" : fix;
    throw new GgmlError("UNSUPPORTED", `${problem(refused)}; ${advice}`);
  }
}

const GGUF_LABEL = "the GGUF file";

/**
 * Keys that turn a feature on, with the values that leave it off. An architecture reads those that it implements.
 * Any other key is ignored on purpose: it describes the file or what its tensors show, or llama.cpp reads it only for
 * architectures of another kind.
 */
const GGUF_FEATURES: Readonly<Record<string, readonly unknown[]>> = {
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
  expert_group_count: [0, 1],
  expert_weights_scale: [0, 1],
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

function ggufFiles(file: GgufFile): Omit<ModelFiles, "mayDownload"> {
  const { storedValues, tensors } = file;
  const values: Record<string, unknown> = {};
  for (const [key, stored] of storedValues) {
    const get = (): unknown => (typeof stored.value === "bigint" ? Number(stored.value) : stored.value);
    Object.defineProperty(values, key, { get, enumerable: true });
  }
  if (values["general.type"] === "adapter") {
    throw new GgmlError(
      "FORMAT",
      `${GGUF_LABEL} is an adapter; load the model that it adapts, and give this file as its lora`,
    );
  }
  const folded = Object.keys(values).find((key) => key.startsWith("prism.hadamard."));
  if (folded !== undefined) {
    const problem = `${GGUF_LABEL} has ${show(folded)}: its weights are stored with a Hadamard transform folded in`;
    throw new GgmlError("UNSUPPORTED", `${problem}, which is not supported; use a file of the model without one`);
  }
  const architecture = new Config(GGUF_LABEL, values).text("general.architecture");
  const config = new Config(GGUF_LABEL, values, { isGguf: true, prefix: `${architecture}.` });
  const vocabulary = new Config(GGUF_LABEL, values, { isGguf: true, prefix: "tokenizer.ggml." });
  return {
    architecture,
    config,
    ggufShapes: new Map(tensors.map(({ name, shape }) => [name, shape])),
    startToken: vocabulary.tokens("bos_token_id").at(0),
    endTokens: vocabulary.tokens("eos_token_id"),
    tokenizer: (): Promise<Tokenizer> => readGgufTokenizer(storedValues),
    generationDefaults: (): GenerationDefaults => defaultsFromGguf(new Config(GGUF_LABEL, values)),
    weights: async (): Promise<GgufFile> => file,
    isCausal: (): boolean => config.flag("attention.causal", true),
    checkSettings: (contextLength: number): void => checkGgufFeatures(config, architecture, contextLength),
    checkUnused: ({ unused }: TensorUse): void => checkGgufTensors(unused, architecture),
    close: (): Promise<void> => file.close(),
  };
}

export function checkGgufFeatures(config: Config, architecture: string, contextLength: number): void {
  function check(key: string, isOff: (value: unknown) => boolean): void {
    const value = config.unread(key) ?? [];
    // A setting that varies by layer is an array.
    const on = (typeof value === "object" ? Array.from(value as ArrayLike<unknown>) : [value]).find((v) => !isOff(v));
    if (on === undefined) return;
    const problem = `${GGUF_LABEL} has ${show(on)} for ${show(`${architecture}.${key}`)}`;
    throw new GgmlError("UNSUPPORTED", `${problem}, which is not supported for ${architecture}`);
  }
  for (const [key, off] of Object.entries(GGUF_FEATURES)) check(key, (value) => off.includes(value));
  check("attention.sliding_window", (window) => window === 0 || Number(window) >= contextLength);
}

/** In GGUF a tensor's presence turns a feature on, so leaving one out would silently compute another model. */
function checkGgufTensors(unused: readonly string[], architecture: string): void {
  if (unused.length === 0) return;
  checkNoHead(unused);
  const problem = `${GGUF_LABEL} has the tensor ${show(unused[0])}, which ${architecture} with its settings does not use`;
  throw new GgmlError("UNSUPPORTED", `${problem}; it may be a variant that is not supported`);
}
