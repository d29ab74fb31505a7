// The graph IR: an `Op` defines a primitive, and a `Node` is one application of it. Nodes are immutable, and each
// records which public op built it.

import { currentOwner, withOwner } from "../base/errors.js";
import { bytesFor, type DType, elementCount } from "../dtypes/layout.js";
import type { HostView } from "./host-view.js";
import { attrsKey, type Interner, objectId, operandKey, sameOperandKey } from "./key.js";
import { denseStrides, isDense, type Layout, type Shape } from "./layout.js";
import { NodeMap } from "./node-map.js";

/**
 * - `leaf`: its value comes from outside the graph.
 * - `view`: another layout of its first input's storage; it takes no memory and no time.
 * - `map`: each element depends on the same element of each (broadcast) input.
 * - `reduce`: reduces the axes on which its shape is 1.
 * - `opaque`: anything else.
 */
export type OpKind = "leaf" | "view" | "map" | "reduce" | "opaque";

export interface OpResult {
  readonly dtype: DType;
  readonly shape: Shape;
  /** Only views have strides and an offset. Any other result is dense. */
  readonly strides?: readonly number[];
  readonly offset?: number;
}

/** The work of one node, for the profiler. */
export interface OpCost {
  /** Defaults to one per element for a map or a reduction, and otherwise to 0. */
  readonly flops?: number;
  /** Inputs that are only partly read, each with the fraction that is. */
  readonly partialReads?: readonly (readonly [Node, number])[];
}

/** The definition of one primitive. `Attrs` are its attributes: plain data, except in leaves and views. */
export interface Op<Attrs = unknown> {
  readonly name: string;
  readonly kind: OpKind;
  /**
   * A functional update: the result is the first input with some elements changed. The planner puts that input in the
   * result's memory before the op runs.
   */
  readonly updates?: boolean;
  /** No data can make the op fail, so it may write a variable's new value directly, as elementwise ops do. */
  readonly infallible?: boolean;
  /** Exempt from CSE: two nodes with equal inputs and attributes are still different values. */
  readonly distinct?: boolean;
  /** A view that shows each element of its input at most once, and whose VJP only moves the gradient back. */
  readonly rearranges?: boolean;
  /** The op's part in a loop (ops/scan.ts): the head that its body depends on, its end, or a result after the end. */
  readonly loopRole?: "head" | "end" | "result";
  /** Shape inference: checks the arguments, and returns the result's dtype and shape. */
  infer(inputs: readonly Node[], attrs: Attrs): OpResult;
  /**
   * The VJP: each input's gradient, given the result's gradient `g`; undefined means zero. A gradient may have any
   * shape that its input broadcasts to. Without this rule, `grad` throws on reaching the op.
   * A rule may skip the inputs that are not `needed`.
   */
  gradient?(g: Node, node: Node<Attrs>, needed: (input: Node) => boolean): readonly (Node | undefined)[];
  /** The reference implementation, which defines the op. `out` may alias an input, so it must read before it writes. */
  reference?(out: HostView, inputs: readonly HostView[], attrs: Attrs): void;
  /**
   * In place of `reference`: the same value from other ops, which the planner substitutes on a backend that has no kernel
   * for the node. It must make no leaf.
   */
  decompose?(inputs: readonly Node[], attrs: Attrs): Node;
  /** `valuesOf` reads an input, for an op whose work depends on data. */
  cost?(node: Node<Attrs>, valuesOf: (input: Node) => Float64Array): OpCost;
}

let nextId = 0;

/** A lower bound on the ids of nodes created from now on. */
export function nextNodeId(): number {
  return nextId;
}

