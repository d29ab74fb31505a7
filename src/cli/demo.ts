// A model's whole life: train it on handwritten digits, save it, quantise it, load it again and test it.
import { mkdtemp, rm, stat } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { convertTensors, openGguf, writeGguf } from "../gguf.js";
import { crossEntropy, type Device, grad, type Tensor, type Variable, Weights } from "../index.js";
import { adamW } from "../train/index.js";
import { batchOf, CLASSES, type Digit, PIXELS, type Random, readDigits, seededRandom, shuffled } from "./demo-data.js";

const SEED = 1;
const HIDDEN = 128;
const EPOCHS = 40;
const BATCH = 64;
const LEARNING_RATE = 0.01;

/** The model: a score for each class. It only builds a graph, and works on f32 and quantised weights alike. */
function classify(weights: Weights, images: Tensor): Tensor {
  const hidden = images.linear(weights.get("hidden.weight"), weights.get("hidden.bias")).relu();
  return hidden.linear(weights.get("output.weight"), weights.get("output.bias"));
}

function randomWeights(device: Device, random: Random): Weights {
  const matrix = (outputs: number, inputs: number): Variable => {
    const data = Float32Array.from({ length: outputs * inputs }, () => (2 * random() - 1) / Math.sqrt(inputs));
    return device.variable({ data, shape: [outputs, inputs] });
  };
  return new Weights({
    "hidden.weight": matrix(HIDDEN, PIXELS),
    "hidden.bias": device.variable({ shape: [HIDDEN] }),
    "output.weight": matrix(CLASSES, HIDDEN),
    "output.bias": device.variable({ shape: [CLASSES] }),
  });
}

async function train(device: Device, weights: Weights, digits: readonly Digit[], random: Random): Promise<void> {
  const optimizer = adamW(weights);
  // The forward pass, the backward pass and the update become one program.
  const step = device.compile(({ images, labels, learningRate }) => {
    const loss = crossEntropy(classify(weights, images), labels);
    optimizer.step(grad(loss, weights), { learningRate });
    return loss;
  });

  const start = performance.now();
  for (let epoch = 1; epoch <= EPOCHS; epoch++) {
    const learningRate = LEARNING_RATE * (1 - (epoch - 1) / EPOCHS);
    const order = shuffled(digits, random);
    let totalLoss = 0;
    for (let first = 0; first < order.length; first += BATCH) {
      const batch = order.slice(first, first + BATCH);
      const loss = await step.run({ ...batchOf(batch), learningRate });
      totalLoss += loss.item() * batch.length;
    }
    if (epoch === 1 || epoch % 10 === 0) {
      console.log(`epoch ${String(epoch).padStart(2)}: loss ${(totalLoss / digits.length).toFixed(4)}`);
    }
  }
  const seconds = (performance.now() - start) / 1000;
  const perSecond = Math.round((EPOCHS * digits.length) / seconds);
  console.log(`speed: ${perSecond.toLocaleString("en")} images a second, trained in ${seconds.toFixed(2)} s`);
  await optimizer.dispose();
}

/** Copies a GGUF file, with its matrices in q8_0. */
async function quantize(from: string, to: string): Promise<void> {
  const file = await openGguf(from);
  const tensors = convertTensors(file, ({ shape }) => (shape.length === 2 ? "q8_0" : undefined));
  await writeGguf(to, { metadata: file.metadata, tensors }).finally(() => file.close());
}

/** The share of the digits for which the model in a file gives the right class the highest score. */
async function accuracy(device: Device, path: string, digits: readonly Digit[]): Promise<number> {
  const file = await openGguf(path);
  const weights = await device.load(file).finally(() => file.close());
  const predict = device.compile(({ images }) => classify(weights, images));
  const { data } = await predict.run({ images: batchOf(digits).images });
  await weights.dispose();
  const right = digits.filter(({ label }, i) => {
    const scores = data.subarray(i * CLASSES, (i + 1) * CLASSES);
    return scores.indexOf(Math.max(...scores)) === label;
  });
  return right.length / digits.length;
}

async function kilobytes(path: string): Promise<string> {
  return `${((await stat(path)).size / 1000).toFixed(1)} kB`;
}

/** Runs the demo. The quantised model is kept as a GGUF file at `output`, if that is given. */
export async function demo(device: Device, { output }: { output?: string } = {}): Promise<void> {
  const { backend, threads, fallbackReason } = device.info;
  console.log(`backend: ${backend}, ${threads} ${threads === 1 ? "thread" : "threads"}`);
  if (fallbackReason !== undefined) console.log(`native code is not available: ${fallbackReason}`);

  const random = seededRandom(SEED);
  const digits = shuffled(await readDigits(), random);
  const heldOut = Math.round(digits.length / 5);
  const [testSet, trainingSet] = [digits.slice(0, heldOut), digits.slice(heldOut)];
  console.log(`data: ${trainingSet.length} handwritten digits to train on, ${testSet.length} held out`);

  const weights = randomWeights(device, random);
  await train(device, weights, trainingSet, random);

  const folder = await mkdtemp(join(tmpdir(), "ggml-ts-demo-"));
  try {
    const [exact, quantized] = [join(folder, "digits-f32.gguf"), output ?? join(folder, "digits-q8_0.gguf")];
    await writeGguf(exact, { metadata: { "general.architecture": "mlp", "general.name": "digits" }, tensors: weights });
    await quantize(exact, quantized);
    const kept = output === undefined ? "" : `, kept at ${output}`;
    console.log(`saved as GGUF: ${await kilobytes(exact)} in f32, ${await kilobytes(quantized)} in q8_0${kept}`);
    console.log(`test accuracy: ${(100 * (await accuracy(device, quantized, testSet))).toFixed(1)}%`);
  } finally {
    await weights.dispose();
    await rm(folder, { recursive: true, force: true });
  }
}
