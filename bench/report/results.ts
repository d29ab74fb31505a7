// The stored results for this class of CPU, to which each run adds its rows.
import { existsSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { cpuClass } from "../machine.js";
import type { Result } from "../suite.js";

const resultsPath = (): string => fileURLToPath(new URL(`../results/${cpuClass()}.json`, import.meta.url));

export interface Results {
  readonly machine: string;
  readonly threads: number;
  /** By name. */
  readonly rows: Record<string, { readonly rounds: number; readonly result: Result }>;
}

/** Rows from another machine or thread count cannot share a table, so only a run of all rows may replace them. */
export function openResults(machine: string, threads: number, isWholeRun: boolean): Results {
  const path = resultsPath();
  if (!existsSync(path)) return { machine, threads, rows: {} };
  const stored: Results = JSON.parse(readFileSync(path, "utf8"));
  if (stored.machine === machine && stored.threads === threads) return stored;
  if (isWholeRun) return { machine, threads, rows: {} };
  throw new Error(
    `the stored results are from ${stored.machine}, threads: ${stored.threads}. ` +
      `To replace them, run without a filter, or delete ${path}`,
  );
}

export function replaceFile(path: string, text: string): void {
  writeFileSync(`${path}.partial`, text);
  renameSync(`${path}.partial`, path);
}

/** One line for each of these rows that has a result. Any other row no longer exists. */
export function saveResults({ machine, threads, rows }: Results, names: readonly string[]): void {
  const shorten = (_: string, value: unknown): unknown =>
    typeof value === "number" ? Number(value.toPrecision(6)) : value;
  const lines = names
    .filter((name) => name in rows)
    .map((name) => `    ${JSON.stringify(name)}: ${JSON.stringify(rows[name], shorten)}`);
  const heading = `  "machine": ${JSON.stringify(machine)},\n  "threads": ${threads},`;
  replaceFile(resultsPath(), `{\n${heading}\n  "rows": {\n${lines.join(",\n")}\n  }\n}\n`);
}
