// TensorFlow.js on its WebAssembly backend, which has one thread in Node.
import { version_wasm } from "@tensorflow/tfjs-backend-wasm";
import tf from "@tensorflow/tfjs-core";
import type { Contender } from "../measure.js";
import { floatsOf, transposed } from "../operands.js";
import type { LinearStep } from "../workloads.js";
import { onlyProduct, type Peer } from "./peer.js";

/** Only an untransposed weight goes to XNNPACK, which packs it once. */
function prepare(step: LinearStep): Contender {
  const [x, weight] = [step.x, transposed(step.weight)].map((each) => tf.tensor(floatsOf(each), [...each.shape]));
  let y = tf.matMul(x, weight);
  return {
    label: "",
    run() {
      y.dispose();
      y = tf.matMul(x, weight);
    },
    results: async () => [await y.data()],
    dispose: () => tf.dispose([x, weight, y]),
  };
}

export async function tfjsPeer(): Promise<Peer> {
  tf.enableProdMode();
  if (!(await tf.setBackend("wasm"))) throw new Error("its WebAssembly backend did not start");
  return { name: "tfjs", version: version_wasm, prepare: async (workload) => [prepare(onlyProduct(workload))] };
}
