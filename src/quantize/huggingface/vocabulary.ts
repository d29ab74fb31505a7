// A model's tokenizer files, as GGUF's tokenizer.* keys.
import { GgmlError } from "../../base/errors.js";
import { readAndClose, readText } from "../../formats/io/text.js";
import { quote } from "../../formats/messages.js";
import { type Keys, withPrefix } from "./architecture.js";
import type { ModelFiles, Warn } from "./model-files.js";
import { parseSentencePiece } from "./sentencepiece.js";
import { Settings } from "./settings.js";
import { addedEnds, readChatTemplates, specialIds } from "./special-tokens.js";
import {
  byteLevelVocabulary,
  isByteLevel,
  readByteFallback,
  readByteLevel,
  wordPieceVocabulary,
} from "./tokenizer-json.js";
import { type BaseVocabulary, TOKEN_TYPES, type Token } from "./tokens.js";

/** Below the score of any token that text can make. llama.cpp's converter gives the same. */
const PADDING_SCORE = -10_000;

/** @param size The number of rows in the token embedding. llama.cpp wants a token for each. */
export async function readVocabulary(files: ModelFiles, config: Settings, size: number, warn: Warn): Promise<Keys> {
  const optional = async (name: string): Promise<Settings> => (await files.json(name)) ?? new Settings(name, {});
  const tokenizer = await files.json("tokenizer.json");
  const base = await readBase(files, tokenizer, config, warn);
  if (!base) {
    warn("the model has no tokenizer.json, tokenizer.model or vocab.json, so the file has no vocabulary");
    return { "tokenizer.ggml.model": "none" };
  }
  const settings = await optional("tokenizer_config.json");
  const added = addedTokens(await optional("added_tokens.json"), settings, tokenizer);
  const tokens = layOut(base, added, size, warn);
  const texts = tokens.map(({ text }) => text);
  const ids = specialIds(texts, [settings, await optional("special_tokens_map.json"), config]);
  // Without tokenizer.json, a model may mark its special tokens in no other way.
  const special = new Set(Object.values(ids));
  const typeOf = ({ id, type }: Token): number =>
    special.has(id) && type === TOKEN_TYPES.normal && !tokenizer ? TOKEN_TYPES.control : type;
  const isScored = base.model === "llama";
  return {
    ...withPrefix("tokenizer.ggml", {
      model: base.model,
      tokens: base.model === "bert" ? tokens.map(withWordMark) : texts,
      scores: isScored ? Float32Array.from(tokens, ({ score }) => score ?? 0) : undefined,
      token_type: Int32Array.from(tokens, typeOf),
      ...base.keys,
      ...ids,
      ...addedEnds(settings, tokenizer, isScored),
      ...(base.model === "bert" && {
        token_type_count: config.count("type_vocab_size", 1),
        bos_token_id: texts.indexOf("[CLS]"),
        seperator_token_id: texts.indexOf("[SEP]"),
        unknown_token_id: texts.indexOf("[UNK]"),
      }),
      ...(isScored && settings.get("add_prefix_space") === false && { add_space_prefix: false }),
    }),
    ...(await readChatTemplates(files, settings)),
  };
}

/** GGUF marks the pieces that start a word, where BERT marks the others. */
function withWordMark({ text, type }: Token): string {
  if (type !== TOKEN_TYPES.normal) return text;
  return text.startsWith("##") ? text.slice(2) : `▁${text}`;
}

async function readBase(
  files: ModelFiles,
  tokenizer: Settings | undefined,
  config: Settings,
  warn: Warn,
): Promise<BaseVocabulary | undefined> {
  if (tokenizer && isByteLevel(tokenizer)) return readByteLevel(tokenizer, warn);
  const pieces = tokenizer?.section("model");
  if (tokenizer && pieces?.has("max_input_chars_per_word")) {
    const [ids, normalizer] = [pieces.section("vocab"), tokenizer.section("normalizer")];
    const lowercase = normalizer.flag("lowercase", false);
    const entries = ids.keys().map((text): [string, number] => [text, ids.id(text)]);
    return wordPieceVocabulary(entries, lowercase, normalizer.flag("strip_accents", lowercase));
  }
  // This has the true scores, which tokenizer.json only implies.
  const model = await files.open("tokenizer.model");
  if (model) return parseSentencePiece(await readAndClose(model), model);
  if (tokenizer) return readByteFallback(tokenizer);

  const ids = await files.json("vocab.json");
  if (!ids) return undefined;
  const merges = await files.open("merges.txt");
  if (!merges) throw new GgmlError("NOT_FOUND", "the model has vocab.json, but not the merges.txt that goes with it");
  const lines = (await readText(merges)).split(/\r?\n/).filter((line) => line && !line.startsWith("#version"));
  // These two files leave the splitting to the tokenizer's class.
  return byteLevelVocabulary(ids, lines, config.text("model_type").startsWith("qwen") ? "qwen2" : "gpt-2");
}

/** From the oldest place that lists them to the newest, so that later ones replace earlier ones. */
function addedTokens(legacy: Settings, settings: Settings, tokenizer: Settings | undefined): Token[] {
  function token(id: number, text: string, isSpecial: boolean): Token {
    // llama.cpp expects tokens such as <|fim_prefix|> to be control tokens, though some models do not mark them.
    const isControl = isSpecial || /^<[|｜].*[|｜]>$/.test(text);
    return { id, text, type: isControl ? TOKEN_TYPES.control : TOKEN_TYPES.userDefined };
  }
  const ofEntry = (id: number, entry: Settings): Token =>
    token(id, entry.text("content"), entry.flag("special", false));
  const decoder = settings.section("added_tokens_decoder");
  return [
    ...legacy.keys().map((text) => token(legacy.id(text), text, false)),
    ...decoder.keys().map((id) => {
      decoder.check(/^\d+$/.test(id), `${quote(id)} is no token id`);
      return ofEntry(Number(id), decoder.section(id));
    }),
    ...(tokenizer?.sections("added_tokens") ?? []).map((entry) => ofEntry(entry.id("id"), entry)),
  ];
}

function layOut(base: BaseVocabulary, added: readonly Token[], size: number, warn: Warn): Token[] {
  const tokens = Array.from(
    { length: size },
    (_, id): Token => ({ id, text: `[PAD${id}]`, type: TOKEN_TYPES.unused, score: PADDING_SCORE }),
  );
  const beyond = ({ id, text }: Token): string =>
    `the token ${quote(text)} has id ${id}, but the model's embedding has only ${size} rows`;
  for (const token of base.tokens) {
    if (token.id >= size) throw new GgmlError("FORMAT", `${beyond(token)}; is this the model's own tokenizer?`);
    tokens[token.id] = token;
  }
  for (const token of added) {
    if (token.id >= size || tokens[token.id].type === TOKEN_TYPES.unknown) continue;
    // llama.cpp looks for user-defined tokens in the text as it was typed.
    const isSpaced = base.model === "llama" && token.type === TOKEN_TYPES.userDefined;
    tokens[token.id] = isSpaced ? { ...token, text: token.text.replaceAll("▁", " ") } : token;
  }
  const dropped = added.find(({ id }) => id >= size);
  if (dropped) warn(`${beyond(dropped)}, so added tokens from id ${size} on are left out`);
  return tokens;
}
