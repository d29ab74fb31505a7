import type { Executable } from "../backend.js";
import type { Block } from "../memory/heap.js";
import type { Engine } from "./engine.js";
import { Job, type JobOptions, KernelFault, type Stage } from "./threads/job.js";

/** A job that is bound to blocks, and whose kernels' faults become errors that a user can read. */
export class CpuExecutable implements Executable {
  readonly #engine: Engine;
  readonly #job: Job;
  readonly #explain: ((fault: KernelFault) => Error) | undefined;
  readonly #bound: (Block | undefined)[] = [];
  readonly #addresses: number[] = [];

  constructor(engine: Engine, stages: readonly Stage[], options: JobOptions, explain?: (fault: KernelFault) => Error) {
    this.#engine = engine;
    this.#job = new Job(engine, stages, options);
    this.#explain = explain;
  }

  bind(regions: readonly (Block | undefined)[]): void {
    if (this.#bound.length > 0 && regions.every((block, region) => block === this.#bound[region])) return;
    for (const [region, block] of regions.entries())
      this.#addresses[region] = block ? this.#engine.addressOf(block) : 0;
    this.#job.bind(this.#addresses);
    Object.assign(this.#bound, regions);
  }

  run(signal?: AbortSignal): Promise<void> | undefined {
    try {
      return this.#job.run(signal)?.catch((error) => this.#rethrow(error));
    } catch (error) {
      this.#rethrow(error);
    }
  }

  runSync(): void {
    try {
      this.#job.runSync();
    } catch (error) {
      this.#rethrow(error);
    }
  }

  dispose(): void {
    this.#job.dispose();
  }

  #rethrow(error: unknown): never {
    throw error instanceof KernelFault && this.#explain ? this.#explain(error) : error;
  }
}
