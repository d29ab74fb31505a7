// The networks that `ggml-ts train` offers, and how each is trained.
import { crossEntropy, type Device, GgmlError, maxPool2d, type Tensor } from "../index.js";
import { accuracy, type Layer, type Layers, layers, type Model } from "../train/index.js";
import type { ImageBatch, ImageSets } from "./train-data.js";

type Sizes = Pick<ImageSets, "height" | "width" | "classes">;

export interface Recipe {
  /** It takes `[batch, 1, height, width]`, from 0 to 1. */
  network(nn: Layers, sizes: Sizes): Layer;
  readonly epochs: number;
  readonly batchSize: number;
  readonly peakLearningRate: number;
}

const flatten = (x: Tensor): Tensor => x.flatten(1);
const relu = (x: Tensor): Tensor => x.relu();
/** The two commute, and this order leaves ReLU a quarter of the work. */
const poolAndRelu = (x: Tensor): Tensor => maxPool2d(x, 2).relu();

function mlp(nn: Layers, { height, width, classes }: Sizes): Layer {
  return nn.sequential({
    flatten,
    hidden: nn.linear(height * width, 500),
    relu,
    dropout: nn.dropout(0.2),
    output: nn.linear(500, classes),
  });
}

function cnn(nn: Layers, { height, width, classes }: Sizes): Layer {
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

export const RECIPES = {
  mlp: { network: mlp, epochs: 10, batchSize: 128, peakLearningRate: 3e-3 },
  cnn: { network: cnn, epochs: 6, batchSize: 64, peakLearningRate: 4e-3 },
} as const satisfies Record<string, Recipe>;

export function classifier(device: Device, recipe: Recipe, sizes: Sizes, seed: number): Model<ImageBatch> {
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
