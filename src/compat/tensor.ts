import type { Storage } from "../backends/storage.js";
import { GgmlError, refuse } from "../base/errors.js";
import { describeValue } from "../base/values.js";
import { bytesFor, type DType, elementCount, isQuantized, LAYOUTS } from "../dtypes/layout.js";
import type { Layout, Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { cast } from "../ops/cast.js";
import { checkShape } from "../ops/checks.js";
import { reshape } from "../ops/views.js";
import type { Operation } from "./builder.js";
import { GGML_MAX_SRC, GGML_OP_CONT, GGML_OP_CPY, GGML_OP_DUP, GGML_OP_NONE } from "./constants.js";
import type { GgmlBuffer } from "./core/buffer.js";
import type { Pass } from "./core/pass.js";
import { dtypeOf } from "./types.js";

/** The largest typed array that every runtime allows. */
const LARGEST_ARRAY = 2 ** 32;

const COPIES: readonly number[] = [GGML_OP_DUP, GGML_OP_CPY, GGML_OP_CONT];

/** Who took a tensor's memory away: a graph allocator, or the context or buffer that owned it. */
export type Freer = "allocator" | "owner";

/** C's `struct ggml_tensor`: a thin, mutable record. Computing a graph lowers these to the core's nodes. */
export class GgmlTensor {
  type: number;
  /** Elements on each of the four axes, innermost first. */
  ne: number[];
  /** Strides in bytes. */
  nb: number[];
  name = "";
  src: (GgmlTensor | null)[] = new Array(GGML_MAX_SRC).fill(null);
  flags = 0;
  view_src: GgmlTensor | null = null;
  view_offs = 0;

  /** @internal What `op` gives. Builders set it together with `operation`. */
  opNumber: number = GGML_OP_NONE;
  /** @internal How it is computed. Leaves and plain views have none. */
  operation: Operation | undefined;
  /** @internal Only the node that computes a graph's gradients has one. */
  pass: Pass | undefined;
  /** @internal A copy of a leaf from before the graph overwrote it, while a backward pass may need that. */
  original: GgmlTensor | undefined;
  /** @internal Only a tensor that is no view can have any. */
  storage: Storage | undefined;
  /** @internal */
  owner: GgmlBuffer | null = null;
  /** @internal Whether an op's result has been computed or written. */
  isSet = false;
  /** @internal Views of its storage, kept for the element accessors. */
  elements: DataView[] | undefined;
  /** @internal */
  freedBy: Freer | undefined;

  /** @internal */
  constructor(type: number, ne: readonly number[]) {
    const { blockLength, blockBytes } = LAYOUTS[dtypeOf(type)];
    this.type = type;
    this.ne = [0, 1, 2, 3].map((axis) => ne[axis] ?? 1);
    const rowBytes = (this.ne[0] / blockLength) * blockBytes;
    this.nb = [blockBytes, rowBytes, rowBytes * this.ne[1], rowBytes * this.ne[1] * this.ne[2]];
  }

  /** Can be set to `GGML_OP_NONE`, which makes a leaf, or to `GGML_OP_DUP`, `_CPY` or `_CONT`, which copy `src[0]`. */
  get op(): number {
    return this.opNumber;
  }

  set op(op: number) {
    if (op === this.opNumber) return;
    if (op !== GGML_OP_NONE && !COPIES.includes(op)) {
      const allowed = "GGML_OP_NONE, GGML_OP_DUP, GGML_OP_CPY or GGML_OP_CONT";
      throw new GgmlError("UNSUPPORTED", `tensor.op can be set only to ${allowed}, not ${op}; call the op's builder`);
    }
    this.opNumber = op;
    this.operation = op === GGML_OP_NONE ? undefined : copyInto(this);
  }

  /** @internal A write would otherwise be lost without a word. */
  set op_params(_: unknown) {
    throw new GgmlError("UNSUPPORTED", "a tensor has no op_params here; pass the parameters to the op's builder");
  }

  get buffer(): GgmlBuffer | null {
    return this.root.owner;
  }

  /**
   * The tensor's bytes, valid until they are freed. Null where there are none, or the weight is packed or too large
   * for one array. Throws for a result that was never computed.
   */
  get data(): Uint8Array | null {
    const { storage } = this.root;
    if (storage === undefined && this.buffer === null) return null;
    if (storage?.packing !== undefined || storage?.mirror !== undefined || this.byteLength > LARGEST_ARRAY) return null;
    return this.readable("data").bytes(this.view_offs, this.byteLength);
  }

  /** @internal Older ports ask for it, and undefined would tell them nothing. */
  get grad(): never {
    throw new GgmlError("USAGE", "tensor.grad is ggml's older form; call ggml_graph_get_grad(graph, tensor)");
  }

  /** @internal */
  get root(): GgmlTensor {
    return this.view_src ?? this;
  }

  /** @internal */
  get dtype(): DType {
    return dtypeOf(this.type);
  }

  /** @internal Outermost first, and always of rank 4. */
  get shape(): Shape {
    return this.ne.toReversed();
  }

  /** @internal From its first byte to its last, with any gaps. */
  get byteLength(): number {
    if (elementCount(this.ne) === 0) return 0;
    const { blockLength, blockBytes } = LAYOUTS[this.dtype];
    const blockAxis = this.#blockAxis();
    return this.ne.reduce(
      (bytes, extent, axis) => bytes + ((axis === blockAxis ? extent / blockLength : extent) - 1) * this.nb[axis],
      blockBytes,
    );
  }

  /** @internal Its elements' places in its root. */
  get layout(): Layout {
    const { blockLength, blockBytes } = LAYOUTS[this.dtype];
    const blockAxis = this.#blockAxis();
    const elements = (bytes: number): number => {
      if (Number.isSafeInteger(bytes) && bytes >= 0 && bytes % blockBytes === 0)
        return (bytes / blockBytes) * blockLength;
      refuse(
        "SHAPE",
        `strides and offsets count bytes, in multiples of ${blockBytes} for ${this.dtype}, but one is ${bytes}`,
      );
    };
    const strides = this.nb.map((bytes, axis) => (axis === blockAxis ? 1 : this.ne[axis] === 1 ? 0 : elements(bytes)));
    return { shape: this.shape, strides: strides.reverse(), offset: elements(this.view_offs) };
  }

  /** @internal Its root's memory, to write to. */
  allocated(caller: string): Storage {
    const { storage, freedBy, owner, type, ne } = this.root;
    if (storage !== undefined) {
      // `type` and `ne` can be changed, and kernels check no bounds.
      if (bytesFor(dtypeOf(type), ne[0] * ne[1] * ne[2] * ne[3]) <= storage.byteLength) return storage;
      throw new GgmlError("SHAPE", `${caller}: ${this.root} has outgrown its ${storage.byteLength} bytes of memory`);
    }
    if (freedBy !== undefined) {
      const cause =
        freedBy === "owner" ? "with its context or buffer" : "by its allocator, which holds one graph at a time";
      throw new GgmlError("DISPOSED", `${caller}: the memory of ${this} has been freed ${cause}`);
    }
    const advice = owner
      ? "the graph allocator keeps only inputs and outputs, so call ggml_set_output on it before allocating"
      : "allocate it with ggml_backend_alloc_ctx_tensors or ggml_gallocr_alloc_graph, or use a context with no_alloc: false";
    throw new GgmlError("USAGE", `${caller}: ${this} has no memory; ${advice}`);
  }

  /** @internal Its root's memory, provided that it holds a value. */
  readable(caller: string): Storage {
    const storage = this.allocated(caller);
    const { operation, isSet } = this.source;
    if (operation === undefined || isSet) return storage;
    const advice =
      "call ggml_build_forward_expand(graph, tensor), then ggml_graph_compute_with_ctx or ggml_backend_graph_compute";
    throw new GgmlError("USAGE", `${caller}: ${this} has not been computed; ${advice}`);
  }

  /** @internal What it is a plain view of, however indirectly; else itself. */
  get source(): GgmlTensor {
    let tensor: GgmlTensor = this;
    while (tensor.operation === undefined && tensor.view_src !== null) tensor = tensor.src[0] ?? tensor.view_src;
    return tensor;
  }

  toString(): string {
    return `${this.name === "" ? "" : `${JSON.stringify(this.name)} `}${this.dtype} ne[${this.ne}]`;
  }

  /** The axis that a quantised type's blocks run along, which a permutation can move. */
  #blockAxis(): number {
    const { blockLength, blockBytes } = LAYOUTS[this.dtype];
    return blockLength === 1
      ? -1
      : this.nb.findIndex((bytes, axis) => bytes === blockBytes && this.ne[axis] % blockLength === 0);
  }
}

function copyInto(tensor: GgmlTensor): Operation {
  const lower: Operation["lower"] = ([source]) =>
    source === undefined
      ? refuse("USAGE", `${tensor} has no src[0] to copy`)
      : refilled(source, tensor.shape, tensor.dtype);
  return { name: "tensor.op", params: undefined, writes: new Set(), lower };
}

/** @internal The same elements in order, in another shape and dtype. The planner copies only where it must. */
export function refilled(x: Node, shape: Shape, dtype: DType = x.dtype): Node {
  if (elementCount(checkShape(shape)) !== x.size)
    refuse("SHAPE", `ne[${shape.toReversed()}] has another number of elements`);
  return cast(reshape(isQuantized(x.dtype) && dtype !== x.dtype ? cast(x, "f32") : x, shape), dtype);
}

export function checkTensor(caller: string, value: unknown): GgmlTensor {
  if (value instanceof GgmlTensor) return value;
  throw new GgmlError("ARGUMENT", `${caller}: expected a tensor, but got ${describeValue(value)}`);
}
