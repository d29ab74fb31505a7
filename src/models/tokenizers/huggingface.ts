// Builds a tokenizer from a tokenizer.json: its added tokens, normalizers, pre-tokenizers, model and decoders.
import { yieldIfDue } from "../../base/host/event-loop.js";
import { isRecord, show } from "../../base/values.js";
import { fromByteLevel } from "../../formats/transformers/byte-level.js";
import { Config } from "../../formats/transformers/config.js";
import {
  END_OF_TURN_TOKENS,
  endOfGenerationIds,
  looksLikeControl,
  markerTokens,
} from "../../formats/transformers/generation.js";
import { readTemplateFiles, resolveTokenizer, VOCABULARY_FILES } from "../../formats/transformers/tokenizer.js";
import type { AddedToken, JsonObject, TokenizerDefinition } from "../../formats/transformers/tokenizer-json.js";
import { GgmlError } from "../../index.js";
import type { ModelFolder } from "../../tensor-files.js";
import { type CompilePattern, normalizer } from "./normalizers.js";
import { type Pipeline, pipelineCodec } from "./pipeline.js";
import { METASPACE, metaspaceSplitter, preTokenizer } from "./pre-tokenizers.js";
import { sequence } from "./rewrites.js";
import { bpeMerge, byteFallback, type MergeRank, unigramEncoder, wordPiece } from "./subwords.js";
import { Tokenizer } from "./tokenizer.js";
import { NAMED_TOKENS, type TextCodec } from "./vocabulary.js";

/** What we use of @huggingface/tokenizers, whose own declarations do not resolve under Node's module rules. */
interface TokenizersLibrary {
  SplitPreTokenizer: new (config: JsonObject) => { readonly pattern: RegExp };
  SequenceDecoder: new (config: JsonObject) => { decode(pieces: string[]): string };
}

export async function readTokenizer(folder: ModelFolder): Promise<Tokenizer> {
  const definition = await resolveTokenizer(folder);
  if (!definition) {
    throw new GgmlError("NOT_FOUND", `the model has no tokenizer: it has none of ${VOCABULARY_FILES.join(", ")}`);
  }
  const { named, added, ids } = definition;
  const chatTemplates = await folderTemplates(folder, definition.settings);
  const codec = await tokenizerJsonCodec(definition);
  const addedIds = new Map(added.map(({ content, id }) => [content, id]));
  const idOf = (piece: string): number | undefined => addedIds.get(piece) ?? ids.get(piece);
  const names = new Set([...Object.keys(NAMED_TOKENS), ...named.keys()]);
  return new Tokenizer({
    ...codec,
    endTokens: [addedIds.get(named.get("eos_token") ?? "") ?? [], endOfGenerationIds(idOf)].flat(),
    chatTemplates,
    namedTokens: [...names].map((name) => [name, named.get(name)]),
  });
}

async function folderTemplates(folder: ModelFolder, config: unknown): Promise<Map<string, unknown>> {
  const saved = await readTemplateFiles(async (name) => ((await folder.has(name)) ? folder.text(name) : undefined));
  if (saved) return saved;
  const listed = isRecord(config) ? config.chat_template : undefined;
  if (listed === undefined || listed === null) return new Map();
  if (!Array.isArray(listed) || !listed.every(isRecord)) return new Map([["default", listed]]);
  return new Map(listed.map(({ name, template }) => [String(name), template]));
}

export async function tokenizerJsonCodec(definition: TokenizerDefinition): Promise<TextCodec> {
  const library = (await import("@huggingface/tokenizers")) as unknown as TokenizersLibrary;
  const { opening, closing, splitsSpecial, truncatesLeft, added } = definition;
  const markers = markerTokens((piece) => added.some(({ content }) => content === piece));
  const isControl = ({ special, content }: AddedToken): boolean =>
    special || markers.includes(content) || looksLikeControl(content) || END_OF_TURN_TOKENS.has(content);
  const controlTokens = new Map(added.filter(isControl).map(({ content, id }) => [content, id]));
  const compile: CompilePattern = (pattern) => new library.SplitPreTokenizer({ pattern, invert: true }).pattern;
  const longestToken = added.reduce((max, { content }) => Math.max(max, content.length), definition.ids.longest);
  const pieceOf = piecesById(definition);
  try {
    const codec = pipelineCodec(pipelineOf(definition, pieceOf, compile, new Set(controlTokens.values())));
    await yieldIfDue();
    return {
      prefixTokens: opening,
      suffixTokens: closing,
      splitsSpecial,
      truncatesLeft,
      controlTokens,
      longestToken: definition.type === "BPE" ? longestToken : undefined,
      marksSubwords: definition.type === "WordPiece",
      unknownToken: unknownIdOf(definition),
      pair: definition.pair,
      ...codec,
      bytes: tokenDecoder(definition, pieceOf, library),
    };
  } catch (cause) {
    if (cause instanceof GgmlError) throw cause;
    const reason = cause instanceof Error ? cause.message : String(cause);
    throw new GgmlError("FORMAT", `the model's tokenizer.json cannot be used: ${reason}`, { cause });
  }
}

type PieceOf = (token: number) => string | undefined;

