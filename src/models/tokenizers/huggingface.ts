// Tokenizers that a tokenizer.json defines.

import { show } from "../../base/values.js";
import { Config } from "../../formats/transformers/config.js";
import { END_OF_TURN_TOKENS, endOfGenerationIds } from "../../formats/transformers/generation.js";
import { resolveTokenizer, VOCABULARY_FILES } from "../../formats/transformers/tokenizer.js";
import {
  type AddedToken,
  type JsonObject,
  type TokenizerDefinition,
  trimEnd,
  trimStart,
} from "../../formats/transformers/tokenizer-json.js";
import type { ModelFolder } from "../../gguf.js";
import { GgmlError } from "../../index.js";
import { byteTokens, longestPieces, wordCutter } from "./gguf.js";
import { inTurn, normalizer, preTokenizer, type Translate, WORD_CHARS } from "./normalizers.js";
import { byteLevelBytes, mergeByRank, pairRanks, unigramEncoder } from "./subwords.js";
import { Tokenizer, type Vocabulary, wordAppender } from "./tokenizer.js";
import { folderTemplates, literalSplitter, looksLikeControl, NAMED_TOKENS } from "./vocabulary.js";

/** What we use of @huggingface/tokenizers, whose own declarations do not resolve under Node's module rules. */
interface Library {
  SplitPreTokenizer: new (config: JsonObject) => { readonly pattern: RegExp };
  SequenceDecoder: new (config: JsonObject) => { decode(spellings: string[]): string };
}

/** A vocabulary, but for what other files say of it. */
export type TextCodec = Omit<Vocabulary, "chat" | "endTokens"> & { readonly controls: Map<string, number> };

export async function readTokenizer(folder: ModelFolder): Promise<Tokenizer> {
  const definition = await resolveTokenizer(folder);
  if (!definition) {
    throw new GgmlError("NOT_FOUND", `the model has no tokenizer: it has none of ${VOCABULARY_FILES.join(", ")}`);
  }
  const { named, added, ids } = definition;
  const templates = await folderTemplates(folder, definition.settings);
  const { controls, ...codec } = await codecOf(definition);
  const addedIds = new Map(added.map(({ content, id }) => [content, id]));
  const idOf = (spelling: string): number | undefined => addedIds.get(spelling) ?? ids.get(spelling);
  const names = new Set([...Object.keys(NAMED_TOKENS), ...named.keys()]);
  return new Tokenizer({
    ...codec,
    endTokens: [addedIds.get(named.get("eos_token") ?? "") ?? [], endOfGenerationIds(idOf)].flat(),
    chat: { controls, templates, namedTokens: [...names].map((name) => [name, named.get(name)]) },
  });
}

export async function codecOf(definition: TokenizerDefinition): Promise<TextCodec> {
  const library = (await import("@huggingface/tokenizers")) as unknown as Library;
  const { opening, closing, splitsSpecial, truncatesLeft, added } = definition;
  const isControl = ({ special, content }: AddedToken): boolean =>
    special || looksLikeControl(content) || END_OF_TURN_TOKENS.has(content);
  const controls = new Map(added.filter(isControl).map(({ content, id }) => [content, id]));
  const translate: Translate = (pattern) => new library.SplitPreTokenizer({ pattern, invert: true }).pattern;
  let longestToken = 0;
  for (const spelling of [...definition.ids.keys(), ...added.map(({ content }) => content)]) {
    longestToken = Math.max(longestToken, spelling.length);
  }
  try {
    return {
      opening,
      closing,
      splitsSpecial,
      truncatesLeft,
      controls,
      longestToken: definition.type === "BPE" ? longestToken : undefined,
      encode: encoder(definition, translate, new Set(controls.values())),
      bytes: speller(definition, library),
    };
  } catch (cause) {
    if (cause instanceof GgmlError) throw cause;
    const reason = cause instanceof Error ? cause.message : String(cause);
    throw new GgmlError("FORMAT", `the model's tokenizer.json cannot be used: ${reason}`, { cause });
  }
}

/** Added tokens are cut out, some before normalisation and some after. The rest is cut into words, and then tokens. */
function encoder(definition: TokenizerDefinition, translate: Translate, controls: Set<number>): Vocabulary["encode"] {
  const normalize = inTurn(definition.normalizers.map((step) => normalizer(step, translate)));
  const steps = definition.preTokenizers.map((step) => preTokenizer(step, translate));
  // A text with SentencePiece's marks is one word by its definition, but is faster in parts that no token spans.
  const { model, type, ids } = definition;
  const isPlainBpe = !(model.ignore_merges || model.continuing_subword_prefix || model.end_of_word_suffix);
  if (type === "BPE" && model.byte_fallback && isPlainBpe && ids.has("▁")) steps.push(wordCutter(ids.keys()));
  const encodeWord = wordEncoder(definition);

  const [plain, special] = [false, true].map((parsesSpecial) => {
    const tokens = definition.added.filter(({ id }) => parsesSpecial || !controls.has(id));
    const normalized = tokens.filter((token) => token.normalized);
    return [
      addedSplitter(tokens.filter((token) => !token.normalized)),
      addedSplitter(normalized.map((token) => ({ ...token, content: normalize(token.content) }))),
    ];
  });

  return (text: string, parseSpecial: boolean): number[] => {
    const [splitRaw, splitNormalized] = parseSpecial ? special : plain;
    const tokens: number[] = [];
    const append = wordAppender(tokens, encodeWord);
    const cut = (piece: string, depth: number, startsText: boolean): void => {
      if (depth === steps.length) append(piece);
      else {
        const parts = steps[depth](piece, startsText);
        const keepsStart = startsText && (piece.startsWith(parts[0]) || !/^\s/.test(piece));
        for (let i = 0; i < parts.length; i++) cut(parts[i], depth + 1, keepsStart && i === 0);
      }
    };
    for (const section of splitRaw(text)) {
      for (const part of typeof section === "number" ? [section] : splitNormalized(normalize(section))) {
        if (typeof part === "number") tokens.push(part);
        else cut(part, 0, tokens.length === 0);
      }
    }
    return tokens;
  };
}

