// What GGUF has no key for, and a reader must infer from the rest of a vocabulary. The converter checks a tokenizer
// against the same rules.
import { bertPair, repeatedPair, robertaPair, type TokenizerDefinition } from "./tokenizer-json.js";

/**
 * The template for pairs and the trimming of offsets, which an encoder's special tokens give away: BERT's and
 * ModernBERT's are [CLS] and [SEP], and RoBERTa's, XLM-R's and MPNet's are <s> and </s>.
 * @param model As in `tokenizer.ggml.model`.
 */
export function impliedLayout(
  model: string,
  opening: readonly number[],
  closing: readonly number[],
  pieceOf: (token: number) => string | undefined,
): Pick<TokenizerDefinition, "pair" | "trimming"> {
  const isEncoder = opening.length > 0 && closing.length > 0 && model !== "llama";
  if (!isEncoder) return { pair: repeatedPair(opening, closing), trimming: "none" };
  if (pieceOf(closing[0])?.endsWith("</s>")) {
    return { pair: robertaPair(opening, closing), trimming: model === "gpt2" ? "spaces" : "none" };
  }
  return { pair: bertPair(opening, closing, model === "bert" ? 1 : 0), trimming: "none" };
}
