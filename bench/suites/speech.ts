// whisper-base beside whisper.cpp and faster-whisper, from samples to text. Every side decodes one window greedily, in
// English, without timestamps or a second attempt, and must hear nearly the same words.
import { existsSync, mkdirSync, readdirSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { openDevice } from "ggml-ts";
import { convertToGguf } from "ggml-ts/gguf";
import { loadSpeechModel, openRecording } from "ggml-ts/models";
import { type Comparison, spreadOf } from "../comparison.js";
import { figuresFrom } from "../fresh-process.js";
import { CACHE_FOLDER } from "../machine.js";
import { interleave, median, ratios } from "../measure.js";
import { FASTER_WHISPER, startWays, type Transcriber, WHISPER_CPP, type WhisperPeer } from "../peers/whisper.js";
import type { ComparingSuite, Settings, Suite } from "../suite.js";
import { formatGoal } from "../table.js";

const MODEL = "openai/whisper-base";
const CLIPS = "/usr/share/pocketsphinx/test/data/librivox";
const SAMPLE_RATE = 16_000;
/** A turn takes seconds, so it varies little. */
const MOST_ROUNDS = 3;
/** The share of words that may differ, since the peers round otherwise. */
const MOST_WORD_ERRORS = 0.1;
const GOALS = new Map([
  [WHISPER_CPP, 1.5],
  [FASTER_WHISPER, 1],
]);
const SPARE_BYTES = 250e6;
/** Keys and values of 6 layers and 512 channels, for 1,500 audio positions and 448 tokens. */
const STATE_VALUES = 2 * 6 * 512 * (1500 + 448);

type Type = "f32" | "f16" | "q8_0";

/** The five LibriVox clips end to end, which is 25 s. */
async function speech(): Promise<{ samples: Float32Array; path: string }> {
  if (!existsSync(CLIPS)) throw new Error(`${CLIPS} is missing; install Debian's pocketsphinx-testdata`);
  const parts: number[][] = [];
  for (const name of readdirSync(CLIPS)
    .filter((name) => name.endsWith(".wav"))
    .sort()) {
    const recording = await openRecording(join(CLIPS, name), { sampleRate: SAMPLE_RATE });
    parts.push([...(await recording.read().finally(() => recording.close()))]);
  }
  const [samples, path] = [Float32Array.from(parts.flat()), join(CACHE_FOLDER, "librivox.f32")];
  mkdirSync(CACHE_FOLDER, { recursive: true });
  writeFileSync(path, samples);
  return { samples, path };
}

async function modelFile(type: Type): Promise<string> {
  const path = join(CACHE_FOLDER, `whisper-base-${type}.gguf`);
  if (!existsSync(path)) await convertToGguf(`hf:${MODEL}`, path, { type });
  return path;
}

/** The edit distance between two texts' words, as a share of the first's. */
function wordErrorRate(expected: string, actual: string): number {
  const [first, second] = [expected, actual].map((text): string[] => text.toLowerCase().match(/\w+/g) ?? []);
  let row = [...second.keys(), second.length];
  for (const [i, word] of first.entries()) {
    const next = [i + 1];
    for (const [j, other] of second.entries())
      next.push(Math.min(row[j] + Number(word !== other), row[j + 1] + 1, next[j] + 1));
    row = next;
  }
  return row[second.length] / first.length;
}

async function compare(
  type: Type,
  peers: readonly WhisperPeer[],
  { threads, rounds }: Settings,
): Promise<Comparison[]> {
  const { samples, path } = await speech();
  await using device = await openDevice({ backend: "native", threads });
  const model = await loadSpeechModel(device, await modelFile(type));
  const ours = {
    run: () => model.transcribe({ samples, sampleRate: SAMPLE_RATE }, { language: "en", temperature: 0 }),
  };
  const text = await ours.run();
  const started: Transcriber[] = [];
  try {
    const rivals: Transcriber[] = [];
    for (const peer of peers) {
      const ways = startWays(peer, { model: MODEL, type, threads, audio: path });
      started.push(...ways);
      // The first run warms each up, while the others may still be loading.
      for (const way of ways) await way.run();
      const seconds = (await interleave(ways, 1)).flat();
      const best = ways[seconds.indexOf(Math.min(...seconds))];
      if (!(wordErrorRate(text, best.text()) <= MOST_WORD_ERRORS)) {
        throw new Error(`ggml-ts heard "${text}", but ${peer.name} "${best.text()}"`);
      }
      rivals.push(best);
    }
    const seconds = await interleave([ours, ...rivals], Math.min(rounds, MOST_ROUNDS));
    const [own, ...others] = seconds.map((runs) => runs.map((each) => samples.length / SAMPLE_RATE / each));
    return peers.map((peer, i) => ({
      unit: "x real time",
      rate: median(own),
      rivals: [{ name: peer.name, version: peer.version, way: rivals[i].way, rate: median(others[i]) }],
      ratio: spreadOf(ratios(own, others[i])),
      goal: { ratio: GOALS.get(peer) },
    }));
  } finally {
    for (const each of started) each.dispose();
  }
}

export function speechSuite(settings: Settings): ComparingSuite {
  // On a CPU, whisper.cpp's float is f16 and faster-whisper's is f32. The latter's 8-bit weights have a scale for each row.
  const cases: [Type, ...WhisperPeer[]][] = [
    ["f32", FASTER_WHISPER],
    ["f16", WHISPER_CPP],
    ["q8_0", WHISPER_CPP, FASTER_WHISPER],
  ];
  return {
    title: `whisper-base, on 25 s of speech, threads: ${settings.threads}.`,
    rows: cases.map(([type, ...peers]) => ({
      name: `speech whisper-base ${type}`,
      measure: () => compare(type, peers, settings),
    })),
  };
}

export function speechMemorySuite({ threads }: Settings): Suite {
  const megabytes = (bytes: number): string => `${Math.round(bytes / 1e6)} MB`;
  return {
    title: "Transcribing with timed words in a fresh process. The goal is 1.1x the file, plus the caches, plus 250 MB.",
    columns: [
      { heading: "peak RSS", width: 12 },
      { heading: "goal", width: 24 },
    ],
    rows: (["f32", "q8_0"] as const).map((type) => ({
      name: `speech peak RSS, whisper-base ${type}`,
      async measure() {
        const [audio, path] = [(await speech()).path, await modelFile(type)];
        const [peak] = figuresFrom("transcribe", threads, path, audio);
        const most = 1.1 * statSync(path).size + STATE_VALUES * (type === "f32" ? 4 : 2) + SPARE_BYTES;
        return [megabytes(peak), formatGoal(`within ${megabytes(most)}`, peak <= most)];
      },
    })),
  };
}
