import type { DType } from "./layout.js";

export interface TensorInfo {
  readonly name: string;
  readonly dtype: DType;
  /** Outermost axis first. */
  readonly shape: readonly number[];
}

/** Named tensors that can be read piece by piece: a GGUF file, a safetensors file, or an object of your own. */
export interface TensorSource {
  readonly tensors: readonly TensorInfo[];
  /**
   * Fills `target` with the tensor's stored bytes (dense, little-endian), starting `byteOffset` bytes into it. Several
   * tensors may be read at once.
   */
  readBytes(name: string, target: Uint8Array, byteOffset: number): Promise<void>;
}
