// The steps round an encoder: prompts and truncation before it, and pooling, dense layers, normalisation or scoring
// after it. They are read from sentence-transformers' files, and stored in or read from GGUF metadata.
import { GgmlError } from "../../base/errors.js";
import { isRecord, show } from "../../base/values.js";
import { Config } from "./config.js";
import { TEXT_CLASSIFIER, taskModelError } from "./variants.js";

/** How a text is prepared for its tokenizer. */
export interface TextSettings {
  readonly lowerCase: boolean;
  /** The default prompt, which is prepended to every text. */
  readonly prefix: string;
  /** The sequence length that the model was trained on, if that is less than the network allows. */
  readonly contextLength?: number;
}

export interface EmbeddingPipeline extends TextSettings {
  /** Undefined if the files do not say. */
  readonly pooling: "mean" | "cls" | "max" | "last" | undefined;
  readonly normalize: boolean;
  /** By name. */
  readonly prompts: Readonly<Record<string, string>>;
  /** Whether the prefix's tokens take part in the pooling. */
  readonly poolsPrefix: boolean;
  /** Applied in turn to the pooled vector. */
  readonly dense: readonly DenseModule[];
  /** Matryoshka truncation: how many leading dimensions are kept, after normalisation. */
  readonly dimensions?: number;
}

export interface DenseModule {
  /** Its folder, or nothing in a GGUF file. */
  readonly path: string;
  readonly shape: readonly [outputs: number, inputs: number];
  readonly bias: boolean;
  readonly activation: (typeof DENSE_ACTIVATIONS)[number];
}

export interface ClassifierPipeline extends TextSettings {
  readonly problemType: (typeof PROBLEM_TYPES)[number];
  /** What CrossEncoder applies to a single logit. */
  readonly rankScoring: "sigmoid" | "none";
}

/** Reads a JSON file of the model's folder, or gives undefined if there is none. */
export type ReadJson = (name: string) => Promise<unknown>;

type GgufKeys = Record<string, string | number | boolean | readonly string[]>;

const DEFAULT_PIPELINE: EmbeddingPipeline = {
  pooling: undefined,
  normalize: true,
  lowerCase: false,
  prefix: "",
  prompts: {},
  poolsPrefix: true,
  dense: [],
};

const POOLING_FLAGS = { mean: "mean_tokens", cls: "cls_token", max: "max_tokens", last: "lasttoken" } as const;
/** Classes of torch.nn. */
const DENSE_ACTIVATIONS = ["Identity", "Tanh", "GELU", "ReLU", "SiLU", "Sigmoid"] as const;
const PROBLEM_TYPES = ["single_label_classification", "multi_label_classification", "regression"] as const;

/** Indexed by llama.cpp's `pooling_type`, where 0 is none. */
const POOLING_TYPES = [undefined, "mean", "cls", "last"] as const;
export const POOLING_TYPE_RANK = 4;

const AFTER_POOLING = ["Dense", "Normalize"];
const POOLED = "sentence_embedding";
const MODEL_CONFIG = "config_sentence_transformers.json";
const ENCODER_CONFIG = "sentence_bert_config.json";

/** @param pooling Overrides the pooling in the files, which is then not read. */
export async function readPipeline(json: ReadJson, pooling?: EmbeddingPipeline["pooling"]): Promise<EmbeddingPipeline> {
  const listed = await json("modules.json");
  // Without this list, sentence-transformers reads none of its other files.
  if (listed === undefined) return DEFAULT_PIPELINE;

  // similarity_fn_name is ignored: it says how to compare vectors, not how to make them.
  const model = await optional(json, MODEL_CONFIG);
  const type = model.text("model_type", "");
  const evidence = `${model.label} has ${show(type)} for "model_type"`;
  if (type === "CrossEncoder") throw taskModelError({ head: TEXT_CLASSIFIER, evidence });
  if (type === "SparseEncoder")
    throw taskModelError({ head: { kind: "a sparse encoder, which weighs words" }, evidence });
  model.choice("model_type", ["SentenceTransformer"], "SentenceTransformer");

  const modules = modulesIn(listed, { Transformer: ["Pooling"], Pooling: AFTER_POOLING, Dense: AFTER_POOLING });
  const encoder = await optional(json, ENCODER_CONFIG);
  checkEncoder(encoder, "feature-extraction", "token_embeddings", "last_hidden_state");
  let modes = new Config("modules.json", {});
  const dense: DenseModule[] = [];
  for (const { kind, path } of modules.slice(1)) {
    const config = await (kind === "Normalize" ? optional : required)(json, `${path}/config.json`);
    if (kind === "Pooling") modes = config;
    else for (const end of ["input", "output"]) config.choice(`module_${end}_name`, [POOLED], POOLED);
    if (kind === "Dense") dense.push(denseModule(config, path));
  }
  return {
    ...(await textSettings(json, model, encoder)),
    pooling: pooling ?? poolingOf(modes),
    normalize: modules.at(-1)?.kind === "Normalize",
    prompts: promptsIn(model),
    poolsPrefix: modes.flag("include_prompt", true),
    dense,
    dimensions: model.has("truncate_dim") ? model.count("truncate_dim") : undefined,
  };
}