/** An immutable value in a graph. */
export class Node<Attrs = unknown> implements Layout {
  /** Increases with creation time, so sorting by id is a topological sort that keeps program order. */
  readonly id: number = nextId++;
  readonly op: Op<Attrs>;
  readonly inputs: readonly Node[];
  readonly attrs: Attrs;
  readonly dtype: DType;
  readonly shape: Shape;
  readonly strides: readonly number[];
  readonly offset: number;
  readonly size: number;
  /** The dense node whose memory holds the elements: this one, unless it is a view. */
  readonly storage: Node;
  /** The head of the innermost loop in whose iterations the value varies. Any other node is loop-invariant. */
  readonly loop: Node | undefined;
  /** The name of the public op that built this node, for errors and profiles. */
  readonly userOp: string;
  /** The call that built this node. A drawing of the graph shows each call as one box. */
  readonly call: OpCall | undefined = currentCall;
  #key: string | undefined;

  constructor(op: Op<Attrs>, inputs: readonly Node[], attrs: Attrs, result: OpResult, userOp?: string) {
    this.op = op;
    this.inputs = inputs;
    this.attrs = attrs;
    this.dtype = result.dtype;
    this.shape = result.shape;
    this.strides = result.strides ?? denseStridesLike(result.shape, inputs[0]);
    this.offset = result.offset ?? 0;
    this.size = elementCount(result.shape);
    this.storage = op.kind === "view" ? inputs[0].storage : this;
    this.loop = op.loopRole ? loopOfRole(this) : innermostLoop(inputs);
    this.userOp = userOp ?? currentOwner() ?? op.name;
  }

  get rank(): number {
    return this.shape.length;
  }

  get byteLength(): number {
    return bytesFor(this.dtype, this.size);
  }

  /** Whether this node covers all of its storage in order, so that the two have the same bytes. */
  get isWhole(): boolean {
    return this.storage === this || (this.offset === 0 && this.size === this.storage.size && isDense(this));
  }

  /**
   * Identifies everything but the inputs' storages, for CSE and the plan cache: two nodes with the same key and the
   * same input storages have the same value.
   */
  get structuralKey(): string {
    this.#key ??= structuralKeyOf(this);
    return this.#key;
  }

  /** The id of `structuralKey`. Equal nodes then share one string, which later lookups need not compare. */
  internKey(interner: Interner): number {
    const id = interner.intern(this.structuralKey);
    this.#key = interner.strings[id];
    return id;
  }

  is<Other>(op: Op<Other>): this is Node<Other> {
    return (this.op as Op) === op;
  }

  withInputs(inputs: readonly Node[]): Node<Attrs> {
    const clone = new Node(this.op, inputs, this.attrs, this, this.userOp);
    const hasSameKey =
      inputs.length === this.inputs.length && inputs.every((input, i) => sameOperandKey(input, this.inputs[i]));
    if (hasSameKey) clone.#key = this.#key;
    return clone;
  }
}

/** Most nodes have their first input's shape, and can share its strides. */
function denseStridesLike(shape: Shape, input: Node | undefined): readonly number[] {
  return input?.shape === shape && input.storage === input ? input.strides : denseStrides(shape);
}

/** A nested loop's head is newer than that of the loop around it. */
function innermostLoop(inputs: readonly Node[]): Node | undefined {
  let innermost: Node | undefined;
  for (let i = 0; i < inputs.length; i++) {
    const { loop } = inputs[i];
    if (loop !== undefined && (innermost === undefined || loop.id > innermost.id)) innermost = loop;
  }
  return innermost;
}

const loopEnds = new WeakMap<Node, Node>();

function loopOfRole(node: Node): Node | undefined {
  if (node.op.loopRole === "head") return node;
  const head = node.inputs[0].loop as Node;
  if (node.op.loopRole === "result") return enclosingLoop(head);
  loopEnds.set(head, node);
  return head;
}

export function enclosingLoop(head: Node): Node | undefined {
  return head.inputs[0];
}

/** Undefined while the loop's body is still being built. */
export function endOf(head: Node): Node | undefined {
  return loopEnds.get(head);
}

