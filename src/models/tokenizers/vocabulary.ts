// What a model's files say about laying out a chat. Templates are checked when used, so a broken one stops only chats.

import { isRecord } from "../../base/values.js";
import { readTemplateFiles } from "../../formats/transformers/tokenizer.js";
import type { GgufValue, ModelFolder } from "../../gguf.js";

export interface ChatFormat {
  /** The tokens that only a template may write, by their spelling. */
  readonly controls: ReadonlyMap<string, number>;
  /** By name. Most models have only "default". */
  readonly templates: ReadonlyMap<string, unknown>;
  /** Variables such as `bos_token`, with the spellings of those that the model has. */
  readonly namedTokens: readonly (readonly [string, string | undefined])[];
}

/** The tokens that a template knows by name, with GGUF's word for each. The misspelling is GGUF's. */
export const NAMED_TOKENS = {
  bos_token: "bos",
  eos_token: "eos",
  unk_token: "unknown",
  sep_token: "seperator",
  pad_token: "padding",
  cls_token: "cls",
  mask_token: "mask",
};

/** Some models, such as DeepSeek's, do not flag the tokens that start a turn as special. */
export function looksLikeControl(spelling: string): boolean {
  return /^<[|｜].*[|｜]>$/.test(spelling);
}

export function ggufTemplates(metadata: ReadonlyMap<string, GgufValue>): Map<string, unknown> {
  const templates = new Map<string, unknown>();
  for (const [key, value] of metadata) {
    const match = /^tokenizer\.chat_template(?:\.(.+))?$/.exec(key);
    if (match) templates.set(match[1] ?? "default", value);
  }
  return templates;
}

export async function folderTemplates(folder: ModelFolder, config: unknown): Promise<Map<string, unknown>> {
  const saved = await readTemplateFiles(async (name) => ((await folder.has(name)) ? folder.text(name) : undefined));
  if (saved) return saved;
  const listed = isRecord(config) ? config.chat_template : undefined;
  if (listed === undefined || listed === null) return new Map();
  if (!Array.isArray(listed) || !listed.every(isRecord)) return new Map([["default", listed]]);
  return new Map(listed.map(({ name, template }) => [String(name), template]));
}

/**
 * Cuts a text at the given tokens, the leftmost first and then the longest, into ids and the text between them.
 * A match that `accepts` turns down stays text.
 */
export function literalSplitter(
  tokens: ReadonlyMap<string, number>,
  accepts?: (token: number, text: string, start: number, end: number) => boolean,
): (text: string) => (string | number)[] {
  if (tokens.size === 0) return (text) => (text ? [text] : []);
  const lengthSets = new Map<string, Set<number>>();
  for (const spelling of tokens.keys()) {
    lengthSets.set(spelling[0], (lengthSets.get(spelling[0]) ?? new Set<number>()).add(spelling.length));
  }
  const lengthsByInitial = new Map([...lengthSets].map(([initial, set]) => [initial, [...set].sort((a, b) => b - a)]));

  return (text: string): (string | number)[] => {
    const parts: (string | number)[] = [];
    let start = 0;
    for (let at = 0; at < text.length; at = Math.max(at + 1, start)) {
      for (const length of lengthsByInitial.get(text[at]) ?? []) {
        const token = tokens.get(text.slice(at, at + length));
        if (token === undefined || at + length > text.length) continue;
        if (accepts && !accepts(token, text, at, at + length)) {
          at += length - 1;
          break;
        }
        if (at > start) parts.push(text.slice(start, at));
        parts.push(token);
        start = at + length;
        break;
      }
    }
    if (start < text.length) parts.push(text.slice(start));
    return parts;
  };
}

/** Tokens that spell out their own opening do not get a second. */
export function withOpening(opening: readonly number[], tokens: number[]): number[] {
  return opening.every((token, i) => tokens[i] === token) ? tokens : [...opening, ...tokens];
}
