// What a model's files say about laying out a chat. Templates are checked when used, so a broken one stops only chats.

import { isRecord } from "../../../base/values.js";
import { readTemplateFiles } from "../../../formats/transformers/chat-templates.js";
import type { GgufValue, ModelFolder } from "../../../gguf.js";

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
