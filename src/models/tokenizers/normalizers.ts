// The normalizers of tokenizer.json, as the Rust `tokenizers` library runs them. GGUF's tokenizers use some too.
// @huggingface/tokenizers translates their regular expressions for us, but only approximates the steps themselves: it
// uses JavaScript's white space, digits and final sigma, and takes NFKC for a charsmap.
import { isRecord, show } from "../../base/values.js";
import { toByteLevel } from "../../formats/transformers/byte-level.js";
import { Config } from "../../formats/transformers/config.js";
import { charsmapOf, type JsonObject, trimEnd, trimStart } from "../../formats/transformers/tokenizer-json.js";
import { GgmlError } from "../../index.js";
import {
  alignMatches,
  EACH_CHARACTER,
  mapping,
  prepending,
  type Rewrite,
  replacing,
  sequence,
  sliceAligned,
  trimming,
} from "./rewrites.js";

/** Translates a pattern of tokenizer.json: `{ Regex }` in Oniguruma's syntax, or `{ String }`. */
export type CompilePattern = (pattern: JsonObject) => RegExp;

const { raw } = String;

/** CJK ideographs. Rust's list has a gap at U+2B820, which the models were trained with. */
const IDEOGRAPH =
  /[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\u{20000}-\u{2a6df}\u{2a700}-\u{2b81f}\u{2b920}-\u{2ceaf}\u{2f800}-\u{2fa1f}]/gu;
const INVISIBLE = /[\p{Cc}\p{Cf}\p{Co}\ufffd](?<![\t\n\r])/gu;
const OTHER_SPACE = /[^ \P{White_Space}]/gu;
const NMT_REMOVED = new RegExp(raw`[\x01-\x08\x0b\x0e-\x1f\x7f\x8f\x9f]`, "g");
const NMT_SPACE = /[\t\n\f\r\u1680\u200b-\u200f\u2028\u2029\u2581\ufeff\ufffd]/g;
const ACCENT = /\p{Mn}/gu;
const MARK = /\p{M}/gu;

/** A character with all that can compose with it: marks, Hangul's vowels and finals, and one vowel of Kirat Rai. */
const COMPOSABLE = /.[\p{M}\u1161-\u1175\u11a8-\u11c2\u{16d67}]*/gsu;

const byCharacter = (map: (text: string) => string): Rewrite => mapping(EACH_CHARACTER, map, map);

/** Rust lower-cases one character at a time, so a sigma never takes its final form. */
export const lowerCase = (text: string): string => text.replaceAll("Σ", "σ").toLowerCase();

export const LOWER_CASE = byCharacter(lowerCase);
export const BYTE_LEVEL = byCharacter(toByteLevel);
export const STRIP_ACCENTS = sequence([normalForm("NFD"), replacing(ACCENT, "")]);
export const [STRIP_START, STRIP_END] = [trimming("start", trimStart), trimming("end", trimEnd)];

export function normalForm(form: string): Rewrite {
  const apply = (text: string): string => text.normalize(form);
  const decomposed = form.replace("C", "D");
  return {
    apply,
    align: sequence([byCharacter((char) => char.normalize(decomposed)), mapping(COMPOSABLE, apply)]).align,
  };
}

export function bertNormalizer(config: Config): Rewrite {
  const lowers = config.flag("lowercase", true);
  return sequence([
    config.flag("clean_text", true) && sequence([replacing(INVISIBLE, ""), replacing(OTHER_SPACE, " ")]),
    config.flag("handle_chinese_chars", true) && mapping(IDEOGRAPH, (char) => ` ${char} `),
    config.flag("strip_accents", lowers) && STRIP_ACCENTS,
    lowers && LOWER_CASE,
  ]);
}

export function patternOf(step: Config, compile: CompilePattern): RegExp {
  const pattern = step.get("pattern");
  if (!isRecord(pattern) || typeof (pattern.Regex ?? pattern.String) !== "string") {
    throw new GgmlError("FORMAT", `${step.label} has ${show(pattern)} for its pattern`);
  }
  const { source } = compile(pattern);
  // Case-insensitive matching in Oniguruma takes the long s for an s.
  return new RegExp(String(pattern.Regex).includes("(?i:") ? source.replaceAll("[sS]", "[sSſ]") : source, "gu");
}

const NORMALIZERS = [
  ...["NFC", "NFD", "NFKC", "NFKD", "BertNormalizer", "Precompiled", "Lowercase", "StripAccents"],
  ...["Strip", "Prepend", "Replace", "ByteLevel", "Nmt"],
];

