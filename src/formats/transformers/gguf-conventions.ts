// What GGUF has no key for, and a reader must infer from the rest of a vocabulary. The converter checks a tokenizer
// against the same rules.
import { bertPair, repeatedPair, robertaPair, type TokenizerDefinition } from "./tokenizer-json.js";

/**
 * The template for pairs, the trimming of offsets, and the mask token that strips the space before it. An encoder's
 * special tokens give these away: BERT's and ModernBERT's are [CLS] and [SEP], and RoBERTa's, XLM-R's and MPNet's are
 * <s> and </s>.
 * @param model As in `tokenizer.ggml.model`.
 */
export function impliedLayout(
  model: string,
  opening: readonly number[],
  closing: readonly number[],
  pieceOf: (token: number) => string | undefined,
): Pick<TokenizerDefinition, "pair" | "trimming"> & { readonly lstrips?: string } {
  const isEncoder = opening.length > 0 && closing.length > 0 && model !== "llama";
  if (!isEncoder) return { pair: repeatedPair(opening, closing), trimming: "none" };
  const isRoberta = pieceOf(closing[0])?.endsWith("</s>");
  const pair = isRoberta ? robertaPair(opening, closing) : bertPair(opening, closing, model === "bert" ? 1 : 0);
  if (model !== "gpt2") return { pair, trimming: "none" };
  return isRoberta ? { pair, trimming: "spaces", lstrips: "<mask>" } : { pair, trimming: "none", lstrips: "[MASK]" };
}
