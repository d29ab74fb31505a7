// A port of this PyTorch layer. Each shape is reversed, and the bytes stay as they are.
//
//   conv = torch.nn.Conv1d(2, 3, kernel_size=3, stride=2, padding=1)
//   conv.weight.data = torch.arange(18.0).reshape(3, 2, 3) - 8
//   conv.bias.data = torch.tensor([0.5, -0.5, 1.0])
//   conv(torch.arange(20.0).reshape(2, 2, 5))  # [2, 3, 3]
import * as g from "ggml-ts/compat";

const ctx = g.ggml_init({ no_alloc: false });
const weight = g.ggml_new_tensor_3d(ctx, g.GGML_TYPE_F32, 3, 2, 3); // kernel, inputs, outputs
const bias = g.ggml_new_tensor_2d(ctx, g.GGML_TYPE_F32, 1, 3); // 1, outputs: it repeats along the length
const x = g.ggml_new_tensor_3d(ctx, g.GGML_TYPE_F32, 5, 2, 2); // length, inputs, batch
for (let i = 0; i < 18; i++) g.ggml_set_f32_1d(weight, i, i - 8);
for (let i = 0; i < 20; i++) g.ggml_set_f32_1d(x, i, i);
g.ggml_get_data_f32(bias).set([0.5, -0.5, 1]);

const [stride, padding, dilation] = [2, 1, 1];
const y = g.ggml_add(ctx, g.ggml_conv_1d(ctx, weight, x, stride, padding, dilation), bias);

// Nothing has been computed yet, and reading y here would throw.
const graph = g.ggml_new_graph(ctx);
g.ggml_build_forward_expand(graph, y);
g.ggml_graph_compute_with_ctx(ctx, graph, 1);

console.log(`shape ${y.ne.slice(0, 3).reverse().join(" ")}`);
console.log(g.ggml_get_data_f32(y).join(" "));
g.ggml_free(ctx);
