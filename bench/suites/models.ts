// Whole language models beside their peers: the same file, tokens and threads, and an f16 cache on every side.
import { openGguf, type QuantizeType, storedBytes } from "ggml-ts/gguf";
import { blueprintOf, FAMILIES, type ModelName } from "../blueprints.js";
import { type Comparison, type Goal, spreadOf } from "../comparison.js";
import { type CpuClass, cpuClass } from "../machine.js";
import { checkResults, interleave, median, type Runnable, ratios } from "../measure.js";
import { modelFile, shallowModelFile, someTokens } from "../models.js";
import { peakOf } from "../peaks.js";
import type { Feeding, Switch } from "../sequence.js";
import { canLoad, IK_LLAMA, LLAMA, OURS, RELEASE, type RemoteSequence, type Side, withProcesses } from "../sides.js";
import type { ComparingSuite, Row, Settings } from "../suite.js";

interface Model {
  readonly size: ModelName;
  readonly type: QuantizeType;
}

interface Case extends Model {
  readonly phase: "prefill" | "decode";
  readonly tokens: number;
  /** How many tokens the cache holds beforehand. */
  readonly depth: number;
  readonly backend?: "wasm";
}

/** Each peer gives a line of the table. */
type Against = ReadonlyMap<Side, Goal>;

/** The wider a CPU's integer dot product, the more of the work llama.cpp can give it. */
const PREFILL_GOALS: Readonly<Record<CpuClass, number>> = { avx512: 2.5, avx2: 2, vnni: 1.5, amx: 1.2, arm: 1.5 };
const IK_PREFILL_GOAL: Goal = { ratio: 1.5 };
const DECODE_GOAL: Goal = { ratio: 1.3, share: 0.9 };

const FAMILY_GOALS: Readonly<Record<Case["phase"], Goal>> = { prefill: { ratio: 1.5 }, decode: { ratio: 1.2 } };

const isSmall = (size: ModelName): boolean => size === "135M";
const DECODED = { small: 64, large: 32 };
const DEPTH = 2048;
const PROMPTS = [20, 50, 300];
/** What a fresh process answers before it meets those. */
const FIRST_ANSWER = { prompt: 7, decoded: 4 };
/** What a session has by default. */
const PROMPT_CONTEXT = 2048;
const TRIAL_ROUNDS = { prefill: 3, decode: 5 };
const TRIAL_DECODED = 4;
/** A peer's switches are meant to help, so a smaller gain from turning one off is taken for noise. */
const CLEAR_GAIN = 1.02;
/** Each side rounds the activations to 8 bits in its own way at every matmul, and this is the worst of all logits. */
const TOLERANCE = 0.25;

const prefillOf = (model: Model): Case => ({ ...model, phase: "prefill", tokens: 512, depth: 0 });
const decodeOf = (model: Model, depth = 0): Case => ({
  ...model,
  phase: "decode",
  tokens: DECODED[isSmall(model.size) ? "small" : "large"],
  depth,
});

function nameOf({ size, type, phase, tokens, depth, backend }: Case): string {
  return `${backend ?? "model"} ${size} ${type} ${phase} ${tokens}${depth ? `, ${depth} deep` : ""}`;
}

function feedingOf({ phase, tokens, depth }: Case, count = tokens): Feeding {
  const fed = someTokens(count, depth);
  return { depth, batches: phase === "prefill" ? [fed] : fed.map((token) => [token]) };
}

async function runOnce(runner: Required<Runnable>): Promise<number> {
  const seconds = await runner.repeat(0);
  await runner.rest();
  return seconds;
}

/**
 * Times a peer with all its switches on, and with each one off, and keeps those that pay. The trial has the row's
 * matrices, batch and depth, but is shorter. Decode must read from RAM, so there the smaller model stays whole.
 */
async function bestSwitches(side: Side, each: Case, threads: number): Promise<Switch[]> {
  if (side.switches.length === 0) return [];
  const { size, type, phase, tokens, depth } = each;
  const path = await (phase === "decode" && isSmall(size) ? modelFile : shallowModelFile)(size, type);
  const feeding = feedingOf(each, phase === "decode" ? TRIAL_DECODED : tokens);
  return withProcesses(async (start) => {
    const process = await start(side);
    const runners: Runnable[] = [];
    for (const off of [undefined, ...side.switches]) {
      const options = {
        path,
        contextLength: depth + tokens,
        threads,
        switches: side.switches.filter((on) => on !== off),
      };
      runners.push((await process.open(options, someTokens(depth))).runner(feeding));
    }
    const [allOn, ...oneOff] = await interleave(runners, TRIAL_ROUNDS[phase]);
    return side.switches.filter((_, i) => median(ratios(allOn, oneOff[i])) < CLEAR_GAIN);
  });
}

