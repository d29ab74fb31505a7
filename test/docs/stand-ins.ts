// A user's project, with a tiny stand-in for each file and each model on the hub that an example names.
import {
  cpSync,
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  statSync,
  symlinkSync,
  writeFileSync,
} from "node:fs";
import { join } from "node:path";
import { convertToGguf, tensorsOf, writeGguf } from "ggml-ts/gguf";
import { ROOT } from "../api/installed.js";
import { startHub } from "../formats/mock-hub.js";
import { scratchFolder } from "../formats/support.js";
import { chatFolder } from "../models/chat-support.js";
import { encoderFolder } from "../models/encoders.js";
import { wavHeader } from "../models/speech-support.js";
import { ggufImatrix } from "../quantize/made-up-models.js";
import { idxBytes } from "../support/idx.js";

const PROSE = "Dear reader, the cat sat on the mat, and then it slept.\n";
const ones = (length: number): number[] => new Array(length).fill(1);

/** A Llama with a chat template, and room for any example's context. */
function languageFolder(): string {
  const folder = chatFolder("smollm2");
  const config = JSON.parse(readFileSync(join(folder, "config.json"), "utf8"));
  writeFileSync(join(folder, "config.json"), JSON.stringify({ ...config, max_position_embeddings: 4096 }));
  return folder;
}

const languageGguf = (type: "f16" | "q8_0") => (path: string) => convertToGguf(languageFolder(), path, { type });
const text = (lines: number) => (path: string) => writeFileSync(path, PROSE.repeat(lines));

function recording(path: string): void {
  const samples = Float32Array.from({ length: 20_000 }, (_, i) => Math.sin(i / 9) / 2);
  writeFileSync(path, Buffer.concat([wavHeader(16_000, samples.length), new Uint8Array(samples.buffer)]));
}

function idxFolder(path: string): void {
  mkdirSync(path);
  const labels = Array.from({ length: 40 }, (_, i) => i % 2);
  const pixels = labels.flatMap((label) => ones(64).fill(255 * label));
  for (const part of ["train", "t10k"]) {
    writeFileSync(join(path, `${part}-images-idx3-ubyte`), idxBytes([labels.length, 8, 8], pixels));
    writeFileSync(join(path, `${part}-labels-idx1-ubyte`), idxBytes([labels.length], labels));
  }
}

const FILES: Record<string, (path: string) => unknown> = {
  "model.gguf": languageGguf("f16"),
  "model-f16.gguf": languageGguf("f16"),
  "gpt2-q4_k_m.gguf": languageGguf("q8_0"),
  "smollm2-q8_0.gguf": languageGguf("q8_0"),
  "./my-model": (path) => cpSync(languageFolder(), path, { recursive: true }),
  "encoder.gguf": (path) =>
    writeGguf(path, { tensors: tensorsOf({ weight: { data: new Float32Array(5120), shape: [512, 1, 10] } }) }),
  "imatrix.gguf": async (path) =>
    writeFileSync(
      path,
      await ggufImatrix({ "blk.0.attn_q.weight.in_sum2": [ones(32)], "blk.0.attn_q.weight.counts": [[1]] }),
    ),
  "letters.txt": text(50),
  "wiki.test.raw": text(50),
  "questions.txt": text(1),
  "sentences.txt": text(2),
  "clip.wav": recording,
  "talk.wav": recording,
  "./mnist": idxFolder,
};

const REPOSITORIES: Record<string, () => string> = {
  "openai-community/gpt2": languageFolder,
  "HuggingFaceTB/SmolLM2-135M-Instruct": languageFolder,
  "sentence-transformers/all-MiniLM-L6-v2": () => join(ROOT, "test/fixtures/embeddings/bert"),
  "openai/whisper-base": () => join(ROOT, "test/fixtures/speech/whisper/multilingual"),
  "cross-encoder/ms-marco-MiniLM-L6-v2": () => encoderFolder("bert-reranker"),
  "distilbert/distilbert-base-uncased-finetuned-sst-2-english": () => encoderFolder("distilbert-classifier"),
  "dslim/bert-base-NER": () => encoderFolder("bert-tagger"),
  "facebook/wav2vec2-base-960h": () => join(ROOT, "test/fixtures/speech/models/base"),
};

/** A folder that lasts for one test, as `npm install /path/to/the/clone` leaves it. */
export function emptyProject(): string {
  const folder = scratchFolder();
  mkdirSync(join(folder, "node_modules"));
  symlinkSync(ROOT, join(folder, "node_modules/ggml-ts"), "junction");
  return folder;
}

export async function addFilesNamedIn(code: string, folder: string): Promise<void> {
  const words = code.split(/[\s"']/);
  for (const [name, make] of Object.entries(FILES)) {
    if (words.includes(name) && !existsSync(join(folder, name))) await make(join(folder, name));
  }
}

export const repositoryIn = (code: string): string | undefined => /\bhf:([\w.-]+\/[\w.-]+)/.exec(code)?.[1];

/** Points the environment at a mock of the hub, with the repository that the code names, if it names one. */
export async function mockHubFor(code: string): Promise<void> {
  const name = repositoryIn(code);
  if (name === undefined) return;
  if (!(name in REPOSITORIES)) throw new Error(`test/docs/stand-ins.ts has no stand-in for hf:${name}`);
  const folder = REPOSITORIES[name]();
  const paths = readdirSync(folder, { recursive: true, encoding: "utf8" });
  const files = paths
    .filter((path) => statSync(join(folder, path)).isFile())
    .map((path) => [path.replaceAll("\\", "/"), readFileSync(join(folder, path))]);
  await startHub(Object.fromEntries(files), name);
}
