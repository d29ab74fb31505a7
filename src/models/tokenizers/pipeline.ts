// Runs a tokenizer's stages, whichever format described them: split out the added tokens, normalise, pre-tokenise into
// words, and cut each word into subwords. `encode` gives only ids; `align` also finds each token in the text.
import { type AddedToken, type OffsetTrimming, trimEnd, trimStart } from "../../formats/transformers/tokenizer-json.js";
import { BYTE_LEVEL } from "./normalizers.js";
import { type PreTokenizerStep, WORD_CHARS } from "./pre-tokenizers.js";
import { type AlignedText, alignedToItself, type Rewrite, sliceAligned } from "./rewrites.js";
import { type AlignedToken, type TextCodec, type TokenMatch, tokenFinder } from "./vocabulary.js";

/** A token that is matched in the text, before the subword model sees it. */
export type MatchedToken = Pick<AddedToken, "id" | "content"> & Partial<AddedToken>;

export interface Pipeline {
  readonly added: readonly MatchedToken[];
  /** The added tokens that are matched only with `parseSpecial`. */
  isSpecial(token: number): boolean;
  readonly normalizer: Rewrite;
  readonly steps: readonly PreTokenizerStep[];
  encodeWord(word: string): number[];
  /** The part of a word that a token stands for: its piece, without a mark such as ##. */
  spelling(token: number, startsWord: boolean): string;
  readonly trimming: OffsetTrimming;
}

type FindTokens = (text: string) => TokenMatch[];

const MAX_CACHED_WORDS = 2 ** 20;

export function pipelineCodec(pipeline: Pipeline): Pick<TextCodec, "encode" | "align"> {
  const { added, normalizer } = pipeline;
  const [plain, special] = [false, true].map((parsesSpecial) => {
    const tokens = added.filter(({ id }) => parsesSpecial || !pipeline.isSpecial(id));
    const normalized = tokens.filter((token) => token.normalized);
    return [
      addedTokenFinder(tokens.filter((token) => !token.normalized)),
      addedTokenFinder(normalized.map((token) => ({ ...token, content: normalizer.apply(token.content, false) }))),
    ];
  });
  return {
    encode: (text, parseSpecial) => encode(pipeline, text, parseSpecial ? special : plain),
    align: (text, parseSpecial) => align(pipeline, text, parseSpecial ? special : plain),
  };
}

function encode(pipeline: Pipeline, text: string, [findRaw, findNormalized]: FindTokens[]): number[] {
  const { normalizer, steps, encodeWord } = pipeline;
  const tokens: number[] = [];
  const cache = new Map<string, number[]>();
  // A word that is in the cache need not be mapped to bytes.
  const mapsBytes = steps.at(-1) === BYTE_LEVEL;
  const last = steps.length - (mapsBytes ? 1 : 0);
  const append = (word: string): void => {
    let encoded = cache.get(word);
    if (encoded === undefined) {
      encoded = encodeWord(mapsBytes ? BYTE_LEVEL.apply(word, false) : word);
      if (cache.size < MAX_CACHED_WORDS) cache.set(word, encoded);
    }
    for (const token of encoded) tokens.push(token);
  };
  const preTokenize = (part: string, depth: number, startsText: boolean): void => {
    const step = steps[depth];
    if (depth === last) append(part);
    else if ("apply" in step) preTokenize(step.apply(part, startsText), depth + 1, startsText);
    else {
      const parts = step.split(part);
      const keepsStart = startsText && part.startsWith(parts[0]);
      for (let i = 0; i < parts.length; i++) preTokenize(parts[i], depth + 1, keepsStart && i === 0);
    }
  };
  const split = (whole: string, find: FindTokens, onText: (part: string) => void): void =>
    visitParts(whole, find, (start, end, token) =>
      token === undefined ? onText(whole.slice(start, end)) : void tokens.push(token),
    );
  split(text, findRaw, (section) =>
    split(normalizer.apply(section, false), findNormalized, (part) => preTokenize(part, 0, tokens.length === 0)),
  );
  return tokens;
}

