// How each byte-level vocabulary cuts text into words before it merges, by the name in `tokenizer.ggml.pre`.

import { show } from "../../base/values.js";
import { GgmlError } from "../../index.js";

const { raw } = String;

// JavaScript's \s is not Unicode's: it has U+FEFF and lacks U+0085. Node 20 has no (?i:...) either.
const SPACE = raw`\p{White_Space}`;
const SPACES = `${SPACE}+(?![^${SPACE}])|${SPACE}+`;
const LINES_OR_SPACES = raw`${SPACE}*[\r\n]+|${SPACES}`;
const CONTRACTION = "'(?:[sSſtTmMdD]|[rRvV][eE]|[lL][lL])";
const LEAD = raw`[^\r\n\p{L}\p{N}]?`;
const SIGNS = raw` ?[^${SPACE}\p{L}\p{N}]+`;
const DIGIT = raw`\p{N}`;
const DIGITS = raw`\p{N}+`;
const THREE_DIGITS = raw`\p{N}{1,3}`;
const UPPER = raw`[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]`;
const LOWER = raw`[\p{Ll}\p{Lm}\p{Lo}\p{M}]`;
const ASCII_SIGN = raw`[!-\/:-@\[-\x60\{-~]`;
const DEEPSEEK_SCRIPTS = raw`[\u0800-\u9fa5\uac00-\ud7ff]+`;
/** DeepSeek's letters are the cased ones in these ranges, and ʕ, which was cased until Unicode 17. */
const DEEPSEEK_ALPHABETS =
  raw`A-\u0556\u10a0-\u10c5\u13a0-\u13fd\u1c90-\u2cf3\ua640-\ua78e\uab70-\uff5a` +
  raw`\u{10400}-\u{104fb}\u{10c80}-\u{10cf2}\u{118a0}-\u{118df}\u{1e900}-\u{1e943}`;
const BLOOM_WORDS = ` ?[^(${SPACE}|.,!?…。，、।۔،)]+`;

export const GPT2_WORDS = raw`'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?${DIGITS}|${SIGNS}|${SPACES}`;

const gpt4Words = (number: string): string =>
  raw`${CONTRACTION}|${LEAD}\p{L}+|${number}|${SIGNS}[\r\n]*|${LINES_OR_SPACES}`;

const casedWords = (number: string, ending: string): string =>
  raw`${LEAD}${UPPER}*${LOWER}+${ending}|${LEAD}${UPPER}+${LOWER}*${ending}|${number}|${SIGNS}[\r\n/]*|${LINES_OR_SPACES}`;

export interface WordRules {
  readonly names: readonly string[];
  /** Each cuts the pieces that the one before it left. Text between matches is a piece too. */
  readonly patterns: readonly string[];
  /** A word that is a token is taken whole, even if no merges lead to it. */
  readonly takesWholeWords?: boolean;
  /** For a file without `add_bos_token`. */
  readonly addsStart?: boolean;
}

export const WORD_RULES: readonly WordRules[] = [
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
    ],
    patterns: [GPT2_WORDS],
  },
  {
    names: ["llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2"],
    patterns: [gpt4Words(THREE_DIGITS)],
    takesWholeWords: true,
    addsStart: true,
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
      raw`${ASCII_SIGN}[A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|${LINES_OR_SPACES}`,
    ],
  },
  { names: ["tekken"], patterns: [casedWords(DIGIT, "")], takesWholeWords: true, addsStart: true },
  { names: ["gpt-4o", "llama4", "kanana2", "minimax-m2"], patterns: [casedWords(THREE_DIGITS, `(?:${CONTRACTION})?`)] },
  { names: ["bloom", "poro-chat", "gpt3-finnish"], patterns: [BLOOM_WORDS] },
  { names: ["viking"], patterns: [BLOOM_WORDS, DIGIT] },
];

export function wordRules(name: string): WordRules {
  const rules = WORD_RULES.find(({ names }) => names.includes(name));
  if (rules) return rules;
  const known = WORD_RULES.flatMap(({ names }) => names).sort();
  const fault = `the pre-tokenizer ${show(name)}, in tokenizer.ggml.pre, is not supported`;
  throw new GgmlError("UNSUPPORTED", `${fault}; the known ones are ${known.join(", ")}`);
}

export function wordSplitter({ patterns }: WordRules): (text: string) => string[] {
  // `split` keeps what a group captures.
  const cuts = patterns.map((pattern) => new RegExp(`(${pattern})`, "u"));
  return (text: string): string[] =>
    cuts.reduce((pieces, cut) => pieces.flatMap((piece) => piece.split(cut).filter(Boolean)), [text]);
}
