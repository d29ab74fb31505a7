// What surrounds a text: the special tokens, which of them are added to it, and the chat template.

import { isRecord } from "../../base/values.js";
import { readText } from "../../formats/io/text.js";
import { isExtent } from "../../formats/tensors/lazy-tensor.js";
import { readTemplateFiles } from "../../formats/transformers/chat-templates.js";
import type { Keys } from "./architecture.js";
import type { ModelFiles } from "./model-files.js";
import { stepsOf } from "./pre-tokenizers.js";
import type { Settings } from "./settings.js";

/** transformers' names, and llama.cpp's with its spelling. */
const ROLES = { bos: "bos", eos: "eos", unk: "unknown", sep: "seperator", pad: "padding" };

/** The first of `places` to name a role's token, by its text or by its id, decides. */
export function specialIds(texts: readonly string[], places: readonly Settings[]): Keys {
  function idIn(place: Settings, role: string): number | undefined {
    const token = place.get(`${role}_token`);
    const named = texts.lastIndexOf((isRecord(token) ? token.content : token) as string);
    const [id] = named >= 0 ? [named] : [place.get(`${role}_token_id`)].flat();
    return isExtent(id) && id < texts.length ? id : undefined;
  }
  return Object.fromEntries(
    Object.entries(ROLES).map(([role, key]) => [
      `${key}_token_id`,
      places.map((place) => idIn(place, role)).find((id) => id !== undefined),
    ]),
  );
}

/** Which ends of a text get a token. Without a setting, tokenizer.json's template decides, and then `addsBos`. */
export function addedEnds(settings: Settings, tokenizer: Settings | undefined, addsBos: boolean): Keys {
  const steps = tokenizer ? stepsOf(tokenizer.section("post_processor")) : [];
  const template = steps.find((step) => step.get("type") === "TemplateProcessing")?.sections("single");
  const isSpecial = (index: number): boolean => template?.at(index)?.has("SpecialToken") ?? false;
  return {
    add_bos_token: settings.flag("add_bos_token", tokenizer ? isSpecial(0) : addsBos),
    add_eos_token: settings.flag("add_eos_token", isSpecial(-1)),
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
