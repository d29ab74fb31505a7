import { type Device, openDevice, type Tensor } from "ggml-ts";
import type { Contender } from "./measure.js";
import type { Workload } from "./workloads.js";

/** A program that leaves its results in variables. It takes the device over, and disposes of it. */
export function resident(label: string, device: Device, values: readonly Tensor[]): Contender {
  const results = values.map(({ shape }) => device.variable({ shape }));
  const program = device.compile(() => {
    for (const [i, result] of results.entries()) result.assign(values[i]);
  });
  return {
    label,
    run: () => program.run(),
    results: () => Promise.all(results.map(async (result) => (await result.read()).data)),
    dispose: () => device.dispose(),
  };
}

/** A workload on the native backend, through the public API alone. */
export async function prepareOurs({ steps }: Workload, threads: number): Promise<Contender> {
  const device = await openDevice({ backend: "native", threads });
  const values = steps.map(({ x, weight }) => device.variable(x).linear(device.variable(weight, { frozen: true })));
  return resident("ggml-ts", device, values);
}
