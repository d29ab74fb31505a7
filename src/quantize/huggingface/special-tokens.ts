// What surrounds a text: the special tokens, which of them are added to it, and the chat template.

import { readText } from "../../formats/io/text.js";
import { isExtent } from "../../formats/tensors/lazy-tensor.js";
import { endOfGenerationIds } from "../../formats/transformers/generation.js";
import type { FolderTokenizer } from "../../formats/transformers/tokenizer.js";
import { readTemplateFiles } from "../../formats/transformers/tokenizer.js";
import type { Keys } from "./architecture.js";
import type { ModelFiles, Settings } from "./model-files.js";

/** transformers' names, and llama.cpp's with its spelling. */
const ROLES = { bos: "bos", eos: "eos", unk: "unknown", sep: "seperator", pad: "padding", mask: "mask" };

/**
 * The token of each role, and whether a text gets it. The tokenizer names them, or failing that the model's configs.
 * @param isWordPiece llama.cpp then puts its bos and its separator round every text.
 */
export function specialKeys(
  { named, added, ids, opening, closing }: FolderTokenizer,
  configs: readonly Settings[],
  size: number,
  isWordPiece: boolean,
): { keys: Keys; lost: (string | false)[] } {
  const isId = (id: unknown): id is number => isExtent(id) && id < size;
  const idOf = (text: string | undefined): number | undefined =>
    added.find(({ content }) => content === text)?.id ?? ids.get(text as string);
  const candidates = (role: string): number[] =>
    [idOf(named.get(`${role}_token`)), ...configs.map((config) => config.get(`${role}_token_id`))].flat().filter(isId);
  const roles = new Map(Object.keys(ROLES).map((role) => [role, candidates(role).at(0)]));
  // GGUF adds the very token that has the role.
  if (opening.length > 0) roles.set("bos", opening[0]);
  if (closing.length > 0) roles.set(isWordPiece ? "sep" : "eos", closing.at(-1));

  // GGUF has two more places for the end tokens that llama.cpp would not know by their spelling.
  const known = [roles.get("eos"), ...endOfGenerationIds(idOf)];
  const ends = [...new Set(candidates("eos"))].filter((id) => !known.includes(id));
  const frames = (count: number): boolean => (isWordPiece ? count === 1 : count <= 1);
  const keys = {
    ...Object.fromEntries(Object.entries(ROLES).map(([role, key]) => [`${key}_token_id`, roles.get(role)])),
    eot_token_id: ends[0],
    eom_token_id: ends[1],
    eos_token_ids: ends.length > 2 ? Int32Array.from(ends) : undefined,
    add_bos_token: opening.length > 0,
    add_eos_token: closing.length > 0 && !isWordPiece,
    add_sep_token: isWordPiece || undefined,
  };
  return {
    keys: Object.fromEntries(Object.entries(keys).filter(([, value]) => value !== undefined)),
    lost: [
      !(frames(opening.length) && frames(closing.length)) &&
        `${opening.length} special tokens before a text and ${closing.length} after it`,
    ],
  };
}

export async function readChatTemplates(files: ModelFiles, settings: Settings): Promise<Keys> {
  const key = "tokenizer.chat_template";
  const saved = await readTemplateFiles(async (name) => {
    const file = await files.open(name);
    return file && (await readText(file)).replaceAll("\r\n", "\n");
  });
  if (!saved && !settings.has("chat_template")) return {};
  if (!saved && !Array.isArray(settings.get("chat_template"))) return { [key]: settings.text("chat_template") };

  const keys: Keys = {};
  const others: string[] = [];
  const templates =
    saved ?? settings.sections("chat_template").map((each) => [each.text("name"), each.text("template")]);
  for (const [given, template] of templates) {
    const name = given.replace(/[^a-z\d]/gi, "_");
    keys[name === "default" ? key : `${key}.${name}`] = template;
    if (name !== "default") others.push(name);
  }
  return { ...keys, "tokenizer.chat_templates": others.length > 0 ? others : undefined };
}
