import { bytesFor, type DType, elementCount } from "../dtypes/layout.js";
import type { Shape } from "../graph/layout.js";
import type { Accelerator, RemoteBlock } from "./accelerator.js";

/** As `Storage`, but in an accelerator's memory. */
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

  /** Waiting for each piece keeps the driver from holding a second copy of a whole model. */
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
