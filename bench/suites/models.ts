// Whole language models beside llama.cpp: the same file, tokens and threads, and an f16 cache on both sides.
import { execFileSync } from "node:child_process";
import { openDevice } from "ggml-ts";
import type { QuantizeType } from "ggml-ts/gguf";
import { type LanguageModel, loadModel, perplexity } from "ggml-ts/models";
import { type Comparison, spreadOf } from "../comparison.js";
import { type CpuClass, cpuClass } from "../machine.js";
import { type Contender, checkAgreement, fastest, interleave, median, ratios } from "../measure.js";
import { gpt2File, gpt2FileWithPlainOutput, type ModelSize, modelFile, scramble } from "../models.js";
import type { LlamaSession } from "../peers/llama.js";
import type { ComparingSuite, Settings, Suite } from "../suite.js";
import { formatGoal } from "../table.js";

interface Case {
  readonly size: ModelSize;
  readonly type: QuantizeType;
  readonly phase: "prefill" | "decode";
  /** How many tokens the cache holds beforehand. */
  readonly depth?: number;
}

/** The wider a CPU's integer dot product, the more of the work llama.cpp can give it. */
const PREFILL_GOALS: Readonly<Record<CpuClass, number>> = { avx512: 2.5, avx2: 2, vnni: 1.5, amx: 1.2, arm: 1.5 };
const DECODE_GOAL = 1.3;

const CASES: readonly Case[] = [
  ...(["135M", "1B"] as const).flatMap((size) =>
    (["q4_0", "q8_0", "q4_k_m"] as const).flatMap((type): Case[] => [
      { size, type, phase: "prefill" },
      { size, type, phase: "decode" },
    ]),
  ),
  { size: "135M", type: "q8_0", phase: "decode", depth: 2048 },
  { size: "1B", type: "q4_k_m", phase: "decode", depth: 2048 },
];

const TOKENS = { prefill: 512, decode: 64 };
/** Each side rounds the activations to 8 bits in its own way at every product, and this is the worst of all logits. */
const TOLERANCE = 0.25;

interface Sequence {
  feed(tokens: number[]): unknown;
  truncate(length: number): void;
}

/** Opens a file on both sides, for as long as `use` takes. llama.cpp has it repacked first, and then plain if that differs. */
async function onBothSides<T>(
  path: string,
  contextLength: number,
  threads: number,
  use: (ours: LanguageModel, theirs: LlamaSession[]) => Promise<T>,
): Promise<T> {
  const { LlamaSession } = await import("../peers/llama.js");
  const device = await openDevice({ backend: "native", threads });
  const theirs = [new LlamaSession(path, contextLength, threads)];
  if (theirs[0].way === "repack") theirs.push(new LlamaSession(path, contextLength, threads, false));
  try {
    return await use(await loadModel(device, path), theirs);
  } finally {
    for (const session of theirs) session.dispose();
    await device.dispose();
  }
}

async function compareSpeeds(each: Case, { threads, rounds }: Settings): Promise<Comparison[]> {
  const { size, type, phase, depth = 0 } = each;
  const goal = phase === "prefill" ? PREFILL_GOALS[cpuClass()] : DECODE_GOAL;
  const contextLength = depth + TOKENS[phase];
  return onBothSides(await modelFile(size, type), contextLength, threads, async (model, llamas) => {
    const session = model.createSession({ contextLength });
    const tokens = Array.from({ length: contextLength }, (_, i) => scramble(i) % model.vocabularySize);
    const [past, timed] = [tokens.slice(0, depth), tokens.slice(depth)];
    const batches = phase === "prefill" ? [timed] : timed.map((token) => [token]);

    async function contender(label: string, sequence: Sequence, logits?: () => Float32Array): Promise<Contender> {
      if (depth > 0) await sequence.feed(past);
      let last: unknown;
      return {
        label,
        async run() {
          sequence.truncate(depth);
          for (const batch of batches) last = await sequence.feed(batch);
        },
        results: async () => [logits?.() ?? (last as Float32Array)],
        dispose() {},
      };
    }
    const contenders = [await contender("ggml-ts", session)];
    for (const llama of llamas) {
      const way = await contender(`llama.cpp ${llama.way}`, llama, () => llama.logits());
      contenders.push({ ...way, rest: () => llama.rest() });
      llama.rest();
    }
    await checkAgreement(contenders, TOLERANCE);
    const best = await fastest(contenders.slice(1));
    const { version, way } = llamas[contenders.indexOf(best) - 1];
    const seconds = await interleave([contenders[0], best], rounds);
    const [ours, theirs] = seconds.map((runs) => runs.map((run) => timed.length / run));
    const rivals = [{ name: "llama.cpp", version, way, rate: median(theirs) }];
    return [
      { unit: "tokens/s", rate: median(ours), rivals, ratio: spreadOf(ratios(ours, theirs)), goal: { ratio: goal } },
    ];
  });
}

