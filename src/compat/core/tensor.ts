// Tensor records, and the buffers that own their memory.
//
// A tensor's root is its `view_src`, or the tensor itself if it is not a view. Only a root has storage. Each root is
// allocated separately, so a buffer is a list of tensors and not a range of addresses.

import { Storage } from "../../backends/storage.js";
import { GgmlError, refuse } from "../../base/errors.js";
import { roundUp } from "../../base/math.js";
import { describeValue } from "../../base/values.js";
import { bytesFor, type DType, elementCount, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import { forEachOffset, isDense, type Layout, type Shape } from "../../graph/layout.js";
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
import { bytesToElements, dtypeOf, handleCheck } from "./arguments.js";
import type { GgmlBufferType, GgmlDevice } from "./device.js";

/** The largest typed array that every runtime allows. */
const MAX_ARRAY_BYTES = 2 ** 32;

/** Writes go in chunks, since a tensor can be longer than the longest typed array. */
const MAX_CHUNK_BYTES = 2 ** 30;

/** C's buffer alignment, so that sizes computed by a C program suffice. Real allocations are aligned more strictly. */
export const ALIGNMENT = 32;

const COPY_OPS: readonly number[] = [GGML_OP_DUP, GGML_OP_CPY, GGML_OP_CONT];

/** What freed a tensor's storage: a graph allocator, or the context or buffer that owned it. */
export type FreedBy = "allocator" | "owner";

/**
 * Builds an op's result from its sources, each a rank-4 node, outermost axis first, with its real strides. An absent
 * source is undefined. The result may have a lower rank. `write` mutates a source as a side effect.
 *
 * A lowering must be pure, since lowered graphs are cached by the builder's name and `params`.
 */
export type Lowering<Params> = (src: Node[], params: Params, write: (source: number, value: Node) => void) => Node;

/** How an op's result is computed. It stands in for C's `op_params`. */
export interface Operation<Params = unknown> {
  readonly name: string;
  /** Plain data, for the structural key. A function is keyed by identity. */
  params: Params;
  /** Indices of the sources that the op mutates. */
  readonly writes: Set<number>;
  lower(...args: Parameters<Lowering<Params>>): Node;
}

export type TensorMap = ReadonlyMap<GgmlTensor, GgmlTensor>;

/** A backward pass is a single graph node, which writes all of its gradients. */
export interface BackwardPass {
  /** The forward ops, in order. */
  readonly forward: readonly GgmlTensor[];
  /** Maps each loss to the tensor that holds its seed gradient. */
  readonly seeds: TensorMap;
  /** Maps each tensor to the tensor that receives its gradient. If that is a view, the gradient is accumulated. */
  readonly gradients: TensorMap;
  /** What `ggml_graph_reset` resets: the seeds, and the accumulators behind those views. */
  readonly accumulators: TensorMap;
}

/** C's `struct ggml_tensor`: a mutable record. Computing a graph lowers its tensors to the library's own nodes. */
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

  /** @internal Backs `op`. Builders set it together with `operation`. */
  opNumber: number = GGML_OP_NONE;
  /** @internal Undefined for leaves and plain views. */
  operation: Operation | undefined;
  /** @internal Set only on the node that computes a graph's gradients. */
  pass: BackwardPass | undefined;
  /** @internal A leaf's value before the graph overwrote it, kept while a backward pass may recompute from it. */
  snapshot: GgmlTensor | undefined;
  /** @internal Set only on a root. */
  storage: Storage | undefined;
  /** @internal */
  owner: GgmlBuffer | null = null;
  /** @internal Whether an op's result has been computed or written. */
  isSet = false;
  /** @internal Cached views of the storage, for the element accessors. */
  elements: DataView[] | undefined;
  /** @internal */
  freedBy: FreedBy | undefined;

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
    if (op !== GGML_OP_NONE && !COPY_OPS.includes(op)) {
      const allowed = "GGML_OP_NONE, GGML_OP_DUP, GGML_OP_CPY or GGML_OP_CONT";
      throw new GgmlError("UNSUPPORTED", `tensor.op can be set only to ${allowed}, not ${op}; call the op's builder`);
    }
    this.opNumber = op;
    this.operation = op === GGML_OP_NONE ? undefined : copyOperation(this);
  }

  /** @internal Throws, since a write would otherwise be silently ignored. */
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
    if (storage?.packing !== undefined || storage?.mirror !== undefined || this.byteLength > MAX_ARRAY_BYTES)
      return null;
    return this.readable("data").bytes(this.view_offs, this.byteLength);
  }

  /** @internal Throws, to point ports from older ggml to the current call. */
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

  /** @internal From the first byte to the last, including gaps. */
  get byteLength(): number {
    if (elementCount(this.ne) === 0) return 0;
    const { blockLength, blockBytes } = LAYOUTS[this.dtype];
    const blockAxis = this.#blockAxis();
    return this.ne.reduce(
      (bytes, extent, axis) => bytes + ((axis === blockAxis ? extent / blockLength : extent) - 1) * this.nb[axis],
      blockBytes,
    );
  }

  /** @internal Shape, strides and offset within the root, in elements. */
  get layout(): Layout {
    const { dtype } = this;
    const blockAxis = this.#blockAxis();
    const elements = (bytes: number): number => bytesToElements(dtype, bytes);
    const strides = this.nb.map((bytes, axis) => (axis === blockAxis ? 1 : this.ne[axis] === 1 ? 0 : elements(bytes)));
    return { shape: this.shape, strides: strides.reverse(), offset: elements(this.view_offs) };
  }

  /** @internal The root's storage, for writing. Throws if there is none. */
  allocated(caller: string): Storage {
    const { storage, freedBy, owner, type, ne } = this.root;
    if (storage !== undefined) {
      // The user can change `type` and `ne`, and kernels do not check bounds.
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

  /** @internal The root's storage, for reading. Throws if it holds no value yet. */
  readable(caller: string): Storage {
    const storage = this.allocated(caller);
    const { operation, isSet } = this.source;
    if (operation === undefined || isSet) return storage;
    const advice =
      "call ggml_build_forward_expand(graph, tensor), then ggml_graph_compute_with_ctx or ggml_backend_graph_compute";
    throw new GgmlError("USAGE", `${caller}: ${this} has not been computed; ${advice}`);
  }

  /** @internal The leaf or op result at the end of a chain of plain views. */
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

export function checkTensor(caller: string, value: unknown): GgmlTensor {
  if (value instanceof GgmlTensor) return value;
  throw new GgmlError("ARGUMENT", `${caller}: expected a tensor, but got ${describeValue(value)}`);
}

/** C's `ggml_backend_buffer_t`. Each of its tensors has separate storage, which the buffer frees. */
export class GgmlBuffer {
  /** Makes the type nominal. */
  declare protected readonly brand: never;
  /** @internal */
  readonly type: GgmlBufferType;
  /** @internal */
  readonly tensors = new Set<GgmlTensor>();
  /** @internal In bytes. */
  size: number;
  /** @internal */
  usage: number;
  /** @internal The user's array, for a buffer made from a host pointer. */
  host: Uint8Array | undefined;
  /** @internal The value of the last `ggml_backend_buffer_clear`, for tensors allocated later. */
  clearValue = 0;
  /** @internal */
  isFreed = false;

  /** @internal */
  constructor(type: GgmlBufferType, size: number, usage: number = GGML_BACKEND_BUFFER_USAGE_ANY) {
    this.type = type;
    this.size = size;
    this.usage = usage;
  }

  /** @internal Takes ownership of a tensor without allocating it. */
  claim(tensor: GgmlTensor): void {
    tensor.owner?.tensors.delete(tensor);
    tensor.owner = this;
    tensor.freedBy = undefined;
    this.tensors.add(tensor);
  }

  /** @internal */
  add(tensor: GgmlTensor): void {
    const mayBeWeight = tensor.operation === undefined && this.usage !== GGML_BACKEND_BUFFER_USAGE_COMPUTE;
    allocateStorage(tensor, this.type.device, mayBeWeight);
    this.claim(tensor);
    if (this.clearValue !== 0) this.fill(tensor);
  }

  /** @internal */
  fill(tensor: GgmlTensor): void {
    writeBytes("ggml_backend_buffer_clear", tensor, {}, (chunk) => chunk.fill(this.clearValue));
  }

  /** @internal */
  free(by: FreedBy | undefined): void {
    for (const tensor of this.tensors) releaseTensor(tensor, by);
    this.tensors.clear();
    this.host = undefined;
    this.isFreed = true;
  }
}

export const checkBuffer = handleCheck(GgmlBuffer, "buffer");

/** Allocates a buffer for exactly these tensors. On failure, all of them are freed again. */
export function allocateBuffer(type: GgmlBufferType, tensors: readonly GgmlTensor[]): GgmlBuffer {
  const buffer = new GgmlBuffer(type, totalSize(tensors));
  try {
    for (const tensor of tensors) buffer.add(tensor);
  } catch (error) {
    buffer.free(undefined);
    throw error;
  }
  return buffer;
}

export function paddedSize(tensor: GgmlTensor): number {
  return roundUp(tensor.byteLength, ALIGNMENT);
}

export function totalSize(tensors: readonly GgmlTensor[]): number {
  return tensors.reduce((size, tensor) => size + paddedSize(tensor), 0);
}

/** Allocates zeroed storage. With `mayBeWeight`, it leaves room for packing in place. */
export function allocateStorage(tensor: GgmlTensor, device: GgmlDevice, mayBeWeight = false): void {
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

export function freeStorage(tensor: GgmlTensor): void {
  tensor.storage?.free();
  tensor.storage = undefined;
  tensor.elements = undefined;
}

export function releaseTensor(tensor: GgmlTensor, by: FreedBy | undefined): void {
  freeStorage(tensor);
  tensor.owner = null;
  tensor.freedBy = by;
}

/** Passes a range of a tensor's bytes to `write` in chunks, each with its offset in the range. */
export function writeBytes(
  caller: string,
  tensor: GgmlTensor,
  { offset = 0, size = tensor.byteLength },
  write: (chunk: Uint8Array, at: number) => void,
): void {
  const storage = tensor.allocated(caller);
  for (let at = 0; at < size; at += MAX_CHUNK_BYTES) {
    write(storage.bytes(tensor.view_offs + offset + at, Math.min(MAX_CHUNK_BYTES, size - at)), at);
  }
  tensor.source.isSet = true;
}

export function copyBytes(caller: string, from: GgmlTensor, to: GgmlTensor): void {
  const storage = from.readable(caller);
  writeBytes(caller, to, {}, (chunk, at) => storage.read(chunk, from.view_offs + at));
}

/** Sets every element to these bytes, or to zero. Unlike C's `memset`, it leaves a view's gaps alone. */
export function fillElements(caller: string, tensor: GgmlTensor, element = new Uint8Array(1)): GgmlTensor {
  const { layout, byteLength } = tensor;
  if (byteLength === 0 || isDense(layout)) {
    writeBytes(caller, tensor, {}, (chunk) => fillWithPattern(chunk, element));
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
    writeBytes(caller, tensor, range, (chunk) => fillWithPattern(chunk, element));
  });
  return tensor;
}

function fillWithPattern(target: Uint8Array, pattern: Uint8Array): void {
  target.set(pattern);
  for (let filled = pattern.length; filled < target.length; filled *= 2) target.copyWithin(filled, 0, filled);
}

/** @internal Keeps the elements in order. The planner copies only where it must. */
export function reshapeAndCast(x: Node, shape: Shape, dtype: DType = x.dtype): Node {
  if (elementCount(checkShape(shape)) !== x.size)
    refuse("SHAPE", `ne[${shape.toReversed()}] has another number of elements`);
  return cast(reshape(isQuantized(x.dtype) && dtype !== x.dtype ? cast(x, "f32") : x, shape), dtype);
}

function copyOperation(tensor: GgmlTensor): Operation {
  const lower: Operation["lower"] = ([source]) =>
    source === undefined
      ? refuse("USAGE", `${tensor} has no src[0] to copy`)
      : reshapeAndCast(source, tensor.shape, tensor.dtype);
  return { name: "tensor.op", params: undefined, writes: new Set(), lower };
}
