// The two kinds of BPE that tokenizer.json can hold and llama.cpp can run.
import { GgmlError } from "../../base/errors.js";
import { ggufValue } from "../../formats/gguf/encode-value.js";
import { describe } from "../../formats/messages.js";
import type { Warn } from "./model-files.js";
import { preTokenizerName, stepsOf } from "./pre-tokenizers.js";
import type { Settings } from "./settings.js";
import { type BaseVocabulary, TOKEN_TYPES, type Token } from "./tokens.js";

export function isByteLevel(tokenizer: Settings): boolean {
  return stepsOf(tokenizer.section("pre_tokenizer")).some((step) => step.get("type") === "ByteLevel");
}

export function readByteLevel(tokenizer: Settings, warn: Warn): BaseVocabulary {
  const model = bpeModelOf(tokenizer);
  const pre = preTokenizerName(stepsOf(tokenizer.section("pre_tokenizer")));
  if (pre === undefined) {
    const fix = "if llama.cpp has a name for it, set tokenizer.ggml.pre with ggml-ts edit";
    warn(`the pre-tokenizer in tokenizer.json is unknown, so text may be split into other tokens; ${fix}`);
  }
  // llama.cpp normalises no text. Nearly all text is in NFC already.
  const normalizer = stepsOf(tokenizer.section("normalizer")).find((step) => step.get("type") !== "NFC");
  if (normalizer) warn(`GGUF has no place for the normalizer ${describe(normalizer.get("type"))} in tokenizer.json`);
  return byteLevelVocabulary(model.section("vocab"), model.list("merges"), pre);
}

export function byteLevelVocabulary(ids: Settings, merges: readonly unknown[], pre?: string): BaseVocabulary {
  const tokens = ids.keys().map((text) => ({ id: ids.id(text), text, type: TOKEN_TYPES.normal }));
  // GGUF puts a space between the two halves, so one within a half takes its byte-level form.
  const joined = merges.map((merge) =>
    halvesOf(merge)
      .map((half) => half.replaceAll(" ", "Ġ"))
      .join(" "),
  );
  return { model: "gpt2", tokens, keys: { pre, merges: ggufValue("string[]", joined) } };
}

export function wordPieceVocabulary(
  ids: Iterable<[string, number]>,
  lowercase: boolean,
  strips: boolean,
): BaseVocabulary {
  const tokens = Array.from(ids, ([text, id]) => ({ id, text, type: TOKEN_TYPES.normal }));
  const keys = { pre: "default", "normalizer.lowercase": lowercase, "normalizer.strip_accents": strips };
  return { model: "bert", tokens, keys };
}

/** SentencePiece joins the pair whose result scores best, so a token scores by the rank of its first merge. */
export function readByteFallback(tokenizer: Settings): BaseVocabulary {
  const model = bpeModelOf(tokenizer);
  if (!model.flag("byte_fallback", false)) {
    const fault = "tokenizer.json is neither byte-level nor has byte fallback, so llama.cpp cannot run it";
    throw new GgmlError("UNSUPPORTED", `${fault}; add the model's tokenizer.model, if it has one`);
  }
  const results = new Set(model.list("merges").map((merge) => halvesOf(merge).join("")));
  const ranks = new Map([...results].map((text, rank) => [text, rank]));
  const ids = model.section("vocab");
  const tokens = ids.keys().map((text): Token => {
    const token = { id: ids.id(text), text };
    if (text === model.get("unk_token")) return { ...token, type: TOKEN_TYPES.unknown };
    if (/^<0x[\dA-F]{2}>$/.test(text)) return { ...token, type: TOKEN_TYPES.byte };
    return { ...token, type: TOKEN_TYPES.normal, score: -1 - (ranks.get(text) ?? ranks.size) };
  });
  const steps = ["normalizer", "pre_tokenizer"].flatMap((stage) => stepsOf(tokenizer.section(stage)));
  return { model: "llama", tokens, keys: { pre: "default", add_space_prefix: steps.some(addsSpace) } };
}

function addsSpace(step: Settings): boolean {
  if (step.get("type") !== "Metaspace") return step.get("type") === "Prepend";
  return step.get("prepend_scheme") !== "never" && step.flag("add_prefix_space", true);
}

function bpeModelOf(tokenizer: Settings): Settings {
  const model = tokenizer.section("model");
  model.choice("type", ["BPE"]);
  model.check(model.has("vocab"), 'it has no "vocab"');
  return model;
}

/** Older files write a merge as "a b", and newer ones as ["a", "b"]. */
function halvesOf(merge: unknown): string[] {
  const halves = typeof merge === "string" ? merge.split(" ") : merge;
  if (Array.isArray(halves) && halves.length === 2 && halves.every((half) => typeof half === "string")) return halves;
  throw new GgmlError("FORMAT", `each of a tokenizer's merges must be a pair of tokens, but one is ${describe(merge)}`);
}
