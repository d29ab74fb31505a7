import { show } from "../../base/values.js";
import { Config } from "../../formats/transformers/config.js";
import { checkNoHead } from "../../formats/transformers/variants.js";
import { GgmlError, type GgufFile } from "../../gguf.js";
import { readGgufTokenizer } from "../tokenizers/gguf.js";
import type { Tokenizer } from "../tokenizers/tokenizer.js";
import type { TensorUse } from "../weights/load.js";
import type { ModelFiles } from "./model-files.js";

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
