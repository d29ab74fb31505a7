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
import { counted, escaped, f32Text, jsonText, print } from "./output.js";

type File = GgufFile | SafetensorsFile;

interface Listed {
  readonly name: string;
  readonly type: string;
  readonly shape: readonly number[];
  /** Undefined for an unknown type. */
  readonly bytes?: number;
}

const MOST_CHARACTERS = 80;
const MOST_ITEMS = 5;
/** A longer cell pushes only its own row out of line. */
const WIDEST_COLUMN = 64;

export function info(source: string, json: boolean, signal: AbortSignal): Promise<void> {
  return withTensorFile(source, signal, (file) => print(json ? asJson(file) : asTable(file)));
}

/** All tensors, in the file's order. */
function listTensors(file: File): Listed[] {
  const unknown = new Map("unknownTensors" in file ? file.unknownTensors.map((each) => [each.index, each]) : []);
  let known = 0;
  return Array.from({ length: file.tensors.length + unknown.size }, (_, index) => {
    const odd = unknown.get(index);
    if (odd) return { name: odd.name, type: `unknown(${odd.typeId})`, shape: odd.shape };
    const tensor = file.tensors[known++];
    return { name: tensor.name, type: tensor.dtype, shape: tensor.shape, bytes: storedBytes(tensor) };
  });
}

/** Built as text, since an object would reorder numeric keys and JSON.stringify refuses bigints. */
function asJson(file: File): string {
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

function asTable(file: File): string {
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

function table(headings: string[], body: string[][]): string {
  if (body.length === 0) return "";
  const rows = [headings, ...body];
  const widths = headings.map((_, i) => rows.reduce((widest, row) => Math.max(widest, row[i].length), 0));
  const line = (row: string[]): string =>
    row.map((cell, i) => cell.padEnd(Math.min(widths[i], WIDEST_COLUMN))).join("  ");
  return `\n${rows.map((row) => `${line(row).trimEnd()}\n`).join("")}`;
}

function preview(value: GgufValue, isF32: boolean, room = MOST_CHARACTERS): string {
  if (typeof value === "string") {
    return value.length <= room ? jsonText(value) : `${jsonText(value.slice(0, room))}...`;
  }
  if (typeof value !== "object") return isF32 ? f32Text(Number(value)) : String(value);
  // Each level of nesting has half the room, so deep arrays stay short.
  const items = room < 20 ? [] : value.slice(0, MOST_ITEMS).map((item) => preview(item, isF32, room / 2));
  if (items.length === value.length) return `[${items.join(", ")}]`;
  return `[${[...items, "..."].join(", ")}] (${counted(value.length, "item")})`;
}

function sizeText(bytes: number): string {
  if (bytes < 1000) return `${bytes} B`;
  const power = Math.min(Math.floor(Math.log10(bytes) / 3), 4);
  return `${(bytes / 1000 ** power).toFixed(1)} ${" kMGT"[power]}B`;
}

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
