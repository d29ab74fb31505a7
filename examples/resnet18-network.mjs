// ResNet-18, ported from timm. Tensors keep PyTorch's shapes, and layers its names. resnet18.mjs runs it on a photo.
import { conv2d, maxPool2d } from "ggml-ts";
import { tensorsOf } from "ggml-ts/gguf";

const BATCH_NORM_EPS = 1e-5;

/** The batch norm that follows a convolution: `bn1` after `conv1`, and `downsample.1` after `downsample.0`. */
const normAfter = (conv) => conv.replace(/conv(\d)$/, "bn$1").replace(/downsample\.0$/, "downsample.1");

/** A trained batch norm only scales and shifts each channel, which the convolution before it can do for nothing. */
async function foldBatchNorm(file, conv) {
  const { data, shape } = await file.read(`${conv}.weight`);
  const read = async (name) => (await file.read(`${normAfter(conv)}.${name}`)).data;
  const [gain, shift, mean, variance] = await Promise.all(["weight", "bias", "running_mean", "running_var"].map(read));
  const scale = gain.map((value, channel) => value / Math.sqrt(variance[channel] + BATCH_NORM_EPS));
  const bias = shift.map((value, channel) => value - mean[channel] * scale[channel]);
  const perChannel = data.length / shape[0];
  for (let i = 0; i < data.length; i++) data[i] *= scale[Math.floor(i / perChannel)];
  return { [`${conv}.weight`]: { data, shape }, [`${conv}.bias`]: { data: bias, shape: [shape[0]] } };
}

/** Puts the weights of an open model folder on a device, with each batch norm folded into its convolution. */
export async function loadResnet18(device, folder) {
  const file = await folder.weights();
  try {
    const tensors = { "fc.weight": await file.read("fc.weight"), "fc.bias": await file.read("fc.bias") };
    for (const { name, shape } of file.tensors) {
      if (shape.length === 4) Object.assign(tensors, await foldBatchNorm(file, name.replace(/\.weight$/, "")));
    }
    return await device.load(tensorsOf(tensors));
  } finally {
    await file.close();
  }
}

function conv(weights, name, x, options) {
  return conv2d(x, weights.get(`${name}.weight`), { bias: weights.get(`${name}.bias`), ...options });
}

function basicBlock(weights, name, x, stride) {
  const hidden = conv(weights, `${name}.conv1`, x, { stride, padding: 1 }).relu();
  const residual = conv(weights, `${name}.conv2`, hidden, { padding: 1 });
  const shortcut = stride === 1 ? x : conv(weights, `${name}.downsample.0`, x, { stride });
  return residual.add(shortcut).relu().named(name);
}

/** Normalised images `[batch, 3, height, width]` give logits `[batch, classes]`. */
export function resnet18(weights, images) {
  const stem = conv(weights, "conv1", images, { stride: 2, padding: 3 }).relu();
  let x = maxPool2d(stem, 3, { stride: 2, padding: 1 }).named("maxpool");
  for (const layer of [1, 2, 3, 4]) {
    x = basicBlock(weights, `layer${layer}.0`, x, layer === 1 ? 1 : 2);
    x = basicBlock(weights, `layer${layer}.1`, x, 1);
  }
  const features = x.mean([2, 3]).named("global_pool");
  return features.linear(weights.get("fc.weight"), weights.get("fc.bias")).named("fc");
}
