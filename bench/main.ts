import { loadavg } from "node:os";
import { parseArgs } from "node:util";
import { describeMachine } from "./machine.js";
import { writeReport } from "./report/page.js";
import { openResults } from "./report/results.js";
import type { Result, Settings } from "./suite.js";
import { browserSuite } from "./suites/browser.js";
import { gpuSuite } from "./suites/gpu.js";
import { printTable } from "./table.js";

const USAGE = `Usage: npm run bench -- [FILTER...] [--threads N] [--rounds N] [--write]

  FILTER         run only the rows whose names contain one of these, such as q4_0
  -t, --threads  threads on every side (default 2)
  --rounds       turns that each side takes at a row (default 11)
  --write        store these rows in bench/results, and renew the page in docs/results for this class of CPU`;

function count(option: string, text: string): number {
  if (/^[1-9]\d*$/.test(text)) return Number(text);
  throw new Error(`--${option} takes a whole number from 1 up, not "${text}"`);
}

async function main(): Promise<void> {
  const { values, positionals: filters } = parseArgs({
    allowPositionals: true,
    options: {
      threads: { type: "string", short: "t", default: "2" },
      rounds: { type: "string", default: "11" },
      write: { type: "boolean" },
      help: { type: "boolean", short: "h" },
    },
  });
  if (values.help) return console.log(USAGE);
  const settings: Settings = { threads: count("threads", values.threads), rounds: count("rounds", values.rounds) };
  const hasPeers = process.platform === "linux" && ["x64", "arm64"].includes(process.arch);
  if (!hasPeers && values.write) throw new Error("--write needs Linux on x64 or arm64, which the native peers are for");
  if (values.write && process.env.GGML_TS_MAX_TARGET) {
    throw new Error("--write stores the results for this class of CPU at its best, so unset GGML_TS_MAX_TARGET");
  }
  const inNode = hasPeers ? (await import("./suites/in-node.js")).suitesInNode(settings) : [];
  const suites = [...inNode, browserSuite(settings), gpuSuite(settings)];
  const names = suites.flatMap((suite) => suite.rows.map((row) => row.name));
  const unmatched = filters.find((filter) => !names.some((name) => name.includes(filter)));
  if (unmatched !== undefined) throw new Error(`no row contains "${unmatched}"; the rows are\n  ${names.join("\n  ")}`);

  const results = values.write ? openResults(describeMachine(), settings.threads, filters.length === 0) : undefined;
  const listed = suites.filter((suite) => !("isUnlisted" in suite));
  // After each row, so that a run that is stopped keeps what it has measured.
  const record = (name: string, result: Result): void => {
    if (!results || !listed.some((suite) => suite.rows.some((row) => row.name === name))) return;
    results.rows[name] = { rounds: settings.rounds, result };
    writeReport(results, listed);
  };

  console.log(`${describeMachine()}, load ${loadavg()[0].toFixed(2)} at the start`);
  const isWanted = (name: string): boolean => filters.length === 0 || filters.some((each) => name.includes(each));
  for (const suite of suites) await printTable(suite, { isWanted, record });
}

await main().catch((error: Error) => {
  console.error(`bench: ${error.message}`);
  process.exitCode = 1;
});
