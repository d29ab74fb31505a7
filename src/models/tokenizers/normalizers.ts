// The normalizers and pre-tokenizers of tokenizer.json, as the Rust library behind transformers runs them.
// @huggingface/tokenizers translates their regular expressions for us, but only approximates the steps themselves: it
// uses JavaScript's white space, digits and final sigma, takes NFKC for a charsmap, and ignores how a split behaves.
import { isRecord, show } from "../../base/values.js";
import { Config } from "../../formats/transformers/config.js";
import {
  charsmapOf,
  type JsonObject,
  prependScheme,
  trimEnd,
  trimStart,
} from "../../formats/transformers/tokenizer-json.js";
import { GgmlError } from "../../index.js";
import { GPT2_WORDS } from "./pre-tokenizers.js";
import { byteLevelSpelling, charsmapNormalizer } from "./subwords.js";

export type Normalizer = (text: string) => string;
/** `startsText` is true for the piece that begins where the whole text does. */
export type PreTokenizer = (piece: string, startsText: boolean) => string[];
/** The library's translation of a pattern, `{ Regex }` in Oniguruma's syntax or `{ String }`. */
export type Translate = (pattern: JsonObject) => RegExp;

const { raw } = String;

/** Rust's list has a gap at U+2B820, which the models were trained with. */
const IDEOGRAPH =
  /[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\u{20000}-\u{2a6df}\u{2a700}-\u{2b81f}\u{2b920}-\u{2ceaf}\u{2f800}-\u{2fa1f}]/gu;
const PUNCTUATION = raw`\p{P}$+<=>^\x60|~`;
const INVISIBLE = /[\p{Cc}\p{Cf}\p{Co}\ufffd](?<![\t\n\r])/gu;
const OTHER_SPACE = /[^ \P{White_Space}]/gu;
const NMT_REMOVED = new RegExp(raw`[\x01-\x08\x0b\x0e-\x1f\x7f\x8f\x9f]`, "g");
const NMT_SPACE = /[\t\n\f\r\u1680\u200b-\u200f\u2028\u2029\u2581\ufeff\ufffd]/g;
const ACCENT = /\p{Mn}/gu;
const MARK = /\p{M}/gu;
const BERT_WORDS = new RegExp(raw`[${PUNCTUATION}]|[^${PUNCTUATION}\p{White_Space}]+`, "gu");
export const WORD_CHARS = raw`\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}`;

/** Rust lowers one character at a time, so a sigma never takes its final form. */
export const lowerCase: Normalizer = (text) => text.replaceAll("Σ", "σ").toLowerCase();

export const stripAccents: Normalizer = (text) => text.normalize("NFD").replace(ACCENT, "");

export function bertNormalizer(config: Config): Normalizer {
  const lowers = config.flag("lowercase", true);
  const steps: (Normalizer | false)[] = [
    config.flag("clean_text", true) && ((text): string => text.replace(INVISIBLE, "").replace(OTHER_SPACE, " ")),
    config.flag("handle_chinese_chars", true) && ((text): string => text.replace(IDEOGRAPH, " $& ")),
    config.flag("strip_accents", lowers) && stripAccents,
    lowers && lowerCase,
  ];
  return inTurn(steps);
}

export const bertWords = (text: string): string[] => text.match(BERT_WORDS) ?? [];

export function inTurn(steps: readonly (Normalizer | false)[]): Normalizer {
  return (text) => steps.reduce((result, step) => (step ? step(result) : result), text);
}

function patternOf(step: Config, translate: Translate): RegExp {
  const pattern = step.get("pattern");
  if (!isRecord(pattern) || typeof (pattern.Regex ?? pattern.String) !== "string") {
    throw new GgmlError("FORMAT", `${step.label} has ${show(pattern)} for its pattern`);
  }
  const { source } = translate(pattern);
  // Without regard to case, Oniguruma takes the long s for an s.
  return new RegExp(String(pattern.Regex).includes("(?i:") ? source.replaceAll("[sS]", "[sSſ]") : source, "gu");
}

const NORMALIZERS = [
  ...["NFC", "NFD", "NFKC", "NFKD", "BertNormalizer", "Precompiled", "Lowercase", "StripAccents"],
  ...["Strip", "Prepend", "Replace", "ByteLevel", "Nmt"],
];

