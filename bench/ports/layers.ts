// Layers in training, beside those of torch.nn.
import type { Layer, Layers } from "ggml-ts/train";
import { normal, type Port, port, trained } from "./port.js";

function layerPort(
  name: string,
  shape: number[],
  ours: (nn: Layers) => Layer,
  pytorch: string,
  call = "layer(x)",
): Port {
  return port({
    name: `train ${name}, ${shape.join(" x ")}`,
    inputs: { x: trained(normal(shape)) },
    layer: { ours, pytorch },
    ours: ({ x }, layer) => layer.forward(x, { training: true }),
    pytorch: shape.length === 4 ? { plain: call, "channels last": "layer(channels_last(x))" } : call,
  });
}

export const LAYER_PORTS: readonly Port[] = [
  layerPort("nn.lstm", [32, 128, 128], (nn) => nn.lstm(128, 128), "nn.LSTM(128, 128, batch_first=True)", "layer(x)[0]"),
  layerPort("nn.gru", [32, 128, 128], (nn) => nn.gru(128, 128), "nn.GRU(128, 128, batch_first=True)", "layer(x)[0]"),
  layerPort(
    "nn.multiheadAttention",
    [8, 128, 256],
    (nn) => nn.multiheadAttention(256, 4),
    "nn.MultiheadAttention(256, 4, batch_first=True)",
    "layer(x, x, x, need_weights=False)[0]",
  ),
  layerPort("nn.batchNorm", [32, 64, 32, 32], (nn) => nn.batchNorm(64), "nn.BatchNorm2d(64)"),
  layerPort("nn.batchNorm", [1024, 512], (nn) => nn.batchNorm(512), "nn.BatchNorm1d(512)"),
  layerPort("nn.groupNorm", [8, 128, 32, 32], (nn) => nn.groupNorm(32, 128), "nn.GroupNorm(32, 128)"),
  layerPort("nn.groupNorm", [2, 64, 128, 128], (nn) => nn.groupNorm(8, 64), "nn.GroupNorm(8, 64)"),
  layerPort("nn.lstm", [1, 200, 256], (nn) => nn.lstm(256, 256), "nn.LSTM(256, 256, batch_first=True)", "layer(x)[0]"),
  layerPort(
    "nn.convTranspose2d",
    [16, 128, 16, 16],
    (nn) => nn.convTranspose2d(128, 64, 4, { stride: 2, padding: 1 }),
    "nn.ConvTranspose2d(128, 64, 4, 2, 1)",
  ),
];
