// `ggml-ts embed`: prints an embedding for each text.
import { labelOfPath } from "../base/host/files.js";
import { ProgressLine } from "../base/host/progress-line.js";
import { type Device, GgmlError } from "../index.js";
import { loadEmbeddingModel, type Pooling } from "../models/index.js";
import { type ModelFlags, withLoadingBar } from "./load-model.js";
import { counted, f32Text, print } from "./output.js";
import { readTextFile } from "./text-file.js";

export interface EmbedFlags extends Pick<ModelFlags, "type" | "gpuLayers"> {
  readonly prompt?: string[];
  readonly file?: string;
  readonly pooling?: Pooling;
  readonly normalize?: boolean;
  readonly prefix?: string;
  readonly truncate?: boolean;
}

/** Embeddings are printed a batch at a time, so that a large file's are never all in memory. */
const TEXTS_PER_BATCH = 1024;

export async function embed(device: Device, source: string, flags: EmbedFlags, signal: AbortSignal): Promise<void> {
  const { type, gpuLayers, pooling, normalize, prefix, truncate } = flags;
  const inputs = await readInputs(flags, signal);
  const model = await withLoadingBar((onProgress) =>
    loadEmbeddingModel(device, source, { type, gpuLayers, pooling, normalize, prefix, signal, onProgress }),
  );
  for (const { origin, text } of truncate ? [] : inputs) {
    const limit = model.maxContextLength;
    const length = model.tokenizer.encodeWithin(text, limit)?.length;
    if (length !== undefined && length <= limit) continue;
    const lengths = `${origin} has ${length ?? `over ${limit}`} tokens, but the model takes ${limit}`;
    throw new GgmlError("ARGUMENT", `${lengths}; split it, or add --truncate`);
  }
  const bar = new ProgressLine();
  for (let start = 0; start < inputs.length; start += TEXTS_PER_BATCH) {
    const texts = inputs.slice(start, start + TEXTS_PER_BATCH).map(({ text }) => text);
    const onProgress = ({ texts }: { texts: number }): void =>
      bar.draw("embedding", (start + texts) / inputs.length, () => `of ${counted(inputs.length, "text")}`);
    const vectors = await model.embed(texts, { truncate, signal, onProgress }).finally(() => bar.clear());
    await print(vectors.map((vector) => `[${Array.from(vector, f32Text)}]\n`).join(""));
  }
}

async function readInputs(
  { prompt = [], file }: EmbedFlags,
  signal: AbortSignal,
): Promise<{ origin: string; text: string }[]> {
  const lines = file === undefined ? [] : (await readTextFile(file, signal)).split("\n");
  const label = file && labelOfPath(file);
  const inputs = [
    ...prompt.map((text, i) => ({ origin: `prompt ${i + 1}`, text })),
    ...lines.map((line, i) => ({ origin: `line ${i + 1} of ${label}`, text: line.trim() })).filter(({ text }) => text),
  ];
  if (inputs.length > 0) return inputs;
  throw new GgmlError("ARGUMENT", label ? `${label} has no text` : "give a text with -p, or a file of them with -f");
}
