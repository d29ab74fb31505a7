// The peers' WebGPU backends, on the same Dawn as ours. Every side takes its input from the host, and returns its result.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import type { Contender } from "../measure.js";
import { floatsOf, transposed } from "../operands.js";
import type { LinearStep } from "../workloads.js";
import { productModel } from "./onnx-model.js";

const require = createRequire(import.meta.url);

/** The peers look for WebGPU where a browser has it. */
export async function installWebGpu(): Promise<void> {
  if (globalThis.navigator?.gpu) return;
  const name = "webgpu";
  const { create, globals } = await import(name);
  Object.assign(globalThis, globals);
  Object.defineProperty(globalThis, "navigator", { value: { userAgent: "Node", gpu: create([]) }, configurable: true });
}

export function uninstallWebGpu(): void {
  // Node does not exit while Dawn is held.
  if (globalThis.navigator?.userAgent === "Node") Reflect.deleteProperty(globalThis, "navigator");
}

export function keepingResult(
  label: string,
  compute: () => Promise<ArrayLike<number>>,
  dispose: () => unknown,
): Contender {
  let latest: ArrayLike<number> = [];
  return {
    label,
    async run() {
      latest = await compute();
    },
    results: async () => [latest],
    dispose: async () => void (await dispose()),
  };
}

export async function jaxOnGpu({ x, weight }: LinearStep): Promise<Contender> {
  const { init, jit, numpy: np } = await import("@jax-js/jax");
  if (!(await init("webgpu")).includes("webgpu")) throw new Error("jax-js did not start on WebGPU");
  const turned = transposed(weight);
  const held = np.array(floatsOf(turned), { shape: [...turned.shape], device: "webgpu" });
  const product = jit((a: typeof held, b: typeof held) => np.matmul(a, b));
  const compute = () => product(np.array(floatsOf(x), { shape: [...x.shape], device: "webgpu" }), held.ref).data();
  return keepingResult("jax-js", compute, () => held.dispose());
}

export async function onnxruntimeOnGpu({ x, weight }: LinearStep): Promise<Contender> {
  const folder = new URL("../node_modules/onnxruntime-web/dist/", import.meta.url);
  const ort: typeof import("onnxruntime-node") = require("onnxruntime-web/webgpu");
  ort.env.wasm.numThreads = 1;
  ort.env.wasm.wasmPaths = { mjs: new URL("ort-wasm-simd-threaded.asyncify.mjs", folder).href };
  ort.env.wasm.wasmBinary = readFileSync(new URL("ort-wasm-simd-threaded.asyncify.wasm", folder));
  const session = await ort.InferenceSession.create(productModel(x.shape[0], transposed(weight)), {
    executionProviders: ["webgpu"],
  });
  const feeds = { x: new ort.Tensor(floatsOf(x), x.shape) };
  const compute = async () => (await session.run(feeds)).y.data as Float32Array;
  return keepingResult("onnxruntime-web", compute, () => session.release());
}
