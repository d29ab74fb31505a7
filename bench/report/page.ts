// Writes the page of docs/results for this class of CPU from its stored results, and draws its chart.
import { fileURLToPath } from "node:url";
import { type Comparison, cellsOf, HEADINGS, type Line, linesAfter } from "../comparison.js";
import { type CpuClass, cpuClass } from "../machine.js";
import { median } from "../measure.js";
import type { ComparingSuite, Suite } from "../suite.js";
import { chart } from "./chart.js";
import { type Results, replaceFile, saveResults } from "./results.js";

const TITLES: Readonly<Record<CpuClass, string>> = {
  avx2: "AVX2",
  avx512: "AVX-512",
  vnni: "VNNI",
  amx: "AMX",
  arm: "AArch64",
};

const docsPath = (name: string): string => fileURLToPath(new URL(`../../docs/results/${name}`, import.meta.url));
const distinct = (items: readonly string[]): string[] => [...new Set(items)];

/** Goals guide tuning, so a run prints them, and the manual leaves them out. */
function table(headings: readonly string[], rows: readonly (readonly string[])[]): string {
  const columns = [...headings.keys()].filter((i) => !/^goal$/i.test(headings[i]));
  const format = (cells: readonly string[]): string => `| ${columns.map((i) => cells[i] ?? "").join(" | ")} |`;
  return [format(headings), `|${"---|".repeat(columns.length)}`, ...rows.map(format)].join("\n");
}

function conditions({ machine, threads, rows }: Results, lines: readonly Line[]): string {
  const rounds = Object.values(rows).map((row) => row.rounds);
  const range = distinct([Math.min(...rounds), Math.max(...rounds)].map(String)).join(" to ");
  const peers = distinct(lines.flatMap(({ rivals = [] }) => rivals.map(({ name, version }) => `${name} ${version}`)));
  const peaks = ["FMA", "int8", "RAM"].flatMap((name) => {
    const rates = lines.flatMap(({ peak }) => (peak?.name === name ? [peak.rate] : []));
    return rates.length > 0 ? [`${name} ${median(rates).toFixed(0)} ${name === "RAM" ? "GB/s" : "GFLOP/s"}`] : [];
  });
  return [
    `- Machine: ${machine}. Threads: ${threads}. Rounds: ${range}.`,
    ...(peaks.length > 0 ? [`- Measured peaks: ${peaks.join(", ")}.`] : []),
    ...(peers.length > 0 ? [`- Peers: ${peers.join(", ")}.`] : []),
  ].join("\n");
}

function losses(lines: readonly Line[]): string {
  const slower = lines.filter(({ ratio }) => ratio && ratio[1] < 1);
  const names = slower.map(({ work, rivals }) => (rivals ? `${work} (${rivals[0].name})` : work));
  return `- **Slower than a peer:** ${names.join("; ") || "none"}.`;
}

/** The comparing suites make one table, and each of the others has its own. */
export function writeReport(results: Results, suites: readonly (Suite | ComparingSuite)[]): void {
  const lines: Line[] = [];
  const ownTables: string[] = [];
  for (const suite of suites) {
    const measured = suite.rows.map(({ name }) => name).filter((name) => name in results.rows);
    if (!("columns" in suite)) {
      for (const name of measured) lines.push(...linesAfter(lines, name, results.rows[name].result as Comparison[]));
    } else if (measured.length > 0) {
      const cells = measured.map((name) => results.rows[name].result as string[]);
      const rows = [...measured.map((name, i) => [name, ...cells[i]]), ...(suite.summarize?.(cells) ?? [])];
      ownTables.push(suite.title, table(["", ...suite.columns.map(({ heading }) => heading)], rows));
    }
  }
  const names = suites.flatMap(({ rows }) => rows.map(({ name }) => name));
  const unmeasured = names.filter((name) => !(name in results.rows));
  const cpu = cpuClass();
  const parts = [
    `# Results with ${TITLES[cpu]}`,
    "Written by `npm run bench -- --write`. [Performance](../performance.md) has the method, and how to read the table.",
    `${conditions(results, lines)}\n${losses(lines)}`,
    ...(unmeasured.length > 0 ? [`Not measured: ${unmeasured.join("; ")}.`] : []),
    `![The ratios of the table below, as bars](${cpu}.svg)`,
    table(
      ["Work", ...HEADINGS],
      lines.map((line) => [line.work, ...cellsOf(line)]),
    ),
    ...(ownTables.length > 0 ? ["## Other figures", ...ownTables] : []),
  ];

  saveResults(results, names);
  replaceFile(docsPath(`${cpu}.svg`), chart(lines));
  replaceFile(docsPath(`${cpu}.md`), `${parts.join("\n\n")}\n`);
}