/** Whether `inner` is the loop `outer`, or is nested in it. Undefined stands for no loop. */
export function isWithin(inner: Node | undefined, outer: Node | undefined): boolean {
  return inner === outer || (inner !== undefined && isWithin(enclosingLoop(inner), outer));
}

function structuralKeyOf({ op, dtype, shape, attrs, inputs }: Node): string {
  // `join` makes a flat string, which is cheaper to look up than a rope of concatenations.
  const parts = [objectId(op), dtype, attrsKey(attrs), ...shape];
  for (let i = 0; i < inputs.length; i++) parts.push(operandKey(inputs[i]));
  return parts.join(" ");
}

export function apply(op: Op<undefined>, inputs: readonly Node[]): Node;
export function apply<Attrs>(op: Op<Attrs>, inputs: readonly Node[], attrs: Attrs): Node<Attrs>;
export function apply(op: Op, inputs: readonly Node[], attrs?: unknown): Node {
  return new Node(op, inputs, attrs, op.infer(inputs, attrs));
}

const itself = (node: Node): Node => node;
const storageOf = (node: Node): Node => node.storage;

/** The roots and all that they reach, in topological order. Iterative, since a graph can be deeper than the stack. */
export function reachable(roots: Iterable<Node>, inputsOf: (node: Node) => readonly Node[], select = itself): Node[] {
  return visitAll([...roots], inputsOf, select).values();
}

/** Apart from `reachable`, where V8 would compile the loop before the code after it had run, and deoptimise at each call. */
function visitAll(waiting: Node[], inputsOf: (node: Node) => readonly Node[], select: typeof itself): NodeMap<Node> {
  const seen = new NodeMap<Node>();
  for (let node = waiting.pop(); node !== undefined; node = waiting.pop()) {
    if (seen.has(node)) continue;
    seen.set(node, node);
    const inputs = inputsOf(node);
    for (let i = 0; i < inputs.length; i++) waiting.push(select(inputs[i]));
  }
  return seen;
}

/** The nodes that these values depend on, from `firstId` on and without views, in topological order. */
export function storageNodes(values: readonly Node[], firstId = 0): Node[] {
  const isNew = ({ storage }: Node): boolean => storage.id >= firstId;
  const inputsOf = ({ inputs }: Node): readonly Node[] => (firstId === 0 ? inputs : inputs.filter(isNew));
  return reachable(values.filter(isNew).map(storageOf), inputsOf, storageOf);
}

/** `inner` has the nodes from `firstId` on that the roots need, oldest first. `outer` has their other inputs. */
export function subgraphSince(
  firstId: number,
  roots: readonly Node[],
  staysOuter?: (node: Node) => boolean,
): { inner: Node[]; outer: Node[] } {
  const isInner = (node: Node): boolean => node.id >= firstId && node.op.kind !== "leaf" && !staysOuter?.(node);
  const nodes = reachable(roots, (node) => (isInner(node) ? node.inputs : []));
  return { inner: nodes.filter(isInner), outer: nodes.filter((node) => !isInner(node)) };
}

/** One call of a public op, or the backward pass of one. Nested calls count as part of the outermost. */
export interface OpCall {
  readonly name: string;
  readonly isGradient: boolean;
}

let currentCall: OpCall | undefined;

/** Runs `build` as the public op `name`, to which its nodes and its errors are then attributed. */
export function asOp<T>(name: string | undefined, build: () => T): T {
  return withCall(name, name === undefined ? undefined : (currentCall ?? { name, isGradient: false }), build);
}

/** Runs `build` as the backward pass of a call. A backward pass nested in a VJP counts as part of that VJP. */
export function asGradient<T>(name: string, gradient: OpCall, build: () => T): T {
  return withCall(name, currentCall?.isGradient ? currentCall : gradient, build);
}

function withCall<T>(name: string | undefined, inner: OpCall | undefined, build: () => T): T {
  const outerCall = currentCall;
  currentCall = inner;
  try {
    return withOwner(name, build);
  } finally {
    currentCall = outerCall;
  }
}
