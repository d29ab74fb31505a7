// Memory that outlives a run, on the host or on an accelerator: tensors such as weights and KV caches, and the arena.
import { bytesFor, type DType, elementCount } from "../dtypes/layout.js";
import type { Shape } from "../graph/layout.js";
import type { Accelerator, Backend, Packing, RemoteBlock } from "./backend.js";
import type { Block } from "./heap.js";

/** What a run supplies for a slot: the bytes of a host input, or a storage. */
export type Binding = Uint8Array | Storage | RemoteStorage;

/** A tensor in host memory. It may be packed, but reads and writes always see the plain layout. */
export class Storage {
  readonly dtype: DType;
  readonly shape: Shape;
  readonly byteLength: number;
  readonly block: Block;
  /** The layout that the bytes are packed in, if any. */
  packing: Packing | undefined;
  /** Set once a plan has needed the plain layout, so that two plans cannot keep repacking the weight in turn. */
  staysPlain = false;
  /** A cached copy on an accelerator, which is dropped whenever the tensor may change. */
  mirror: { readonly owner: object; readonly block: RemoteBlock } | undefined;

  /** A frozen tensor is padded to whole panels, so that it can be packed in place. The contents start unspecified. */
  constructor(backend: Backend, dtype: DType, shape: Shape, frozen: boolean) {
    this.dtype = dtype;
    this.shape = shape;
    this.byteLength = bytesFor(dtype, elementCount(shape));
    const packing = frozen ? backend.packing : undefined;
    this.block = backend.allocate((packing && this.#packedBytes(packing)) ?? this.byteLength);
  }

  canPack(packing: Packing): boolean {
    return !this.staysPlain && (this.#packedBytes(packing) ?? Number.POSITIVE_INFINITY) <= this.block.byteLength;
  }

  read(target: Uint8Array, byteOffset: number): void {
    if (this.packing === undefined) {
      target.set(this.block.bytes(byteOffset, target.length));
      return;
    }
    const end = byteOffset + target.length;
    this.#forEachPanel(this.packing, byteOffset, end, (plain, start) => {
      target.set(plain.subarray(Math.max(0, byteOffset - start), end - start), Math.max(0, start - byteOffset));
    });
  }

  /** The plain bytes, to read or write directly until the next run. */
  bytes(byteOffset: number, length: number): Uint8Array {
    this.unpack();
    this.dropMirror();
    return this.block.bytes(byteOffset, length);
  }

  write(bytes: Uint8Array): void {
    this.bytes(0, bytes.length).set(bytes);
  }

  fill(byteOffset: number, length: number, produce: (target: Uint8Array) => Promise<void>): Promise<void> {
    return produce(this.bytes(byteOffset, length));
  }

  dropMirror(): void {
    this.mirror?.block.free();
    this.mirror = undefined;
  }

  free(): void {
    this.dropMirror();
    this.block.free();
  }

  unpack(): void {
    if (this.packing === undefined) return;
    this.#forEachPanel(this.packing, 0, this.byteLength, (plain, start) =>
      this.block.bytes(start, plain.length).set(plain),
    );
    this.packing = undefined;
  }

  #panelBytes(packing: Packing): number | undefined {
    const rows = packing.panelRows(this.dtype, this.shape);
    return rows && bytesFor(this.dtype, rows * packing.rowLength(this.shape));
  }

  #packedBytes(packing: Packing): number | undefined {
    const panelBytes = this.#panelBytes(packing);
    return panelBytes && Math.ceil(this.byteLength / panelBytes) * panelBytes;
  }

  #forEachPanel(packing: Packing, from: number, to: number, visit: (plain: Uint8Array, start: number) => void): void {
    const plain = new Uint8Array(this.#panelBytes(packing) as number);
    for (let start = from - (from % plain.length); start < to; start += plain.length) {
      packing.unpack(this.dtype, packing.rowLength(this.shape), this.block.bytes(start, plain.length), plain);
      visit(plain, start);
    }
  }
}

/** A tensor in an accelerator's memory. */
export class RemoteStorage {
  readonly dtype: DType;
  readonly shape: Shape;
  readonly byteLength: number;
  readonly block: RemoteBlock;

  constructor(accelerator: Accelerator, dtype: DType, shape: Shape) {
    this.dtype = dtype;
    this.shape = shape;
    this.byteLength = bytesFor(dtype, elementCount(shape));
    this.block = accelerator.allocate(this.byteLength);
  }

  read(target: Uint8Array, byteOffset: number): Promise<void> {
    return this.block.read(target, byteOffset);
  }

  write(bytes: Uint8Array): void {
    this.block.write(0, bytes);
  }

  /** Waits for each upload, so that the driver never holds a second copy of a whole model. */
  async fill(byteOffset: number, length: number, produce: (target: Uint8Array) => Promise<void>): Promise<void> {
    const bytes = new Uint8Array(length);
    await produce(bytes);
    this.block.write(byteOffset, bytes);
    await this.block.settled();
  }

  free(): void {
    this.block.free();
  }
}

/** The block that all of a device's plans share. It grows to the largest run, and keeps no contents when it does. */
export class Arena<Memory extends Block | RemoteBlock> {
  block: Memory | undefined;

  reserve(byteLength: number, allocator: { allocate(byteLength: number): Memory }): Memory {
    if (this.block && this.block.byteLength < byteLength) this.free();
    this.block ??= allocator.allocate(byteLength);
    return this.block;
  }

  free(): void {
    this.block?.free();
    this.block = undefined;
  }
}
