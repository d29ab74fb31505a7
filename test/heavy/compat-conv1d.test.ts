import { openDevice } from "ggml-ts";
import * as g from "ggml-ts/compat";
import { openGguf } from "ggml-ts/gguf";
import { expect, onTestFinished, test } from "vitest";
import { sharedPath } from "../support/tools.js";

const PATH = sharedPath("gguf/conv1d.gguf");

async function recorded(): Promise<Float32Array[]> {
  const [device, file] = [await openDevice({ backend: "reference" }), await openGguf(PATH)];
  onTestFinished(() => device.dispose());
  const weights = await device.load(file).finally(() => file.close());
  const read = async (name: string) => Float32Array.from((await weights.get(name).read()).data);
  return Promise.all(["weight", "input", "expected"].map(read));
}

test.for(["reference", "wasm", "native"])("ggml_conv_1d gives PyTorch's result on %s", async (name) => {
  const backend = g.ggml_backend_init_by_name(name, null);
  if (backend === null) throw new Error(`there is no ${name} backend`);
  onTestFinished(() => g.ggml_backend_free(backend));
  const [weight, input, expected] = await recorded();
  const ctx = g.ggml_init({ mem_size: 0, mem_buffer: null, no_alloc: true });
  onTestFinished(() => g.ggml_free(ctx));

  const kernel = g.ggml_new_tensor_3d(ctx, g.GGML_TYPE_F32, 10, 1, 512);
  const data = g.ggml_new_tensor_3d(ctx, g.GGML_TYPE_F32, 297_328, 1, 1);
  const result = g.ggml_conv_1d(ctx, kernel, data, 5, 0, 1);
  expect(result.ne).toEqual([59_464, 512, 1, 1]);
  const buffer = g.ggml_backend_alloc_ctx_tensors(ctx, backend);
  onTestFinished(() => g.ggml_backend_buffer_free(buffer));
  const signal = new Float32Array(297_328);
  signal.set(input);
  g.ggml_backend_tensor_set(kernel, weight, 0, weight.byteLength);
  g.ggml_backend_tensor_set(data, signal, 0, signal.byteLength);
  const graph = g.ggml_new_graph(ctx);
  g.ggml_build_forward_expand(graph, result);
  g.ggml_backend_graph_compute(backend, graph);

  // The recorded input is shorter, so it decides the start of each channel.
  const start = new Float32Array(expected.length / 512);
  let worst = 0;
  for (let channel = 0; channel < 512; channel++) {
    g.ggml_backend_tensor_get(result, start, channel * result.nb[1], start.byteLength);
    for (const [i, value] of start.entries())
      worst = Math.max(worst, Math.abs(value - expected[channel * start.length + i]));
  }
  expect(worst).toBeLessThan(1e-5);
});
