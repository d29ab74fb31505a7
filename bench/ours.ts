import {
  attention,
  type BackendName,
  conv1d,
  conv2d,
  type Device,
  type HostBytes,
  layerNorm,
  openDevice,
  rmsNorm,
  rope,
  type Tensor,
} from "ggml-ts";
import { gptTrainer } from "./gpt.js";
import type { Contender } from "./measure.js";
import { type NetworkStep, networkContender } from "./networks.js";
import { classifierTrainer } from "./training.js";
import type { GptStep, TrainingStep } from "./workloads.js";
import { NORM_EPS, type Step, type Workload } from "./workloads.js";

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

/**
 * Leaves a matrix in the device's working memory, as a network would, and returns only its first row. Assigning it to a
 * variable would be other work: a run commits at its end, so a reduction and the ops after it would make two passes.
 */
async function intermediate(label: string, device: Device, value: Tensor): Promise<Contender> {
  const program = device.compile(() => value.select(0, 0));
  const { steps } = await program.explain();
  if (!steps.some(({ shape }) => shape.join() === value.shape.join()))
    throw new Error("the plan computes only the row that is read");
  let firstRow: ArrayLike<number> = [];
  return {
    label,
    async run() {
      firstRow = (await program.run()).data;
    },
    async results() {
      const { data } = await device.evaluate(value);
      data.set(firstRow);
      return [data];
    },
    dispose: () => device.dispose(),
  };
}

function graphOf(device: Device, step: Exclude<Step, TrainingStep | GptStep | NetworkStep>): Tensor {
  const frozen = (weight: HostBytes): Tensor => device.variable(weight, { frozen: true });
  if (step.op === "attention") {
    const [queries, keys, values] = [step.queries, step.keys, step.values].map((each) => device.variable(each));
    return attention(queries, keys, values, { causal: true }).transpose(0, 1);
  }
  const x = device.variable(step.x);
  switch (step.op) {
    case "linear":
      return x.linear(frozen(step.weight));
    case "convolution":
      return (x.shape.length === 3 ? conv1d : conv2d)(x, frozen(step.weight), {
        stride: step.stride,
        padding: step.padding,
      });
    case "rmsNorm":
      return rmsNorm(x, { weight: frozen(step.weight), eps: NORM_EPS });
    case "layerNorm":
      return layerNorm(x, { weight: frozen(step.weight), bias: frozen(step.bias), eps: NORM_EPS });
    case "rope":
      return rope(x, device.variable(step.positions).unsqueeze(1), { interleaved: step.pairs === "interleaved" });
    case "geluTanh":
      return x.gelu({ approximate: "tanh" });
    default:
      return x[step.op]();
  }
}

/** Through the public API alone. */
export async function prepareOurs({ steps }: Workload, backend: BackendName, threads: number): Promise<Contender> {
  const device = await openDevice({ backend, threads });
  const values: Tensor[] = [];
  for (const step of steps) {
    if (step.op === "training") return classifierTrainer("ggml-ts", device, step);
    if (step.op === "gpt") return gptTrainer("ggml-ts", device, step);
    if (step.op === "network") return networkContender("ggml-ts", device, step);
    if (["rmsNorm", "layerNorm", "softmax"].includes(step.op))
      return intermediate("ggml-ts", device, graphOf(device, step));
    values.push(graphOf(device, step));
  }
  return resident("ggml-ts", device, values);
}
