// Runs one workload on our side and on each peer's, and compares them.
import { type Comparison, type Goal, spreadOf } from "./comparison.js";
import { type Contender, checkAgreement, fastest, interleave, median, type Runnable, ratios } from "./measure.js";
import { prepareOurs } from "./ours.js";
import { peakOf } from "./peaks.js";
import { loadPeer, type PeerName } from "./peers/index.js";
import type { Peer } from "./peers/peer.js";
import type { Settings } from "./suite.js";
import type { Workload } from "./workloads.js";

export interface Contest {
  readonly name: string;
  /** The default is native. */
  readonly backend?: "wasm";
  /** On every side, whatever the settings say. */
  readonly threads?: number;
  /** Each gives a line of the table, against the fastest of its peers. */
  readonly against: readonly { readonly peers: readonly PeerName[]; readonly goal?: Goal }[];
  workload(): Workload | Promise<Workload>;
}

interface Field {
  readonly peers: readonly Peer[];
  readonly missing?: readonly string[];
  readonly goal?: Goal;
}

async function fieldsOf({ against }: Contest): Promise<Field[]> {
  const fields: Field[] = [];
  for (const { peers: names, goal } of against) {
    const peers: (Peer | undefined)[] = [];
    for (const name of names) peers.push(await loadPeer(name));
    const missing = names.filter((_, i) => !peers[i]);
    fields.push({ peers: peers.filter((peer) => peer !== undefined), goal, ...(missing.length > 0 && { missing }) });
  }
  return fields;
}

/** Checks every way of every peer against ours, and keeps each peer's fastest. */
export async function qualify(
  ours: Contender,
  entries: ReadonlyMap<Peer, readonly Contender[]>,
  tolerance: Workload["tolerance"],
): Promise<Map<Peer, Contender>> {
  const named = [...entries].flatMap(([{ name }, ways]) => {
    if (ways.length === 0) throw new Error(`${name} cannot do this work`);
    return ways.map((way) => ({ ...way, label: `${name} ${way.label}`.trim() }));
  });
  await checkAgreement([ours, ...named], tolerance);
  const rivals = new Map<Peer, Contender>();
  for (const [peer, ways] of entries) {
    const best = await fastest(ways);
    rivals.set(peer, best);
    for (const way of ways) if (way !== best) await way.dispose();
  }
  return rivals;
}

export async function hold(contest: Contest, settings: Settings): Promise<Comparison[]> {
  const { backend = "native", threads = settings.threads } = contest;
  const fields = await fieldsOf(contest);
  const workload = await contest.workload();
  const ours = await prepareOurs(workload, backend, threads);
  const entries = new Map<Peer, Contender[]>();
  for (const peer of fields.flatMap((field) => field.peers)) entries.set(peer, await peer.prepare(workload, threads));
  const rivals = await qualify(ours, entries, workload.tolerance);
  // The peak takes turns as well, since it drifts with the machine as the others do.
  const limit = workload.peak && (await peakOf(workload.peak, backend, threads));
  const runners: Runnable[] = [ours, ...rivals.values(), ...(limit ? [limit] : [])];
  const seconds = await interleave(runners, settings.rounds);
  for (const contender of [ours, ...rivals.values()]) await contender.dispose();

  const ratesOf = (runner: Runnable, amount = workload.amount): number[] =>
    seconds[runners.indexOf(runner)].map((each) => amount / each);
  const peak = limit && {
    name: limit.name,
    rate: median(ratesOf(limit, limit.amount)),
    share: median(ratios(ratesOf(ours), ratesOf(limit, limit.amount))),
  };
  return fields.map(({ peers, missing, goal }) => {
    const ranked = [...rivals]
      .filter(([peer]) => peers.includes(peer))
      .map(([{ name, version }, rival]) => ({ name, version, way: rival.label, rates: ratesOf(rival) }))
      .sort((a, b) => median(b.rates) - median(a.rates));
    return {
      unit: workload.unit,
      rate: median(ratesOf(ours)),
      rivals: ranked.map(({ rates, ...rival }) => ({ ...rival, rate: median(rates) })),
      missing,
      ratio: ranked.length > 0 ? spreadOf(ratios(ratesOf(ours), ranked[0].rates)) : undefined,
      goal,
      peak,
    };
  });
}
