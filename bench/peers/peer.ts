import type { Contender } from "../measure.js";
import type { LinearStep, Workload } from "../workloads.js";

/** Another library, in one build. */
export interface Peer {
  readonly name: string;
  readonly version: string;
  /** Each way that it can do the work, of which the fastest is timed. */
  prepare(workload: Workload, threads: number): Promise<Contender[]>;
}

/** For the peers that do nothing else. */
export function onlyProduct({ steps }: Workload): LinearStep {
  const [step] = steps;
  if (steps.length === 1 && step.op === "linear" && step.weight.dtype === "f32") return step;
  throw new Error("this peer is set up only for one product in f32");
}
