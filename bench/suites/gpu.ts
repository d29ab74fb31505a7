// Products on the GPU, beside the WebGPU backends of jax-js and onnxruntime-web.
import { type Device, type DType, GgmlError, openDevice, type Tensor } from "ggml-ts";
import { formatRatio } from "../comparison.js";
import { type Contender, checkAgreement, interleave, median, ratios } from "../measure.js";
import { installWebGpu, jaxOnGpu, keepingResult, onnxruntimeOnGpu, uninstallWebGpu } from "../peers/webgpu.js";
import type { Settings, Suite } from "../suite.js";
import { type LinearStep, matmul } from "../workloads.js";

type Case = readonly [dtype: DType, tokens: number, k: number, n: number];

/** The peers have no GGUF types, so the quantised rows are ours alone. */
const CASES: readonly Case[] = [
  ["f32", 1024, 1024, 1024],
  ["f32", 2048, 2048, 2048],
  ["f32", 1, 4096, 4096],
  ["q4_0", 512, 4096, 4096],
  ["q4_0", 1, 4096, 4096],
];
/** On a software adapter the sides are only checked against each other, at no more than this size. */
const CHECKED_EXTENT = 128;

function ours(device: Device, { x, weight }: LinearStep): Contender {
  const held = device.variable(weight, { frozen: true });
  const program = device.compile((inputs: { x: Tensor }) => inputs.x.linear(held));
  return keepingResult(
    "ggml-ts",
    async () => (await program.run({ x })).data,
    () => held.dispose(),
  );
}

async function measure(device: Device, [dtype, ...shape]: Case, { rounds }: Settings): Promise<string[]> {
  const isSoftware = device.info.adapter?.isSoftware;
  const [tokens, k, n] = shape.map((extent) => (isSoftware ? Math.min(extent, CHECKED_EXTENT) : extent));
  const { steps, amount, tolerance } = await matmul(dtype, tokens, k, n);
  const step = steps[0] as LinearStep;
  const sides = [ours(device, step), ...(dtype === "f32" ? [await jaxOnGpu(step), await onnxruntimeOnGpu(step)] : [])];
  try {
    await checkAgreement(sides, tolerance);
    if (isSoftware) return [`not timed: a software adapter is no GPU${sides.length > 1 ? "; the results agree" : ""}`];
    const [own, ...others] = await interleave(sides, rounds);
    const rate = (seconds: readonly number[]): string => `${(amount / median(seconds)).toFixed(0)} GFLOP/s`;
    return [rate(own), ...others.map((each) => `${rate(each)}, ours ${formatRatio(median(ratios(each, own)))}x`)];
  } finally {
    for (const side of sides) await side.dispose();
  }
}

async function onGpu(each: Case, settings: Settings): Promise<string[]> {
  let device: Device;
  try {
    device = await openDevice({ backend: "webgpu" });
  } catch (error) {
    if (error instanceof GgmlError && error.code === "UNSUPPORTED") return [`not measured: ${error.message}`];
    throw error;
  }
  try {
    await installWebGpu();
    const cells = await measure(device, each, settings);
    return [cells[0], cells[1] ?? "", cells[2] ?? "", device.info.adapter?.name ?? ""];
  } finally {
    uninstallWebGpu();
    await device.dispose();
  }
}

export function gpuSuite(settings: Settings): Suite {
  return {
    title: "On the GPU. Each run uploads its input and reads its result back; the weight stays on the device.",
    isUnlisted: true,
    columns: ["ggml-ts", "jax-js", "onnxruntime-web", "adapter"].map((heading) => ({ heading, width: 28 })),
    rows: CASES.map((each) => ({
      name: `gpu ${each[0]} ${each.slice(1).join("x")}`,
      measure: () => onGpu(each, settings),
    })),
  };
}
