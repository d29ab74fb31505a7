// Pre-tokenizers split a text into words, which no token crosses. A GGUF file names its regular expressions in
// `tokenizer.ggml.pre`. A tokenizer.json lists steps, which run here as in the Rust `tokenizers` library, because
// @huggingface/tokenizers uses JavaScript's character classes and ignores a split's `behavior`.
import { show } from "../../base/values.js";
import { Config } from "../../formats/transformers/config.js";
import type { PieceTable } from "../../formats/transformers/pieces.js";
import { type JsonObject, prependScheme } from "../../formats/transformers/tokenizer-json.js";
import { GgmlError } from "../../index.js";
import { BYTE_LEVEL, type CompilePattern, patternOf } from "./normalizers.js";
import { prepending, type Rewrite, replacing } from "./rewrites.js";

export interface Split {
  /** Gives pieces of the part, in order, and none empty. */
  split(part: string): string[];
  /** The split changes no token, and only saves time, so its pieces do not count as words. */
  readonly isShortcut?: true;
}

export type PreTokenizerStep = Split | Rewrite;

const { raw } = String;

// JavaScript's \s is not Unicode's: it has U+FEFF and lacks U+0085. Node 20 has no (?i:...) either.
const SPACE = raw`\p{White_Space}`;
const SPACES = `${SPACE}+(?![^${SPACE}])|${SPACE}+`;
const LINES_OR_SPACES = raw`${SPACE}*[\r\n]+|${SPACES}`;
const CONTRACTION = "'(?:[sSſtTmMdD]|[rRvV][eE]|[lL][lL])";
const LEAD = raw`[^\r\n\p{L}\p{N}]?`;
const SYMBOLS = raw` ?[^${SPACE}\p{L}\p{N}]+`;
const DIGIT = raw`\p{N}`;
const DIGITS = raw`\p{N}+`;
const THREE_DIGITS = raw`\p{N}{1,3}`;
/** Groups of three digits, counted from the right. */
const THOUSANDS = raw`${THREE_DIGITS}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}`;
const UPPER = raw`[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]`;
const LOWER = raw`[\p{Ll}\p{Lm}\p{Lo}\p{M}]`;
const ASCII_SYMBOL = raw`[!-\/:-@\[-\x60\{-~]`;
const DEEPSEEK_SCRIPTS = raw`[\u0800-\u9fa5\uac00-\ud7ff]+`;
/** DeepSeek's letters are the cased ones in these ranges, and ʕ, which was cased until Unicode 17. */
const DEEPSEEK_ALPHABETS =
  raw`A-\u0556\u10a0-\u10c5\u13a0-\u13fd\u1c90-\u2cf3\ua640-\ua78e\uab70-\uff5a` +
  raw`\u{10400}-\u{104fb}\u{10c80}-\u{10cf2}\u{118a0}-\u{118df}\u{1e900}-\u{1e943}`;
const BLOOM_WORDS = ` ?[^(${SPACE}|.,!?…。，、।۔،)]+`;

const GPT2_WORDS = raw`'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?${DIGITS}|${SYMBOLS}|${SPACES}`;

const gpt4Words = (number: string): string =>
  raw`${CONTRACTION}|${LEAD}\p{L}+|${number}|${SYMBOLS}[\r\n]*|${LINES_OR_SPACES}`;

const casedWords = (number: string, ending: string): string =>
  raw`${LEAD}${UPPER}*${LOWER}+${ending}|${LEAD}${UPPER}+${LOWER}*${ending}|${number}|${SYMBOLS}[\r\n/]*|${LINES_OR_SPACES}`;

interface GgufPreTokenizer {
  readonly names: readonly string[];
  /** Each splits the parts that the previous one left. Text between matches is a part too. */
  readonly patterns: readonly string[];
  /** transformers' `ignore_merges`: a word that is a token is taken whole, even if no merges lead to it. */
  readonly ignoresMerges?: boolean;
  /** The default for a file without `add_bos_token`. */
  readonly addsBos?: boolean;
}

