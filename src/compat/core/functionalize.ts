// Functionalisation: C's reads and in-place writes become immutable nodes, with a new version of a root for each write.
// A backward pass differentiates those nodes with the library's own VJP rules.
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
import type { BackwardPass, GgmlTensor, Operation, TensorMap } from "./tensor.js";

/** C's mutable memory during lowering: the latest version of each root, as a node. */
export class SymbolicMemory {
  readonly leaves = new Map<GgmlTensor, Node>();
  readonly written = new Map<GgmlTensor, Node>();
  readonly #newLeaf: (root: GgmlTensor) => Node;

  constructor(newLeaf: (root: GgmlTensor) => Node) {
    this.#newLeaf = newLeaf;
  }

  /** A root's value before the graph ran. */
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
 * Memory that records for autograd. Each tensor reads its root through its own alias node, its handle, and a view's
 * handle aliases its source's. A handle's gradient therefore counts only the uses of that tensor and of its views.
 */
export class Tape extends SymbolicMemory {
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

  /** The node to differentiate with respect to: the tensor's root, before any later write. */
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
 * Rewrites a `set_rows` on a view as one on its root. That avoids copying the view, which may be most of a KV cache.
 * Undefined unless the view's rows are whole rows of the root, reshaped to the same width.
 */
function setRowsInRoot(root: Node, window: Layout, update: Node): Node | undefined {
  const { shape, strides, offset } = window;
  const width = shape[shape.length - 1];
  const isAligned = strides.at(-1) === 1 && [root.size, offset, ...strides.slice(0, -1)].every((n) => n % width === 0);
  if (!update.is(setRowsOp) || update.inputs[0].isWhole || !isAligned) return undefined;

  const starts = { shape: shape.with(-1, 1), strides, offset };
  const rows: number[] = [];
  forEachOffset(starts, (start) => rows.push(start / width));
  const rootRows = table(`rows of ${width} at ${offset} by ${strides}`, "i32", starts.shape, (index) => rows[index]);
  // The gather also bounds-checks the indices against the view.
  const [, indices, values] = update.inputs;
  const targets = reshape(takeRows(rootRows, indices), [indices.size]);
  const updated = setRows(reshape(root, [root.size / width, width]), targets, reshape(values, [indices.size, width]));
  return reshape(updated, root.shape);
}

/** The operation of a backward pass's node and of its gradient tensors, which the pass itself writes. */
export const BACKWARD_OPERATION: Operation = {
  name: "ggml_build_backward_expand",
  params: undefined,
  writes: new Set(),
  lower: ([source]) => source,
};

/** The tensors that a node writes as results. */
export function resultsOf(node: GgmlTensor): GgmlTensor[] {
  return node.pass ? [node, ...node.pass.gradients.values()] : [node];
}

/** The same pass with every tensor replaced. */
export function mapPass(pass: BackwardPass, replace: (tensor: GgmlTensor) => GgmlTensor): BackwardPass {
  const mapped = (map: TensorMap): TensorMap => new Map([...map].map(([key, value]) => [replace(key), replace(value)]));
  return {
    forward: pass.forward.map(replace),
    seeds: mapped(pass.seeds),
    gradients: mapped(pass.gradients),
    accumulators: mapped(pass.accumulators),
  };
}

/** Whether the nodes before the pass at `index` are exactly its forward ops, so that it can reuse their tape. */
export function followsForward(nodes: readonly GgmlTensor[], index: number): boolean {
  const { forward } = nodes[index].pass as BackwardPass;
  return forward.length === index && forward.every((node, i) => node === nodes[i]);
}

/** Writes the wanted gradients to `memory`, given the tape of the pass's forward ops. */
export function writeGradients(
  { seeds, gradients }: BackwardPass,
  tape: Tape,
  memory: SymbolicMemory,
  isWanted: (gradient: GgmlTensor) => boolean,
): void {
  const terms = [...seeds].map(([loss, seed]) =>
    mul(asStrided(tape.handleOf(loss), loss.layout), cast(memory.read(seed), "f32")),
  );
  const total = terms.reduce((sum, term) => add(sum, term));
  const wanted = [...gradients].filter(([, gradient]) => isWanted(gradient));
  const handles = wanted.map(([tensor]) => tape.handleOf(tensor));
  const rootGradients = backward(total, full(total.shape, 1, total.dtype), handles);
  for (const [i, [tensor, gradient]] of wanted.entries()) {
    const ofRoot: Node | undefined = rootGradients[i];
    const value = ofRoot && tensor.view_src ? asStrided(ofRoot, tensor.layout) : ofRoot;
    if (gradient.view_src === null) {
      memory.write(gradient, value ? cast(value, gradient.dtype) : full(gradient.shape, 0, gradient.dtype));
    } else if (value) {
      memory.write(gradient, add(memory.read(gradient), value));
    }
  }
}
