// `ggml-ts embed`, `rerank`, `classify` and `classify-tokens`: each reads texts, and prints a line of JSON for each.
import { labelOfPath } from "../base/host/files.js";
import { ProgressLine } from "../base/host/progress-line.js";
import { type Device, GgmlError } from "../index.js";
import {
  type Aggregation,
  type BatchOptions,
  type EmbeddingModel,
  type LoadNetworkOptions,
  loadEmbeddingModel,
  loadReranker,
  loadTextClassifier,
  loadTokenClassifier,
  type Pooling,
  type Scoring,
} from "../models/index.js";
import { type ModelFlags, withLoadingBar } from "./load-model.js";
import { counted, escaped, f32Text, print } from "./output.js";
import { readTextFile } from "./text-file.js";

interface TextFlags extends Pick<ModelFlags, "type" | "gpuLayers"> {
  readonly prompt?: string[];
  readonly file?: string;
  readonly truncate?: boolean;
}

export interface EmbedFlags extends TextFlags {
  readonly pooling?: Pooling;
  readonly normalize?: boolean;
  readonly prefix?: string;
  readonly promptName?: string;
}

export interface RerankFlags extends TextFlags {
  readonly query: string;
  readonly topK?: number;
  readonly scoring?: "sigmoid" | "none";
}

export interface ClassifyFlags extends TextFlags {
  readonly pair?: string;
  readonly scoring?: Scoring;
}

export interface ClassifyTokensFlags extends TextFlags {
  readonly aggregation?: Aggregation;
  readonly stride?: number;
}

type Encoder = EmbeddingModel["encoder"];

interface Input {
  /** Names it in an error. */
  readonly origin: string;
  readonly text: string;
}

/** Results are printed a batch at a time, so that a large file's are never all in memory. */
const TEXTS_PER_BATCH = 1024;

export async function embed(device: Device, source: string, flags: EmbedFlags, signal: AbortSignal): Promise<void> {
  const { pooling, normalize, truncate } = flags;
  const inputs = await readInputs(flags, signal);
  const model = await load(flags, signal, (options) =>
    loadEmbeddingModel(device, source, { ...options, pooling, normalize }),
  );
  const prefix = model.prefixFor(flags);
  if (!truncate) checkLengths(model.encoder, inputs, (text) => ({ text, prefix }));
  await printInBatches("embedding", inputs, async (texts, onProgress) => {
    const vectors = await model.embed(texts, { prefix, truncate, signal, onProgress });
    return vectors.map((vector) => `[${Array.from(vector, f32Text)}]`);
  });
}

export async function rerank(device: Device, source: string, flags: RerankFlags, signal: AbortSignal): Promise<void> {
  const { query, topK, scoring, truncate } = flags;
  const inputs = await readInputs(flags, signal);
  const model = await load(flags, signal, (options) => loadReranker(device, source, options));
  const paired = inputs.map(({ origin, text }) => ({ origin: `the query with ${origin}`, text }));
  if (!truncate) checkLengths(model.encoder, paired, (textPair) => ({ text: query, textPair }));
  const rank = async (texts: string[], onProgress: BatchOptions["onProgress"]): Promise<string[]> =>
    (await model.rerank(query, texts, { topK, scoring, truncate, signal, onProgress })).map(jsonLine);
  await printInBatches("reranking", inputs, rank, inputs.length);
}

export async function classify(
  device: Device,
  source: string,
  flags: ClassifyFlags,
  signal: AbortSignal,
): Promise<void> {
  const { pair: textPair, scoring, truncate } = flags;
  const inputs = await readInputs(flags, signal);
  const model = await load(flags, signal, (options) => loadTextClassifier(device, source, options));
  if (!truncate) checkLengths(model.encoder, inputs, (text) => ({ text, textPair }));
  await printInBatches("classifying", inputs, async (texts, onProgress) => {
    const given = textPair === undefined ? texts : texts.map((text) => ({ text, textPair }));
    return (await model.classify(given, { scoring, truncate, signal, onProgress })).map(jsonLine);
  });
}

export async function classifyTokens(
  device: Device,
  source: string,
  flags: ClassifyTokensFlags,
  signal: AbortSignal,
): Promise<void> {
  const { aggregation, stride, truncate } = flags;
  // An entity's offsets index its line, so the indentation stays.
  const inputs = await readInputs(flags, signal, (line) => line.trimEnd());
  const model = await load(flags, signal, (options) => loadTokenClassifier(device, source, options));
  if (!truncate && stride === undefined) {
    checkLengths(model.encoder, inputs, (text) => ({ text }), "add --stride or --truncate");
  }
  await printInBatches("classifying", inputs, async (texts, onProgress) =>
    (await model.classify(texts, { aggregation, stride, truncate, signal, onProgress })).map(jsonLine),
  );
}

function load<Model>(
  { type, gpuLayers }: TextFlags,
  signal: AbortSignal,
  loader: (options: LoadNetworkOptions) => Promise<Model>,
): Promise<Model> {
  return withLoadingBar((onProgress) => loader({ type, gpuLayers, signal, onProgress }));
}

/** Fails before anything has been printed. */
function checkLengths(
  encoder: Encoder,
  inputs: readonly Input[],
  inputOf: (text: string) => Parameters<Encoder["tokenize"]>[0],
  fix = "add --truncate",
): void {
  for (const { origin, text } of inputs) encoder.tokenize(inputOf(text), origin, false, fix);
}

async function printInBatches(
  activity: string,
  inputs: readonly Input[],
  linesFor: (texts: string[], onProgress: BatchOptions["onProgress"]) => Promise<string[]>,
  size = TEXTS_PER_BATCH,
): Promise<void> {
  const bar = new ProgressLine();
  for (let start = 0; start < inputs.length; start += size) {
    const texts = inputs.slice(start, start + size).map(({ text }) => text);
    const onProgress = ({ texts }: { texts: number }): void =>
      bar.draw(activity, (start + texts) / inputs.length, () => `of ${counted(inputs.length, "text")}`);
    const lines = await linesFor(texts, onProgress).finally(() => bar.clear());
    await print(lines.map((line) => `${line}\n`).join(""));
  }
}

/** Scores have the digits of f32, in which they were computed. */
function jsonLine(result: unknown): string {
  return escaped(
    JSON.stringify(result, (key, value) => (key === "score" ? Number(f32Text(Math.fround(value))) : value)),
  );
}

async function readInputs(
  { prompt = [], file }: TextFlags,
  signal: AbortSignal,
  trim = (line: string): string => line.trim(),
): Promise<Input[]> {
  const lines = file === undefined ? [] : (await readTextFile(file, signal)).split("\n");
  const label = file && labelOfPath(file);
  const inputs = [
    ...prompt.map((text, i) => ({ origin: `prompt ${i + 1}`, text })),
    ...lines.map((line, i) => ({ origin: `line ${i + 1} of ${label}`, text: trim(line) })).filter(({ text }) => text),
  ];
  if (inputs.length > 0) return inputs;
  throw new GgmlError("ARGUMENT", label ? `${label} has no text` : "give a text with -p, or a file of them with -f");
}
