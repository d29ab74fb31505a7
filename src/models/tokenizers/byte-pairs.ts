// Byte-level BPE, which GGUF calls "gpt2".
import { show } from "../../base/values.js";
import { GgmlError } from "../../index.js";
import { byteLevelBytes, byteLevelSpelling } from "./byte-level.js";
import { mergeByRank } from "./merging.js";
import { damaged, type Scheme, type TokenTable } from "./token-table.js";
import { wordRules, wordSplitter } from "./word-patterns.js";

export function bytePairs(table: TokenTable): Scheme {
  const rules = wordRules(table.text("pre") || "default");
  if ((table.prependScheme() ?? "never") !== "never") {
    throw new GgmlError("UNSUPPORTED", "tokenizer.ggml.metaspace.prepend_scheme is not supported for byte-level BPE");
  }
  const takesWholeWords = table.flag("ignore_merges", rules.takesWholeWords ?? false);
  const ranks = readRanks(table);
  const rankOf = (left: string, right: string): number | undefined => ranks.get(`${left} ${right}`);

  const encodeWord = (word: string): number[] => {
    const spelling = byteLevelSpelling(word);
    if (takesWholeWords && table.ids.has(spelling)) return [table.ids.get(spelling) as number];
    // Some vocabularies lack a few bytes. The models were trained with those bytes left out.
    const symbols = [...spelling].filter((symbol) => table.ids.has(symbol));
    return mergeByRank(symbols, rankOf).map((piece) => table.ids.get(piece) as number);
  };

  return {
    opening: table.added("bos", "<|endoftext|>", rules.addsStart ?? false),
    closing: table.added("eos", "<|endoftext|>", false),
    isBpe: true,
    words: wordSplitter(rules),
    encodeWord,
    bytes: byteLevelBytes,
  };
}

function readRanks(table: TokenTable): Map<string, number> {
  const ranks = new Map<string, number>();
  const merges = table.strings("merges");
  // Backwards, so that a repeated merge keeps its first rank.
  for (let rank = merges.length - 1; rank >= 0; rank--) {
    const merge = merges[rank];
    const gap = merge.indexOf(" ", 1);
    if (gap < 0 || !table.ids.has(merge.slice(0, gap) + merge.slice(gap + 1))) {
      throw damaged(`merges[${rank}]`, `is ${show(merge)}, which is not two parts of a token with a space between`);
    }
    ranks.set(merge, rank);
  }
  return ranks;
}
