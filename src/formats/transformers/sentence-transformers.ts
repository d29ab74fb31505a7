// An embedding model's pipeline (prompt, pooling, normalisation and truncation), read from sentence-transformers'
// files, and stored in or read from GGUF metadata.
import { GgmlError } from "../../base/errors.js";
import { isRecord, show } from "../../base/values.js";
import { Config } from "./config.js";
import { taskModelError } from "./variants.js";

export interface EmbeddingPipeline {
  readonly pooling: "mean" | "cls" | "max" | "last";
  readonly normalize: boolean;
  readonly lowerCase: boolean;
  /** The default prompt, which is prepended to every text. */
  readonly prefix: string;
  /** Whether the prefix's tokens take part in the pooling. */
  readonly poolsPrefix: boolean;
  /** The sequence length that the model was trained on, if that is less than the network allows. */
  readonly contextLength?: number;
  /** Matryoshka truncation: how many leading dimensions are kept, after normalisation. */
  readonly dimensions?: number;
}

/** Reads a JSON file of the model's folder, or gives undefined if there is none. */
type ReadJson = (name: string) => Promise<unknown>;

const DEFAULT_PIPELINE: EmbeddingPipeline = {
  pooling: "mean",
  normalize: true,
  lowerCase: false,
  prefix: "",
  poolsPrefix: true,
};

const MODULE_TYPES = ["Transformer", "Pooling", "Normalize"];
const POOLING_FLAGS = { mean: "mean_tokens", cls: "cls_token", max: "max_tokens", last: "lasttoken" } as const;
const UNSUPPORTED_MODEL_TYPES = new Map([
  ["CrossEncoder", "a reranker (cross-encoder), which scores pairs of texts"],
  ["SparseEncoder", "a sparse encoder, which weighs words"],
]);

/** Indexed by llama.cpp's `pooling_type`, where 0 is none. */
const POOLING_TYPES = [undefined, "mean", "cls", "last"] as const;
const POOLING_TYPE_RANK = 4;

/** @param pooling Overrides the pooling in the files, which is then not read. */
export async function readPipeline(json: ReadJson, pooling?: EmbeddingPipeline["pooling"]): Promise<EmbeddingPipeline> {
  const optional = async (name: string): Promise<Config> => new Config(name, (await json(name)) ?? {});
  const modules = await json("modules.json");
  // Without this list, sentence-transformers reads none of its other files.
  if (modules === undefined) return { ...DEFAULT_PIPELINE, pooling: pooling ?? DEFAULT_PIPELINE.pooling };

  // similarity_fn_name is ignored: it says how to compare vectors, not how to make them.
  const model = await optional("config_sentence_transformers.json");
  const kind = UNSUPPORTED_MODEL_TYPES.get(model.text("model_type", ""));
  if (kind) throw taskModelError(kind, `${model.label} has ${show(model.text("model_type"))} for "model_type"`);
  model.choice("model_type", ["SentenceTransformer"], "SentenceTransformer");

  const [, poolingPath, normalizePath] = modulePaths(modules);
  const encoder = await optional("sentence_bert_config.json");
  checkEncoder(encoder);
  const pooler = poolingPath === undefined ? undefined : `${poolingPath}/config.json`;
  const modes = pooler === undefined ? new Config("modules.json", {}) : await required(json, pooler);
  if (normalizePath !== undefined) {
    const normalizer = await optional(`${normalizePath}/config.json`);
    for (const end of ["input", "output"]) {
      normalizer.choice(`module_${end}_name`, ["sentence_embedding"], "sentence_embedding");
    }
  }
  return {
    pooling: pooling ?? poolingOf(modes),
    normalize: normalizePath !== undefined,
    lowerCase: encoder.flag("do_lower_case", false),
    prefix: defaultPrompt(model),
    poolsPrefix: modes.flag("include_prompt", true),
    // Newer folders leave the limit to the tokenizer's config, where a huge number means no limit.
    contextLength: encoder.has("max_seq_length")
      ? encoder.count("max_seq_length")
      : Math.floor((await optional("tokenizer_config.json")).number("model_max_length", 0)) || undefined,
    dimensions: model.has("truncate_dim") ? model.count("truncate_dim") : undefined,
  };
}

/**
 * The pipeline as GGUF keys, without the architecture prefix. llama.cpp has a key only for the pooling. The others are
 * ours, and are written only where they differ from the default.
 */
