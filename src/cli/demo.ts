// `ggml-ts demo`: trains an MLP on handwritten digits, saves it as GGUF, quantises it, loads it again and tests it.
import { mkdtemp, readFile, rm, stat } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { gunzipSync } from "node:zlib";
import { checkDestinations, FILE_KINDS } from "../formats/destination.js";
import { localPath } from "../formats/locate.js";
import { convertTensors, openGguf, writeGguf } from "../gguf.js";
import { crossEntropy, type Device, type Tensor, type Weights } from "../index.js";
import {
  accuracy,
  adamW,
  type Dataset,
  dataset,
  evaluate,
  fit,
  layers,
  linearDecay,
  type Model,
  splitDataset,
} from "../train/index.js";
import { namedWeights } from "./image-classifier.js";
import { counted } from "./output.js";

/** Each image is 8 rows of 8 pixels. */
type Digits = Record<"images" | "labels", Tensor>;

const HIDDEN = 128;
const EPOCHS = 40;

const PIXELS = 64;
const CLASSES = 10;
const MAX_PIXEL = 16;

/** Keeps the quantised model at `output`, if that is given. */
export async function demo(
  device: Device,
  { output, signal }: { output?: string; signal?: AbortSignal } = {},
): Promise<void> {
  await checkDestinations({ "--output": { path: output, kind: FILE_KINDS.classifier } });
  const { backend, threads, fallbackReason } = device.info;
  console.log(`backend: ${backend}, ${counted(threads, "thread")}`);
  if (fallbackReason !== undefined) console.log(`native code is not available: ${fallbackReason}`);

  const { training, validation: testSet } = splitDataset(await readDigits(), 0.2);
  console.log(`data: ${training.size} handwritten digits to train on, ${testSet.size} held out`);

  const weights = randomWeights(device);
  await train(weights, training, signal);

  const folder = await mkdtemp(join(tmpdir(), "ggml-ts-demo-"));
  try {
    const [exact, quantized] = [join(folder, "digits-f32.gguf"), output ?? join(folder, "digits-q8_0.gguf")];
    await writeGguf(exact, { metadata: { "general.architecture": "mlp", "general.name": "digits" }, tensors: weights });
    await quantize(exact, quantized);
    const kept = output === undefined ? "" : `, kept at ${output}`;
    console.log(`saved as GGUF: ${await kilobytes(exact)} in f32, ${await kilobytes(quantized)} in q8_0${kept}`);
    console.log(`test accuracy: ${(100 * (await testAccuracy(device, quantized, testSet))).toFixed(1)}%`);
  } finally {
    await weights.dispose();
    await rm(folder, { recursive: true, force: true });
  }
}

async function readDigits(): Promise<Dataset<Digits>> {
  const csv = gunzipSync(await readFile(new URL("../../data/digits.csv.gz", import.meta.url))).toString();
  const rows = csv
    .trim()
    .split("\n")
    .map((row) => row.split(",").map(Number));
  return dataset({
    images: { data: Uint8Array.from(rows.flatMap((row) => row.slice(0, PIXELS))), shape: [rows.length, PIXELS] },
    labels: Uint8Array.from(rows, (row) => row[PIXELS]),
  });
}

/** The model only builds a graph, and works on f32 and quantised weights alike. */
function classifier(weights: Weights): Model<Digits> {
  const linear = (x: Tensor, name: string): Tensor =>
    x.linear(weights.get(`${name}.weight`), weights.get(`${name}.bias`));
  return {
    parameters: weights,
    loss({ images, labels }) {
      const logits = linear(linear(images.div(MAX_PIXEL), "hidden").relu(), "output");
      return { loss: crossEntropy(logits, labels), accuracy: accuracy(logits, labels) };
    },
  };
}

function randomWeights(device: Device): Weights {
  const nn = layers(device);
  return namedWeights({ hidden: nn.linear(PIXELS, HIDDEN).parameters, output: nn.linear(HIDDEN, CLASSES).parameters });
}

async function train(weights: Weights, digits: Dataset<Digits>, signal: AbortSignal | undefined): Promise<void> {
  const optimizer = adamW(weights);
  // The forward pass, the backward pass and the update become one program.
  const history = await fit(classifier(weights), digits, {
    optimizer,
    epochs: EPOCHS,
    batchSize: 64,
    signal,
    schedule: linearDecay(0.01),
    onEpoch({ epoch, training }) {
      if (epoch === 1 || epoch % 10 === 0)
        console.log(`epoch ${String(epoch).padStart(2)}: loss ${training.loss.mean.toFixed(4)}`);
    },
  });
  const seconds = history.reduce((total, epoch) => total + epoch.seconds, 0);
  const perSecond = Math.round((EPOCHS * digits.size) / seconds);
  console.log(`speed: ${perSecond.toLocaleString("en")} images a second, trained in ${seconds.toFixed(2)} s`);
  await optimizer.dispose();
}

/** Copies a GGUF file, with its matrices in q8_0. */
async function quantize(from: string, to: string): Promise<void> {
  const file = await openGguf(from);
  const tensors = convertTensors(file, ({ shape }) => (shape.length === 2 ? "q8_0" : undefined));
  const metadata = file.metadata.with({ "general.quantization_version": 2 });
  await writeGguf(to, { metadata, tensors }).finally(() => file.close());
}

/** Loads a model from a file, and returns its top-1 accuracy. */
async function testAccuracy(device: Device, path: string, digits: Dataset<Digits>): Promise<number> {
  const file = await openGguf(path);
  const weights = await device.load(file).finally(() => file.close());
  const metrics = await evaluate(classifier(weights), digits, { batchSize: digits.size });
  await weights.dispose();
  return metrics.accuracy.mean;
}

async function kilobytes(path: string): Promise<string> {
  return `${((await stat(localPath(path))).size / 1000).toFixed(1)} kB`;
}
