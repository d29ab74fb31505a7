// ONNX Runtime's native build and its WebAssembly build, which have one interface.
import { createRequire } from "node:module";
import type * as Ort from "onnxruntime-node";
import type { Contender } from "../measure.js";
import { floatsOf, transposed } from "../operands.js";
import type { LinearStep } from "../workloads.js";
import { productModel } from "./onnx-model.js";
import { onlyProduct, type Peer } from "./peer.js";

const require = createRequire(import.meta.url);

/** The WebAssembly build fixes its threads when it starts, so each count needs a copy of its own. */
function webRuntime(threads: number): typeof Ort {
  for (const path of Object.keys(require.cache)) if (/onnxruntime-(web|common)/.test(path)) delete require.cache[path];
  const ort: typeof Ort = require("onnxruntime-web");
  ort.env.wasm.numThreads = threads;
  return ort;
}

async function prepare(ort: typeof Ort, provider: string, step: LinearStep, threads: number): Promise<Contender> {
  const [[rows], [columns]] = [step.x.shape, step.weight.shape];
  const session = await ort.InferenceSession.create(productModel(rows, transposed(step.weight)), {
    executionProviders: [provider],
    intraOpNumThreads: threads,
    graphOptimizationLevel: "all",
  });
  // The WebAssembly build leaves Node's Worker as a global, which jax-js would take for a browser's.
  Reflect.deleteProperty(globalThis, "Worker");
  if (provider === "wasm" && ort.env.wasm.numThreads !== threads) throw new Error("it did not get its threads");
  const feeds = { x: new ort.Tensor(floatsOf(step.x), step.x.shape) };
  // The native build writes into an array that it is given. The other would copy that array in, and not back.
  const fetches = { y: provider === "wasm" ? null : new ort.Tensor(new Float32Array(rows * columns), [rows, columns]) };
  let outputs: Awaited<ReturnType<typeof session.run>>;
  return {
    label: "",
    async run() {
      outputs = await session.run(feeds, fetches);
    },
    results: async () => [outputs.y.data as Float32Array],
    dispose: () => session.release(),
  };
}

export function onnxruntimePeer(name: "onnxruntime-node" | "onnxruntime-web"): Peer {
  const isWeb = name === "onnxruntime-web";
  const first: typeof Ort = isWeb ? webRuntime(1) : require(name);
  const runtimes = new Map([[1, first]]);
  return {
    name,
    version: first.env.versions.common,
    async prepare(workload, threads) {
      const ort = runtimes.get(threads) ?? (isWeb ? webRuntime(threads) : first);
      runtimes.set(threads, ort);
      return [await prepare(ort, isWeb ? "wasm" : "cpu", onlyProduct(workload), threads)];
    },
  };
}
