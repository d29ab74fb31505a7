// What build.test.ts runs in the page.
import * as compat from "/dist/browser/compat.js";
import * as gguf from "/dist/browser/gguf.js";
import * as ggml from "/dist/browser/index.js";
import * as models from "/dist/browser/models.js";
import * as train from "/dist/browser/train.js";

const SIDE = 256;

export const failureOf = (promise) =>
  promise.then(
    () => "no failure",
    ({ code, message }) => `${code}: ${message}`,
  );

/** Large enough to be shared among threads. Each of the sum's SIDE^3 terms is 1. */
export async function multiply({ workerUrl, ...options } = {}) {
  if (workerUrl) ggml.setWorkerUrl(workerUrl);
  const device = await ggml.openDevice(options);
  const program = device.compile(({ x }) => x.matmul(x).sum());
  const x = { data: new Float32Array(SIDE * SIDE).fill(1), shape: [SIDE, SIDE] };
  const sums = new Set();
  for (let run = 0; run < 20; run++) sums.add((await program.run({ x })).item());
  return { ...device.info, sums: [...sums] };
}

export function multiplyWithCompat() {
  const ctx = compat.ggml_init({ mem_size: 2 ** 24, mem_buffer: null, no_alloc: false });
  const x = compat.ggml_set_f32(compat.ggml_new_tensor_2d(ctx, compat.GGML_TYPE_F32, SIDE, SIDE), 1);
  const sum = compat.ggml_sum(ctx, compat.ggml_mul_mat(ctx, x, x));
  const graph = compat.ggml_new_graph(ctx);
  compat.ggml_build_forward_expand(graph, sum);
  compat.ggml_graph_compute_with_ctx(ctx, graph, 2);
  return compat.ggml_get_f32_1d(sum, 0);
}

export async function fitSlope() {
  const device = await ggml.openDevice({ backend: "wasm" });
  const slope = device.variable(0);
  const optimizer = train.adamW({ slope }, { learningRate: 0.1, weightDecay: 0 });
  const step = device.compile(({ x, y }) => {
    optimizer.step(ggml.grad(x.mul(slope).sub(y).square().mean(), { slope }));
  });
  for (let i = 0; i < 300; i++) await step.run({ x: Float32Array.of(1, 2, 3), y: Float32Array.of(2, 4, 6) });
  const { checked } = await ggml.checkGradients(device, (x) => x.square(), [Float32Array.of(1, 2)]);
  return { slope: (await slope.read()).item(), checked };
}

export async function generate(source, prompt) {
  const model = await models.loadModel(await ggml.openDevice({ backend: "wasm" }), source);
  const tokens = [];
  for await (const { token } of model.generate(prompt, { temperature: 0, maxTokens: 16 })) tokens.push(token);
  return tokens.filter((token) => token !== undefined);
}

/** Gives the file's hash, and how often a timer ran meanwhile. */
export async function quantize(data, threads) {
  let ticks = 0;
  const timer = setInterval(() => ticks++);
  const source = gguf.tensorsOf({ weight: { data: Float32Array.from(data), shape: [data.length / 256, 256] } });
  // With importance, the scalar encoder's workers do the job.
  const importance = () => new Float32Array(256).fill(1);
  const bytes = await gguf.ggufBytes({
    metadata: {},
    tensors: gguf.convertTensors(source, () => "iq3_s", { threads, importance }),
  });
  clearInterval(timer);
  return { bytes: [...bytes], ticks };
}

export async function open(source, { asFile = false, abort = false } = {}) {
  const progress = [];
  const controller = new AbortController();
  const onProgress = (step) => (abort ? controller.abort() : progress.push(step));
  const given = asFile ? new File([await (await fetch(source)).blob()], "dropped.gguf") : source;
  const file = await gguf.openGguf(given, { onProgress, signal: controller.signal });
  return { values: [...(await file.read("weight")).data], progress: progress.at(-1) };
}

export const write = (path) => gguf.writeGguf(path, { metadata: {}, tensors: gguf.tensorsOf({}) });

export async function exhaustMemory() {
  const device = await ggml.openDevice({ backend: "wasm" });
  await device.evaluate(
    ggml
      .ones([2 ** 15, 1])
      .matmul(ggml.ones([1, 2 ** 15 + 8]))
      .cumsum(1)
      .sum(),
  );
}

export const cachedUrls = async () => (await (await caches.open("ggml-ts")).keys()).map(({ url }) => url);
