// Writes the pages of docs/api/.
import type { Command } from "commander";
import type { Declared, EntryPoint, Kind } from "./declarations.js";

const GENERATED = "<!-- Generated from the source's comments by `npm run reference`. -->";
const HEADINGS: Record<Kind, string> = {
  function: "Functions",
  constant: "Constants",
  class: "Classes",
  type: "Types",
};

const CONTENTS: Record<string, string> = {
  "ggml-ts": "Tensors, ops, gradients, programs and devices",
  "ggml-ts/gguf": "GGUF, safetensors, the hub, quantising and converting",
  "ggml-ts/train": "Data sets, layers, losses, optimisers, the training loop and checkpoints",
  "ggml-ts/models": "Networks for text, embeddings and speech, their tokenizers, and LoRA",
  "ggml-ts/blocks": "Attention, MLPs, experts and the other parts that architectures share",
  "ggml-ts/compat": "ggml's C API, under its own names",
};

export const pageOf = ({ specifier }: EntryPoint): string => `${specifier.split("/")[1] ?? "core"}.md`;

const fenced = (language: string, text: string): string => `\`\`\`${language}\n${text}\n\`\`\``;
const page = (...paragraphs: string[]): string => `${[GENERATED, ...paragraphs].filter(Boolean).join("\n\n")}\n`;

/** Names that differ only in case, such as `tensor` and `Tensor`, would share an anchor if the kind were left out. */
const headingOf = ({ name, kind }: Declared): string =>
  kind === "class" || kind === "type" ? `${kind} ${name}` : name;
const anchorOf = (declared: Declared): string => headingOf(declared).toLowerCase().replace(" ", "-");

function sectionsOf(entry: EntryPoint): [string, Declared[]][] {
  return Object.entries(HEADINGS)
    .map(([kind, heading]): [string, Declared[]] => [heading, entry.exports.filter((each) => each.kind === kind)])
    .filter(([, members]) => members.length > 0);
}

export function referencePage(entry: EntryPoint, entries: EntryPoint[]): string {
  const link = (declared: Declared): string[] => {
    const home = [entry, ...entries].find(({ exports }) => exports.some((it) => it.signature === declared.signature));
    return home ? [`[${declared.name}](${home === entry ? "" : pageOf(home)}#${anchorOf(declared)})`] : [];
  };
  const article = (declared: Declared): string[] => {
    const links = declared.mentions.flatMap(link).join(", ");
    return [`### ${headingOf(declared)}`, declared.summary, fenced("ts", declared.text), links && `See ${links}.`];
  };
  const sections = sectionsOf(entry);
  return page(
    `# \`${entry.specifier}\``,
    ...sections.map(([heading, members]) => `**${heading}:** ${members.flatMap(link).join(", ")}`),
    ...sections.flatMap(([heading, members]) => [`## ${heading}`, ...members.flatMap(article)]),
  );
}

/** For compat, whose names are too many for a heading each, and are known from C. */
export function listingPage(entry: EntryPoint): string {
  const listed = ({ summary, text }: Declared): string =>
    summary ? `${summary.replace(/^/gm, "// ")}\n${text}` : text;
  return page(
    `# \`${entry.specifier}\``,
    "[Porting from C](../porting.md) says how these differ from ggml's.",
    ...sectionsOf(entry).flatMap(([heading, members]) => [
      `## ${heading}`,
      fenced("ts", members.map(listed).join("\n")),
    ]),
  );
}

export function contentsPage(entries: EntryPoint[]): string {
  const row = (entry: EntryPoint): string =>
    `| [\`${entry.specifier}\`](${pageOf(entry)}) | ${CONTENTS[entry.specifier]} |`;
  const rows = [...entries.map(row), "| [The `ggml-ts` command](command.md) | Every command and flag |"];
  return page("# API reference", ["| Entry point | What it has |", "|---|---|", ...rows].join("\n"));
}

export function commandPage(program: Command): string {
  const help = (command: Command): string =>
    fenced("text", command.configureHelp({ helpWidth: 120 }).helpInformation().trimEnd());
  return page(
    "# The `ggml-ts` command",
    help(program),
    ...program.commands.flatMap((command) => [`## ${command.name()}`, help(command)]),
  );
}
