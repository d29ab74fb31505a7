// The network that reads digits.
import { crossEntropy, type Device, type Tensor } from "ggml-ts";
import { accuracy, adamW, cosineDecay, evaluate, fit, layers, type Model, type StepReport } from "ggml-ts/train";
import { BRIGHTEST, CLASSES, type Digits, PIXELS, plainDigits, type Row, variedDigits } from "./data.js";

const HIDDEN = 256;
const BATCH_SIZE = 64;

interface TrainOptions {
  readonly epochs: number;
  readonly signal: AbortSignal;
  /** It is told how many images have been learnt from so far. */
  onStep(report: StepReport, images: number): unknown;
}

export interface Classifier {
  train(rows: readonly Row[], options: TrainOptions): Promise<void>;
  accuracyOn(rows: readonly Row[], signal: AbortSignal): Promise<number>;
  /** The probability of each digit. */
  read(image: Float32Array, signal: AbortSignal): Promise<number[]>;
  dispose(): Promise<void>;
}

export function createClassifier(device: Device): Classifier {
  const nn = layers(device);
  const [hidden, output] = [nn.linear(PIXELS, HIDDEN), nn.linear(HIDDEN, CLASSES)];
  const parameters = [hidden, output].flatMap((layer) => Object.values(layer.parameters));
  const scoresOf = (images: Tensor): Tensor => output.forward(hidden.forward(images.div(BRIGHTEST)).relu());
  const reader = device.compile(({ image }: { image: Tensor }) => scoresOf(image.reshape([1, PIXELS])).softmax(-1));
  const model: Model<Digits> = {
    parameters,
    loss({ images, labels }) {
      const scores = scoresOf(images);
      return { loss: crossEntropy(scores, labels), accuracy: accuracy(scores, labels) };
    },
  };

  return {
    async train(rows, { epochs, signal, onStep }) {
      const optimizer = adamW(parameters);
      await fit(model, variedDigits(rows), {
        optimizer,
        epochs,
        signal,
        batchSize: BATCH_SIZE,
        schedule: cosineDecay(0.01),
        progress: false,
        onStep(report: StepReport): unknown {
          const stepInEpoch = report.step - ((report.epoch - 1) * report.steps) / epochs;
          return onStep(report, (report.epoch - 1) * rows.length + Math.min(rows.length, stepInEpoch * BATCH_SIZE));
        },
      }).finally(() => optimizer.dispose());
    },
    async accuracyOn(rows, signal) {
      return (await evaluate(model, plainDigits(rows), { batchSize: rows.length, signal })).accuracy.mean;
    },
    async read(image, signal) {
      return [...(await reader.run({ image }, { signal })).data].map(Number);
    },
    async dispose() {
      await Promise.all([reader, ...parameters].map((owned) => owned.dispose()));
    },
  };
}
