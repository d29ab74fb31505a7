import { bytesOf, decode, encode } from "../../dtypes/codec.js";
import { bytesFor, type DType, LAYOUTS } from "../../dtypes/layout.js";
import { checkTensorInfo, forTensor, type LazyTensor, readerInUnits } from "./lazy-tensor.js";

/** Types with values that f32 cannot hold. */
const WIDE_TYPES: ReadonlySet<DType> = new Set(["i32", "i64", "f64"]);

/** The last chunk's memory. Fresh pages for each would cost a third as much again as quantising them. */
let spare: WeakRef<ArrayBuffer> | undefined;

function takeScratch(byteLength: number): ArrayBuffer {
  const buffer = spare?.deref();
  spare = undefined;
  return buffer && buffer.byteLength >= byteLength ? buffer : new ArrayBuffer(byteLength);
}

/** The same values in another dtype, converted as they are read. */
export function recode(tensor: LazyTensor, dtype: DType): LazyTensor {
  const { name, shape, dtype: from } = tensor;
  if (dtype === from) return tensor;
  checkTensorInfo({ name, dtype, shape });
  // Fails now, and not halfway through a model, if either type has no codec.
  forTensor(name, () => {
    decode(from, new Uint8Array(), new Float32Array());
    encode(dtype, new Float32Array(), new Uint8Array());
  });

  const Values = WIDE_TYPES.has(from) ? Float64Array : Float32Array;
  const needsDecoding = from !== "f32" && from !== "f64";
  // Block lengths are powers of two, so the longer holds whole blocks of both.
  const unitLength = Math.max(LAYOUTS[from].blockLength, LAYOUTS[dtype].blockLength);

  async function produce(bytes: Uint8Array, firstValue: number, valueCount: number): Promise<void> {
    const scratch = takeScratch(valueCount * Values.BYTES_PER_ELEMENT + bytesFor(from, valueCount));
    const values = new Values(scratch, 0, valueCount);
    const stored = needsDecoding
      ? new Uint8Array(scratch, values.byteLength, bytesFor(from, valueCount))
      : bytesOf(values);
    await tensor.readRange(stored, bytesFor(from, firstValue));
    if (needsDecoding) decode(from, stored, values);
    forTensor(name, () => encode(dtype, values, bytes, firstValue));
    spare = new WeakRef(scratch);
  }
  return { name, dtype, shape, readRange: readerInUnits(dtype, unitLength, produce) };
}
