/** A folder on the web cannot be listed, so we ask for the names that models use. */
const ADDITIONAL = ["tool_use", "rag"];

/**
 * The chat templates that transformers saved as files, by name. If there are any, those in tokenizer_config.json do not count.
 * @param read Gives a file's text, or undefined if there is no such file.
 */
export async function readTemplateFiles(
  read: (name: string) => Promise<string | undefined>,
): Promise<Map<string, string> | undefined> {
  const main = await read("chat_template.jinja");
  if (main === undefined) return undefined;
  const templates = new Map([["default", main]]);
  for (const name of ADDITIONAL) {
    const text = await read(`additional_chat_templates/${name}.jinja`);
    if (text !== undefined) templates.set(name, text);
  }
  return templates;
}
