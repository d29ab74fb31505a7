// `ggml-ts train`: trains and tests an image classifier, and writes its weights and learning curves.
import { writeAtomically } from "../base/host/file-writer.js";
import { checkDestinations, FILE_KINDS, kindOfFile } from "../formats/destination.js";
import { localPath } from "../formats/locate.js";
import { openGguf, writeGguf } from "../gguf.js";
import { type Device, GgmlError } from "../index.js";
import { adamW, cosineDecay, type EpochReport, evaluate, fit, type Metrics, splitDataset } from "../train/index.js";
import { classifier, namedWeights, RECIPES, readImageSets } from "./image-classifier.js";
import { counted } from "./output.js";
import { learningCurves } from "./plot.js";

export interface TrainFlags {
  readonly model: keyof typeof RECIPES;
  readonly epochs?: number;
  readonly seed: number;
  readonly output?: string;
  readonly plot?: string;
  readonly checkpoint?: string;
}

const VALIDATION_FRACTION = 0.05;
const WARMUP_STEPS = 100;

const percent = (fraction: number): string => `${(100 * fraction).toFixed(1)}%`;
const summary = ({ loss, accuracy }: Metrics): string =>
  `loss ${loss.mean.toFixed(4)}, accuracy ${percent(accuracy.mean)}`;

export async function train(device: Device, folder: string, flags: TrainFlags, signal: AbortSignal): Promise<void> {
  const recipe = RECIPES[flags.model];
  const { epochs = recipe.epochs, seed } = flags;
  await checkDestinations({
    "--output": { path: flags.output, kind: FILE_KINDS.classifier },
    "--plot": { path: flags.plot, kind: FILE_KINDS.svg },
    "--checkpoint": { path: flags.checkpoint, kind: FILE_KINDS.checkpoint },
  });
  if (flags.checkpoint !== undefined) await checkSeed(flags.checkpoint, seed);
  const data = await readImageSets(folder);
  const { training, validation } =
    data.training.size * VALIDATION_FRACTION >= 1
      ? splitDataset(data.training, VALIDATION_FRACTION, { seed })
      : { training: data.training, validation: undefined };
  const model = classifier(device, recipe, data, seed);
  const weights = namedWeights(model.parameters);

  const { backend, threads } = device.info;
  const counts = `${training.size} to train on, ${validation?.size ?? 0} to validate, ${data.test.size} to test`;
  console.log(`backend: ${backend}, ${counted(threads, "thread")}`);
  console.log(`data: ${data.height} x ${data.width} images in ${data.classes} classes; ${counts}`);
  console.log(`model: ${flags.model}, ${[...weights].reduce((total, [, { size }]) => total + size, 0)} parameters`);

  const { batchSize, peakLearningRate } = recipe;
  const warmup = Math.min(WARMUP_STEPS, Math.floor(training.size / batchSize / 4));
  const history = await fit(model, training, {
    optimizer: adamW(model.parameters),
    schedule: cosineDecay(peakLearningRate, { warmup }),
    epochs,
    batchSize,
    seed,
    validation,
    signal,
    onEpoch: (report) => console.log(epochLine(report, epochs)),
    checkpoint:
      flags.checkpoint === undefined
        ? undefined
        : {
            path: flags.checkpoint,
            user: () => ({ seed }),
            onResume: ({ step }) => console.log(`resumed from ${flags.checkpoint} after step ${step}`),
          },
  });

  if (flags.output !== undefined) {
    await writeGguf(flags.output, { metadata: { "general.architecture": flags.model }, tensors: weights });
    console.log(`saved the model as ${flags.output}`);
  }
  if (flags.plot !== undefined) {
    await writeAtomically(localPath(flags.plot), (writer) => writer.write(Buffer.from(learningCurves(history)), 0));
    console.log(`saved the learning curves as ${flags.plot}`);
  }
  const { loss, accuracy } = await evaluate(model, data.test, { batchSize, signal });
  console.log(`test loss: ${loss.mean.toFixed(4)}`);
  console.log(`test accuracy: ${percent(accuracy.mean)}`);
}

/** A different seed gives a different validation split, which `fit` could only report as different data. */
async function checkSeed(checkpoint: string, seed: number): Promise<void> {
  if ((await kindOfFile(localPath(checkpoint))) === undefined) return;
  const file = await openGguf(checkpoint);
  await file.close();
  const saved = /^\{"seed":(\d+)\}$/.exec(String(file.metadata.get("train.user")))?.[1];
  if (saved === undefined || Number(saved) === seed) return;
  throw new GgmlError("ARGUMENT", `${checkpoint} was made with --seed ${saved}; resume with the same`);
}

function epochLine({ epoch, training, validation, seconds }: EpochReport, epochs: number): string {
  const count = `${String(epoch).padStart(String(epochs).length)}/${epochs}`;
  const validationText = validation === undefined ? "" : `; validation ${summary(validation)}`;
  return `epoch ${count}: ${summary(training)}${validationText}; ${seconds.toFixed(1)} s`;
}