const [ENDS_WORD, STARTS_WORD] = [`[${WORD_CHARS}]$`, `^[${WORD_CHARS}]`].map((source) => new RegExp(source, "u"));

function addedSplitter(tokens: readonly AddedToken[]): (text: string) => (string | number)[] {
  const byId = new Map(tokens.map((token) => [token.id, token]));
  const split = literalSplitter(
    new Map(tokens.map(({ content, id }) => [content, id])),
    (id, text, start, end) =>
      !byId.get(id)?.single_word ||
      !(ENDS_WORD.test(text.slice(Math.max(0, start - 2), start)) || STARTS_WORD.test(text.slice(end, end + 2))),
  );
  if (!tokens.some(({ lstrip, rstrip }) => lstrip || rstrip)) return split;
  return (text) =>
    split(text).flatMap((part, i, parts): (string | number)[] => {
      if (typeof part === "number") return [part];
      const rest = byId.get(parts[i - 1] as number)?.rstrip ? trimStart(part) : part;
      const kept = byId.get(parts[i + 1] as number)?.lstrip ? trimEnd(rest) : rest;
      return kept ? [kept] : [];
    });
}

function wordEncoder({ type, model, ids, merges }: TokenizerDefinition): (word: string) => number[] {
  const config = new Config("the tokenizer's model", model);
  const unknownId = type === "Unigram" ? config.tokens("unk_id")[0] : ids.get(config.text("unk_token", ""));
  const unknown = (text: string): number[] => {
    if (unknownId !== undefined) return [unknownId];
    throw new GgmlError("FORMAT", `the tokenizer has no token for ${show(text)}, and none for unknown text`);
  };
  const asBytes = config.flag("byte_fallback", false) ? byteTokens(ids) : (): undefined => undefined;
  const prefix = config.text("continuing_subword_prefix", type === "WordPiece" ? "##" : "");

  if (type === "WordLevel") return (word) => (ids.has(word) ? [ids.get(word) as number] : unknown(word));
  if (type === "WordPiece") {
    const limit = config.count("max_input_chars_per_word", 100);
    const idOf = (piece: string, startsWord: boolean): number | undefined =>
      ids.get(startsWord ? piece : prefix + piece);
    return (word) => longestPieces(word, limit, idOf) ?? unknown(word);
  }
  if (type === "Unigram") {
    const scores = (model.vocab as [string, number][]).map(([, score]) => score);
    return unigramEncoder(ids, scores, (text) => asBytes(text) ?? unknown(text));
  }

  const suffix = config.text("end_of_word_suffix", "");
  const [takesWholeWords, fusesUnknown] = [config.flag("ignore_merges", false), config.flag("fuse_unk", false)];
  const rankOf = pairRanks(merges);
  const join = (left: string, right: string): string => left + right.slice(prefix.length);
  return (word) => {
    if (takesWholeWords && ids.has(word)) return [ids.get(word) as number];
    const symbols = Array.from(word, (char, i) => (i > 0 ? prefix + char : char));
    symbols[symbols.length - 1] += suffix;
    // Without an unknown token, a character that has no token is left out, and its neighbours may merge.
    const kept = config.has("unk_token") ? symbols : symbols.filter((symbol) => ids.has(symbol) || asBytes(symbol));
    const tokens: number[] = [];
    let wasUnknown = false;
    for (const piece of mergeByRank(kept, rankOf, join)) {
      const known = ids.get(piece) ?? asBytes(piece);
      if (typeof known === "number") tokens.push(known);
      else if (known || !(wasUnknown && fusesUnknown)) tokens.push(...(known ?? unknown(piece)));
      wasUnknown = known === undefined;
    }
    return tokens;
  };
}

/** The library decodes to strings, which cannot hold part of a character, so tokens of raw bytes are spelt here. */
function speller({ ids, added, decoders }: TokenizerDefinition, library: Library): Vocabulary["bytes"] {
  const [isByteLevel, hasByteTokens] = ["ByteLevel", "ByteFallback"].map((name) =>
    decoders.some(({ type }) => type === name),
  );
  const spellings: string[] = [];
  for (const [spelling, id] of ids) spellings[id] = spelling;
  const addedById = new Map(added.map((token) => [token.id, token]));
  const utf8 = new TextEncoder();
  const decoder = new library.SequenceDecoder({ decoders });
  const decode = (...texts: string[]): string => (decoders.length > 0 ? decoder.decode(texts) : texts.join(" "));

  return (token: number, startsText: boolean): Uint8Array => {
    const entry = addedById.get(token);
    const spelling: string | undefined = entry?.content ?? spellings[token];
    if (spelling === undefined || entry?.special) return new Uint8Array();
    if (isByteLevel) return entry ? utf8.encode(spelling) : byteLevelBytes(spelling);
    if (hasByteTokens && /^<0x[89A-F][\dA-F]>$/i.test(spelling)) return Uint8Array.of(Number(spelling.slice(1, -1)));
    // Within a text, a token is what it adds when it follows another.
    return utf8.encode(startsText ? decode(spelling) : decode(spelling, spelling).slice(decode(spelling).length));
  };
}