export const GGUF_PRE_TOKENIZERS: readonly GgufPreTokenizer[] = [
  { names: ["default"], patterns: [raw`[\p{P}$+<=>^~|]+`, GPT2_WORDS, DIGITS, "[0-9]{3}"] },
  {
    names: [
      "gpt-2",
      "phi-2",
      "mpt",
      "olmo",
      "jais",
      "gigachat",
      "a.x-4.0",
      "mellum",
      "trillion",
      "granite-docling",
      "exaone4",
      "roberta-bpe",
      "modern-bert",
    ],
    patterns: [GPT2_WORDS],
  },
  {
    names: ["llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2"],
    patterns: [gpt4Words(THREE_DIGITS)],
    ignoresMerges: true,
    addsBos: true,
  },
  { names: ["dbrx", "smaug-bpe", "glm4", "chatglm-bpe"], patterns: [gpt4Words(THREE_DIGITS)] },
  { names: ["qwen2", "deepseek-r1-qwen", "stablelm2", "megrez", "hunyuan", "grok-2"], patterns: [gpt4Words(DIGIT)] },
  {
    names: ["qwen35"],
    patterns: [
      raw`${CONTRACTION}|${LEAD}[\p{L}\p{M}]+|${DIGIT}| ?[^${SPACE}\p{L}\p{M}\p{N}]+[\r\n]*|${LINES_OR_SPACES}`,
    ],
  },
  {
    names: ["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"],
    patterns: [DIGIT, GPT2_WORDS],
  },
  { names: ["falcon"], patterns: [raw`[\p{P}$+<=>^~|\x60]+`, GPT2_WORDS, "[0-9]{3}"] },
  {
    names: ["deepseek-llm"],
    patterns: [
      raw`[\r\n]`,
      raw`${SPACE}?(?:(?=[${DEEPSEEK_ALPHABETS}])\p{LC}|ʕ)+`,
      raw`${SPACE}?[!-\/:-~！-／：-～‘-‟\u3000-。]+`,
      `(?<!${SPACE})${SPACE}+$`,
      DEEPSEEK_SCRIPTS,
      DIGITS,
    ],
  },
  {
    names: ["deepseek-coder"],
    patterns: [raw`[\r\n]`, raw`${SPACE}?\p{L}+`, raw`${SPACE}?\p{P}+`, DEEPSEEK_SCRIPTS, DIGIT],
  },
  {
    names: ["deepseek-v3", "hunyuan-dense", "joyai-llm"],
    patterns: [
      THREE_DIGITS,
      raw`[\u4e00-\u9fa5\u3040-\u30ff]+`,
      raw`${ASCII_SYMBOL}[A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|${LINES_OR_SPACES}`,
    ],
  },
  { names: ["tekken", "pixtral"], patterns: [casedWords(DIGIT, "")], ignoresMerges: true, addsBos: true },
  { names: ["tekken-num3"], patterns: [casedWords(THOUSANDS, "")], ignoresMerges: true, addsBos: true },
  { names: ["gpt-4o", "llama4", "kanana2", "minimax-m2"], patterns: [casedWords(THREE_DIGITS, `(?:${CONTRACTION})?`)] },
  { names: ["bloom", "poro-chat", "gpt3-finnish"], patterns: [BLOOM_WORDS] },
  { names: ["viking"], patterns: [BLOOM_WORDS, DIGIT] },
];

export function ggufPreTokenizer(name: string): GgufPreTokenizer {
  const found = GGUF_PRE_TOKENIZERS.find(({ names }) => names.includes(name));
  if (found) return found;
  const known = GGUF_PRE_TOKENIZERS.flatMap(({ names }) => names).sort();
  const problem = `the pre-tokenizer ${show(name)}, in tokenizer.ggml.pre, is not supported`;
  throw new GgmlError("UNSUPPORTED", `${problem}; the known ones are ${known.join(", ")}`);
}

export function regexSplitter({ patterns }: GgufPreTokenizer): (text: string) => string[] {
  // `split` keeps what a group captures.
  const cuts = patterns.map((pattern) => new RegExp(`(${pattern})`, "u"));
  return (text: string): string[] =>
    cuts.reduce((parts, cut) => parts.flatMap((part) => part.split(cut).filter(Boolean)), [text]);
}

const PUNCTUATION = raw`\p{P}$+<=>^\x60|~`;
const BERT_WORDS = raw`[${PUNCTUATION}]|[^${PUNCTUATION}\p{White_Space}]+`;
export const WORD_CHARS = raw`\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}`;

export const BERT_SPLIT = matches(BERT_WORDS);
export const WHITESPACE_SPLIT = matches(raw`\P{White_Space}+`);

