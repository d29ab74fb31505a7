import { Storage } from "../../backends/storage.js";
import { GgmlError, refuse } from "../../base/errors.js";
import { roundUp } from "../../base/math.js";
import { describeValue } from "../../base/values.js";
import { bytesFor, type DType, elementCount, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import type { Layout, Shape } from "../../graph/layout.js";
import { forEachOffset, isDense } from "../../graph/layout.js";
import type { Node } from "../../graph/node.js";
import { cast } from "../../ops/cast.js";
import { checkShape } from "../../ops/checks.js";
import { reshape } from "../../ops/views.js";
import {
  GGML_BACKEND_BUFFER_USAGE_ANY,
  GGML_BACKEND_BUFFER_USAGE_COMPUTE,
  GGML_MAX_SRC,
  GGML_OP_CONT,
  GGML_OP_CPY,
  GGML_OP_DUP,
  GGML_OP_NONE,
} from "../constants.js";
import { dtypeOf, handleCheck } from "./arguments.js";
import type { GgmlBufferType, GgmlDevice } from "./device.js";

/** The largest typed array that every runtime allows. */
const LARGEST_ARRAY = 2 ** 32;

const COPIES: readonly number[] = [GGML_OP_DUP, GGML_OP_CPY, GGML_OP_CONT];

/** Who took a tensor's memory away: a graph allocator, or the context or buffer that owned it. */
export type Freer = "allocator" | "owner";

/**
 * Each source comes as a node of rank 4, outermost axis first, with its real strides; an absent one as undefined.
 * The result may have a lower rank. It must depend only on its arguments, since lowered graphs are cached by the
 * builder's name and `params`. `write` changes a source as a side effect.
 */
export type Lowering<Params> = (src: Node[], params: Params, write: (source: number, value: Node) => void) => Node;

export interface Operation<Params = unknown> {
  readonly name: string;
  /** Plain data. A function in it counts by its identity. */
  params: Params;
  /** The sources that it changes as a side effect. */
  readonly writes: Set<number>;
  lower(...args: Parameters<Lowering<Params>>): Node;
}

export type TensorMap = ReadonlyMap<GgmlTensor, GgmlTensor>;

export interface Pass {
  /** The ops that it differentiates, in order. */
  readonly forward: readonly GgmlTensor[];
  /** For each loss, the tensor that holds its own gradient. */
  readonly seeds: TensorMap;
  /** For each tensor, the result that its gradient is written to. One that is a view is added to instead. */
  readonly gradients: TensorMap;
  /** What `ggml_graph_reset` resets: the seeds, and the tensors that those views show. */
  readonly accumulators: TensorMap;
}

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

/** C's, so that a size which a C program has worked out is enough here. The real memory is aligned more strictly. */
export const ALIGNMENT = 32;
/** A tensor can be longer than the longest typed array. */
const PIECE = 2 ** 30;

export function paddedSize(tensor: GgmlTensor): number {
  return roundUp(tensor.byteLength, ALIGNMENT);
}

/** Gives a tensor zeroed memory of its own. One that may turn out to be a weight gets room to be packed. */
export function giveMemory(tensor: GgmlTensor, device: GgmlDevice, mayBeWeight = false): void {
  const { shape } = tensor;
  const storage = new Storage(
    device.core,
    tensor.dtype,
    shape.slice(shape.findIndex((extent) => extent !== 1)),
    mayBeWeight,
  );
  storage.block.clear();
  tensor.storage = storage;
  tensor.isSet = false;
  tensor.freedBy = undefined;
}

export function takeMemory(tensor: GgmlTensor): void {
  tensor.storage?.free();
  tensor.storage = undefined;
  tensor.elements = undefined;
}

export function releaseTensor(tensor: GgmlTensor, by: Freer | undefined): void {
  takeMemory(tensor);
  tensor.owner = null;
  tensor.freedBy = by;
}

/** Passes a range of a tensor's bytes to `write`, piece by piece, each with its distance from the range's start. */
export function writeBytes(
  caller: string,
  tensor: GgmlTensor,
  { offset = 0, size = tensor.byteLength },
  write: (piece: Uint8Array, at: number) => void,
): void {
  const storage = tensor.allocated(caller);
  for (let at = 0; at < size; at += PIECE) {
    write(storage.bytes(tensor.view_offs + offset + at, Math.min(PIECE, size - at)), at);
  }
  tensor.source.isSet = true;
}

export function copyBytes(caller: string, from: GgmlTensor, to: GgmlTensor): void {
  const storage = from.readable(caller);
  writeBytes(caller, to, {}, (piece, at) => storage.read(piece, from.view_offs + at));
}

/** C's `ggml_backend_buffer_t`. Each tensor in it has memory of its own, which the buffer frees. */
export class GgmlBuffer {
  /** Keeps other values from passing for one. */
  declare protected readonly opaque: never;
  /** @internal */
  readonly type: GgmlBufferType;
  /** @internal */
  readonly tensors = new Set<GgmlTensor>();
  /** @internal In bytes. */
  size: number;
  /** @internal */
  usage: number;
  /** @internal The caller's memory that it was made from, if any. */
  host: Uint8Array | undefined;
  /** @internal The byte that it was last cleared to. */
  filling = 0;
  /** @internal */
  isFreed = false;

  /** @internal */
  constructor(type: GgmlBufferType, size: number, usage: number = GGML_BACKEND_BUFFER_USAGE_ANY) {
    this.type = type;
    this.size = size;
    this.usage = usage;
  }

  /** @internal Takes in a tensor without giving it memory. */
  claim(tensor: GgmlTensor): void {
    tensor.owner?.tensors.delete(tensor);
    tensor.owner = this;
    tensor.freedBy = undefined;
    this.tensors.add(tensor);
  }

  /** @internal */
  add(tensor: GgmlTensor): void {
    const mayBeWeight = tensor.operation === undefined && this.usage !== GGML_BACKEND_BUFFER_USAGE_COMPUTE;
    giveMemory(tensor, this.type.device, mayBeWeight);
    this.claim(tensor);
    if (this.filling !== 0) this.fill(tensor);
  }

  /** @internal */
  fill(tensor: GgmlTensor): void {
    writeBytes("ggml_backend_buffer_clear", tensor, {}, (piece) => piece.fill(this.filling));
  }

  /** @internal */
  free(by: Freer | undefined): void {
    for (const tensor of this.tensors) releaseTensor(tensor, by);
    this.tensors.clear();
    this.host = undefined;
    this.isFreed = true;
  }
}

export const checkBuffer = handleCheck(GgmlBuffer, "buffer");

/** A buffer that holds just these tensors. If one of them does not fit, none keeps any memory. */
export function bufferFor(type: GgmlBufferType, tensors: readonly GgmlTensor[]): GgmlBuffer {
  const buffer = new GgmlBuffer(type, totalSize(tensors));
  try {
    for (const tensor of tensors) buffer.add(tensor);
  } catch (error) {
    buffer.free(undefined);
    throw error;
  }
  return buffer;
}

export function totalSize(tensors: readonly GgmlTensor[]): number {
  return tensors.reduce((size, tensor) => size + paddedSize(tensor), 0);
}

function repeatInto(target: Uint8Array, pattern: Uint8Array): void {
  target.set(pattern);
  for (let filled = pattern.length; filled < target.length; filled *= 2) target.copyWithin(filled, 0, filled);
}

/** Gives every element these bytes, or zeros. Unlike C's `memset`, it leaves a view's gaps alone. */
export function fillElements(caller: string, tensor: GgmlTensor, element = new Uint8Array(1)): GgmlTensor {
  const { layout, byteLength } = tensor;
  if (byteLength === 0 || isDense(layout)) {
    writeBytes(caller, tensor, {}, (piece) => repeatInto(piece, element));
    return tensor;
  }
  const { blockLength, blockBytes } = LAYOUTS[tensor.dtype];
  const { shape, strides, offset } = layout;
  // One write for each dense row, or else for each element.
  const denseAxis = strides.findLastIndex((stride, axis) => stride === 1 && shape[axis] > 1);
  const size = (denseAxis < 0 ? 1 : shape[denseAxis] / blockLength) * blockBytes;
  const starts = { shape: shape.map((extent, axis) => (axis === denseAxis ? 1 : extent)), strides, offset };
  forEachOffset(starts, (start) => {
    const range = { offset: ((start - offset) / blockLength) * blockBytes, size };
    writeBytes(caller, tensor, range, (piece) => repeatInto(piece, element));
  });
  return tensor;
}
