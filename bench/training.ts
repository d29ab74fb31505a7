// A training step with AdamW, and the networks of `ggml-ts train` on a batch of Fashion-MNIST's shape.
import { type Device, dropout, grad, type HostBytes, ones, openDevice, type Tensor, type Variable } from "ggml-ts";
import { adamW, type Model, type WeightAndBias } from "ggml-ts/train";
import type { ImageBatch } from "../dist/cli/image-classifier.js";
import { classifier, RECIPES } from "../dist/cli/image-classifier.js";
import type { Contender, Tolerance } from "./measure.js";
import { floatsOf, hostTensor, randomIntegers } from "./operands.js";
import type { Training, TrainingStep, Workload } from "./workloads.js";

const SIZES = { height: 28, width: 28, classes: 10 };
const DROPOUT = 0.2;
/** The rate is too low to learn the batch by heart. With the usual eps, a first step would show only a gradient's sign. */
export const ADAMW = { learningRate: 1e-4, eps: 1e-3 };

function build(device: Device, network: TrainingStep["network"]): { model: Model<ImageBatch>; variables: Variable[] } {
  const model = classifier(device, RECIPES[network], SIZES, 0);
  const layers = Object.values(model.parameters as Record<string, Required<WeightAndBias> | undefined>);
  return { model, variables: layers.flatMap((layer) => (layer ? [layer.weight, layer.bias] : [])) };
}

async function read(variable: Variable): Promise<Float32Array> {
  return (await variable.read()).data as Float32Array;
}

export function snapshot(variables: readonly Variable[]): Promise<HostBytes[]> {
  return Promise.all(variables.map(async (each) => hostTensor(await read(each), each.shape)));
}

/** Rounding can tip a ReLU or a maximum the other way, which moves a few weights far more than the rest. */
export function trainingTolerance(variables: readonly Variable[]): Tolerance[] {
  return [{ worst: 1e-5 }, ...variables.map(() => ({ rms: 1e-2 }))];
}

/** Forwards, and for two gradients, of which the first layer needs only one. Each convolution is followed by pooling. */
function productsPerImage(variables: readonly Variable[]): number {
  const weights = variables.filter(({ shape }) => shape.length > 1);
  return weights.reduce((sum, { shape, size }, layer) => {
    const places = shape.length === 4 ? (SIZES.height * SIZES.width) / 4 ** layer : 1;
    return sum + size * places * (layer === 0 ? 2 : 3);
  }, 0);
}

export async function training(network: TrainingStep["network"], batch: number): Promise<Workload> {
  await using device = await openDevice();
  const { model, variables } = build(device, network);
  const { height, width, classes } = SIZES;
  const hidden = [batch, variables[variables.length - 2].shape[1]];
  const drawMask = device.compile(() => dropout(ones(hidden), DROPOUT, (model.state as { dropout: Variable }).dropout));
  const step: TrainingStep = {
    op: "training",
    network,
    images: hostTensor(new Float32Array(randomIntegers(batch * height * width, 256, 0)), [batch, height, width]),
    labels: hostTensor(randomIntegers(batch, classes, 1), [batch]),
    parameters: await snapshot(variables),
    dropout: DROPOUT,
    firstMask: hostTensor((await drawMask.run()).data as Float32Array, hidden),
    adamW: ADAMW,
  };
  return {
    steps: [step],
    amount: (2 * batch * productsPerImage(variables)) / 1e9,
    unit: "GFLOP/s",
    peak: "f32",
    tolerance: trainingTolerance(variables),
  };
}

export function classifierTrainer(label: string, device: Device, step: TrainingStep): Contender {
  const { model, variables } = build(device, step.network);
  const batch = { images: device.variable(step.images), labels: device.variable(step.labels) };
  return trainer(label, device, step, variables, () => {
    const measured = model.loss(batch, { training: true });
    return ("loss" in measured ? measured.loss : measured).mean();
  });
}

/** It takes the device over, and disposes of it. */
export function trainer(
  label: string,
  device: Device,
  step: Training,
  variables: Variable[],
  buildLoss: () => Tensor,
): Contender {
  const optimizer = adamW(variables, step.adamW);
  const lastLoss = device.variable({ shape: [] });
  const program = device.compile(() => {
    const loss = buildLoss();
    optimizer.step(grad(loss, variables));
    lastLoss.assign(loss);
  });
  const movement = async (variable: Variable, i: number): Promise<Float32Array> => {
    const start = floatsOf(step.parameters[i]);
    return (await read(variable)).map((value, at) => value - start[at]);
  };
  return {
    label,
    run: () => program.run(),
    results: () => Promise.all([read(lastLoss), ...variables.map(movement)]),
    dispose: () => device.dispose(),
  };
}
