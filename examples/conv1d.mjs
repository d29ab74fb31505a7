// A port of this PyTorch layer. Every shape stays as it is. conv1d-compat.mjs does the same with ggml's C names.
//
//   conv = torch.nn.Conv1d(2, 3, kernel_size=3, stride=2, padding=1)
//   conv.weight.data = torch.arange(18.0).reshape(3, 2, 3) - 8
//   conv.bias.data = torch.tensor([0.5, -0.5, 1.0])
//   conv(torch.arange(20.0).reshape(2, 2, 5))  # [2, 3, 3]
import { arange, conv1d, openDevice, tensor } from "ggml-ts";

const device = await openDevice();
const weight = arange(18, { dtype: "f32" }).reshape([3, 2, 3]).sub(8);
const bias = tensor([0.5, -0.5, 1]);
const layer = device.compile(({ x }) => conv1d(x, weight, { stride: 2, padding: 1, bias }));

const { shape, data } = await layer.run({ x: { data: new Float32Array(20).map((_, i) => i), shape: [2, 2, 5] } });
console.log(`shape ${shape.join(" ")}`);
console.log(data.join(" "));
await device.dispose();
