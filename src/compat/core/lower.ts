// Turns C's mutable tensors, taken in the graph's order, into the core's immutable nodes and explicit writes.

import { referenceBackend } from "../../backends/reference.js";
import { LruCache } from "../../base/lru.js";
import { attrsKey } from "../../graph/key.js";
import { apply, asOp, type Node } from "../../graph/node.js";
import { literalOp, stateOp } from "../../ops/leaves.js";
import { alias } from "../../ops/views.js";
import { type KeyedGraph, keyedGraph } from "../../plan/computation.js";
import { Placement } from "../../plan/placement.js";
import { makePlan, type Plan } from "../../plan/plan.js";
import { simplify } from "../../plan/simplify.js";
import { GGML_BACKEND_BUFFER_USAGE_WEIGHTS, GGML_TENSOR_FLAG_COMPUTE, GGML_TENSOR_FLAG_PARAM } from "../constants.js";
import type { GgmlDevice } from "./device.js";
import { followsForward, Memory, PART_OF_PASS, resultsOf, Tape, writeGradients } from "./functionalize.js";
import type { GgmlTensor, Operation } from "./tensor.js";

/** Which tensors have memory of their own, and so keep their values. The others' can be fused away. */
export type Keeps = (root: GgmlTensor) => boolean;

interface Template {
  readonly keyed: KeyedGraph;
  /** For each leaf: the position of its tensor, or its constant bytes. */
  readonly sources: readonly (number | Uint8Array)[];
}

export interface Lowered {
  readonly keyed: KeyedGraph;
  /** For each leaf: the tensor whose memory it is, or its constant bytes. */
  readonly sources: readonly (GgmlTensor | Uint8Array)[];
}

const templates = new LruCache<Template>(64);

/** The roots that computing these nodes changes. */
export function rootsWrittenBy(nodes: readonly GgmlTensor[]): Set<GgmlTensor> {
  const written = new Set<GgmlTensor>();
  for (const node of nodes) {
    for (const { root } of resultsOf(node)) written.add(root);
    for (const source of node.operation?.writes ?? []) written.add((node.src[source] as GgmlTensor).root);
  }
  return written;
}

/** Weights that nothing here writes to or trains. */
function frozenAmong(nodes: readonly GgmlTensor[]): (root: GgmlTensor) => boolean {
  const written = rootsWrittenBy(nodes);
  return (root) =>
    root.owner?.usage === GGML_BACKEND_BUFFER_USAGE_WEIGHTS &&
    !written.has(root) &&
    !(root.flags & GGML_TENSOR_FLAG_PARAM);
}

/** Lowers ops in order. The memory must be a tape if a backward pass is among them. */
export function lowerInto(
  memory: Memory,
  nodes: readonly GgmlTensor[],
  isWanted: (gradient: GgmlTensor) => boolean,
): void {
  for (const [index, node] of nodes.entries()) {
    const { src, pass } = node;
    const operation = node.operation as Operation;
    if (pass) {
      // A pass that was cut off from its forward ops computes them again, from what the graph started with.
      const isCutOff = !followsForward(nodes, index);
      const tape = isCutOff ? new Tape((root) => alias(memory.leaf(root.original ?? root))) : (memory as Tape);
      if (isCutOff) lowerInto(tape, pass.forward, isWanted);
      asOp(operation.name, () => writeGradients(pass, tape, memory, isWanted));
    }
    if (operation === PART_OF_PASS) continue;
    asOp(operation.name, () => {
      const operands = src.map((source) => (source === null ? undefined : memory.read(source))) as Node[];
      memory.write(
        node,
        operation.lower(operands, operation.params, (source, value) => memory.write(src[source] as GgmlTensor, value)),
      );
    });
  }
}

/** Tensors that are to be computed in this order, and all that their lowered form depends on. */
export class Structure {
  readonly key: string;
  readonly tensors: readonly GgmlTensor[];
  readonly #nodes: readonly GgmlTensor[];
  readonly #positions = new Map<GgmlTensor, number>();
  readonly #hasPass: boolean;
  readonly #keeps: Keeps;
  readonly #isFrozen: (root: GgmlTensor) => boolean;

