// `ggml-ts info` and `ggml-ts dump`: print a GGUF or safetensors file's header, or one tensor's values.
import {
  convertTensors,
  type DType,
  type GgufFile,
  type GgufValue,
  type SafetensorsFile,
  storedBytes,
  type TensorFile,
} from "../gguf.js";
import { withTensorFile } from "./model-files.js";
import { counted, escaped, f32Text, formatTable, jsonText, print } from "./output.js";

type InspectedFile = GgufFile | SafetensorsFile;

interface TensorRow {
  readonly name: string;
  readonly type: string;
  readonly shape: readonly number[];
  /** Undefined for an unknown type. */
  readonly bytes?: number;
}

const MAX_PREVIEW_LENGTH = 80;
const MAX_PREVIEW_ITEMS = 5;
const MAX_COLUMN_WIDTH = 64;

const CHUNK_VALUES = 2 ** 16;
const ARRAYS = { f32: Float32Array, f64: Float64Array, i64: BigInt64Array };

export function info(source: string, json: boolean, signal: AbortSignal): Promise<void> {
  return withTensorFile(source, signal, (file) => print(json ? asJson(file) : asTable(file)));
}

export function dump(source: string, name: string, json: boolean, signal: AbortSignal): Promise<void> {
  return withTensorFile(source, signal, (file) => printValues(file, name, json, signal));
}

/** Built as text, since an object would reorder numeric keys and JSON.stringify refuses bigints. */
function asJson(file: InspectedFile): string {
  const { version, alignment } = "version" in file ? file : { version: null, alignment: null };
  const block = (lines: string[]): string => (lines.length > 0 ? `\n    ${lines.join(",\n    ")}\n  ` : "");
  const keys = [...file.metadata].map(([key, value]) => `${jsonText(key)}: ${jsonText(value)}`);
  const tensors = listTensors(file).map(
    ({ name, type, shape }) => `{ "name": ${jsonText(name)}, "type": "${type}", "shape": ${jsonText(shape)} }`,
  );
  const fields = [
    `"version": ${version}`,
    `"alignment": ${alignment}`,
    `"metadata": {${block(keys)}}`,
    `"tensors": [${block(tensors)}]`,
  ];
  return `{\n  ${fields.join(",\n  ")}\n}\n`;
}

function asTable(file: InspectedFile): string {
  const tensors = listTensors(file);
  const values = tensors.reduce((sum, { shape }) => sum + shape.reduce((product, each) => product * each, 1), 0);
  const bytes = tensors.reduce((sum, tensor) => sum + (tensor.bytes ?? 0), 0);
  const format = "version" in file ? `GGUF version ${file.version}, alignment ${file.alignment}` : "safetensors";
  const totals = [counted(file.metadata.size, "key"), counted(tensors.length, "tensor"), counted(values, "value")];
  const keyRows = [...file.metadata].map(([key, value]) => {
    const type = "version" in file ? `${file.metadata.entry(key)?.type}` : "string";
    return [escaped(key), type, preview(value, type.startsWith("f32"))];
  });
  const tensorRows = tensors.map(({ name, type, shape, bytes }) => [
    escaped(name),
    type,
    `[${shape.join(", ")}]`,
    bytes === undefined ? "?" : sizeText(bytes),
  ]);
  return [
    `${format}: ${totals.join(", ")}, ${sizeText(bytes)} of data\n`,
    table(["key", "type", "value"], keyRows),
    table(["tensor", "type", "shape", "size"], tensorRows),
  ].join("");
}

/** All tensors, in the file's order. */
function listTensors(file: InspectedFile): TensorRow[] {
  const unknown = new Map("unknownTensors" in file ? file.unknownTensors.map((each) => [each.index, each]) : []);
  let known = 0;
  return Array.from({ length: file.tensors.length + unknown.size }, (_, index) => {
    const unknownTensor = unknown.get(index);
    if (unknownTensor)
      return { name: unknownTensor.name, type: `unknown(${unknownTensor.typeId})`, shape: unknownTensor.shape };
    const tensor = file.tensors[known++];
    return { name: tensor.name, type: tensor.dtype, shape: tensor.shape, bytes: storedBytes(tensor) };
  });
}

function table(headings: string[], body: string[][]): string {
  return body.length === 0 ? "" : `\n${formatTable([headings, ...body], { maxWidth: MAX_COLUMN_WIDTH })}`;
}

function preview(value: GgufValue, isF32: boolean, maxLength = MAX_PREVIEW_LENGTH): string {
  if (typeof value === "string") {
    return value.length <= maxLength ? jsonText(value) : `${jsonText(value.slice(0, maxLength))}...`;
  }
  if (typeof value !== "object") return isF32 ? f32Text(Number(value)) : String(value);
  // Each level of nesting gets half the length, so that deep arrays stay short.
  const items =
    maxLength < 20 ? [] : value.slice(0, MAX_PREVIEW_ITEMS).map((item) => preview(item, isF32, maxLength / 2));
  if (items.length === value.length) return `[${items.join(", ")}]`;
  return `[${[...items, "..."].join(", ")}] (${counted(value.length, "item")})`;
}

function sizeText(bytes: number): string {
  if (bytes < 1000) return `${bytes} B`;
  const power = Math.min(Math.floor(Math.log10(bytes) / 3), 4);
  return `${(bytes / 1000 ** power).toFixed(1)} ${" kMGT"[power]}B`;
}

async function printValues(file: TensorFile, name: string, json: boolean, signal: AbortSignal): Promise<void> {
  // An empty read throws the file's own error if the tensor is missing or unreadable.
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

/** The type that holds every value of `dtype` exactly. */
function exactType(dtype: DType): keyof typeof ARRAYS {
  if (dtype === "i64") return dtype;
  return dtype === "f64" || dtype === "i32" ? "f64" : "f32";
}