function align(pipeline: Pipeline, text: string, [findRaw, findNormalized]: FindTokens[]): AlignedToken[] {
  const steps = pipeline.steps.filter((step) => !("isShortcut" in step));
  const tokens: AlignedToken[] = [];
  let word = 0;
  const add = (id: number, { text: piece, origins }: AlignedText): void => {
    const [start, last] = [origins[0], origins[origins.length - 1]];
    const span = { start, end: last + characterLength(text, last) };
    tokens.push({ id, word, ...trimmed(span, piece, tokens.length === 0, pipeline.trimming) });
  };
  const preTokenize = (part: AlignedText, depth: number, startsText: boolean): void => {
    const step = steps[depth];
    if (step === undefined) {
      const ids = pipeline.encodeWord(part.text);
      const pieces = ids.map((id, i) => pipeline.spelling(id, i === 0));
      for (const [i, [start, end]] of boundsIn(part.text, pieces).entries())
        add(ids[i], sliceAligned(part, start, end));
      word++;
    } else if ("apply" in step) preTokenize(step.align(part, startsText), depth + 1, startsText);
    else {
      let end = 0;
      for (const each of step.split(part.text)) {
        const start = part.text.indexOf(each, end);
        end = start + each.length;
        preTokenize(sliceAligned(part, start, end), depth + 1, startsText && start === 0);
      }
    }
  };
  const split = (whole: AlignedText, find: FindTokens, onText: (part: AlignedText) => void): void =>
    visitParts(whole.text, find, (start, end, token) => {
      if (token === undefined) return onText(sliceAligned(whole, start, end));
      add(token, sliceAligned(whole, start, end));
      word++;
    });
  split(alignedToItself(text), findRaw, (section) =>
    split(pipeline.normalizer.align(section, false), findNormalized, (part) =>
      preTokenize(part, 0, tokens.length === 0),
    ),
  );
  return tokens;
}

/** Visits, in order, the tokens that `find` gives and the stretches of text between them. */
function visitParts(text: string, find: FindTokens, visit: (start: number, end: number, token?: number) => void): void {
  let at = 0;
  for (const { token, start, end } of find(text)) {
    if (start > at) visit(at, start);
    visit(start, end, token);
    at = end;
  }
  if (at < text.length) visit(at, text.length);
}

const [ENDS_WORD, STARTS_WORD] = [`[${WORD_CHARS}]$`, `^[${WORD_CHARS}]`].map((source) => new RegExp(source, "u"));

/** A match takes in the white space that its token strips. */
function addedTokenFinder(tokens: readonly MatchedToken[]): FindTokens {
  const byId = new Map(tokens.map((token) => [token.id, token]));
  const find = tokenFinder(
    new Map(tokens.map(({ content, id }) => [content, id])),
    (id, text, start, end) =>
      !byId.get(id)?.single_word ||
      !(ENDS_WORD.test(text.slice(Math.max(0, start - 2), start)) || STARTS_WORD.test(text.slice(end, end + 2))),
  );
  if (!tokens.some(({ lstrip, rstrip }) => lstrip || rstrip)) return find;
  return (text) => {
    const matches = find(text);
    for (const [i, match] of matches.entries()) {
      const [from, to] = [matches[i - 1]?.end ?? 0, matches[i + 1]?.start ?? text.length];
      const { lstrip, rstrip } = byId.get(match.token) as MatchedToken;
      if (lstrip) match.start = from + trimEnd(text.slice(from, match.start)).length;
      if (rstrip) match.end = to - trimStart(text.slice(match.end, to)).length;
    }
    return matches;
  };
}

const characterLength = (text: string, at: number): number => ((text.codePointAt(at) ?? 0) > 0xffff ? 2 : 1);

/** Where each piece lies in a word. A byte token covers its character, and an unknown one the text up to the next. */
function boundsIn(word: string, pieces: readonly string[]): [start: number, end: number][] {
  let [start, end] = [0, 0];
  return pieces.map((piece, i) => {
    if (end >= word.length || /^<0x[89AB][\dA-F]>$/.test(piece)) return [start, end];
    start = end;
    if (piece && word.startsWith(piece, start)) end += piece.length;
    else {
      end += characterLength(word, start);
      if (i + 1 === pieces.length) end = word.length;
      else if (!/^<0x[\dA-F]{2}>$/.test(piece)) end = Math.max(end, word.indexOf(pieces[i + 1], end));
    }
    return [start, end];
  });
}

type Span = Pick<AlignedToken, "start" | "end">;

/** A byte-level post-processor's `trim_offsets` leaves a token's own spaces out of its span. */
function trimmed(span: Span, piece: string, isFirst: boolean, trimming: OffsetTrimming): Span {
  if (trimming === "none") return span;
  const spaced = piece.replaceAll("Ġ", " ");
  const [leading, trailing] = [trimStart, trimEnd].map((trim) => spaced.length - trim(spaced).length);
  const isPrefixSpace = trimming === "but for a prefix space" && leading === 1 && (isFirst || span.start === 0);
  const start = isPrefixSpace ? span.start : Math.min(span.start + leading, span.end);
  return { start, end: span.end >= trailing ? Math.max(span.end - trailing, start) : span.end };
}