function checkLogits(sequences: readonly RemoteSequence[]): Promise<void> {
  const results = sequences.map(({ side, way, logits }) => ({
    label: `${side.name} ${way}`.trim(),
    results: async () => [await logits()],
  }));
  return checkResults(results, TOLERANCE);
}

/** A side's seconds, round by round. */
interface Timing extends Pick<RemoteSequence, "side" | "way"> {
  readonly seconds: number[];
}

function comparisonsOf(tokens: number, [ours, ...peers]: readonly Timing[], against: Against): Comparison[] {
  const rateOf = ({ seconds }: Timing): number => median(seconds.map((each) => tokens / each));
  return [...against].map(([side, goal]) => {
    const [peer, own] = [peers.find((each) => each.side === side), { unit: "tokens/s", rate: rateOf(ours), goal }];
    if (!peer) return { ...own, rivals: [], missing: [side.name] };
    const rivals = [{ name: side.name, version: side.version, way: peer.way, rate: rateOf(peer) }];
    return { ...own, rivals, ratio: spreadOf(ratios(peer.seconds, ours.seconds)) };
  });
}

/** Ours, and then each peer that can be loaded, with its best switches. */
async function entrants(against: Against, each: Case, threads: number): Promise<Map<Side, Switch[]>> {
  const sides = new Map<Side, Switch[]>([[OURS, []]]);
  for (const side of against.keys()) if (await canLoad(side)) sides.set(side, await bestSwitches(side, each, threads));
  return sides;
}

/** Each token reads its share of the weights, and the state so far. */
async function decodedBytes({ size, tokens, depth }: Case, path: string): Promise<number> {
  await using file = await openGguf(path);
  const { shareRead, stateBytes } = blueprintOf(size);
  const weights = file.tensors.reduce((sum, tensor) => sum + storedBytes(tensor) * shareRead(tensor.name), 0);
  return tokens * (weights + stateBytes(depth + (tokens + 1) / 2));
}

async function compareSpeeds(each: Case, against: Against, { threads, rounds }: Settings): Promise<Comparison[]> {
  const { size, type, phase, tokens, depth, backend } = each;
  const path = await modelFile(size, type);
  const sides = await entrants(against, each, threads);
  return withProcesses(async (start) => {
    const sequences: RemoteSequence[] = [];
    for (const [side, switches] of sides) {
      const options = { path, contextLength: depth + tokens, threads, switches, backend };
      const sequence = await (await start(side)).open(options, someTokens(depth));
      // A larger model takes seconds over a run, to which a first run adds little once the weights are paged in.
      await runOnce(sequence.runner(feedingOf(each, isSmall(size) ? tokens : tokens / 16)));
      sequences.push(sequence);
    }
    const ram = phase === "decode" && !backend ? await peakOf("read", "native", threads) : undefined;
    const runners = sequences.map((sequence) => sequence.runner(feedingOf(each)));
    const seconds = await interleave([...runners, ...(ram ? [ram] : [])], rounds);
    await checkLogits(sequences);

    const timings = sequences.map(({ side, way }, i) => ({ side, way, seconds: seconds[i] }));
    const comparisons = comparisonsOf(tokens, timings, against);
    if (!ram) return comparisons;
    const gigabytes = (await decodedBytes(each, path)) / 1e9;
    const [own, most] = [
      seconds[0].map((run) => gigabytes / run),
      seconds[runners.length].map((run) => ram.amount / run),
    ];
    const peak = { name: ram.name, rate: median(most), share: median(ratios(own, most)) };
    return comparisons.map((comparison) => ({ ...comparison, peak }));
  });
}

/**
 * The timings of each of `PROMPTS`. Every round has fresh processes, which meet each length once. A peer whose best
 * switches differ between lengths has a process for each set of them.
 */
