// The whole `info` command, from starting Node to its exit, on a model too large to read.
import { spawnSync } from "node:child_process";
import { mkdtempSync, rmSync, truncateSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { ggufBytes, tensorsOf } from "ggml-ts/gguf";
import { median } from "../measure.js";
import type { Settings, Suite } from "../suite.js";
import { formatGoal, formatSpread } from "../table.js";

const TOKENS = 150_000;
const DATA_BYTES = 5 * 2 ** 30;
const MOST_SECONDS = 0.5;
const MOST_MEGABYTES = 200;

const MAIN = fileURLToPath(new URL("../../dist/cli/main.js", import.meta.url));
/** Loaded before the command, to report its peak memory in KiB. On Linux, maxRSS would count this process's too. */
const REPORT_PEAK = `data:text/javascript,${encodeURIComponent(`
  import { existsSync, readFileSync } from "node:fs";
  const status = "/proc/self/status";
  process.on("exit", () => console.error(
    (existsSync(status) && /VmHWM:\\s*(\\d+)/.exec(readFileSync(status, "utf8"))?.[1]) || process.resourceUsage().maxRSS));`)}`;

/** A byte-level BPE vocabulary with its merges, as Qwen's is, and one tensor that is all a hole. */
async function writeSparseModel(path: string): Promise<void> {
  const tokens = Array.from({ length: TOKENS }, (_, i) => `Ġtok${i.toString(36)}`);
  const metadata = {
    "tokenizer.ggml.tokens": tokens,
    "tokenizer.ggml.token_type": new Int32Array(TOKENS).fill(1),
    "tokenizer.ggml.merges": tokens.map((token) => `${token.slice(0, 3)} ${token.slice(3)}`),
  };
  const tensors = tensorsOf({ huge: { data: new Int8Array(), shape: [0] } });
  const header = Buffer.from(await ggufBytes({ metadata, tensors }));
  // The tensor's one extent follows its name and its u32 rank.
  header.writeBigUInt64LE(BigInt(DATA_BYTES), header.lastIndexOf("huge") + 8);
  writeFileSync(path, header);
  truncateSync(path, header.length + DATA_BYTES);
}

function runInfo(args: string[], expected: string): { seconds: number; megabytes: number } {
  const start = performance.now();
  const { stdout, stderr } = spawnSync(process.execPath, ["--import", REPORT_PEAK, MAIN, "info", ...args], {
    maxBuffer: 2 ** 26,
  });
  const seconds = (performance.now() - start) / 1000;
  if (!stdout.includes(expected)) throw new Error(`the output lacks ${expected}: ${stderr}`);
  return { seconds, megabytes: (Number(String(stderr)) * 1024) / 1e6 };
}

async function measureInfo(flags: string[], { rounds }: Settings): Promise<string[]> {
  const folder = mkdtempSync(join(tmpdir(), "ggml-ts-"));
  try {
    const path = join(folder, "sparse.gguf");
    await writeSparseModel(path);
    const runs = Array.from({ length: rounds }, () => runInfo([path, ...flags], `[${DATA_BYTES}]`));
    const seconds = runs.map((run) => run.seconds);
    const peak = Math.max(...runs.map((run) => run.megabytes));
    return [
      formatSpread(seconds, " s"),
      formatGoal(`under ${MOST_SECONDS} s`, median(seconds) < MOST_SECONDS),
      `${peak.toFixed(0)} MB`,
      formatGoal(`under ${MOST_MEGABYTES} MB`, peak < MOST_MEGABYTES),
    ];
  } finally {
    rmSync(folder, { recursive: true });
  }
}

export function filesSuite(settings: Settings): Suite {
  return {
    title: "The whole command, on a sparse file of 5 GiB with 150,000 tokens and as many merges.",
    isUnlisted: true,
    columns: [
      { heading: "time", width: 20 },
      { heading: "goal", width: 19 },
      { heading: "peak RSS", width: 8 },
      { heading: "goal", width: 20 },
    ],
    rows: [[], ["--json"]].map((flags) => ({
      name: ["ggml-ts info", ...flags].join(" "),
      measure: () => measureInfo(flags, settings),
    })),
  };
}
