// A model's whole life: train it on handwritten digits, save it, quantise it, load it again and test it.
import { mkdtemp, readFile, rm, stat } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { gunzipSync } from "node:zlib";
import { checkDestinations, FILE_KINDS } from "../formats/destination.js";
import { localPath } from "../formats/locate.js";
import { convertTensors, openGguf, writeGguf } from "../gguf.js";
import { crossEntropy, type Device, type Tensor, Weights } from "../index.js";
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

const HIDDEN = 128;
const EPOCHS = 40;

/** The model only builds a graph, and works on f32 and quantised weights alike. */
function classifier(weights: Weights): Model<Digits> {
  const linear = (x: Tensor, name: string): Tensor =>
    x.linear(weights.get(`${name}.weight`), weights.get(`${name}.bias`));
  return {
    parameters: weights,
    loss({ images, labels }) {
      const scores = linear(linear(images.div(BRIGHTEST), "hidden").relu(), "output");
      return { loss: crossEntropy(scores, labels), accuracy: accuracy(scores, labels) };
    },
  };
}

function randomWeights(device: Device): Weights {
  const nn = layers(device);
  const parts = Object.entries({ hidden: nn.linear(PIXELS, HIDDEN), output: nn.linear(HIDDEN, CLASSES) });
  return new Weights(
    parts.flatMap(([layer, { parameters }]) =>
      Object.entries(parameters).map(([name, each]) => [`${layer}.${name}`, each] as const),
    ),
  );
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

/** The share of the digits for which the model in a file gives the right class the highest score. */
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

/** Runs the demo. The quantised model is kept as a GGUF file at `output`, if that is given. */
export async function demo(
  device: Device,
  { output, signal }: { output?: string; signal?: AbortSignal } = {},
): Promise<void> {
  await checkDestinations({ "--output": { path: output, kind: FILE_KINDS.classifier } });
  const { backend, threads, fallbackReason } = device.info;
  console.log(`backend: ${backend}, ${threads} ${threads === 1 ? "thread" : "threads"}`);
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

// The handwritten digits that the demo learns.

export const PIXELS = 64;
export const CLASSES = 10;
export const BRIGHTEST = 16;

/** Each image is 8 rows of 8 pixels. */
export type Digits = Record<"images" | "labels", Tensor>;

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