/** @param config The model's config.json. */
export async function readClassifierPipeline(json: ReadJson, config: Config): Promise<ClassifierPipeline> {
  const listed = await json("modules.json");
  const own: ReadJson = async (name) => (listed === undefined ? undefined : json(name));
  const [model, encoder] = [await optional(own, MODEL_CONFIG), await optional(own, ENCODER_CONFIG)];
  if (listed !== undefined) modulesIn(listed, {});
  checkEncoder(encoder, "sequence-classification", "scores", "logits");
  // CrossEncoder has kept its activation in three places over time.
  const places = [
    [model, "activation_fn"],
    [config.section("sentence_transformers"), "activation_fn"],
    [config, "sbert_ce_default_activation_function"],
  ] as const;
  const [holder, key] = places.find(([each, key]) => each.has(key)) ?? places[0];
  return {
    ...(await textSettings(json, model, encoder)),
    problemType: config.choice("problem_type", PROBLEM_TYPES, PROBLEM_TYPES[0]),
    rankScoring: torchClass(holder, key, ["Sigmoid", "Identity"], "Sigmoid") === "Sigmoid" ? "sigmoid" : "none",
  };
}

/** Of the pipelines' settings llama.cpp has a key only for the pooling. The others are ours. */
const ownKey = (name: string): string => `sentence_transformers.${name}`;

/** llama.cpp numbers a dense layer by its place among the modules. */
export const denseName = (index: number): string => `dense_${index + 2}`;

/** The pipeline as GGUF keys, without the architecture's prefix, and without those that have their default. */
export function pipelineKeys(pipeline: EmbeddingPipeline, contextLength: number): GgufKeys {
  const { pooling, normalize, prompts, poolsPrefix, dense, dimensions } = pipeline;
  const names = Object.keys(prompts);
  const denseKeys = dense.flatMap(({ shape, activation }, i) => [
    [`${denseName(i)}_feat_in`, shape[1]],
    [`${denseName(i)}_feat_out`, shape[0]],
    ...(activation === "Identity" ? [] : [[ownKey(`${denseName(i)}.activation_function`), activation]]),
  ]);
  return {
    pooling_type: pooling === "max" ? 0 : POOLING_TYPES.indexOf(pooling),
    ...Object.fromEntries(denseKeys),
    ...textKeys(pipeline, contextLength),
    ...(pooling === "max" && { [ownKey("pooling_mode")]: pooling }),
    ...(!normalize && { [ownKey("normalize")]: false }),
    ...(names.length > 0 && { [ownKey("prompt_names")]: names, [ownKey("prompts")]: Object.values(prompts) }),
    ...(!poolsPrefix && { [ownKey("include_prompt")]: false }),
    ...(dimensions !== undefined && { [ownKey("truncate_dim")]: dimensions }),
  };
}

export function classifierKeys(pipeline: ClassifierPipeline, contextLength: number): GgufKeys {
  const { problemType, rankScoring } = pipeline;
  return {
    ...textKeys(pipeline, contextLength),
    ...(problemType !== PROBLEM_TYPES[0] && { "classifier.problem_type": problemType }),
    ...(rankScoring === "none" && { [ownKey("activation_fn")]: "Identity" }),
  };
}

