// llama.cpp has its pre-tokenizers built in, so a GGUF file holds only a name for the way that text is split.
import type { JsonObject } from "../../formats/transformers/tokenizer-json.js";
import { Settings } from "./settings.js";

const CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const LEAD = String.raw`[^\r\n\p{L}\p{N}]?`;
const UPPER = String.raw`[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]`;
const LOWER = String.raw`[\p{Ll}\p{Lm}\p{Lo}\p{M}]`;
const SPACES = String.raw`\s*[\r\n]+|\s+(?!\S)|\s+`;

const byLetters = (digits: string): string =>
  String.raw`${CONTRACTIONS}|${LEAD}\p{L}+|${digits}| ?[^\s\p{L}\p{N}]+[\r\n]*|${SPACES}`;
const byCase = (suffix: string, digits: string): string =>
  String.raw`${LEAD}${UPPER}*${LOWER}+${suffix}|${LEAD}${UPPER}+${LOWER}*${suffix}|${digits}| ?[^\s\p{L}\p{N}]+[\r\n/]*|${SPACES}`;

/** Each name's steps, in the words of `describeStep`. */
const KNOWN: Readonly<Record<string, readonly string[]>> = {
  "gpt-2": ["words"],
  smollm: ["each digit", "words"],
  "llama-bpe": [byLetters(String.raw`\p{N}{1,3}`), "bytes"],
  qwen2: [byLetters(String.raw`\p{N}`), "bytes"],
  "gpt-4o": [byCase(`${CONTRACTIONS}?`, String.raw`\p{N}{1,3}`), "bytes"],
  tekken: [byCase("", String.raw`\p{N}`), "bytes"],
};

export function preTokenizerName(steps: readonly JsonObject[]): string | undefined {
  const description = JSON.stringify(steps.map((step) => describeStep(new Settings("a pre-tokenizer", step))));
  return Object.keys(KNOWN).find((name) => JSON.stringify(KNOWN[name]) === description);
}

function describeStep(step: Settings): unknown {
  switch (step.get("type")) {
    case "ByteLevel":
      if (step.flag("add_prefix_space", true)) return undefined;
      return step.flag("use_regex", true) ? "words" : "bytes";
    case "Digits":
      return step.flag("individual_digits", false) ? "each digit" : undefined;
    case "Split": {
      // Both keep each match as a piece. The known patterns leave nothing between their matches.
      const keepsMatches = step.get("behavior") === (step.flag("invert", false) ? "Removed" : "Isolated");
      return keepsMatches ? step.section("pattern").get("Regex") : undefined;
    }
    default:
      return undefined;
  }
}
