// Reads Mistral's tekken.json, which ranks byte strings as tiktoken does, into the equivalent tokenizer.json.
import { GgmlError } from "../../base/errors.js";
import { yieldIfDue } from "../../base/host/event-loop.js";
import { isRecord } from "../../base/values.js";
import { bytesToByteLevel } from "./byte-level.js";
import { Config } from "./config.js";
import { batchesOf, type JsonObject } from "./tokenizer-json.js";

const LABEL = "tekken.json";

/** The first special tokens of a file that is too old to list them. */
const FIRST_SPECIAL_TOKENS = [
  ...["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"],
  ...["[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"],
  ...["[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"],
];

const invalid = (reason: string): GgmlError => new GgmlError("FORMAT", `${LABEL} cannot be used: ${reason}`);

/** The special tokens take the first ids, and the ranked ones follow, as many as the model has room for. */
export async function fromTekken(json: unknown): Promise<JsonObject> {
  const file = new Config(LABEL, json);
  const config = file.section("config");
  const pattern = config.text("pattern");
  const specials = specialTokens(file, config);
  const size = config.count("default_vocab_size", Number.MAX_SAFE_INTEGER);
  const ids = new Map<string, number>();
  for (const batch of batchesOf(file.get("vocab"), true)) {
    if (!Array.isArray(batch)) throw invalid('"vocab" must be a list');
    for (const entry of batch) {
      const id = specials.length + ids.size;
      if (id < size) ids.set(pieceOf(entry, ids.size), id);
    }
    await yieldIfDue();
  }
  // Any two tokens merge if they spell a third, and its rank decides when.
  const merges: string[] = [];
  for (const [piece, id] of ids) {
    for (let at = 1; at < piece.length; at++) {
      const [left, right] = [piece.slice(0, at), piece.slice(at)];
      if (ids.has(left) && ids.has(right)) merges.push([left, right].join(" "));
    }
    if (id % 1024 === 0) await yieldIfDue();
  }
  const vocab = Object.fromEntries([...specials.map((text, id) => [text, id]), ...ids]);
  const split = { type: "Split", pattern: { Regex: pattern }, behavior: "Isolated" };
  return {
    model: { type: "BPE", vocab, merges, ignore_merges: true },
    added_tokens: specials.map((content, id) => ({ id, content, special: true })),
    pre_tokenizer: {
      type: "Sequence",
      pretokenizers: [split, { type: "ByteLevel", add_prefix_space: false, use_regex: false }],
    },
    decoder: { type: "ByteLevel" },
  };
}

function specialTokens(file: Config, config: Config): string[] {
  const listed = file.get("special_tokens") ?? FIRST_SPECIAL_TOKENS.map((token_str, rank) => ({ token_str, rank }));
  if (!Array.isArray(listed)) throw invalid('"special_tokens" must be a list');
  const entries = listed.map((entry) => new Config(`a special token in ${LABEL}`, entry));
  const texts = new Map(entries.map((entry) => [entry.get("rank"), entry.text("token_str")]));
  const length = config.count("default_num_special_tokens", texts.size);
  if (length > 2 ** 16) throw invalid(`it asks for ${length} special tokens`);
  return Array.from({ length }, (_, rank) => texts.get(rank) ?? `<SPECIAL_${rank}>`);
}

function pieceOf(entry: unknown, rank: number): string {
  const isValid = isRecord(entry) && entry.rank === rank && typeof entry.token_bytes === "string";
  try {
    if (isValid)
      return bytesToByteLevel(Uint8Array.from(atob(entry.token_bytes as string), (char) => char.charCodeAt(0)));
  } catch {
    // Bad base64 gets the same error.
  }
  throw invalid(`token ${rank} must have that rank, and its own bytes in base64`);
}