function textKeys({ lowerCase, prefix, contextLength }: TextSettings, limit: number): GgufKeys {
  return {
    ...(lowerCase && { [ownKey("do_lower_case")]: true }),
    ...(prefix !== "" && { [ownKey("prompt")]: prefix }),
    ...(contextLength !== undefined && contextLength < limit && { [ownKey("max_seq_length")]: contextLength }),
  };
}

/** @param config A GGUF file's metadata, with the architecture as its prefix. */
export function pipelineInGguf(config: Config, shapes: ReadonlyMap<string, readonly number[]>): EmbeddingPipeline {
  const [names, prompts] = ["prompt_names", "prompts"].map((name) =>
    config.has(ownKey(name)) ? config.texts(ownKey(name)) : [],
  );
  config.check(names.length === prompts.length, `it names ${names.length} prompts, but holds ${prompts.length}`);
  const dense: DenseModule[] = [];
  for (let name = denseName(0); shapes.has(`${name}.weight`); name = denseName(dense.length)) {
    const [outputs, inputs] = shapes.get(`${name}.weight`) as readonly number[];
    const activation = config.choice(ownKey(`${name}.activation_function`), DENSE_ACTIVATIONS, "Identity");
    dense.push({ path: "", shape: [outputs, inputs], bias: shapes.has(`${name}.bias`), activation });
  }
  const mode = ownKey("pooling_mode");
  return {
    ...textSettingsInGguf(config),
    pooling:
      POOLING_TYPES[config.choice("pooling_type", [0, 1, 2, 3], 0)] ??
      (config.has(mode) ? config.choice(mode, ["mean", "max"]) : undefined),
    normalize: config.flag(ownKey("normalize"), true),
    prompts: Object.fromEntries(names.map((name, i) => [name, prompts[i]])),
    poolsPrefix: config.flag(ownKey("include_prompt"), true),
    dense,
    dimensions: optionalCount(config, ownKey("truncate_dim")),
  };
}

export function classifierPipelineInGguf(config: Config): ClassifierPipeline {
  const activation = config.choice(ownKey("activation_fn"), ["Sigmoid", "Identity"], "Sigmoid");
  return {
    ...textSettingsInGguf(config),
    problemType: config.choice("classifier.problem_type", PROBLEM_TYPES, PROBLEM_TYPES[0]),
    rankScoring: activation === "Sigmoid" ? "sigmoid" : "none",
  };
}

function textSettingsInGguf(config: Config): TextSettings {
  return {
    lowerCase: config.flag(ownKey("do_lower_case"), false),
    prefix: config.text(ownKey("prompt"), ""),
    contextLength: optionalCount(config, ownKey("max_seq_length")),
  };
}

async function textSettings(json: ReadJson, model: Config, encoder: Config): Promise<TextSettings> {
  // Newer folders leave the limit to the tokenizer's config, where a huge number means no limit.
  const contextLength =
    optionalCount(encoder, "max_seq_length") ??
    (Math.floor((await optional(json, "tokenizer_config.json")).number("model_max_length", 0)) || undefined);
  return { lowerCase: encoder.flag("do_lower_case", false), prefix: defaultPrompt(model), contextLength };
}

function optionalCount(config: Config, key: string): number | undefined {
  return config.has(key) ? config.count(key) : undefined;
}

async function optional(json: ReadJson, name: string): Promise<Config> {
  return new Config(name, (await json(name)) ?? {});
}

async function required(json: ReadJson, name: string): Promise<Config> {
  const values = await json(name);
  if (values === undefined) throw new GgmlError("NOT_FOUND", `the model lacks ${name}, which modules.json calls for`);
  return new Config(name, values);
}