export function normalizer(json: JsonObject, translate: Translate): Normalizer {
  const step = new Config("a normalizer of the tokenizer", json);
  const type = step.choice("type", NORMALIZERS);
  switch (type) {
    case "BertNormalizer":
      return bertNormalizer(step);
    case "Precompiled":
      return charsmapNormalizer(charsmapOf(json));
    case "Lowercase":
      return lowerCase;
    case "StripAccents":
      return (text) => text.replace(MARK, "");
    case "Strip":
      return inTurn([step.flag("strip_left", true) && trimStart, step.flag("strip_right", true) && trimEnd]);
    case "Prepend": {
      const start = step.text("prepend");
      return (text) => text && start + text;
    }
    case "Replace": {
      const [pattern, content] = [patternOf(step, translate), step.text("content").replaceAll("$", "$$$$")];
      return (text) => text.replace(pattern, content);
    }
    case "ByteLevel":
      return byteLevelSpelling;
    case "Nmt":
      return (text) => text.replace(NMT_REMOVED, "").replace(NMT_SPACE, " ");
    default:
      return (text) => text.normalize(type);
  }
}

const BEHAVIORS = ["Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"] as const;

/** Cuts at each match, which is a delimiter. With `inverts`, the text between matches is. */
function splitter(pattern: RegExp, behavior: (typeof BEHAVIORS)[number], inverts = false): (text: string) => string[] {
  return (text) => {
    const pieces: string[] = [];
    let wasDelimiter: boolean | undefined;
    const add = (piece: string, isDelimiter: boolean): void => {
      const joins =
        wasDelimiter !== undefined &&
        ((behavior === "Contiguous" && isDelimiter === wasDelimiter) ||
          (behavior === "MergedWithPrevious" && isDelimiter && !wasDelimiter) ||
          (behavior === "MergedWithNext" && !isDelimiter && wasDelimiter));
      if (joins) pieces[pieces.length - 1] += piece;
      else if (behavior !== "Removed" || !isDelimiter) pieces.push(piece);
      wasDelimiter = isDelimiter;
    };
    let end = 0;
    for (const { 0: match, index } of text.matchAll(pattern)) {
      if (index > end) add(text.slice(end, index), inverts);
      add(match, !inverts);
      end = index + match.length;
    }
    if (end < text.length) add(text.slice(end), inverts);
    return pieces.filter(Boolean);
  };
}

/** Writes spaces as a mark, and starts a piece with one unless it has one already. */
export function metaspace(mark: string, scheme: string): (piece: string, startsText: boolean) => string {
  return (piece, startsText) => {
    const marked = piece.replaceAll(" ", () => mark);
    const prepends = scheme === "always" || (scheme === "first" && startsText);
    return prepends && !marked.startsWith(mark) ? mark + marked : marked;
  };
}

const PRE_TOKENIZERS = [
  ...["ByteLevel", "Metaspace", "Split", "Digits", "Punctuation", "BertPreTokenizer", "Whitespace"],
  ...["WhitespaceSplit", "CharDelimiterSplit", "FixedLength"],
];

export function preTokenizer(json: JsonObject, translate: Translate): PreTokenizer {
  const step = new Config("a pre-tokenizer of the tokenizer", json);
  const matches = (source: string): PreTokenizer => {
    const pattern = new RegExp(source, "gu");
    return (piece) => piece.match(pattern) ?? [];
  };
  switch (step.choice("type", PRE_TOKENIZERS)) {
    case "ByteLevel": {
      const addsSpace = step.flag("add_prefix_space", true);
      const cut = step.flag("use_regex", true) ? matches(GPT2_WORDS) : (piece: string): string[] => [piece];
      return (piece) => cut(addsSpace && piece[0] !== " " ? ` ${piece}` : piece, false).map(byteLevelSpelling);
    }
    case "Metaspace": {
      const mark = step.text("replacement", "▁");
      const marked = metaspace(mark, prependScheme(json));
      if (!step.flag("split", true)) return (piece, startsText) => [marked(piece, startsText)];
      const cut = splitter(translate({ String: mark }), "MergedWithNext");
      return (piece, startsText) => cut(marked(piece, startsText));
    }
    case "Split":
      return splitter(patternOf(step, translate), step.choice("behavior", BEHAVIORS), step.flag("invert", false));
    case "Digits":
      return splitter(/\p{N}/gu, step.flag("individual_digits", false) ? "Isolated" : "Contiguous");
    case "Punctuation":
      return splitter(new RegExp(`[${PUNCTUATION}]`, "gu"), step.choice("behavior", BEHAVIORS, "Isolated"));
    case "BertPreTokenizer":
      return bertWords;
    case "Whitespace":
      return matches(raw`[${WORD_CHARS}]+|[^${WORD_CHARS}\p{White_Space}]+`);
    case "WhitespaceSplit":
      return matches(raw`\P{White_Space}+`);
    case "CharDelimiterSplit":
      return splitter(translate({ String: step.text("delimiter") }), "Removed");
    default:
      return matches(`[^]{1,${step.count("length", 5)}}`);
  }
}