function pipelineOf(
  definition: TokenizerDefinition,
  pieceOf: PieceOf,
  compile: CompilePattern,
  controlTokens: Set<number>,
): Pipeline {
  const { model, type, ids, added, trimming } = definition;
  const normalizers = definition.normalizers.map((step) => normalizer(step, compile));
  const steps = definition.preTokenizers.flatMap((step) => preTokenizer(step, compile));
  // A SentencePiece BPE definition treats the whole text as one word. Splitting where no token crosses is faster.
  const isPlainBpe = !(model.ignore_merges || model.continuing_subword_prefix || model.end_of_word_suffix);
  if (type === "BPE" && model.byte_fallback && isPlainBpe && ids.has(METASPACE)) {
    steps.push({ split: metaspaceSplitter(ids), isShortcut: true });
  }
  const prefix = String(model.continuing_subword_prefix ?? (type === "WordPiece" ? "##" : ""));
  return {
    added,
    isSpecial: (token) => controlTokens.has(token),
    normalizer: sequence(normalizers),
    steps,
    encodeWord: wordEncoder(definition),
    spelling: (token, startsWord) => (pieceOf(token) ?? "").slice(startsWord ? 0 : prefix.length),
    trimming,
  };
}

function unknownIdOf({ type, model, ids }: TokenizerDefinition): number | undefined {
  const config = new Config("the tokenizer's model", model);
  return type === "Unigram" ? config.tokens("unk_id")[0] : ids.get(config.text("unk_token", ""));
}

function wordEncoder(definition: TokenizerDefinition): (word: string) => number[] {
  const { type, model, ids, scores, ranks } = definition;
  const config = new Config("the tokenizer's model", model);
  const unknownId = unknownIdOf(definition);
  const unknown = (text: string): number[] => {
    if (unknownId !== undefined) return [unknownId];
    throw new GgmlError("FORMAT", `the tokenizer has no token for ${show(text)}, and none for unknown text`);
  };
  const asBytes = config.flag("byte_fallback", false) ? byteFallback(ids) : (): undefined => undefined;
  const prefix = config.text("continuing_subword_prefix", type === "WordPiece" ? "##" : "");

  if (type === "WordLevel") return (word) => (ids.has(word) ? [ids.get(word) as number] : unknown(word));
  if (type === "WordPiece") {
    const limit = config.count("max_input_chars_per_word", 100);
    const idOf = (piece: string, startsWord: boolean): number | undefined =>
      ids.get(startsWord ? piece : prefix + piece);
    return (word) => wordPiece(word, limit, idOf) ?? unknown(word);
  }
  if (type === "Unigram")
    return unigramEncoder(
      ids,
      (token) => scores[token],
      (text) => asBytes(text) ?? unknown(text),
    );

  const suffix = config.text("end_of_word_suffix", "");
  const [ignoresMerges, fusesUnknown] = [config.flag("ignore_merges", false), config.flag("fuse_unk", false)];
  const hasUnknown = config.has("unk_token");
  const rankOf: MergeRank = (left, right) => ranks.rankOf(ids.indexOf(left, right.slice(prefix.length)), left.length);
  const join = (left: string, right: string): string => left + right.slice(prefix.length);
  return (word) => {
    if (ignoresMerges && ids.has(word)) return [ids.get(word) as number];
    const symbols = Array.from(word, (char, i) => (i > 0 ? prefix + char : char));
    symbols[symbols.length - 1] += suffix;
    // Without an unknown token, a character that has no token is left out, and its neighbours may merge.
    const kept = hasUnknown ? symbols : symbols.filter((symbol) => ids.has(symbol) || asBytes(symbol));
    const tokens: number[] = [];
    let wasUnknown = false;
    for (const piece of bpeMerge(kept, rankOf, join)) {
      const known = ids.get(piece) ?? asBytes(piece);
      if (typeof known === "number") tokens.push(known);
      else if (known || !(wasUnknown && fusesUnknown)) tokens.push(...(known ?? unknown(piece)));
      wasUnknown = known === undefined;
    }
    return tokens;
  };
}

function piecesById({ ids }: TokenizerDefinition): PieceOf {
  // Most files list their tokens in the order of their ids.
  const indices = new Map<number, number>();
  for (let index = 0; index < ids.length; index++) {
    const id = ids.idAt(index);
    if (id !== index || indices.has(id)) indices.set(id, index);
  }
  return (token: number): string | undefined => {
    const index = indices.get(token) ?? token;
    if (ids.idAt(index) !== token) return undefined;
    const piece = ids.pieceAt(index);
    return ids.hidden === 0 || ids.get(piece) === token ? piece : undefined;
  };
}

/** The library decodes to strings, which cannot hold part of a character, so tokens of raw bytes are decoded here. */
function tokenDecoder(
  { added, decoders }: TokenizerDefinition,
  pieceOf: PieceOf,
  library: TokenizersLibrary,
): TextCodec["bytes"] {
  const [isByteLevel, hasByteTokens] = ["ByteLevel", "ByteFallback"].map((name) =>
    decoders.some(({ type }) => type === name),
  );
  const addedById = new Map(added.map((token) => [token.id, token]));
  const utf8 = new TextEncoder();
  const decoder = new library.SequenceDecoder({ decoders });
  const decode = (...texts: string[]): string => (decoders.length > 0 ? decoder.decode(texts) : texts.join(" "));

  return (token: number, startsText: boolean): Uint8Array => {
    const entry = addedById.get(token);
    const piece = entry?.content ?? pieceOf(token);
    if (piece === undefined || entry?.special) return new Uint8Array();
    if (isByteLevel) return entry ? utf8.encode(piece) : fromByteLevel(piece);
    if (hasByteTokens && /^<0x[89A-F][\dA-F]>$/i.test(piece)) return Uint8Array.of(Number(piece.slice(1, -1)));
    // A decoder treats the start of a text specially, so a later token's text is what it adds after another.
    return utf8.encode(startsText ? decode(piece) : decode(piece, piece).slice(decode(piece).length));
  };
}
