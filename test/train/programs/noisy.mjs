// A small training run that uses all that a checkpoint must hold: dropout, moments, a schedule and shuffling.
import { crossEntropy, openDevice } from "ggml-ts";
import { accuracy, adamW, cosineDecay, dataset, fit, layers, splitDataset } from "ggml-ts/train";

const WIDTH = 12;

/** Nine items in ten are trained on, in batches of 16. */
export async function train(deviceOptions, items, optionsFor) {
  const device = await openDevice(deviceOptions);
  const nn = layers(device);
  const network = nn.sequential([nn.linear(WIDTH, 24), (x) => x.relu(), nn.dropout(0.3), nn.linear(24, 3)]);
  const model = {
    ...network,
    loss({ x, labels }, mode) {
      const scores = network.forward(x, mode);
      return { loss: crossEntropy(scores, labels), accuracy: accuracy(scores, labels) };
    },
  };
  const x = { data: new Float32Array(items * WIDTH).map((_, i) => Math.sin(i * i)), shape: [items, WIDTH] };
  const { training, validation } = splitDataset(
    dataset({ x, labels: new Uint8Array(items).map((_, i) => i % 3) }),
    0.1,
  );
  const optimizer = adamW(network.parameters);
  const settings = {
    optimizer,
    validation,
    batchSize: 16,
    microBatchSize: 10,
    maxGradientNorm: 1,
    schedule: cosineDecay(0.02),
  };
  const history = await fit(model, training, { ...settings, ...optionsFor(device) });
  await device.dispose();
  return history;
}
