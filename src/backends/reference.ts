// The reference backend: interprets each op's reference implementation, one node at a time. It is the oracle for tests,
// and the fallback for ops that another backend has no kernel for.
import { GgmlError, throwIfAborted } from "../base/errors.js";
import { yieldIfDue } from "../base/host/event-loop.js";
import { HostView } from "../graph/host-view.js";
import type { Node } from "../graph/node.js";
import { IndexOutOfRange, indexError } from "../ops/indexing.js";
import type { Backend, Executable, Regions, Segment } from "./backend.js";
import { allocate, type Block } from "./heap.js";

class Interpreter implements Executable {
  readonly #segment: Segment;
  #regions: Regions["host"] = [];

  constructor(segment: Segment) {
    this.#segment = segment;
  }

  bind(regions: Regions["host"]): void {
    this.#regions = regions;
  }

  async run(signal?: AbortSignal): Promise<void> {
    for (const [index, step] of this.#segment.steps.entries()) {
      if (index <= this.#segment.commitFrom) throwIfAborted(signal);
      this.#compute(step.nodes[0]);
      await yieldIfDue();
    }
  }

  runSync(): void {
    for (const step of this.#segment.steps) this.#compute(step.nodes[0]);
  }

  dispose(): void {
    this.#regions = [];
  }

  #view(node: Node): HostView {
    const window = (at: number, length: number): Uint8Array => {
      const { region, offset } = this.#segment.locate(node);
      return (this.#regions[region] as Block).bytes(offset + at, length);
    };
    return new HostView(window, node.dtype, node);
  }

  #compute(node: Node): void {
    try {
      const inputs = node.inputs.map((input) => this.#view(input));
      node.op.reference?.(this.#view(node), inputs, node.attrs);
    } catch (error) {
      if (error instanceof IndexOutOfRange) throw indexError(node, error.index);
      if (error instanceof GgmlError)
        throw new GgmlError(error.code, `${node.userOp}: ${error.message}`, { cause: error.cause });
      if (!(error instanceof RangeError)) throw error;
      const message = `${node.userOp}: the reference backend has no room for ${node.size} values`;
      throw new GgmlError("OUT_OF_MEMORY", message, { cause: error });
    }
  }
}

export const referenceBackend: Backend = {
  name: "reference",
  threads: 1,
  kernelsGenerated: 0,
  lower: (node) => node,
  supports: (node) => node.op.decompose === undefined,
  fuses: () => false,
  allocate: (byteLength) => allocate(byteLength, { spill: true }),
  compile: (segment) => new Interpreter(segment),
};
