// The manual's pages, each cut into prose and fenced blocks.
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { ROOT } from "../api/installed.js";

export interface Block {
  readonly language: string;
  readonly code: string;
  /** The line of the page on which the code starts, from 1. */
  readonly line: number;
  /** The file that it quotes, if its first line is a comment with that file's path. Such a block is not run. */
  readonly excerptOf: string | undefined;
}

export interface Page {
  /** From the repository's root, with forward slashes. */
  readonly path: string;
  readonly prose: string;
  readonly blocks: readonly Block[];
}

const FENCED = /^ *(```+|~~~+) *(.*)\n([\s\S]*?)^ *\1 *$/gm;

export function parsePage(path: string, text: string): Page {
  const blocks = [...text.matchAll(FENCED)].map(({ 2: language, 3: code, index }) => ({
    language,
    code,
    line: text.slice(0, index).split("\n").length + 1,
    excerptOf: /^(?:\/\/|#) ((?:src|test)\/\S+)\n/.exec(code)?.[1],
  }));
  return { path, prose: text.replace(FENCED, ""), blocks };
}

export const readText = (path: string): string => readFileSync(join(ROOT, path), "utf8").replaceAll("\r\n", "\n");
export const readPage = (path: string): Page => parsePage(path, readText(path));

/** The folder docs/api is left out, since its blocks are declarations. */
export const PAGES: readonly Page[] = [
  "README.md",
  "CONTRIBUTING.md",
  ...readdirSync(join(ROOT, "docs")).map((name) => `docs/${name}`),
]
  .filter((path) => path.endsWith(".md"))
  .map(readPage);

export function codeIn(page: Page, language: string): string {
  return page.blocks
    .flatMap((block) => (block.language === language && !block.excerptOf ? [block.code] : []))
    .join("\n");
}

export const inlineCodeIn = ({ prose }: Page): string[] =>
  [...prose.matchAll(/`([^`]+)`/g)].map(([, code]) => code.replaceAll("\n", " "));

/** The cells under this heading, in all of the tables that have it. */
export function columnIn({ prose }: Page, heading: string): string[] {
  return (prose.match(/(^\|.*\n)+/gm) ?? []).flatMap((table) => {
    const [headings, , ...rows] = table
      .trim()
      .split("\n")
      .map((row) => row.split(/(?<!\\)\|/).map((cell) => cell.trim()));
    return headings.includes(heading) ? rows.map((row) => row[headings.indexOf(heading)]) : [];
  });
}

/** Whether a program printed what the manual says. White space does not count, and `...` stands for anything. */
export function isAsStated(printed: string, stated: string): boolean {
  const parts = stated.replace(/\s/g, "").split("...");
  const pattern = parts.map((part) => part.replace(/[^\w]/g, "\\$&")).join(".*");
  return new RegExp(`^${pattern}$`).test(printed.replace(/\s/g, ""));
}
