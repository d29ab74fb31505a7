// C's mutable memory while a graph is lowered: the latest value of each root, as a node.
import type { Node } from "../../graph/node.js";
import { alias } from "../../ops/aliases.js";
import { reshape } from "../../ops/views.js";
import { readThrough, writeThrough } from "../builder.js";
import { GGML_OP_SET_ROWS } from "../constants.js";
import type { GgmlTensor } from "../tensor.js";
import { setRowsInRoot } from "./set-rows.js";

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
