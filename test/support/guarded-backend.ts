import type { NumberArray, Tensor } from "ggml-ts";
import { Device } from "../../src/api/device.js";
import type { Executable, Segment } from "../../src/backends/backend.js";
import { CpuBackend } from "../../src/backends/cpu/backend.js";
import type { Engine } from "../../src/backends/cpu/engine.js";
import { KernelError } from "../../src/backends/cpu/engines/linker.js";
import { regionsOf } from "../../src/backends/cpu/stages.js";
import { kernelError } from "../../src/backends/cpu/steps/rules.js";
import type { Stage } from "../../src/backends/cpu/threads/job-table.js";
import type { Block } from "../../src/backends/heap.js";
import type { Pointer } from "../../src/kernels/task.js";
import { type DynamicSize, resizeStep } from "../../src/plan/dynamic.js";
import { allOperands, type Step } from "../../src/plan/step.js";
import { Dice } from "./dice.js";
import { CANARY, runWork } from "./kernels.js";

/** The stages' indices, shuffled as far as their barriers allow. */
function legalOrder(stages: readonly Stage[], commitFrom: number, dice: Dice): number[] {
  const groups: number[][] = [];
  for (const [index, { barrier }] of stages.entries()) {
    if (barrier || index === 0 || index === commitFrom) groups.push([]);
    groups[groups.length - 1].push(index);
  }
  return groups.flatMap((group) => dice.shuffled(group));
}

function operandAt(place: Pointer, step: Step, segment: Segment, block: Block): Uint8Array {
  const storages = [...step.writes, ...allOperands(step)].map(({ storage }) => storage);
  const lengths = storages.map((storage) => {
    const { region, offset } = segment.locate(storage);
    if (region !== place.region || offset !== place.offset) return 0;
    return segment.isPacked(storage) ? block.byteLength : storage.byteLength;
  });
  return block.bytes(place.offset, Math.max(...lengths));
}

/**
 * A CPU backend that makes faults show every time. Each step runs on copies of its operands that end at guard pages,
 * new memory holds NaNs, and the steps and tasks that threads could run at once run in a shuffled order.
 */
export class GuardedBackend extends CpuBackend {
  /** How many steps have run, and how many of those were cut into several tasks, or had an epilogue. */
  readonly counts = { steps: 0, splitSteps: 0, epilogues: 0 };
  readonly #engine: Engine;

  constructor(engine: Engine, threads: number) {
    super(engine, threads);
    this.#engine = engine;
  }

  override allocate(byteLength: number): Block {
    const block = super.allocate(byteLength);
    for (let at = 0; at < byteLength; at += CANARY.length) {
      const piece = CANARY.subarray(0, byteLength - at);
      block.bytes(at, piece.length).set(piece);
    }
    return block;
  }

  override compile(segment: Segment, dynamic?: DynamicSize): Executable {
    const stages = this.stages(segment, dynamic);
    const dice = new Dice(stages.length);
    let blocks: readonly (Block | undefined)[] = [];
    const runStep = (index: number): void => {
      const [step, { tasks, scratchBytes, bases: places = [] }] = [segment.steps[index], stages[index].work];
      const { starts } = regionsOf(step, segment);
      const operands = starts.map((start) => operandAt(start, step, segment, blocks[start.region] as Block));
      const bases = places.map(({ offset }, region) => ({ region, offset: offset - starts[region].offset }));
      this.counts.steps++;
      if (tasks.length > 1) this.counts.splitSteps++;
      if (step.epilogue) this.counts.epilogues++;
      try {
        runWork(this.#engine, { tasks: dice.shuffled(tasks), scratchBytes, bases }, operands);
      } catch (error) {
        throw error instanceof KernelError
          ? kernelError((dynamic ? resizeStep(step, dynamic).step : step).nodes[0], error.detail, segment, blocks)
          : error;
      }
    };
    const runSync = (): undefined => void legalOrder(stages, segment.commitFrom, dice).forEach(runStep);
    const bind = (regions: typeof blocks): void => {
      blocks = regions;
    };
    return { bind, run: runSync, runSync, dispose: () => {} };
  }
}

export function deviceOn(backend: CpuBackend, { fusion = true, memoryReuse = true } = {}): Device {
  return new Device({ backend }, { fusion, memoryReuse, nanCheck: false });
}

export async function evaluateGuarded(engine: Engine, outputs: Tensor[], threads: number): Promise<NumberArray[]> {
  await using device = deviceOn(new GuardedBackend(engine, threads));
  return (await device.evaluate(outputs)).map(({ data }) => data);
}
