import type { DType } from "ggml-ts";
import { type Contender, checkAgreement, interleave, keepFastest, median, ratios } from "../measure.js";
import { prepareOurs } from "../ours.js";
import { ggmlPeers } from "../peers/ggml.js";
import type { Peer } from "../peers/peer.js";
import type { Settings, Suite } from "../suite.js";
import { formatGoal, formatSpread } from "../table.js";
import { matmul, streamedMatmul, type Workload } from "../workloads.js";

interface Case {
  readonly name: string;
  /** The least speed that we aim for, as a multiple of the first peer's. */
  readonly goal?: number;
  workload(): Promise<Workload>;
}

function batch(dtype: DType, tokens: number, k: number, n: number): Case {
  return { name: `${dtype} ${tokens}x${k}x${n}`, workload: () => matmul(dtype, tokens, k, n) };
}

function streamed(dtype: DType, k: number, n: number): Case {
  return { name: `${dtype} 1x${k}x${n} from RAM`, workload: () => streamedMatmul(dtype, k, n) };
}

const CASES: readonly Case[] = [
  { ...batch("f32", 480, 1024, 1024), goal: 1 },
  { ...batch("q4_0", 128, 4096, 4096), goal: 1 },
  batch("q8_0", 128, 4096, 4096),
  batch("f16", 128, 4096, 4096),
  { ...streamed("q4_0", 4096, 4096), goal: 1 },
  streamed("q8_0", 4096, 4096),
  streamed("f16", 4096, 4096),
];

async function compare(each: Case, peers: readonly Peer[], { threads, rounds }: Settings): Promise<string[]> {
  const workload = await each.workload();
  const ours = await prepareOurs(workload, threads);
  const rivals = new Map<Peer, Contender>();
  for (const peer of peers) {
    const candidates = await peer.prepare(workload, threads);
    if (candidates.length === 0) continue;
    await checkAgreement([ours, ...candidates], workload.tolerance).catch((cause: Error) => {
      throw new Error(`against ${peer.name}, ${cause.message}`, { cause });
    });
    rivals.set(peer, await keepFastest(candidates));
  }
  const contenders = [ours, ...rivals.values()];
  const seconds = await interleave(contenders, rounds);
  for (const contender of contenders) await contender.dispose();

  const secondsOf = (contender: Contender): number[] => seconds[contenders.indexOf(contender)];
  const rate = (contender: Contender): string =>
    (workload.amount / median(secondsOf(contender))).toFixed(1).padStart(6);
  const speedUps = (rival: Contender): number[] => ratios(secondsOf(rival), secondsOf(ours));
  const cells = peers.flatMap((peer) => {
    const rival = rivals.get(peer);
    return rival ? [`${rate(rival)} ${rival.label.toLowerCase()}`, formatSpread(speedUps(rival), "x")] : ["", ""];
  });
  const target = rivals.get(peers[0]);
  const goal = each.goal && target ? formatGoal(`${each.goal.toFixed(1)}x`, median(speedUps(target)) >= each.goal) : "";
  return [`${rate(ours)} ${workload.unit}`, ...cells, goal];
}

export function peersSuite(settings: Settings): Suite {
  const peers = ggmlPeers();
  return {
    title:
      `Matmul (tokens x K x N), threads: ${settings.threads}. Medians of ${settings.rounds} interleaved rounds, ` +
      "with interquartile ranges.\n" +
      `Each peer keeps its weights in its fastest layout, named after its rate. Goals are against ${peers[0].name}.`,
    columns: [
      { heading: "ggml-ts native", width: 14 },
      ...peers.flatMap(({ name }) => [
        { heading: name, width: Math.max(name.length, 13) },
        { heading: "ours / theirs", width: 17 },
      ]),
      { heading: "goal", width: 0 },
    ],
    rows: CASES.map((each) => ({ name: each.name, measure: () => compare(each, peers, settings) })),
  };
}
