// Tokenizers from a GGUF file's metadata.
//
// Ignored, since they change no id of a single text: add_sep_token and token_type_count, which are for pairs,
// clean_spaces, and the tokens that lay out a fill-in-the-middle prompt. As in llama.cpp, add_space_prefix counts only
// for SentencePiece, and remove_extra_whitespaces and precompiled_charsmap only for its unigram model.

import { show } from "../../base/values.js";
import { speltEnds, TURN_ENDS } from "../../formats/transformers/end-tokens.js";
import { parseDefinition, trimStart } from "../../formats/transformers/tokenizer.js";
import type { GgufValue } from "../../gguf.js";
import { GgmlError } from "../../index.js";
import { bytePairs } from "./byte-pairs.js";
import { ggufTemplates, looksLikeControl, NAMED_TOKENS } from "./chat/format.js";
import { inTurn, lowerCase, stripAccents } from "./corrections.js";
import { codecOf, type TextCodec } from "./huggingface.js";
import { literalSplitter } from "./literals.js";
import { sentencePiece, unigram } from "./sentence-piece.js";
import { type Scheme, type TokenKind, TokenTable } from "./token-table.js";
import { Tokenizer, wordAppender } from "./tokenizer.js";
import { wordPiece } from "./word-piece.js";

type Metadata = ReadonlyMap<string, GgufValue>;

const SCHEMES = new Map<GgufValue, (table: TokenTable) => Scheme>([
  ["llama", sentencePiece],
  ["gpt2", bytePairs],
  ["bert", wordPiece],
  ["t5", unigram],
]);

const USUAL_SPELLINGS: Readonly<Record<string, string>> = { bos: "<s>", eos: "</s>", unknown: "<unk>" };
const DEFINITION = "tokenizer.huggingface.json";

/** A file holds a whole tokenizer.json where GGUF's own keys cannot describe its tokenizer. */
export async function readGgufTokenizer(
  metadata: Metadata,
  warn: (message: string) => void = (message): void => console.warn(`ggml-ts: warning: ${message}`),
): Promise<Tokenizer> {
  const definition = metadata.get(DEFINITION);
  if (definition !== undefined) {
    return tokenizerFromGguf(metadata, await codecOf(parseDefinition(DEFINITION, parseJson(definition))));
  }
  const tokenizer = tokenizerFromGguf(metadata);
  if (metadata.get("tokenizer.ggml.model") === "gpt2" && !metadata.get("tokenizer.ggml.pre")) {
    const fault = 'the GGUF file has no tokenizer.ggml.pre, so text is cut into words by the rules "default"';
    const fix = "convert the model again, or set the key with ggml-ts edit";
    warn(`${fault}, which may not be the model's and would then degrade its output; ${fix}`);
  }
  return tokenizer;
}

function parseJson(text: GgufValue): unknown {
  try {
    return JSON.parse(String(text));
  } catch (cause) {
    throw new GgmlError("FORMAT", `${DEFINITION} in the GGUF file is not JSON; convert the model again`, { cause });
  }
}

export function tokenizerFromGguf(metadata: Metadata, given?: TextCodec): Tokenizer {
  const build = schemeOf(metadata.get("tokenizer.ggml.model"));
  const table = new TokenTable(metadata);
  const declared = (role: string): number | undefined => table.declared(role)[0];
  const spelt = speltEnds((spelling) => table.ids.get(spelling), declared);
  const { controls, ...codec } =
    given ?? schemeCodec(table, build(table), new Set(spelt), metadata.get("general.name"));
  return new Tokenizer({
    ...codec,
    endTokens: [...["eos", "eot", "eom"].flatMap((role) => table.declared(role)), ...spelt],
    chat: {
      controls,
      templates: ggufTemplates(metadata),
      namedTokens: Object.entries(NAMED_TOKENS).map(([variable, key]) => {
        const token = metadata.get(`tokenizer.ggml.${key}_token_id`) ?? table.ids.get(USUAL_SPELLINGS[key]);
        return [variable, table.spellings[Number(token)]];
      }),
    },
  });
}

function schemeCodec(table: TokenTable, scheme: Scheme, ends: Set<number>, name: GgufValue | undefined): TextCodec {
  // An ordinary token that only looks like an end, as </s> does in Qwen's vocabulary, stays ordinary in a text.
  const kindOf = (token: number): TokenKind => {
    const kind = table.kind(token);
    return TURN_ENDS.has(table.spellings[token]) || (kind === "user-defined" && ends.has(token)) ? "control" : kind;
  };
  const [userDefined, special] = [new Map<string, number>(), new Map<string, number>()];
  table.spellings.forEach((spelling, token) => {
    const kind = kindOf(token);
    if (kind === "user-defined") userDefined.set(spelling, token);
    if (kind === "user-defined" || kind === "control" || kind === "unknown") special.set(spelling, token);
  });
  const [splitPlain, splitSpecial] = [userDefined, special].map((tokens) => literalSplitter(tokens));
  const swallowsSpace = spaceSwallowers(name, special);
  const normalize = inTurn([
    table.flag("normalizer.nfc", false) && ((text): string => text.normalize("NFC")),
    scheme.normalize ?? false,
    table.flag("normalizer.strip_accents", false) && stripAccents,
    table.flag("normalizer.lowercase", false) && lowerCase,
  ]);

  return {
    opening: scheme.opening,
    closing: scheme.closing,
    controls: new Map([...special].filter(([spelling]) => !userDefined.has(spelling) || looksLikeControl(spelling))),
    longestToken: scheme.isBpe ? table.spellings.reduce((most, { length }) => Math.max(most, length), 0) : undefined,
    encode(text: string, parseSpecial: boolean): number[] {
      const tokens: number[] = [];
      const append = wordAppender(tokens, scheme.encodeWord);
      for (const part of (parseSpecial ? splitSpecial : splitPlain)(text)) {
        if (typeof part === "number") tokens.push(part);
        else {
          const rest = normalize(swallowsSpace.has(tokens[tokens.length - 1]) ? trimStart(part) : part);
          if (rest) for (const word of scheme.words(rest, tokens.length === 0)) append(word);
        }
      }
      return tokens;
    },
    bytes(token: number, startsText: boolean): Uint8Array {
      const kind = token < table.spellings.length ? kindOf(token) : "unused";
      if (kind === "user-defined") return new TextEncoder().encode(table.spellings[token]);
      return kind === "normal" || kind === "byte" ? scheme.bytes(table.spellings[token], startsText) : new Uint8Array();
    },
  };
}

function schemeOf(model: GgufValue | undefined): (table: TokenTable) => Scheme {
  if (typeof model !== "string") {
    throw new GgmlError("FORMAT", "the file has no vocabulary: tokenizer.ggml.model is missing, or is not a string");
  }
  const scheme = SCHEMES.get(model);
  if (scheme) return scheme;
  const known = "llama (SentencePiece), gpt2 (byte-level BPE), bert (WordPiece) and t5 (unigram)";
  throw new GgmlError("UNSUPPORTED", `tokenizer.ggml.model is ${show(model)}; the supported tokenizers are ${known}`);
}

/** Phi-3's chat tokens take the white space after them. GGUF has no key for that, so the model's name decides. */
function spaceSwallowers(modelName: GgufValue | undefined, special: ReadonlyMap<string, number>): Set<number> {
  if (typeof modelName !== "string" || !/phi-?3/i.test(modelName)) return new Set();
  const others = ["<unk>", "<s>", "<|endoftext|>"];
  return new Set([...special].filter(([spelling]) => !others.includes(spelling)).map(([, token]) => token));
}