  constructor(all: readonly GgmlTensor[], keeps: Keeps) {
    this.#nodes = all.filter((node) => node.operation !== undefined);
    this.#hasPass = this.#nodes.some((node) => node.pass);
    this.#keeps = keeps;
    this.#isFrozen = frozenAmong(this.#nodes);
    const ops = this.#spellNodes(this.#nodes);
    // A map's iterator also visits what is added on the way.
    const lines = Array.from(this.#positions.keys(), (tensor) => this.#spellTensor(tensor));
    this.tensors = [...this.#positions.keys()];
    this.key = `${lines.join("\n")}\n${ops}`;
  }

  lower(): Template {
    const newLeaf = (root: GgmlTensor): Node =>
      apply(stateOp, [], { dtype: root.dtype, shape: root.shape, frozen: this.#isFrozen(root), owner: {} });
    const memory = this.#hasPass ? new Tape(newLeaf) : new Memory(newLeaf);
    lowerInto(memory, this.#nodes, (gradient) => this.#isWanted(gradient));
    const kept = [...memory.written].filter(([root]) => this.#keeps(root));
    const writes = kept.map(([root, value]) => ({ state: memory.leaf(root), value, inPlace: true }));
    const keyed = keyedGraph({ outputs: [], writes });
    const owners = new Map([...memory.leaves].map(([root, leaf]) => [leaf, this.#positions.get(root) as number]));
    const sources = keyed.leaves.map((leaf) => (leaf.is(literalOp) ? leaf.attrs.bytes : (owners.get(leaf) as number)));
    return { keyed, sources };
  }

  #isWanted(gradient: GgmlTensor): boolean {
    return this.#keeps(gradient.root) || (gradient.flags & GGML_TENSOR_FLAG_COMPUTE) !== 0;
  }

  /** Tensors are numbered as they are first mentioned. */
  #position(tensor: GgmlTensor): number {
    if (!this.#positions.has(tensor)) this.#positions.set(tensor, this.#positions.size);
    return this.#positions.get(tensor) as number;
  }

  #spellTensor(tensor: GgmlTensor): string {
    const { type, ne, nb, src, view_src, view_offs, original } = tensor;
    // Which view a view was made from decides whose gradient it counts towards.
    const parent = this.#hasPass && tensor.operation === undefined && src[0] ? this.#position(src[0]) : "";
    const place = view_src
      ? `${this.#position(view_src)}+${view_offs} ${parent}`
      : `${this.#keeps(tensor)} ${this.#isFrozen(tensor)} ${original ? this.#position(original) : ""}`;
    return `${type} ${ne[0]},${ne[1]},${ne[2]},${ne[3]} ${nb[0]},${nb[1]},${nb[2]},${nb[3]} ${place}`;
  }

  #spellNodes(nodes: readonly GgmlTensor[]): string {
    const pairs = (entries: [GgmlTensor, GgmlTensor][]): string =>
      entries.map(([tensor, gradient]) => `${this.#position(tensor)}>${this.#position(gradient)}`).join();
    const lines = nodes.map((node, index) => {
      const { name, params } = node.operation as Operation;
      let line = `${this.#position(node)} ${name} ${attrsKey(params)}`;
      for (const [slot, source] of node.src.entries()) if (source) line += ` ${slot}:${this.#position(source)}`;
      if (node.pass === undefined) return line;
      const { forward, seeds, gradients } = node.pass;
      const wanted = [...gradients].filter(([, gradient]) => this.#isWanted(gradient));
      const again = followsForward(nodes, index) ? "" : `(${this.#spellNodes(forward)})`;
      return `${line} ${pairs([...seeds])} ${pairs(wanted)} ${again}`;
    });
    return lines.join("\n");
  }
}

/** Graphs of equal structure are lowered only once. */
export function lower(nodes: readonly GgmlTensor[], keeps: Keeps): Lowered {
  const structure = new Structure(nodes, keeps);
  const { keyed, sources } = templates.getOrCreate(structure.key, () => structure.lower());
  return {
    keyed,
    sources: sources.map((source) => (typeof source === "number" ? structure.tensors[source] : source)),
  };
}

// Questions that planning alone answers. They generate no kernel and take no memory.

const verdicts = new LruCache<boolean>(512);

function planOn({ core, accelerator }: GgmlDevice, keyed: KeyedGraph): Plan {
  const placement = accelerator && new Placement(accelerator, keyed, []);
  const backends = [...(placement ? [placement.capabilities] : []), core, referenceBackend];
  return makePlan(simplify(keyed, core, placement), backends, { fusion: true, memoryReuse: true });
}

/** The memory that the results which are not kept share. */
export function arenaBytes(device: GgmlDevice, nodes: readonly GgmlTensor[], keeps: Keeps): number {
  return planOn(device, new Structure(nodes, keeps).lower().keyed).arenaBytes;
}

/** Whether the device computes a tensor without leaving any step to another. */
export function hasKernels(device: GgmlDevice, node: GgmlTensor): boolean {
  if (node.operation === undefined || device.core === referenceBackend) return true;
  const structure = new Structure([node], () => true);
  return verdicts.getOrCreate(`${device.name}\n${structure.key}`, () =>
    planOn(device, structure.lower().keyed).steps.every((step) => step.backend.name === device.name),
  );
}