async function timeFirstUses(model: Model, against: Against, { threads, rounds }: Settings): Promise<Timing[][]> {
  const path = await modelFile(model.size, model.type);
  const fields: [Side, Switch[]][][] = [];
  for (const tokens of PROMPTS) fields.push([...(await entrants(against, { ...prefillOf(model), tokens }, threads))]);
  const keyOf = ([side, switches]: [Side, Switch[]]): string => [side.name, ...switches].join();
  const distinct = new Map(fields.flat().map((entrant) => [keyOf(entrant), entrant]));
  const { prompt, decoded } = FIRST_ANSWER;
  const answer = { depth: 0, batches: [someTokens(prompt), ...someTokens(decoded, prompt).map((token) => [token])] };
  const timings = PROMPTS.map((): Timing[] => []);
  const rotated = <T>(items: readonly T[], by: number): [number, T][] =>
    items.map((_, turn) => (by + turn) % items.length).map((i) => [i, items[i]]);
  for (let round = 0; round < rounds; round++) {
    await withProcesses(async (start) => {
      const opened: Record<string, RemoteSequence> = {};
      for (const [key, [side, switches]] of distinct) {
        const sequence = await (await start(side)).open({ path, contextLength: PROMPT_CONTEXT, threads, switches });
        await runOnce(sequence.runner(answer));
        opened[key] = sequence;
      }
      // The order changes, since one length may leave work behind that serves the next.
      for (const [at, length] of rotated(PROMPTS, round)) {
        const sequences = fields[at].map((entrant) => opened[keyOf(entrant)]);
        for (const [i, { side, way, runner }] of rotated(sequences, round)) {
          timings[at][i] ??= { side, way, seconds: [] };
          timings[at][i].seconds.push(await runOnce(runner({ depth: 0, batches: [someTokens(length, length)] })));
        }
        await checkLogits(sequences);
      }
    });
  }
  return timings;
}

function firstUseRows(model: Model, settings: Settings): Row<Comparison[]>[] {
  const ratio = Math.max(1, (2 * PREFILL_GOALS[cpuClass()]) / 3);
  const against: Against = new Map([[LLAMA, { ratio }]]);
  let timings: Promise<Timing[][]> | undefined;
  return PROMPTS.map((length, at) => ({
    name: `model ${model.size} ${model.type} first prompt of ${length}`,
    async measure() {
      timings ??= timeFirstUses(model, against, settings);
      return comparisonsOf(length, (await timings)[at], against);
    },
  }));
}

export function modelsSuite(settings: Settings): ComparingSuite {
  const row = (each: Case, ...against: [Side, Goal][]): Row<Comparison[]> => ({
    name: nameOf(each),
    measure: () => compareSpeeds(each, new Map(against), settings),
  });
  const rowsOf = (model: Model): Row<Comparison[]>[] => [
    row(prefillOf(model), [LLAMA, { ratio: PREFILL_GOALS[cpuClass()] }], [IK_LLAMA, IK_PREFILL_GOAL]),
    ...firstUseRows(model, settings),
    ...[0, DEPTH].map((depth) => row(decodeOf(model, depth), [LLAMA, DECODE_GOAL], [IK_LLAMA, DECODE_GOAL])),
  ];
  const small: Model = { size: "135M", type: "q4_0" };
  return {
    title: `Llama-shaped models with random weights, threads: ${settings.threads}.`,
    rows: [
      ...(["135M", "1B"] as const).flatMap((size) =>
        (["q4_0", "q8_0", "q4_k_m"] as const).flatMap((type) => rowsOf({ size, type })),
      ),
      ...[prefillOf(small), decodeOf(small)].map((each) => row({ ...each, backend: "wasm" }, [RELEASE, { ratio: 1 }])),
    ],
  };
}

export function familiesSuite(settings: Settings): ComparingSuite {
  const cases = FAMILIES.flatMap((size) => [prefillOf, decodeOf].map((caseOf) => caseOf({ size, type: "q4_k_m" })));
  return {
    title: `A recurrent, a windowed and a mixture-of-experts model with random weights, threads: ${settings.threads}.`,
    rows: cases.map((each) => ({
      name: nameOf(each),
      measure: () => compareSpeeds(each, new Map([[LLAMA, FAMILY_GOALS[each.phase]]]), settings),
    })),
  };
}
