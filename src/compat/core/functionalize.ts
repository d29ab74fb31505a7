// C's mutable memory while a graph is lowered: the latest value of each root, as a node.

import { forEachOffset, type Layout } from "../../graph/layout.js";
import type { Node } from "../../graph/node.js";
import { backward } from "../../ops/autograd.js";
import { cast } from "../../ops/cast.js";
import { add, mul } from "../../ops/elementwise.js";
import { setRows, setRowsOp, takeRows } from "../../ops/indexing.js";
import { table } from "../../ops/leaves.js";
import { asStrided } from "../../ops/strided.js";
import { alias, full, reshape } from "../../ops/views.js";
import { GGML_OP_SET_ROWS } from "../constants.js";
import { readThrough, writeThrough } from "./builder.js";
import type { GgmlTensor, Operation, Pass, TensorMap } from "./tensor.js";

export class Memory {
  readonly leaves = new Map<GgmlTensor, Node>();
  readonly written = new Map<GgmlTensor, Node>();
  readonly #newLeaf: (root: GgmlTensor) => Node;

  constructor(newLeaf: (root: GgmlTensor) => Node) {
    this.#newLeaf = newLeaf;
  }

  /** What a root held at the start. */
  leaf(root: GgmlTensor): Node {
    if (!this.leaves.has(root)) this.leaves.set(root, this.#newLeaf(root));
    return this.leaves.get(root) as Node;
  }

  read(tensor: GgmlTensor): Node {
    return readThrough(tensor, this.latest(tensor.root));
  }

  write(tensor: GgmlTensor, value: Node): void {
    const { root } = tensor;
    if (root === tensor && root.operation) {
      this.written.set(root, reshape(value, root.shape));
      return;
    }
    const before = this.latest(root);
    const inRoot = tensor.op === GGML_OP_SET_ROWS ? setRowsInRoot(before, tensor.layout, value) : undefined;
    this.written.set(root, inRoot ?? writeThrough(tensor, before, value));
  }

  protected latest(root: GgmlTensor): Node {
    return this.written.get(root) ?? this.leaf(root);
  }
}

/**
 * Memory that can be differentiated. Each tensor reads its root through a handle of its own, and a view's handle hangs
 * from its source's. So a handle's gradient counts the uses of that tensor and of its views, and no others.
 */
export class Tape extends Memory {
  readonly #handles = new Map<GgmlTensor, { readonly handle: Node; readonly version: Node }>();

  override read(tensor: GgmlTensor): Node {
    return readThrough(tensor, this.#current(tensor));
  }

  override write(tensor: GgmlTensor, value: Node): void {
    super.write(tensor, value);
    const handle = alias(this.latest(tensor.root));
    this.written.set(tensor.root, handle);
    if (!this.#handles.has(tensor)) this.#handles.set(tensor, { handle, version: handle });
  }

  /** The tensor's root, as it was before any later write. */
  handleOf(tensor: GgmlTensor): Node {
    if (tensor.operation === undefined && tensor.src[0] === null) return this.leaf(tensor.root);
    return this.#handles.get(tensor)?.handle ?? this.#current(tensor);
  }

  #current(tensor: GgmlTensor): Node {
    const version = this.latest(tensor.root);
    const unread: GgmlTensor[] = [];
    let source = tensor;
    for (; !this.#handles.has(source) && source.operation === undefined && source.src[0]; source = source.src[0]) {
      unread.push(source);
    }
    const known = this.#handles.get(source);
    let handle = known?.version === version ? known.handle : version;
    for (const view of unread.reverse()) {
      handle = alias(handle);
      this.#handles.set(view, { handle, version });
    }
    return handle;
  }
}

/**
 * The root's value after rows were set in a window on it, without a copy of the window, which may be most of a KV
 * cache. Undefined unless the window's rows are whole rows of the root, when that is cut to the same width.
 */
export function setRowsInRoot(root: Node, window: Layout, update: Node): Node | undefined {
  const { shape, strides, offset } = window;
  const width = shape[shape.length - 1];
  const isAligned = strides.at(-1) === 1 && [root.size, offset, ...strides.slice(0, -1)].every((n) => n % width === 0);
  if (!update.is(setRowsOp) || update.inputs[0].isWhole || !isAligned) return undefined;

  const starts = { shape: shape.with(-1, 1), strides, offset };
  const rows: number[] = [];
  forEachOffset(starts, (start) => rows.push(start / width));
  const rootRows = table(`rows of ${width} at ${offset} by ${strides}`, "i32", starts.shape, (index) => rows[index]);
  // Looking the indices up also checks them against the window.
  const [, indices, values] = update.inputs;
  const targets = reshape(takeRows(rootRows, indices), [indices.size]);
  const updated = setRows(reshape(root, [root.size / width, width]), targets, reshape(values, [indices.size, width]));
  return reshape(updated, root.shape);
}

// A backward pass is one node of a graph, which writes all of its gradients. The rules are the core's.

/** The operation of a pass's node and of its gradients. They have nothing to lower but the pass. */
export const PART_OF_PASS: Operation = {
  name: "ggml_build_backward_expand",
  params: undefined,
  writes: new Set(),
  lower: ([source]) => source,
};

/** The tensors that computing a node gives a value. */
export function resultsOf(node: GgmlTensor): GgmlTensor[] {
  return node.pass ? [node, ...node.pass.gradients.values()] : [node];
}

/** The same pass over other tensors. */
export function mapPass(pass: Pass, replace: (tensor: GgmlTensor) => GgmlTensor): Pass {
  const mapped = (map: TensorMap): TensorMap => new Map([...map].map(([key, value]) => [replace(key), replace(value)]));
  return {
    forward: pass.forward.map(replace),
    seeds: mapped(pass.seeds),
    gradients: mapped(pass.gradients),
    accumulators: mapped(pass.accumulators),
  };
}

/** Whether the pass at this index comes straight after its forward ops, and nothing comes before those. */
export function followsForward(nodes: readonly GgmlTensor[], index: number): boolean {
  const { forward } = nodes[index].pass as Pass;
  return forward.length === index && forward.every((node, i) => node === nodes[i]);
}

/** Writes the wanted gradients to `memory`, given the tape of the pass's forward ops. */
export function writeGradients(
  { seeds, gradients }: Pass,
  tape: Tape,
  memory: Memory,
  isWanted: (gradient: GgmlTensor) => boolean,
): void {
  const terms = [...seeds].map(([loss, seed]) =>
    mul(asStrided(tape.handleOf(loss), loss.layout), cast(memory.read(seed), "f32")),
  );
  const total = terms.reduce((sum, term) => add(sum, term));
  const wanted = [...gradients].filter(([, gradient]) => isWanted(gradient));
  const handles = wanted.map(([tensor]) => tape.handleOf(tensor));
  const found = backward(total, full(total.shape, 1, total.dtype), handles);
  for (const [i, [tensor, gradient]] of wanted.entries()) {
    const ofRoot: Node | undefined = found[i];
    const value = ofRoot && tensor.view_src ? asStrided(ofRoot, tensor.layout) : ofRoot;
    if (gradient.view_src === null) {
      memory.write(gradient, value ? cast(value, gradient.dtype) : full(gradient.shape, 0, gradient.dtype));
    } else if (value) {
      memory.write(gradient, add(memory.read(gradient), value));
    }
  }
}
