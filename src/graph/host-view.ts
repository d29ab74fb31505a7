import { bytesOf, decode, encode } from "../dtypes/codec.js";
import { bytesFor, type DType, elementCount, isInteger, LAYOUTS } from "../dtypes/layout.js";
import { broadcastStrides, forEachOffset, isBlockAligned, isDense, type Layout, type Shape, span } from "./layout.js";

/** Returns a view of part of a storage, which may be larger than any one typed array. */
export type ByteWindow = (offset: number, length: number) => Uint8Array;

/** A tensor in host memory, as reference implementations see it: any layout and dtype in, dense f64 values out. */
export class HostView implements Layout {
  readonly dtype: DType;
  readonly shape: Shape;
  readonly strides: readonly number[];
  readonly offset: number;
  readonly #window: ByteWindow;

  constructor(window: ByteWindow, dtype: DType, layout: Layout) {
    this.#window = window;
    this.dtype = dtype;
    this.shape = layout.shape;
    this.strides = layout.strides;
    this.offset = layout.offset;
  }

  get size(): number {
    return elementCount(this.shape);
  }

  /** Another layout of the same storage. */
  view(layout: Layout): HostView {
    return new HostView(this.#window, this.dtype, layout);
  }

  broadcastTo(shape: Shape): HostView {
    return this.view({ shape, strides: broadcastStrides(this, shape), offset: this.offset });
  }

  /** Fixes the leading axes at these indices. */
  at(...indices: number[]): HostView {
    const offset = indices.reduce((sum, index, axis) => sum + index * this.strides[axis], this.offset);
    return this.view({ shape: this.shape.slice(indices.length), strides: this.strides.slice(indices.length), offset });
  }

  /** The slices over the last `rank` axes, one for each index of the leading axes, in order. */
  slices(rank: number): HostView[] {
    const outer = this.shape.length - rank;
    const [shape, strides] = [this.shape.slice(outer), this.strides.slice(outer)];
    const slices: HostView[] = [];
    const leading = { shape: this.shape.slice(0, outer), strides: this.strides, offset: this.offset };
    forEachOffset(leading, (offset) => slices.push(this.view({ shape, strides, offset })));
    return slices;
  }

  read(): Float64Array {
    const values = new Float64Array(this.size);
    if (values.length === 0) return values;
    if (isBlockAligned(this, this.dtype)) {
      decode(this.dtype, this.readBytes(), values);
      return values;
    }
    const { blockLength } = LAYOUTS[this.dtype];
    const { start, end } = span(this);
    // A column spans nearly its whole matrix, so a sparse view decodes only the blocks that it touches.
    if (values.length * blockLength < end - start) {
      const block = new Float64Array(blockLength);
      forEachOffset(this, (offset, index) => {
        decode(this.dtype, this.#bytes(offset - (offset % blockLength), blockLength), block);
        values[index] = block[offset % blockLength];
      });
      return values;
    }
    const first = Math.floor(start / blockLength) * blockLength;
    const covering = new Float64Array(Math.ceil(end / blockLength) * blockLength - first);
    decode(this.dtype, this.#bytes(first, covering.length), covering);
    forEachOffset(this, (offset, index) => {
      values[index] = covering[offset - first];
    });
    return values;
  }

  write(values: Float64Array): void {
    const bytes = new Uint8Array(bytesFor(this.dtype, values.length));
    encode(this.dtype, values, bytes);
    this.writeBytes(bytes);
  }

  /** Copies elements: bit for bit where the dtypes are the same. */
  assign(source: HostView): void {
    const from = source.broadcastTo(this.shape);
    if (from.dtype === this.dtype && isBlockAligned(from, from.dtype)) this.writeBytes(from.readBytes());
    else if (from.dtype !== "i64" || this.dtype === "f64") this.write(from.read());
    else this.write(Float64Array.from(from.readLongs(), isInteger(this.dtype) ? lowWord : roundToOdd));
  }

  /** The elements of an i64 tensor, which `read` would round beyond 2^53. */
  readLongs(): BigInt64Array {
    return new BigInt64Array(this.readBytes().buffer);
  }

  writeLongs(values: BigInt64Array): void {
    this.writeBytes(bytesOf(values));
  }

  private readBytes(): Uint8Array {
    const dense = new Uint8Array(bytesFor(this.dtype, this.size));
    this.#forEachRun((stored, at, index, length) => copyBytes(stored, at, dense, index, length));
    return dense;
  }

  private writeBytes(dense: Uint8Array): void {
    this.#forEachRun((stored, at, index, length) => copyBytes(dense, index, stored, at, length));
  }

  #bytes(first: number, count: number): Uint8Array {
    return this.#window(bytesFor(this.dtype, first), bytesFor(this.dtype, count));
  }

  /** Visits each contiguous run of elements, with its byte offsets in the storage and in a dense copy. */
  #forEachRun(visit: (stored: Uint8Array, at: number, index: number, length: number) => void): void {
    if (this.size === 0) return;
    const { start, end } = span(this);
    const stored = this.#bytes(start, end - start);
    if (isDense(this)) {
      visit(stored, 0, 0, stored.length);
      return;
    }
    const byRow = this.strides.at(-1) === 1;
    const length = bytesFor(this.dtype, byRow ? this.shape[this.shape.length - 1] : 1);
    const runs = { shape: byRow ? this.shape.slice(0, -1) : this.shape, strides: this.strides, offset: this.offset };
    forEachOffset(runs, (offset, run) => visit(stored, bytesFor(this.dtype, offset - start), run * length, length));
  }
}

const lowWord = (value: bigint): number => Number(BigInt.asIntN(32, value));

/** A number that rounds to a narrower float just as the integer itself would. */
function roundToOdd(value: bigint): number {
  const isExact = (value & 0x7ffn) === 0n || Number.isSafeInteger(Number(value));
  return Number(isExact ? value : (value & ~0x7ffn) | 0x800n);
}

function copyBytes(from: Uint8Array, fromAt: number, to: Uint8Array, toAt: number, length: number): void {
  if (length > 64) to.set(from.subarray(fromAt, fromAt + length), toAt);
  else for (let i = 0; i < length; i++) to[toAt + i] = from[fromAt + i];
}