/** @param successors The kinds of module that may follow each kind. The first is a Transformer. */
function modulesIn(
  listed: unknown,
  successors: Readonly<Record<string, readonly string[]>>,
): { kind: string; path: string }[] {
  if (!Array.isArray(listed)) throw new GgmlError("FORMAT", `modules.json must be an array, not ${show(listed)}`);
  let allowed: readonly string[] = ["Transformer"];
  return listed.map((entry, i) => {
    const module = new Config("an entry of modules.json", entry);
    // A class from another package is custom code, whatever its name, so it keeps its prefix and is refused.
    const kind = module.text("type").replace(/^sentence_transformers\.(.*\.)?/, "");
    if (!allowed.includes(kind)) {
      const known = allowed.length > 0 ? `only ${allowed.join(" or ")} is` : "no step is";
      throw new GgmlError(
        "UNSUPPORTED",
        `modules.json has a ${show(kind)} step in place ${i + 1}, where ${known} supported`,
      );
    }
    allowed = successors[kind] ?? [];
    const path = i === 0 ? module.choice("path", ["", "."], "") : module.text("path", "");
    module.check(!path.split(/[\\/]/).includes(".."), `the path ${show(path)} leaves the model's folder`);
    return { kind, path };
  });
}

function denseModule(config: Config, path: string): DenseModule {
  config.choice("use_residual", [false], false);
  return {
    path,
    shape: [config.count("out_features"), config.count("in_features")],
    bias: config.flag("bias", true),
    activation: torchClass(config, "activation_function", DENSE_ACTIVATIONS, "Tanh"),
  };
}

/** Reads a class's full name, such as `torch.nn.modules.activation.Tanh`. */
function torchClass<const T extends string>(config: Config, key: string, known: readonly T[], fallback: T): T {
  const name = config.text(key, fallback).replace(/^torch\.nn\.(.*\.)?/, "");
  return new Config(config.label, { [key]: name }).choice(key, known);
}

/** The keys that are not checked here are runtime options, or apply only to `encode_query` and `encode_document`. */
function checkEncoder(encoder: Config, task: string, output: string, methodOutput: string): void {
  encoder.choice("transformer_task", [task], task);
  encoder.choice("module_output_name", [output], output);
  const modalities = encoder.section("modality_config");
  modalities.section("text").choice("method", ["forward"], "forward");
  modalities.section("text").choice("method_output_name", [methodOutput], methodOutput);
  const overrides = ["config_args", "config_kwargs", "tokenizer_args", "processor_kwargs", "processing_kwargs"];
  const changes = (value: unknown): boolean =>
    isRecord(value) && Object.keys(value).some((key) => key !== "trust_remote_code");
  const key = modalities.has("message")
    ? "modality_config"
    : encoder.has("tokenizer_name_or_path")
      ? "tokenizer_name_or_path"
      : overrides.find((each) => changes(encoder.get(each)));
  if (key === undefined) return;
  const reason = `${encoder.label} has ${show(key)}, which overrides the model's other files, and is not supported`;
  throw new GgmlError("UNSUPPORTED", `${reason}; move its settings into those files`);
}

/** Every model has prompts for queries and documents, which are empty by default. */
function promptsIn(model: Config): Record<string, string> {
  const prompts = model.section("prompts");
  return Object.fromEntries(["query", "document", ...prompts.keys()].map((name) => [name, prompts.text(name, "")]));
}

function defaultPrompt(model: Config): string {
  if (!model.has("default_prompt_name")) return "";
  const [name, prompts] = [model.text("default_prompt_name"), promptsIn(model)];
  model.check(Object.hasOwn(prompts, name), `"default_prompt_name" is ${show(name)}, which is none of its "prompts"`);
  return prompts[name];
}

function poolingOf(config: Config): EmbeddingPipeline["pooling"] {
  const modes = config.has("pooling_mode") ? [config.get("pooling_mode")].flat() : flaggedModes(config);
  if (modes.length > 1) {
    const reason = `${config.label} turns on ${modes.length} kinds of pooling`;
    throw new GgmlError("UNSUPPORTED", `${reason}; choose one with "pooling"`);
  }
  const only = new Config(config.label, { pooling_mode: modes[0] });
  const mode = only.choice("pooling_mode", ["mean", "cls", "max", "lasttoken"], "mean");
  return mode === "lasttoken" ? "last" : mode;
}

/** Older folders have a boolean for each pooling mode. */
function flaggedModes(config: Config): string[] {
  for (const mode of ["mean_sqrt_len_tokens", "weightedmean_tokens"]) {
    config.choice(`pooling_mode_${mode}`, [false], false);
  }
  const chosen = Object.entries(POOLING_FLAGS).filter(([, flag]) => config.flag(`pooling_mode_${flag}`, false));
  return chosen.map(([mode]) => (mode === "last" ? "lasttoken" : mode));
}