function matches(source: string): Split {
  const pattern = new RegExp(source, "gu");
  return { split: (part) => part.match(pattern) ?? [] };
}

/** SentencePiece's metaspace, which stands for a space or for the start of a word. */
export const METASPACE = "▁";

/** Splits before each run of metaspaces, except where a piece could cross, as Gemma's `>▁</` does. */
export function metaspaceSplitter(pieces: PieceTable): (text: string) => string[] {
  const crossed = Array.from(pieces.unitsBefore(METASPACE), (unit) => `\\u${unit.toString(16).padStart(4, "0")}`);
  const wordStart = new RegExp(`(?<=[^${METASPACE}${crossed.join("")}])(?=${METASPACE})`);
  return (text) => text.split(wordStart);
}

const BEHAVIORS = ["Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"] as const;

/** Splits at delimiters: the matches, or with `inverts` the text between them. */
function splitter(pattern: RegExp, behavior: (typeof BEHAVIORS)[number], inverts = false): Split {
  const split = (text: string): string[] => {
    const parts: string[] = [];
    let wasDelimiter: boolean | undefined;
    const add = (part: string, isDelimiter: boolean): void => {
      const joins =
        wasDelimiter !== undefined &&
        ((behavior === "Contiguous" && isDelimiter === wasDelimiter) ||
          (behavior === "MergedWithPrevious" && isDelimiter && !wasDelimiter) ||
          (behavior === "MergedWithNext" && !isDelimiter && wasDelimiter));
      if (joins) parts[parts.length - 1] += part;
      else if (behavior !== "Removed" || !isDelimiter) parts.push(part);
      wasDelimiter = isDelimiter;
    };
    let end = 0;
    for (const { 0: match, index } of text.matchAll(pattern)) {
      if (index > end) add(text.slice(end, index), inverts);
      add(match, !inverts);
      end = index + match.length;
    }
    if (end < text.length) add(text.slice(end), inverts);
    return parts.filter(Boolean);
  };
  return { split };
}

/** Replaces spaces with `mark`, and prepends one as the prepend scheme says, unless there is one already. */
export function metaspace(mark: string, scheme: string): Rewrite[] {
  const isWanted = (part: string, startsText: boolean): boolean =>
    (scheme === "always" || (scheme === "first" && startsText)) && !part.startsWith(mark);
  return [replacing(/ /g, mark), prepending(mark, isWanted)];
}

const PRE_TOKENIZERS = [
  ...["ByteLevel", "Metaspace", "Split", "Digits", "Punctuation", "BertPreTokenizer", "Whitespace"],
  ...["WhitespaceSplit", "CharDelimiterSplit", "FixedLength"],
];

export function preTokenizer(json: JsonObject, compile: CompilePattern): PreTokenizerStep[] {
  const step = new Config("a pre-tokenizer of the tokenizer", json);
  switch (step.choice("type", PRE_TOKENIZERS)) {
    case "ByteLevel":
      return [
        ...(step.flag("add_prefix_space", true) ? [prepending(" ", (part) => part[0] !== " ")] : []),
        ...(step.flag("use_regex", true) ? [matches(GPT2_WORDS)] : []),
        BYTE_LEVEL,
      ];
    case "Metaspace": {
      const mark = step.text("replacement", METASPACE);
      const cut = step.flag("split", true) ? [splitter(compile({ String: mark }), "MergedWithNext")] : [];
      return [...metaspace(mark, prependScheme(json)), ...cut];
    }
    case "Split":
      return [splitter(patternOf(step, compile), step.choice("behavior", BEHAVIORS), step.flag("invert", false))];
    case "Digits":
      return [splitter(/\p{N}/gu, step.flag("individual_digits", false) ? "Isolated" : "Contiguous")];
    case "Punctuation":
      return [splitter(new RegExp(`[${PUNCTUATION}]`, "gu"), step.choice("behavior", BEHAVIORS, "Isolated"))];
    case "BertPreTokenizer":
      return [BERT_SPLIT];
    case "Whitespace":
      return [matches(raw`[${WORD_CHARS}]+|[^${WORD_CHARS}\p{White_Space}]+`)];
    case "WhitespaceSplit":
      return [WHITESPACE_SPLIT];
    case "CharDelimiterSplit":
      return [splitter(compile({ String: step.text("delimiter") }), "Removed")];
    default:
      return [matches(`[^]{1,${step.count("length", 5)}}`)];
  }
}
