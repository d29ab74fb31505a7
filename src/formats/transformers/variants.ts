// Refuses checkpoints that their architecture would compute wrongly: those with a task head, an adapter, quantised
// weights or an attention variant. The loaders and the converter share these checks.
//
// A key of config.json that neither this file nor the architecture reads is ignored on purpose: in transformers it
// serves training or bookkeeping, or the model's class does not read it. That includes `auto_map`, whose code
// transformers runs only with `trust_remote_code`.
import { GgmlError } from "../../base/errors.js";
import { isRecord, show } from "../../base/values.js";
import { quote } from "../messages.js";
import type { Config } from "./config.js";

/** Buffers that older versions of transformers saved, and that it now computes: RoPE frequencies, ids and masks. */
const BUFFERS = /(^|\.)(rotary_emb\.inv_freq|position_ids|embeddings\.token_type_ids|attn\.(masked_)?bias)$/;

/** A kind of model, and the calls that load it, if any do. */
export interface ModelKind {
  readonly kind: string;
  readonly loaders?: string;
}

export const TEXT_CLASSIFIER: ModelKind = {
  kind: "a reranker (cross-encoder) or text classifier, which scores texts",
  loaders: 'loadReranker or loadTextClassifier ("ggml-ts rerank" or "ggml-ts classify")',
};
export const TOKEN_CLASSIFIER: ModelKind = {
  kind: "a token classifier, which labels words",
  loaders: 'loadTokenClassifier ("ggml-ts classify-tokens")',
};
export const HEADLESS: ModelKind = {
  kind: "an encoder without a classifier's head",
  loaders: 'loadEmbeddingModel ("ggml-ts embed")',
};

/** Task heads, recognised by the class in `architectures`, or by a tensor's name in safetensors or GGUF. */
const TASK_HEADS: readonly (readonly [head: ModelKind, className?: RegExp, tensor?: RegExp])[] = [
  [TEXT_CLASSIFIER, /ForSequenceClassification$/],
  [TOKEN_CLASSIFIER, /ForTokenClassification$/],
  [{ kind: "a question-answering model, which finds spans" }, /ForQuestionAnswering$/, /^qa_outputs\./],
  [{ kind: "a multiple-choice model" }, /ForMultipleChoice$/],
  [
    {
      kind: "a reranker (cross-encoder) or classifier",
      loaders: "loadReranker, loadTextClassifier or loadTokenClassifier",
    },
    undefined,
    /^(classifier(\.out_proj)?|score|cls(\.output)?)\.(weight|bias)$/,
  ],
];

/** A kind of model, with what in its files shows that it is one. */
export interface FoundKind {
  readonly head: ModelKind;
  readonly evidence: string;
}

export function taskModelError({ head: { kind, loaders }, evidence }: FoundKind): GgmlError {
  const fix = loaders
    ? `Such a model is for ${loaders}`
    : "That head is not supported, and results without it mean nothing";
  return new GgmlError("UNSUPPORTED", `the model is ${kind}: ${evidence}. ${fix}`);
}

/** The task head that the class in a config.json has, if any. */
export function headIn(config: Config): FoundKind | undefined {
  for (const name of [config.peek("architectures")].flat().map(String)) {
    const [head] = TASK_HEADS.find(([, className]) => className?.test(name)) ?? [];
    if (head) return { head, evidence: `${config.label} names the class ${quote(name)}` };
  }
  return undefined;
}

export const ADAPTER_CONFIG = "adapter_config.json";

/** transformers would apply a PEFT adapter that lies beside the weights, so ignoring one would change the results. */
export function adapterFolderError(): GgmlError {
  const fix = "merge it with PEFT's merge_and_unload, or convert it with llama.cpp's convert_lora_to_gguf.py";
  return new GgmlError(
    "UNSUPPORTED",
    `the folder holds a PEFT adapter (${ADAPTER_CONFIG}), which is not applied; ${fix} and give that as the lora`,
  );
}

/** Refuses a config.json that describes quantised weights or a task head, unless the architecture has read the key. */
export function checkWeightSettings(config: Config): void {
  // MLX and older versions of compressed-tensors have their own keys.
  for (const key of ["quantization_config", "compression_config", "quantization"]) {
    const value = config.unread(key);
    if (!isRecord(value) || Object.keys(value).length === 0) continue;
    const method = typeof value.quant_method === "string" ? ` for ${quote(value.quant_method)}` : "";
    const fix = "use the model's unquantised weights and ask for the type q8_0 or q4_0, or use a GGUF file of it";
    throw new GgmlError("UNSUPPORTED", `${config.label} has a "${key}"${method}, which is not supported; ${fix}`);
  }
  const found = config.unread("architectures") === undefined ? undefined : headIn(config);
  if (found) throw taskModelError(found);
  const names = ["model.safetensors", "model.safetensors.index.json"];
  config.transformers.choice("transformers_weights", names, names[0]);
}

/** Refuses per-layer and attention settings that apply to any model class, unless the architecture has read them. */
export function checkLayerSettings(config: Config, contextLength: number): void {
  const refuse = (key: string, value: unknown, feature: string): never => {
    throw new GgmlError("UNSUPPORTED", `${config.label} has ${show(value)} for "${key}", but ${feature} not supported`);
  };
  const overrides = config.unread("per_layer_config");
  if (isRecord(overrides) && Object.keys(overrides).length > 0) {
    refuse("per_layer_config", overrides, "settings that vary by layer are");
  }
  const other = [config.unread("layer_types") ?? []].flat().find((type) => type !== "full_attention");
  if (other !== undefined) refuse("layer_types", other, "layers without full attention are");
  // Qwen's configs always give a sliding window, with a switch that is off by default.
  const isOff = !config.flag("use_sliding_window", !config.text("model_type").startsWith("qwen"));
  for (const key of isOff ? [] : ["sliding_window", "attention_chunk_size"]) {
    const window = config.unread(key);
    if (typeof window === "number" && window > 0 && window < contextLength) {
      refuse(key, window, `attention over less than the context of ${contextLength} is`);
    }
  }
}

export function isCausalIn(config: Config): boolean {
  // llama.cpp's converter honours this key and transformers ignores it, so neither reading is safe.
  if (config.unread("use_bidirectional_attention") === true && config.flag("is_causal", true)) {
    const fix = 'set "is_causal" to false if that is meant';
    throw new GgmlError("UNSUPPORTED", `${config.label} has "use_bidirectional_attention", but is causal; ${fix}`);
  }
  return config.flag("is_causal", true);
}

export function isBuffer(name: string): boolean {
  return BUFFERS.test(name);
}

/** Throws an error that names the kind of model, if any of the unused tensors belongs to a task head. */
export function checkNoHead(unused: readonly string[]): void {
  for (const [head, , pattern] of TASK_HEADS) {
    const name = unused.find((each) => pattern?.test(each));
    if (name !== undefined) throw taskModelError({ head, evidence: `it has the tensor ${quote(name)}` });
  }
}
