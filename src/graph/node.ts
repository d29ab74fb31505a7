import { currentOwner, withOwner } from "../base/errors.js";
import { bytesFor, type DType, elementCount } from "../dtypes/layout.js";
import type { HostView } from "./host-view.js";
import { spellForm, viewAlike } from "./key.js";
import { denseStrides, isDense, type Layout, type Shape } from "./layout.js";

/**
 * - `leaf`: its value comes from outside the graph.
 * - `view`: another layout of its first input's storage; it takes no memory and no time.
 * - `map`: each element depends on the same element of each (broadcast) input.
 * - `reduce`: folds the axes on which its shape is 1.
 * - `opaque`: anything else.
 */
export type OpKind = "leaf" | "view" | "map" | "reduce" | "opaque";

export interface OpResult {
  readonly dtype: DType;
  readonly shape: Shape;
  /** Only views have these. Any other result is dense. */
  readonly strides?: readonly number[];
  readonly offset?: number;
}

/** The work of one node, for the profiler. */
export interface OpCost {
  /** By default one for each element of a map or a reduction, and otherwise none. */
  readonly flops?: number;
  /** The inputs of which it reads only a share, with that share. */
  readonly partialReads?: readonly (readonly [Node, number])[];
}

/** Everything there is to know about one primitive. `Attrs` are its settings: plain data, except in leaves and views. */
export interface Op<Attrs = unknown> {
  readonly name: string;
  readonly kind: OpKind;
  /** The result is the first input with some elements changed. Its memory holds that input when the op starts. */
  readonly updates?: boolean;
  /** No data can make it fail, so it may write a variable's new value directly, as elementwise ops do. */
  readonly infallible?: boolean;
  /** Two nodes with equal inputs and settings are still not one value. */
  readonly distinct?: boolean;
  /** Checks the arguments, and gives the result's dtype and shape. */
  infer(inputs: readonly Node[], attrs: Attrs): OpResult;
  /**
   * The gradient for each input, given the result's; undefined means zero. It may have any shape that the input
   * broadcasts to. Without this rule, `grad` throws on reaching the op.
   */
  gradient?(g: Node, node: Node<Attrs>): readonly (Node | undefined)[];
  /** The plain implementation that defines the op. It reads all that it needs of an input before it writes. */
  reference?(out: HostView, inputs: readonly HostView[], attrs: Attrs): void;
  /** `valuesOf` reads an input, for an op whose work depends on data. */
  cost?(node: Node<Attrs>, valuesOf: (input: Node) => Float64Array): OpCost;
}

let nextId = 0;

/** Every node that is made from now on has at least this id. */
export function nextNodeId(): number {
  return nextId;
}

/** An immutable value in a graph. */
export class Node<Attrs = unknown> implements Layout {
  /** Rises with time, so sorting by it puts inputs first and keeps the program's order. */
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
  /** The op that the user called to get this node. */
  readonly userOp: string;
  /** The call during which it was made, which is one box in a drawing of the graph. */
  readonly call: OpCall | undefined = currentCall();
  #form: string | undefined;

  constructor(op: Op<Attrs>, inputs: readonly Node[], attrs: Attrs, result: OpResult, origin?: string) {
    this.op = op;
    this.inputs = inputs;
    this.attrs = attrs;
    this.dtype = result.dtype;
    this.shape = result.shape;
    this.strides = result.strides ?? denseStrides(result.shape);
    this.offset = result.offset ?? 0;
    this.size = elementCount(result.shape);
    this.storage = op.kind === "view" ? inputs[0].storage : this;
    this.userOp = origin ?? currentOwner() ?? op.name;
  }

  get rank(): number {
    return this.shape.length;
  }

  get byteLength(): number {
    return bytesFor(this.dtype, this.size);
  }

  /** Whether this is all of its storage, in order, so that the two can stand for each other's memory. */
  get isWhole(): boolean {
    return this.storage === this || (this.offset === 0 && this.size === this.storage.size && isDense(this));
  }

  /** Spells out all but the storage of its inputs: nodes with the same form and storages have the same value. */
  get structuralKey(): string {
    this.#form ??= spellForm(this);
    return this.#form;
  }

  is<Other>(op: Op<Other>): this is Node<Other> {
    return (this.op as Op) === op;
  }

  withInputs(inputs: readonly Node[]): Node<Attrs> {
    const twin = new Node(this.op, inputs, this.attrs, this, this.userOp);
    const isAlike =
      inputs.length === this.inputs.length && inputs.every((input, i) => viewAlike(input, this.inputs[i]));
    if (isAlike) twin.#form = this.#form;
    return twin;
  }
}

export function apply(op: Op<undefined>, inputs: readonly Node[]): Node;
export function apply<Attrs>(op: Op<Attrs>, inputs: readonly Node[], attrs: Attrs): Node<Attrs>;
export function apply(op: Op, inputs: readonly Node[], attrs?: unknown): Node {
  return new Node(op, inputs, attrs, op.infer(inputs, attrs));
}

function walk(roots: Iterable<Node>, inputsOf: (node: Node) => readonly Node[], select: (input: Node) => Node): Node[] {
  const seen = new Set(roots);
  // This also visits what is added on the way.
  seen.forEach((node) => {
    const inputs = inputsOf(node);
    for (let i = 0; i < inputs.length; i++) seen.add(select(inputs[i]));
  });
  return [...seen].sort((a, b) => a.id - b.id);
}

/** The roots and all that they reach, oldest first. Iterative, since a graph can be deeper than the stack. */
export function reachable(roots: Iterable<Node>, inputsOf: (node: Node) => readonly Node[]): Node[] {
  return walk(roots, inputsOf, (input) => input);
}

const storageOf = (node: Node): Node => node.storage;

/** The nodes that own memory and that these values need, oldest first. */
export function storageNodes(values: readonly Node[]): Node[] {
  return walk(values.map(storageOf), (node) => node.inputs, storageOf);
}

/** One call of a public op, or the backward pass of one. The ops that it calls in turn are part of it. */
export interface OpCall {
  readonly name: string;
  readonly isGradient: boolean;
}

let call: OpCall | undefined;

/** Builds nodes in the name of the op that the user called, which is what errors about them should mention. */
export function asOp<T>(name: string | undefined, build: () => T): T {
  return within(name, name === undefined ? undefined : (call ?? { name, isGradient: false }), build);
}

/** Builds nodes for the backward pass of a call. A backward pass inside a gradient rule is part of that rule. */
export function asGradient<T>(name: string, gradient: OpCall, build: () => T): T {
  return within(name, call?.isGradient ? call : gradient, build);
}

function within<T>(name: string | undefined, inner: OpCall | undefined, build: () => T): T {
  const outerCall = call;
  call = inner;
  try {
    return withOwner(name, build);
  } finally {
    call = outerCall;
  }
}

export function currentCall(): OpCall | undefined {
  return call;
}
