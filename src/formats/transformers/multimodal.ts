// The text model of a multimodal checkpoint, presented as a checkpoint of its own.
import { isRecord } from "../../base/values.js";
import type { TensorSource } from "../../dtypes/layout.js";
import { objectIn } from "./config.js";

/** The types in which text alone goes through the text model unchanged, each with that model's usual type. */
const TEXT_TYPES: ReadonlyMap<unknown, string> = new Map([
  ["gemma3", "gemma3_text"],
  ["gemma4", "gemma4_text"],
  ["gemma4_unified", "gemma4_unified_text"],
  ["lfm2_vl", "lfm2"],
  ["llava", "llama"],
  ["mistral3", "mistral"],
  ["qwen3_5", "qwen3_5_text"],
  ["qwen3_5_moe", "qwen3_5_moe_text"],
]);

/** These describe the whole checkpoint, so the top level has the last word on them. */
const SHARED_KEYS = /^(architectures|transformers_(version|weights)|(quantization|compression)(_config)?|.*_token_id)$/;
const OTHER_MODALITIES =
  /^(model\.)?(visual|(vision|audio)_(tower|embedder)|embed_(vision|audio)|multi_modal_projector)\./;

/** The text model's settings, or undefined if config.json does not describe a multimodal model that we know. */
export function textConfigIn(json: unknown): Record<string, unknown> | undefined {
  const top = objectIn("config.json", json);
  const [type, text] = [TEXT_TYPES.get(top.model_type), top.text_config];
  if (type === undefined || !isRecord(text)) return undefined;
  const shared = Object.entries(top).filter(([key, value]) => SHARED_KEYS.test(key) && value !== null);
  // Versions of transformers differ on the level that holds this. A stored output layer is used in any case.
  const ties = [top, text].flatMap(({ tie_word_embeddings }) => tie_word_embeddings ?? []);
  const tie_word_embeddings = ties.length === 0 || ties.includes(true);
  return { model_type: type, ...text, ...Object.fromEntries(shared), tie_word_embeddings };
}

/** The text model's tensors, under the names that they have in a checkpoint of text alone. */
export function textTensorsIn(source: TensorSource): TensorSource {
  const rename = (name: string): string =>
    name.replace(/^model\.language_model\./, "model.").replace(/^language_model\./, "");
  const kept = source.tensors.filter(({ name }) => !OTHER_MODALITIES.test(name));
  const originals = new Map(kept.map(({ name }) => [rename(name), name]));
  return {
    tensors: kept.map(({ name, dtype, shape }) => ({ name: rename(name), dtype, shape })),
    readBytes: (name: string, target: Uint8Array, byteOffset: number): Promise<void> =>
      source.readBytes(originals.get(name) as string, target, byteOffset),
    gathersReads: (name: string): boolean => source.gathersReads?.(originals.get(name) as string) ?? false,
  };
}
