import type { Contender } from "../measure.js";
import type { Workload } from "../workloads.js";

/** Another library, in one build. It gets a column of the table. */
export interface Peer {
  readonly name: string;
  /** Each way that it can do the work, of which the fastest is timed; none if it cannot. */
  prepare(workload: Workload, threads: number): Promise<Contender[]>;
}
