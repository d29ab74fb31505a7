import { bytesOf, decode } from "../dtypes/codec.js";
import { bytesFor, elementCount, LAYOUTS } from "../dtypes/layout.js";
import type { LazyTensor } from "../formats/tensors/lazy-tensor.js";
import { recode } from "../formats/tensors/recode.js";

/** Decoding all of a large tensor would take longer than quantising it, so it is sampled in evenly spaced windows. */
const WINDOWS = 16;
const WINDOW_VALUES = 2 ** 14;

/** Compares a converted tensor with its original while its bytes pass by, in whole blocks, on their way to a file. */
export class ErrorMeter {
  /** Read this in place of the converted tensor. */
  readonly tensor: LazyTensor;
  readonly #original: LazyTensor;
  #squaredError = 0;
  #squaredValues = 0;
  #sampled = 0;

  constructor(original: LazyTensor, converted: LazyTensor) {
    this.#original = recode(original, "f32");
    const readRange = async (target: Uint8Array, byteOffset: number): Promise<void> => {
      await converted.readRange(target, byteOffset);
      await this.#sample(target, byteOffset);
    };
    this.tensor = { ...converted, readRange };
  }

  /** Sums of squares, scaled up to the whole tensor. */
  get squares(): { error: number; values: number } {
    const scale = elementCount(this.tensor.shape) / Math.max(1, this.#sampled);
    return { error: scale * this.#squaredError, values: scale * this.#squaredValues };
  }

  async #sample(bytes: Uint8Array, byteOffset: number): Promise<void> {
    const { dtype, shape } = this.tensor;
    const { blockLength, blockBytes } = LAYOUTS[dtype];
    const first = Math.ceil(byteOffset / blockBytes) * blockLength;
    const last = Math.floor((byteOffset + bytes.length) / blockBytes) * blockLength;
    const spacing = Math.ceil(elementCount(shape) / WINDOWS / WINDOW_VALUES) * WINDOW_VALUES;
    for (let window = first - (first % spacing); window < last; window += spacing) {
      const start = Math.max(window, first);
      const count = Math.min(window + WINDOW_VALUES, last) - start;
      if (count <= 0) continue;
      const [before, after] = [new Float32Array(count), new Float32Array(count)];
      await this.#original.readRange(bytesOf(before), bytesFor("f32", start));
      decode(dtype, bytes.subarray(bytesFor(dtype, start) - byteOffset), after);
      this.#compare(before, after);
    }
  }

  #compare(before: Float32Array, after: Float32Array): void {
    let [error, values] = [0, 0];
    for (let i = 0; i < before.length; i++) {
      // A mask's infinities pass through a floating-point type unchanged.
      if (!Number.isFinite(before[i])) continue;
      const difference = after[i] - before[i];
      error += difference * difference;
      values += before[i] * before[i];
    }
    this.#squaredError += error;
    this.#squaredValues += values;
    this.#sampled += before.length;
  }
}
