// ggml's recorded cases.
import { readdirSync, readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";
import { sharedPath } from "./tools.js";

const SUITE = sharedPath("conformance");

export function* recordedCases() {
  for (const file of readdirSync(`${SUITE}/cases`).filter((name) => name.endsWith(".jsonl"))) {
    const group = file.replace(".jsonl", "");
    const blob = readFileSync(`${SUITE}/cases/${group}.bin`);
    const lines = readFileSync(`${SUITE}/cases/${file}`, "utf8").trim().split("\n");
    for (const [i, line] of lines.entries()) yield { name: `${group} #${i}`, group, recorded: JSON.parse(line), blob };
  }
}

export const loadReplay = async () => (await import(pathToFileURL(`${SUITE}/replay.mjs`).href)).Replay;
