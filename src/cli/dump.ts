import { convertTensors, type DType, storedBytes, type TensorFile } from "../gguf.js";
import { withTensorFile } from "./model-files.js";
import { f32Text, jsonText, print } from "./value-text.js";

const CHUNK_VALUES = 2 ** 16;
const ARRAYS = { f32: Float32Array, f64: Float64Array, i64: BigInt64Array };

/** The type that holds every value of `dtype` exactly. */
function exactType(dtype: DType): keyof typeof ARRAYS {
  if (dtype === "i64") return dtype;
  return dtype === "f64" || dtype === "i32" ? "f64" : "f32";
}

export function dump(source: string, name: string, json: boolean, signal: AbortSignal): Promise<void> {
  return withTensorFile(source, signal, (file) => printValues(file, name, json, signal));
}

async function printValues(file: TensorFile, name: string, json: boolean, signal: AbortSignal): Promise<void> {
  // The file best says why a name is missing or cannot be read.
  await file.readBytes(name, new Uint8Array(), 0);
  const tensors = file.tensors.filter((tensor) => tensor.name === name);
  const type = exactType(tensors[0].dtype);
  const decoded = convertTensors({ tensors, readBytes: file.readBytes.bind(file) }, () => type);
  const width = ARRAYS[type].BYTES_PER_ELEMENT;
  const count = storedBytes(decoded.tensors[0]) / width;
  const rowLength = tensors[0].shape.at(-1) ?? 1;
  const plainText = (value: number | bigint): string => (type === "f32" ? f32Text(Number(value)) : String(value));

  if (json) await print("[");
  for (let first = 0; first < count; first += CHUNK_VALUES) {
    if (signal.aborted) return;
    const values = new ARRAYS[type](Math.min(CHUNK_VALUES, count - first));
    await decoded.readBytes(name, new Uint8Array(values.buffer), first * width);
    let text = "";
    for (let i = 0; i < values.length; i++) {
      if (json) text += (first + i > 0 ? "," : "") + jsonText(values[i]);
      else text += plainText(values[i]) + ((first + i + 1) % rowLength === 0 ? "\n" : " ");
    }
    await print(text);
  }
  if (json) await print("]\n");
}
