// The GGUF keys for a tokenizer's special tokens and chat templates.
import { readText } from "../formats/io/text.js";
import { isExtent } from "../formats/tensors/lazy-tensor.js";
import { endOfGenerationIds } from "../formats/transformers/generation.js";
import { type FolderTokenizer, readTemplateFiles } from "../formats/transformers/tokenizer.js";
import type { CheckpointFiles, MetadataKeys, StrictConfig } from "./model-files.js";

/** Each role's name in transformers and in GGUF, which misspells "separator". */
const ROLES = { bos: "bos", eos: "eos", unk: "unknown", sep: "seperator", pad: "padding", mask: "mask" };

/**
 * The token of each role, and whether it is added to a text. The tokenizer's choice overrides the model's configs.
 * @param isWordPiece llama.cpp then wraps every text in BOS and the separator.
 */
export function specialKeys(
  { named, added, ids, opening, closing }: FolderTokenizer,
  configs: readonly StrictConfig[],
  size: number,
  isWordPiece: boolean,
): { keys: MetadataKeys; unsupported: (string | false)[] } {
  const isId = (id: unknown): id is number => isExtent(id) && id < size;
  const idOf = (text: string | undefined): number | undefined =>
    added.find(({ content }) => content === text)?.id ?? (typeof text === "string" ? ids.get(text) : undefined);
  const candidates = (role: string): number[] =>
    [idOf(named.get(`${role}_token`)), ...configs.map((config) => config.get(`${role}_token_id`))].flat().filter(isId);
  const roles = new Map(Object.keys(ROLES).map((role) => [role, candidates(role).at(0)]));
  // GGUF can only add the token that holds the role, so a token that the post-processor adds takes it.
  if (opening.length > 0) roles.set("bos", opening[0]);
  if (closing.length > 0) roles.set(isWordPiece ? "sep" : "eos", closing.at(-1));

  // End tokens that llama.cpp would not recognise by their text go in the EOT and EOM keys.
  const known = [roles.get("eos"), ...endOfGenerationIds(idOf)];
  const ends = [...new Set(candidates("eos"))].filter((id) => !known.includes(id));
  const isExpressible = (count: number): boolean => (isWordPiece ? count === 1 : count <= 1);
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
    unsupported: [
      !(isExpressible(opening.length) && isExpressible(closing.length)) &&
        `${opening.length} special tokens before a text and ${closing.length} after it`,
    ],
  };
}

export async function readChatTemplates(files: CheckpointFiles, settings: StrictConfig): Promise<MetadataKeys> {
  const key = "tokenizer.chat_template";
  const saved = await readTemplateFiles(async (name) => {
    const file = await files.open(name);
    return file && (await readText(file)).replaceAll("\r\n", "\n");
  });
  if (!saved && !settings.has("chat_template")) return {};
  if (!saved && !Array.isArray(settings.get("chat_template"))) return { [key]: settings.text("chat_template") };

  const listed = saved ?? settings.sections("chat_template").map((each) => [each.text("name"), each.text("template")]);
  // A template's name becomes part of a key, so it is limited to letters, digits and underscores.
  const templates = [...listed].map(([name, template]) => [name.replace(/[^a-z\d]/gi, "_"), template]);
  const names = templates.map(([name]) => name).filter((name) => name !== "default");
  return {
    ...Object.fromEntries(templates.map(([name, template]) => [name === "default" ? key : `${key}.${name}`, template])),
    "tokenizer.chat_templates": names.length > 0 ? names : undefined,
  };
}