export function pipelineKeys(
  pipeline: EmbeddingPipeline,
  contextLength: number,
): Record<string, string | number | boolean> {
  const { pooling, normalize, lowerCase, prefix, poolsPrefix, dimensions } = pipeline;
  const maxLength = Math.min(pipeline.contextLength ?? contextLength, contextLength);
  return {
    pooling_type: pooling === "max" ? 0 : POOLING_TYPES.indexOf(pooling),
    ...(pooling === "max" && { "sentence_transformers.pooling_mode": pooling }),
    ...(!normalize && { "sentence_transformers.normalize": false }),
    ...(lowerCase && { "sentence_transformers.do_lower_case": true }),
    ...(prefix !== "" && { "sentence_transformers.prompt": prefix }),
    ...(!poolsPrefix && { "sentence_transformers.include_prompt": false }),
    ...(maxLength < contextLength && { "sentence_transformers.max_seq_length": maxLength }),
    ...(dimensions !== undefined && { "sentence_transformers.truncate_dim": dimensions }),
  };
}

/** @param config A GGUF file's metadata, with the architecture as its prefix. */
export function pipelineInGguf(config: Config): EmbeddingPipeline {
  if (config.get("pooling_type") === POOLING_TYPE_RANK) {
    throw taskModelError(
      UNSUPPORTED_MODEL_TYPES.get("CrossEncoder") as string,
      `its "pooling_type" is ${POOLING_TYPE_RANK}, for rank`,
    );
  }
  // classifier.output_labels tells nothing: llama.cpp's converter writes it for plain encoders too.
  const key = (name: string): string => `sentence_transformers.${name}`;
  const count = (name: string): number | undefined => (config.has(key(name)) ? config.count(key(name)) : undefined);
  return {
    pooling:
      POOLING_TYPES[config.choice("pooling_type", [0, 1, 2, 3], 0)] ??
      config.choice(key("pooling_mode"), ["mean", "max"], "mean"),
    normalize: config.flag(key("normalize"), true),
    lowerCase: config.flag(key("do_lower_case"), false),
    prefix: config.text(key("prompt"), ""),
    poolsPrefix: config.flag(key("include_prompt"), true),
    contextLength: count("max_seq_length"),
    dimensions: count("truncate_dim"),
  };
}

async function required(json: ReadJson, name: string): Promise<Config> {
  const values = await json(name);
  if (values === undefined) throw new GgmlError("NOT_FOUND", `the model lacks ${name}, which modules.json calls for`);
  return new Config(name, values);
}

/** The folder of each of the `MODULE_TYPES` that the model has. */
function modulePaths(modules: unknown): string[] {
  if (!Array.isArray(modules)) throw new GgmlError("FORMAT", `modules.json must be an array, not ${show(modules)}`);
  return modules.map((entry, i) => {
    const module = new Config("an entry of modules.json", entry);
    const type = module.text("type");
    // A class from another package is custom code, whatever its name, so it keeps its prefix and is refused.
    const kind = type.replace(/^sentence_transformers\.(.*\.)?/, "");
    if (kind !== MODULE_TYPES[i]) {
      const reason = `modules.json has a ${show(kind)} step in place ${i + 1}`;
      throw new GgmlError("UNSUPPORTED", `${reason}; the steps that are supported are ${MODULE_TYPES.join(", then ")}`);
    }
    return i === 0 ? module.choice("path", ["", "."], "") : module.text("path", "");
  });
}

/** The keys that are not checked here are runtime options, or apply only to `encode_query` and `encode_document`. */
function checkEncoder(encoder: Config): void {
  encoder.choice("transformer_task", ["feature-extraction"], "feature-extraction");
  encoder.choice("module_output_name", ["token_embeddings"], "token_embeddings");
  const modalities = encoder.section("modality_config");
  modalities.section("text").choice("method", ["forward"], "forward");
  modalities.section("text").choice("method_output_name", ["last_hidden_state"], "last_hidden_state");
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

function defaultPrompt(model: Config): string {
  if (!model.has("default_prompt_name")) return "";
  const [name, prompts] = [model.text("default_prompt_name"), model.section("prompts")];
  // Every model has these two prompts, which are empty by default.
  const isKnown = ["query", "document", ...prompts.keys()].includes(name);
  model.check(isKnown, `"default_prompt_name" is ${show(name)}, which is none of its "prompts"`);
  return prompts.text(name, "");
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
