import type { Keys } from "./architecture.js";

/** The numbers are SentencePiece's, which GGUF adopted. */
export const TOKEN_TYPES = { normal: 1, unknown: 2, control: 3, userDefined: 4, unused: 5, byte: 6 } as const;

export interface Token {
  readonly id: number;
  readonly text: string;
  readonly type: number;
  readonly score?: number;
}

/** A tokenizer's own tokens, before any were added to it. */
export interface BaseVocabulary {
  /** llama.cpp's names for byte-level BPE, SentencePiece and WordPiece. */
  readonly model: "gpt2" | "llama" | "bert";
  readonly tokens: readonly Token[];
  /** Further keys, without "tokenizer.ggml." in front. */
  readonly keys: Keys;
}
