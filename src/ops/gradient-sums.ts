// The running sums of a backward pass. Adding a term costs what that term holds, and not what its tensor does: the
// gradients of slices and of gathered rows are added in place, so T slices of one tensor fill one buffer in linear time.

import { operandKey } from "../graph/key.js";
import { isDense, type Layout, mayOverlap, sameShape, span } from "../graph/layout.js";
import { asGradient, type Node, type OpCall } from "../graph/node.js";
import { NodeMap } from "../graph/node-map.js";
import { accumulator, cast, contiguous } from "./cast.js";
import { add } from "./elementwise.js";
import { addRows, addRowsOp } from "./indexing.js";
import { constantOp, empty } from "./leaves.js";
import { sumTo } from "./reduce.js";
import { asStrided, asStridedScatter, asStridedScatterOp } from "./strided.js";
import { full } from "./views.js";

/** Relates the views on a backward pass's paths to the tensors that they rearrange. */
export class Views {
  /** For each view, the nearest input that is not such a view. */
  readonly #bases = new NodeMap<Node>();
  readonly #oldest = new NodeMap<Node>();

  /** @param nodes Oldest first. */
  constructor(nodes: Iterable<Node>, targets: ReadonlySet<Node>) {
    const byLayout = new Map<string, Node>();
    for (const node of nodes) {
      if (!node.op.rearranges || targets.has(node)) continue;
      const base = this.#bases.get(node.inputs[0]) ?? node.inputs[0];
      this.#bases.set(node, base);
      if (base.storage !== base && mayOverlap(base)) continue;
      const key = base.id + operandKey(node);
      const equal = byLayout.get(key);
      if (equal) this.#oldest.set(node, equal);
      else byLayout.set(key, node);
    }
  }

  /** Equal views, such as one that each step of a loop makes anew, share the sum of the oldest. */
  canonical(node: Node): Node {
    return this.#oldest.get(node) ?? node;
  }

  /** If a view is a part of a dense tensor: that tensor, and the view's gradient as a term of the tensor's. */
  termOfBase(view: Node, g: Node): readonly [base: Node, term: Node] | undefined {
    const base = this.#bases.get(view);
    if (base === undefined || view.size === base.size || view.size === 0 || !isDense(base)) return undefined;
    const part: Layout = { shape: view.shape, strides: view.strides, offset: view.offset - base.offset };
    return [base, asStridedScatter(full(base.shape, 0, g.dtype), g, part)];
  }
}

export const zerosFor = ({ shape, dtype }: Node): Node => full(shape, 0, accumulator(dtype));

/** Each is compared with every other, and stays alive until all are written. */
const MAX_DEFERRED_PARTS = 8;

export class GradientSums {
  readonly #sums = new NodeMap<Node>();
  /** The terms of a sum that so far has only a few disjoint parts, as from `split`. They need no adding. */
  readonly #parts = new NodeMap<Node<Layout>[]>();
  readonly #views: Views;
  readonly #startOf: ((node: Node) => Node | undefined) | undefined;

  /** @param startOf What a node's sum starts from, if not from zero. */
  constructor(views: Views, startOf?: (node: Node) => Node | undefined) {
    this.#views = views;
    this.#startOf = startOf;
  }

  /** Undefined means zero. */
  get(node: Node): Node | undefined {
    const parts = this.#parts.get(node);
    if (parts?.length) this.set(node, joined(parts.splice(0)));
    return this.#started(node);
  }

  set(node: Node, sum: Node): void {
    this.#sums.set(node, sum);
  }

  /** The term may have any shape that the node broadcasts to. */
  add(given: Node, term: Node): void {
    const node = this.#views.canonical(given);
    const reduced = sumTo(cast(term, accumulator(node.dtype)), node.shape);
    if (reduced.is(asStridedScatterOp) && isZero(reduced.inputs[0]) && this.#started(node) === undefined) {
      const parts = this.#parts.get(node) ?? [];
      if (parts.length < MAX_DEFERRED_PARTS && parts.every(({ attrs }) => areDisjoint(attrs, reduced.attrs))) {
        this.#parts.set(node, [...parts, reduced]);
        return;
      }
    }
    const earlier = this.get(node);
    this.set(node, earlier === undefined ? reduced : addSparse(earlier, reduced));
  }

  #started(node: Node): Node | undefined {
    const sum = this.#sums.get(node) ?? this.#startOf?.(node);
    if (sum) this.set(node, sum);
    return sum;
  }
}

/** Conservative: true only if they certainly are. */
function areDisjoint(a: Layout, b: Layout): boolean {
  const [first, second] = [span(a), span(b)];
  if (first.end <= second.start || second.end <= first.start) return true;
  if (!sameShape(a.shape, b.shape) || !sameShape(a.strides, b.strides)) return false;
  return !mayOverlap({ shape: [2, ...a.shape], strides: [a.offset - b.offset, ...a.strides], offset: 0 });
}

/** Writes disjoint parts into one tensor, which is cleared first unless they cover it. */
function joined(parts: readonly Node<Layout>[]): Node {
  const [first] = parts;
  const covers = parts.reduce((size, { inputs }) => size + inputs[1].size, 0) === first.size;
  const write = (base: Node, { inputs, attrs }: Node<Layout>): Node => asStridedScatter(base, inputs[1], attrs);
  return asGradient(first.userOp, first.call as OpCall, () =>
    covers ? parts.reduce(write, empty(first.dtype, first.shape)) : parts.slice(1).reduce(write, first),
  );
}

const isZero = ({ storage }: Node): boolean => storage.is(constantOp) && storage.attrs.value === 0;

/** `total + term`. Where `term` is a write into zeros, only the written part is added. */
function addSparse(total: Node, term: Node): Node {
  if (!term.op.updates || !isZero(term.inputs[0])) return add(total, term);
  if (term.is(addRowsOp)) return addRows(total, term.inputs[1], term.inputs[2]);
  if (!(term as Node).is(asStridedScatterOp)) return add(total, term);
  const { inputs, attrs: part } = term as Node<Layout>;
  const dense = contiguous(total);
  return asStridedScatter(dense, add(asStrided(dense, part), inputs[1]), part);
}
