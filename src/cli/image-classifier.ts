// The data and the models of `ggml-ts train`: a folder of IDX files laid out as MNIST is, and an MLP and a CNN with
// their hyperparameters.
import { readdir } from "node:fs/promises";
import { join } from "node:path";
import { crossEntropy, type Device, GgmlError, maxPool2d, type Tensor, type Variable, Weights } from "../index.js";
import {
  accuracy,
  type Dataset,
  dataset,
  type IdxArray,
  type Layer,
  type Layers,
  layers,
  type Model,
  readIdx,
} from "../train/index.js";

export type ImageBatch = Record<"images" | "labels", Tensor>;

interface ImageSets {
  readonly training: Dataset<ImageBatch>;
  readonly test: Dataset<ImageBatch>;
  readonly height: number;
  readonly width: number;
  readonly classes: number;
}

type IdxFile = IdxArray & { readonly path: string };

type ImageSizes = Pick<ImageSets, "height" | "width" | "classes">;

interface TrainingRecipe {
  /** The network's input is `[batch, 1, height, width]`, with values from 0 to 1. */
  network(nn: Layers, sizes: ImageSizes): Layer;
  readonly epochs: number;
  readonly batchSize: number;
  readonly peakLearningRate: number;
}

const SPLITS = { train: "train", t10k: "(t10k|test)" } as const;
const RANKS = { images: 3, labels: 1 } as const;

/** The classes are the numbers from 0 to the highest training label. */
export async function readImageSets(folder: string): Promise<ImageSets> {
  const [training, test] = [await readSplit(folder, "train"), await readSplit(folder, "t10k")];
  const [size, testSize] = [training, test].map(({ images }) => images.shape.slice(1).join(" x "));
  if (size !== testSize) {
    throw new GgmlError("FORMAT", `${test.images.path} has images of ${testSize}, but the training images are ${size}`);
  }
  const classes = Math.max(...new Set(training.labels.data)) + 1;
  const outOfRange = test.labels.data.findIndex((label) => label >= classes);
  if (outOfRange >= 0) {
    const reason = `label ${test.labels.data[outOfRange]} of item ${outOfRange} is out of range`;
    throw new GgmlError("FORMAT", `${test.labels.path}: ${reason}, since the training labels end at ${classes - 1}`);
  }
  const [, height, width] = training.images.shape;
  return { training: dataset(training), test: dataset(test), height, width, classes };
}

async function readSplit(folder: string, split: keyof typeof SPLITS): Promise<Record<keyof typeof RANKS, IdxFile>> {
  const read = async (kind: keyof typeof RANKS): Promise<IdxFile> => {
    const path = await findFile(folder, split, kind);
    const { shape, data } = await readIdx(path);
    if (data instanceof Uint8Array && shape.length === RANKS[kind] && data.length > 0) return { shape, data, path };
    const wanted = kind === "images" ? "[count, height, width]" : "[count]";
    const found = `${data.constructor.name.replace("Array", "").toLowerCase()} of shape [${shape.join(", ")}]`;
    const message = `${path} holds ${found}, but ${kind} must be uint8 of shape ${wanted}, and not empty`;
    throw new GgmlError("FORMAT", message);
  };
  const [images, labels] = [await read("images"), await read("labels")];
  if (images.shape[0] === labels.shape[0]) return { images, labels };
  const message = `${images.path} has ${images.shape[0]} images, but ${labels.path} has ${labels.shape[0]} labels`;
  throw new GgmlError("FORMAT", message);
}

/** Mirrors of MNIST differ in their dots and dashes, and some prefix the data set's name. */
async function findFile(folder: string, split: keyof typeof SPLITS, kind: keyof typeof RANKS): Promise<string> {
  const pattern = new RegExp(`^(\\w[\\w-]*[-_])?${SPLITS[split]}[-_]${kind}([-._]idx\\d?)?([-._]ubyte)?(\\.gz)?$`, "i");
  // Sorting puts a raw file before its gzipped copy.
  const names = (await listFolder(folder)).filter((name) => pattern.test(name)).sort();
  if (names.length === 0) {
    const usual = `${split}-${kind}-idx${RANKS[kind]}-ubyte`;
    const message = `${folder} has no ${usual}, raw or gzipped; name the folder with the four IDX files`;
    throw new GgmlError("NOT_FOUND", message);
  }
  if (new Set(names.map((name) => pattern.exec(name)?.[1])).size > 1) {
    const message = `${folder} holds several data sets (${names.join(", ")}); give each its own folder`;
    throw new GgmlError("ARGUMENT", message);
  }
  return join(folder, names[0]);
}

function listFolder(folder: string): Promise<string[]> {
  return readdir(folder).catch((cause: NodeJS.ErrnoException) => {
    const isMissing = cause.code === "ENOENT" || cause.code === "ENOTDIR";
    const reason = isMissing ? "there is no such folder" : cause.message;
    throw new GgmlError(isMissing ? "NOT_FOUND" : "IO", `cannot read the data in ${folder}: ${reason}`, { cause });
  });
}

export const RECIPES = {
  mlp: { network: mlp, epochs: 10, batchSize: 128, peakLearningRate: 3e-3 },
  cnn: { network: cnn, epochs: 6, batchSize: 64, peakLearningRate: 4e-3 },
} as const satisfies Record<string, TrainingRecipe>;

export function classifier(device: Device, recipe: TrainingRecipe, sizes: ImageSizes, seed: number): Model<ImageBatch> {
  const { parameters, state, forward } = recipe.network(layers(device, { seed }), sizes);
  return {
    parameters,
    state,
    loss({ images, labels }, mode) {
      const logits = forward(images.unsqueeze(1).div(255), mode);
      return { loss: crossEntropy(logits, labels, { reduction: "none" }), accuracy: accuracy(logits, labels) };
    },
  };
}

const flatten = (x: Tensor): Tensor => x.flatten(1);
const relu = (x: Tensor): Tensor => x.relu();
/** Max pooling and ReLU commute, and pooling first leaves ReLU a quarter of the elements. */
const poolAndRelu = (x: Tensor): Tensor => maxPool2d(x, 2).relu();

function mlp(nn: Layers, { height, width, classes }: ImageSizes): Layer {
  return nn.sequential({
    flatten,
    hidden: nn.linear(height * width, 500),
    relu,
    dropout: nn.dropout(0.2),
    output: nn.linear(500, classes),
  });
}

function cnn(nn: Layers, { height, width, classes }: ImageSizes): Layer {
  if (Math.min(height, width) < 4) {
    throw new GgmlError("SHAPE", `the CNN needs images of at least 4 x 4, not ${height} x ${width}; try --model mlp`);
  }
  return nn.sequential({
    conv1: nn.conv2d(1, 16, 3, { padding: 1 }),
    pool1: poolAndRelu,
    conv2: nn.conv2d(16, 32, 3, { padding: 1 }),
    pool2: poolAndRelu,
    flatten,
    hidden: nn.linear(32 * Math.floor(height / 4) * Math.floor(width / 4), 128),
    relu,
    dropout: nn.dropout(0.2),
    output: nn.linear(128, classes),
  });
}

/** Flattens parameters, by layer, to names such as `hidden.weight`. */
export function namedWeights(parameters: unknown): Weights {
  const byLayer = Object.entries(parameters as Record<string, Record<string, Variable> | undefined>);
  return new Weights(
    byLayer.flatMap(([layer, own = {}]) =>
      Object.entries(own).map(([name, each]) => [`${layer}.${name}`, each] as const),
    ),
  );
}
