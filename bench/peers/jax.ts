// jax-js on its WebAssembly backend, which has one thread in Node.
import { readFileSync } from "node:fs";
import { defaultDevice, init, jit, numpy as np } from "@jax-js/jax";
import type { HostBytes } from "ggml-ts";
import type { Contender } from "../measure.js";
import { floatsOf, transposed } from "../operands.js";
import { onlyProduct, type Peer } from "./peer.js";

type JaxArray = ReturnType<typeof np.array>;

const MANIFEST = new URL("../node_modules/@jax-js/jax/package.json", import.meta.url);

function prepare(
  label: string,
  operands: HostBytes[],
  product: (x: JaxArray, weight: JaxArray) => JaxArray,
): Contender {
  const [x, weight] = operands.map((each) => np.array(floatsOf(each), { shape: [...each.shape] }));
  const compiled = jit(product);
  let y: JaxArray | undefined;
  return {
    label,
    run() {
      y?.dispose();
      y = compiled(x.ref, weight.ref);
      return y.blockUntilReady();
    },
    results: async () => (y ? [await y.ref.data()] : []),
    dispose() {
      for (const each of [x, weight, y, compiled]) each?.dispose();
    },
  };
}

export async function jaxPeer(): Promise<Peer> {
  await init("wasm");
  defaultDevice("wasm");
  return {
    name: "jax-js",
    version: JSON.parse(readFileSync(MANIFEST, "utf8")).version,
    async prepare(workload) {
      const { x, weight } = onlyProduct(workload);
      return [
        prepare("N x K", [x, weight], (a, b) => np.matmul(a, b.transpose())),
        prepare("K x N", [x, transposed(weight)], (a, b) => np.matmul(a, b)),
      ];
    },
  };
}