export function normalizer(json: JsonObject, compile: CompilePattern): Rewrite {
  const step = new Config("a normalizer of the tokenizer", json);
  const type = step.choice("type", NORMALIZERS);
  switch (type) {
    case "BertNormalizer":
      return bertNormalizer(step);
    case "Precompiled":
      return charsmapNormalizer(charsmapOf(json));
    case "Lowercase":
      return LOWER_CASE;
    case "StripAccents":
      return replacing(MARK, "");
    case "Strip":
      return sequence([step.flag("strip_left", true) && STRIP_START, step.flag("strip_right", true) && STRIP_END]);
    case "Prepend":
      return prepending(step.text("prepend"));
    case "Replace":
      return replacing(patternOf(step, compile), step.text("content"));
    case "ByteLevel":
      return BYTE_LEVEL;
    case "Nmt":
      return sequence([replacing(NMT_REMOVED, ""), replacing(NMT_SPACE, " ")]);
    default:
      return normalForm(type);
  }
}

/** Grapheme clusters, without the rules that only make clusters of six bytes or more. Intl.Segmenter is quadratic. */
const EXTENDS = raw`\p{Grapheme_Extend}\p{Mc}\p{Emoji_Modifier}\u0e33\u0eb3`;
const PREPENDS = raw`\u0600-\u0605\u06dd\u070f\u0890\u0891\u08e2\u0d4e`;
const BREAKS = raw`(?![\u200c\u200d${PREPENDS}])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]`;
const CLUSTER = new RegExp(raw`\r\n|${BREAKS}|[${PREPENDS}]*(?!${BREAKS})[^](?:[${EXTENDS}]|\u200d)*`, "gu");

/**
 * SentencePiece's precompiled charsmap holds a byte count, a double-array trie of that size over UTF-8, and the
 * replacements that the trie's leaves point to. As in transformers, a grapheme cluster of under six bytes is looked up
 * whole, and a longer one character by character.
 */
export function charsmapNormalizer(charsmap: Uint8Array): Rewrite {
  if (charsmap.length === 0) return sequence([]);
  const view = new DataView(charsmap.buffer, charsmap.byteOffset, charsmap.length);
  const size = charsmap.length < 4 ? 0 : view.getUint32(0, true);
  if (size === 0 || 4 + size > charsmap.length) {
    throw new GgmlError("FORMAT", "the tokenizer's precompiled_charsmap is cut short; download the model again");
  }
  const replacements = charsmap.subarray(4 + size);
  const unitAt = (node: number): number => (4 * node + 4 <= size ? view.getUint32(4 + 4 * node, true) : 0);
  const offsetOf = (unit: number): number => (unit >>> 10) << (unit & 0x200 ? 8 : 0);
  const [utf8, decoder] = [new TextEncoder(), new TextDecoder("utf-8", { ignoreBOM: true })];

  /** The replacement for the shortest prefix of the bytes that is in the trie. */
  const lookUp = (bytes: Uint8Array): string | undefined => {
    let node = offsetOf(unitAt(0));
    for (const byte of bytes) {
      const unit = unitAt(node ^ byte);
      if (byte === 0 || (unit & 0x800000ff) !== byte) return undefined;
      node ^= byte ^ offsetOf(unit);
      if (unit & 0x100) {
        const start = unitAt(node) & 0x7fffffff;
        return decoder.decode(replacements.subarray(start, replacements.indexOf(0, start)));
      }
    }
    return undefined;
  };
  const chars = new Map<string, string>();
  const ofChar = (char: string): string => {
    if (!chars.has(char)) chars.set(char, lookUp(utf8.encode(char)) ?? char);
    return chars.get(char) as string;
  };
  const ofCluster = (cluster: string): string => {
    if (cluster.length === 1) return ofChar(cluster);
    return lookUpWhole(cluster) ?? Array.from(cluster, ofChar).join("");
  };
  const lookUpWhole = (cluster: string): string | undefined => {
    const bytes = utf8.encode(cluster);
    return bytes.length < 6 ? lookUp(bytes) : undefined;
  };
  const [whole, apart] = [mapping(CLUSTER, ofCluster), mapping(EACH_CHARACTER, ofChar)];
  return {
    apply: whole.apply,
    align: (text) =>
      alignMatches(text, CLUSTER, (cluster, start, end) =>
        (lookUpWhole(cluster) === undefined ? apart : whole).align(sliceAligned(text, start, end), false),
      ),
  };
}
