// Adds a LoRA adapter to a model's weights as they stream into a new GGUF file.
import { checkFinite, checkOptions } from "../base/checks.js";
import { throwIfAborted } from "../base/errors.js";
import { isQuantized, type TensorSource } from "../dtypes/layout.js";
import { checkDestinations, FILE_KINDS } from "../formats/destination.js";
import { type GgufFile, openGguf } from "../formats/gguf/open.js";
import { type GgufWriteOptions, writeGguf } from "../formats/gguf/write.js";
import { type FileSource, localPath } from "../formats/locate.js";
import { blockwiseReader, type LazyTensor, lazyTensorsOf } from "../formats/tensors/lazy-tensor.js";
import { recode } from "../formats/tensors/recode.js";
import { TensorTable } from "../formats/tensors/sources.js";
import { openDevice, type Program, type Tensor } from "../index.js";
import { openSource, WEIGHT_FILES } from "../models/files.js";
import { type AdaptedWeight, adaptedWeights, checkAdapter, factorName, updateScale } from "../models/lora/adapter.js";
import { convertTensors } from "../quantize/convert.js";
import { convertModel, withF16OverflowCheck } from "./model.js";

export interface MergeOptions extends GgufWriteOptions {
  /** Multiplies what the adapter adds. The default is 1. */
  readonly loraScale?: number;
}

const [EMBEDDING, OUTPUT] = ["token_embd", "output"];

/** `weight + left * right`, for some of a weight's rows. */
type Update = Program<Record<"weight" | "left" | "right", Tensor>, Tensor>;

export async function mergeModel(
  model: FileSource,
  lora: FileSource,
  output: string | URL,
  options: MergeOptions,
): Promise<void> {
  const { loraScale = 1, ...writing } = checkOptions(options, ["loraScale", "signal", "onProgress", "onWarning"]);
  const transfer = { signal: writing.signal, onProgress: writing.onProgress };
  checkFinite("loraScale", loraScale, 0);
  const path = localPath(output);
  throwIfAborted(writing.signal);
  await checkDestinations(
    { "the output": { path, kind: FILE_KINDS.model } },
    { "the model": model, "the adapter": lora },
  );

  const adapter = await openGguf(lora, transfer);
  const opened: { close(): Promise<void> }[] = [adapter];
  try {
    const source = await openSource(model, WEIGHT_FILES, transfer);
    if ("file" in source) opened.push(source.file);
    const device = await openDevice();
    opened.push({ close: (): Promise<void> => device.dispose() });
    const update: Update = device.compile(({ weight, left, right }) => weight.add(left.matmul(right)));
    const merge = (tensors: TensorSource, architecture: string): TensorSource =>
      merged(tensors, adapter, { alpha: checkAdapter(adapter, [architecture]), loraScale, update });
    if ("folder" in source) return await convertModel(model, path, writing, merge);

    const { metadata } = source.file;
    const exact = merge(source.file, String(metadata.get("general.architecture")));
    const stored = new Map(source.file.tensors.map(({ name, dtype }) => [name, dtype]));
    // Rounding to the old quantised type would lose most of a small update.
    const narrowed = convertTensors(exact, ({ name, dtype }) => {
      const before = stored.get(name) ?? stored.get(`${EMBEDDING}.weight`) ?? dtype;
      return before !== dtype && isQuantized(before) ? "f16" : before;
    });
    await writeGguf(path, { metadata, tensors: withF16OverflowCheck(narrowed, exact) }, writing);
  } finally {
    await Promise.all(opened.map((each) => each.close()));
  }
}

/** The model's tensors, with the adapted ones in f32. */
function merged(
  model: TensorSource,
  adapter: GgufFile,
  { alpha, loraScale, update }: { readonly alpha: number; readonly loraScale: number; readonly update: Update },
): TensorSource {
  const tensors = new Map(lazyTensorsOf(model).map((tensor) => [tensor.name, tensor]));
  const embedding = tensors.get(`${EMBEDDING}.weight`);
  const weightOf = (layer: string): LazyTensor | undefined =>
    tensors.get(`${layer}.weight`) ?? (layer === OUTPUT ? embedding : undefined);
  const layers = adaptedWeights(adapter.tensors, (layer) => {
    const shape = weightOf(layer)?.shape;
    return shape && shape.length >= 2 ? { shape, isLookup: layer === EMBEDDING } : undefined;
  });
  // An adapter changes the embedding or the output layer alone, so tied ones part.
  if (embedding && (layers.has(EMBEDDING) || layers.has(OUTPUT))) {
    tensors.set(`${OUTPUT}.weight`, { ...(weightOf(OUTPUT) as LazyTensor), name: `${OUTPUT}.weight` });
  }
  for (const [layer, adapted] of layers) {
    const scale = updateScale(loraScale, alpha, adapted.rank);
    const read = (): Promise<Factors> => readFactors(adapter, layer, adapted, scale);
    tensors.set(`${layer}.weight`, withUpdate(weightOf(layer) as LazyTensor, adapted.rank, read, update));
  }
  return new TensorTable("the merged model", [...tensors.values()]);
}

/** `[rows, rank]`, scaled, and `[rank, columns]` for each matrix of the weight. */
type Factors = readonly [left: Float32Array, right: Float32Array];

async function readFactors(
  adapter: GgufFile,
  layer: string,
  { rank, isLookup }: AdaptedWeight,
  scale: number,
): Promise<Factors> {
  const read = async (factor: "a" | "b"): Promise<Float32Array> =>
    Float32Array.from((await adapter.read(factorName(layer, factor))).data as Float32Array);
  const [a, b] = [await read("a"), await read("b")];
  if (!isLookup) return [b.map((value) => value * scale), a];
  const columns = b.length / rank;
  return [a.map((value) => value * scale), b.map((_, i) => b[(i % columns) * rank + Math.floor(i / columns)])];
}

function withUpdate(tensor: LazyTensor, rank: number, read: () => Promise<Factors>, update: Update): LazyTensor {
  const floats = recode(tensor, "f32");
  const [rows, columns] = tensor.shape.slice(-2);
  let factors: Promise<Factors> | undefined;
  const readRange = blockwiseReader("f32", columns, async (bytes, first, count) => {
    factors ??= read();
    const [left, right] = await factors;
    const values = new Float32Array(count);
    await floats.readRange(new Uint8Array(values.buffer), 4 * first);
    // A stack of experts has factors for each.
    for (let done = 0; done < count / columns; ) {
      const row = first / columns + done;
      const matrix = Math.floor(row / rows);
      const length = Math.min(count / columns - done, (matrix + 1) * rows - row);
      const part = values.subarray(done * columns, (done + length) * columns);
      const { data } = await update.run({
        weight: { data: part, shape: [length, columns] },
        left: { data: left.subarray(row * rank, (row + length) * rank), shape: [length, rank] },
        right: { data: right.subarray(matrix * rank * columns, (matrix + 1) * rank * columns), shape: [rank, columns] },
      });
      part.set(data as Float32Array);
      done += length;
    }
    bytes.set(new Uint8Array(values.buffer));
    if ((first + count) / columns === left.length / rank) factors = undefined;
  });
  return { name: tensor.name, dtype: "f32", shape: tensor.shape, readRange };
}
