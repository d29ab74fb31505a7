// Training and tensor work of many kinds beside PyTorch, from ../ports; and what a long loop takes to plan and to hold.
import { qualify } from "../contest.js";
import { figuresFrom } from "../fresh-process.js";
import { interleave, median, ratios } from "../measure.js";
import { loadPeer } from "../peers/index.js";
import { drawOperands, type PortContender, type PortStep, preparePort, signatureOf } from "../ports/contender.js";
import { PORTS } from "../ports/index.js";
import type { Port } from "../ports/port.js";
import type { Row, Settings, Suite } from "../suite.js";
import { formatGoal, formatSpread } from "../table.js";

const MOST_RATIO = 1.5;
const MOST_MEAN_RATIO = 0.8;
const MOST_FIRST_RUN_MILLISECONDS = 1000;
const MOST_RESIDENT_BYTES = 200e6;
const MOST_PLANNING_GROWTH = 2;
/** There are many rows, and each is timed twice. */
const MOST_ROUNDS = 3;

const formatRatio = (ratio: number): string => `${ratio.toFixed(ratio < 0.1 ? 3 : 2)}x`;
const formatMilliseconds = (value: number): string => value.toFixed(value < 1 ? 3 : value < 100 ? 1 : 0);
const formatMegabytes = (bytes: number): string => `${(bytes / 1e6).toFixed(0)} MB`;

interface Timing {
  readonly ratio: number;
  readonly cell: string;
  readonly way: string;
  readonly referenceOps: readonly string[];
}

async function time(ours: PortContender, step: PortStep, threads: number, rounds: number): Promise<Timing> {
  const pytorch = await loadPeer("PyTorch");
  if (!pytorch) throw new Error("it needs PyTorch");
  const ways = await pytorch.prepare({ steps: [step] }, threads);
  const sample = await ours.sample();
  const sampled = { ...ours, run: () => {}, results: async () => sample.map(({ values }) => values) };
  const tolerances = sample.map(({ tolerance }) => tolerance);
  const [rival] = (await qualify(sampled, new Map([[pytorch, ways]]), tolerances)).values();
  const { steps } = await ours.program.explain();
  const referenceOps = [...new Set(steps.flatMap(({ backend, ops }) => (backend === "reference" ? ops : [])))];
  const seconds = await interleave([ours, rival], rounds);
  for (const side of [ours, rival]) await side.dispose();
  const ratio = median(ratios(seconds[0], seconds[1]));
  const times = seconds.map((side) => formatMilliseconds(median(side) * 1e3)).join(" / ");
  return { ratio, cell: `${formatRatio(ratio)} (${times} ms)`, way: rival.label, referenceOps };
}

function portRow(work: Port, threadCounts: readonly number[], rounds: number): Row {
  return {
    name: `workloads: ${work.name}`,
    async measure() {
      const signature = await signatureOf(work);
      const step = await drawOperands(work, signature);
      const timings: Timing[] = [];
      for (const threads of threadCounts)
        timings.push(await time(await preparePort(work, step, signature, threads), step, threads, rounds));
      const [added] = figuresFrom("first-run", work.name, JSON.stringify(signature));
      const isMet = timings.every(({ ratio }) => ratio <= MOST_RATIO) && added <= MOST_FIRST_RUN_MILLISECONDS;
      const notes = [...new Set(timings.map(({ way }) => way))].filter(Boolean);
      const [{ referenceOps }] = timings;
      if (referenceOps.length > 0) {
        notes.push(`FAILED: ${referenceOps.join(", ")} ran on the reference backend`);
        process.exitCode = 1;
      }
      const goal = formatGoal(`${MOST_RATIO}x and 1 s`, isMet && referenceOps.length === 0);
      return [...timings.map(({ cell }) => cell), `${added.toFixed(0)} ms`, goal, notes.join("; ")];
    },
  };
}

export function workloadsSuite({ threads, rounds }: Settings): Suite {
  const threadCounts = [...new Set([1, threads])];
  return {
    title: "Training and tensor workloads: our time over PyTorch's, so lower is better, and what a first run adds.",
    columns: [
      ...threadCounts.map((count) => ({ heading: count === 1 ? "1 thread" : `${count} threads`, width: 25 })),
      { heading: "first run", width: 9 },
      { heading: "goal", width: 20 },
      { heading: "PyTorch's fastest way", width: 0 },
    ],
    rows: PORTS.map((work) => portRow(work, threadCounts, Math.min(rounds, MOST_ROUNDS))),
    summarize(rows) {
      const figures = (column: number): number[] => rows.map((cells) => Number.parseFloat(cells[column]));
      const columns = threadCounts.map((_, i) => figures(i));
      const means = columns.map((each) => Math.exp(each.reduce((sum, x) => sum + Math.log(x), 0) / each.length));
      const worst = columns.map((each) => Math.max(...each));
      const slowestStart = Math.max(...figures(threadCounts.length));
      const isMet = Math.max(...worst) <= MOST_RATIO && slowestStart <= MOST_FIRST_RUN_MILLISECONDS;
      const meanGoal = formatGoal(`${MOST_MEAN_RATIO}x`, Math.max(...means) < MOST_MEAN_RATIO);
      return [
        [`geometric mean of ${rows.length}`, ...means.map(formatRatio), "", meanGoal],
        ["worst", ...worst.map(formatRatio), `${slowestStart} ms`, formatGoal(`${MOST_RATIO}x and 1 s`, isMet)],
      ];
    },
  };
}

function memoryRow(form: "loop" | "scan", backend: "native" | "wasm", { threads }: Settings): Row {
  return {
    name: `workloads: memory of an LSTM of 512 steps, ${form}, ${backend}`,
    async measure() {
      const [resident, arena, idle] = figuresFrom("long-lstm", "train", form, 512, backend, threads);
      return [
        `${formatMegabytes(resident)} peak RSS`,
        formatGoal(`under ${formatMegabytes(MOST_RESIDENT_BYTES)}`, resident < MOST_RESIDENT_BYTES),
        `arena ${formatMegabytes(arena)}; RSS ${formatMegabytes(idle)} once the device is open`,
      ];
    },
  };
}

function planningRow({ threads, rounds }: Settings): Row {
  return {
    name: "workloads: planning an LSTM's scan, 512 steps over 8",
    async measure() {
      const [long, short]: number[][] = [[], []];
      for (let round = 0; round < Math.min(rounds, MOST_ROUNDS); round++) {
        short.push(...figuresFrom("long-lstm", "plan", "scan", 8, "native", threads));
        long.push(...figuresFrom("long-lstm", "plan", "scan", 512, "native", threads));
      }
      const growths = ratios(long, short);
      return [
        formatSpread(growths, "x"),
        formatGoal(`within ${MOST_PLANNING_GROWTH}x`, median(growths) <= MOST_PLANNING_GROWTH),
        [long, short].map((each) => `${median(each).toFixed(0)} ms`).join(" against "),
      ];
    },
  };
}

export function longLoopSuite(settings: Settings): Suite {
  return {
    title: "Training an LSTM of batch 32 and width 128, in a fresh process.",
    columns: [
      { heading: "figure", width: 22 },
      { heading: "goal", width: 20 },
      { heading: "detail", width: 0 },
    ],
    rows: [
      ...(["loop", "scan"] as const).flatMap((form) =>
        (["native", "wasm"] as const).map((backend) => memoryRow(form, backend, settings)),
      ),
      planningRow(settings),
    ],
  };
}