export function modelsSuite(settings: Settings): ComparingSuite {
  return {
    title:
      `Llama-shaped models with random weights, threads: ${settings.threads}. ` +
      "llama.cpp has flash attention, and repacks its weights where that is faster.",
    rows: CASES.map((each) => ({
      name: `model ${each.size} ${each.type} ${each.phase} ${TOKENS[each.phase]}${each.depth ? `, ${each.depth} deep` : ""}`,
      measure: () => compareSpeeds(each, settings),
    })),
  };
}

const CHUNK = { tokens: 256, count: 8 };
const MOST_DIFFERENCE = 0.01;
/** One version of docs/architecture.md: English that the model has never seen, and that no edit changes. */
const TEXT_BLOB = "8cbf9592fdf6d1c96b1cea38b8b5bf4348850edd";

function scoredText(): string {
  try {
    const options = { cwd: new URL(".", import.meta.url), encoding: "utf8", stdio: "pipe" } as const;
    return execFileSync("git", ["cat-file", "blob", TEXT_BLOB], options);
  } catch (cause) {
    throw new Error("the perplexity rows take their text from git's history, so they need a full clone", { cause });
  }
}

/** The measure that `perplexity` takes: the second half of each chunk is scored. */
function perplexityIn(llama: LlamaSession, tokens: readonly number[]): number {
  const losses: number[] = [];
  for (let start = 0; start < tokens.length; start += CHUNK.tokens) {
    llama.truncate(0);
    llama.feed(tokens.slice(start, start + CHUNK.tokens), "all");
    for (let i = CHUNK.tokens / 2; i < CHUNK.tokens - 1; i++) {
      const logits = llama.logits(i);
      const target = logits[tokens[start + i + 1]];
      losses.push(Math.log(logits.reduce((sum, logit) => sum + Math.exp(logit - target), 0)));
    }
  }
  return Math.exp(losses.reduce((sum, loss) => sum + loss) / losses.length);
}

async function comparePerplexities(path: string, threads: number): Promise<string[]> {
  return onBothSides(path, CHUNK.tokens, threads, async (model, [llama]) => {
    const tokens = model.tokenizer.encode(scoredText()).slice(0, CHUNK.tokens * CHUNK.count);
    const score = async (each: LanguageModel): Promise<number> =>
      (await perplexity(each, tokens, { contextLength: CHUNK.tokens })).perplexity;
    await using device = await openDevice({ threads });
    const inF32 = await score(await loadModel(device, path, { type: "f32" }));
    const [ours, theirs] = [await score(model), perplexityIn(llama, tokens)];
    const goal = formatGoal(`within ${100 * MOST_DIFFERENCE}%`, Math.abs(ours / theirs - 1) <= MOST_DIFFERENCE);
    return [...[inF32, ours, theirs].map((each) => each.toFixed(2)), (ours / theirs).toFixed(4), goal];
  });
}

export function perplexitySuite({ threads }: Settings): Suite {
  const files = { ", f16 output": gpt2FileWithPlainOutput, "": gpt2File };
  return {
    title:
      `Perplexity of GPT-2 (a download of 550 MB) on ${CHUNK.count} chunks of ${CHUNK.tokens} tokens of a fixed version of docs/architecture.md. ` +
      "The first column decodes the same file to f32, and rounds no activations.\nGPT-2's last activations have " +
      "outliers. With a quantised output layer, llama.cpp rounds them together with the rest, and ggml-ts does not.",
    columns: ["in f32", "ggml-ts", "llama.cpp", "ours / theirs", "goal"].map((heading) => ({
      heading,
      width: heading.length,
    })),
    rows: Object.entries(files).flatMap(([variant, fileOf]) =>
      (["q8_0", "q4_0", "q4_k_m"] as const).map((type) => ({
        name: `perplexity, ${type}${variant}`,
        measure: async () => comparePerplexities(await fileOf(type), threads),
      })),
    ),
  };
}
