// Parses and validates one safetensors file: a u64 length, that many bytes of JSON header, and then the tensors' data,
// with no gaps.
import { GgmlError } from "../../base/errors.js";
import { isRecord } from "../../base/values.js";
import { dataViewOf } from "../../dtypes/codec.js";
import { elementCount, LAYOUTS, type PlainDType } from "../../dtypes/layout.js";
import { type ByteSource, readPrefix } from "../io/byte-source.js";
import { decodeText, parseJson } from "../io/text.js";
import { damaged, describe, quote, SNIFF_BYTES, shapeText, truncated, wrongFormat } from "../messages.js";
import { blockwiseReader, isExtent, type LazyTensor, type RangeReader, withScratch } from "../tensors/lazy-tensor.js";

export interface SafetensorsShard {
  readonly metadata: ReadonlyMap<string, string>;
  readonly tensors: readonly LazyTensor[];
}

interface SafetensorsRecord {
  readonly name: string;
  readonly dtype: PlainDType;
  readonly shape: readonly number[];
  readonly elementBytes: number;
  readonly start: number;
  readonly end: number;
}

/** Our dtype and the stored element size. There are no unsigned dtypes, so those widen to the next signed one. */
const STORED_TYPES = new Map<unknown, readonly [PlainDType, number]>([
  ["BOOL", ["bool", 1]],
  ["I8", ["i8", 1]],
  ["I16", ["i16", 2]],
  ["I32", ["i32", 4]],
  ["I64", ["i64", 8]],
  ["U8", ["i16", 1]],
  ["U16", ["i32", 2]],
  ["U32", ["i64", 4]],
  ["F16", ["f16", 2]],
  ["BF16", ["bf16", 2]],
  ["F32", ["f32", 4]],
  ["F64", ["f64", 8]],
]);

const LENGTH_BYTES = 8;
/** The specification's limit. */
const MAX_HEADER_BYTES = 100_000_000;
const METADATA_KEY = "__metadata__";

export async function readSafetensorsShard(source: ByteSource): Promise<SafetensorsShard> {
  const head = await readPrefix(source, SNIFF_BYTES);
  const length = head[LENGTH_BYTES] === "{".charCodeAt(0) ? Number(dataViewOf(head).getBigUint64(0, true)) : undefined;
  if (length === undefined || length >= 2 ** 32) throw wrongFormat(source.label, "a safetensors file", head);
  if (length > MAX_HEADER_BYTES) throw damaged(source, `its header has ${length} bytes, over ${MAX_HEADER_BYTES}`);
  const dataStart = LENGTH_BYTES + length;
  if (dataStart > source.size) throw truncated(source, "the header", dataStart);

  const json = decodeText((await readPrefix(source, dataStart)).subarray(LENGTH_BYTES), source);
  const { [METADATA_KEY]: metadata, ...entries } = parseJson(json, source) as Record<string, unknown>;
  checkUniqueNames(json, source);
  const records = Object.entries(entries).map(([name, entry]) => parseRecord(name, entry, source));
  records.sort((a, b) => a.start - b.start || a.end - b.end);
  checkCoverage(records, dataStart, source);
  return {
    metadata: parseMetadata(metadata ?? {}, source),
    tensors: records.map((record) => lazyTensor(record, dataStart, source)),
  };
}

/** JSON.parse silently keeps the last of two equal keys, so this scans the valid text for top-level duplicates. */
function checkUniqueNames(json: string, source: ByteSource): void {
  const names = new Set<string>();
  let [depth, stringStart, isInString] = [0, 0, false];
  for (const { 0: token, index } of json.matchAll(/\\.|["{}:]/gs)) {
    if (token === '"') {
      isInString = !isInString;
      if (isInString) stringStart = index;
    }
    if (isInString) continue;
    if (token === "{") depth++;
    if (token === "}") depth--;
    if (token !== ":" || depth !== 1) continue;
    const name: string = JSON.parse(json.slice(stringStart, index));
    if (names.has(name)) throw damaged(source, `it has a duplicate tensor name, ${quote(name)}`);
    names.add(name);
  }
}

function parseMetadata(metadata: unknown, source: ByteSource): Map<string, string> {
  if (isRecord(metadata) && Object.values(metadata).every((value) => typeof value === "string")) {
    return new Map(Object.entries(metadata as Record<string, string>));
  }
  throw damaged(source, `its ${METADATA_KEY} is not an object of strings`);
}

function parseRecord(name: string, entry: unknown, source: ByteSource): SafetensorsRecord {
  const tensor = `tensor ${quote(name)}`;
  const { dtype: storedType, shape, data_offsets: offsets }: Record<string, unknown> = isRecord(entry) ? entry : {};
  const areExtents = (value: unknown): value is number[] => Array.isArray(value) && value.every(isExtent);
  if (typeof storedType !== "string" || !areExtents(shape) || !areExtents(offsets) || offsets.length !== 2) {
    throw damaged(source, `${tensor} lacks a valid dtype, shape or data_offsets`);
  }
  const [dtype, elementBytes] = STORED_TYPES.get(storedType) ?? [];
  if (!dtype || !elementBytes) {
    const known = `the supported ones are ${[...STORED_TYPES.keys()].join(", ")}`;
    throw new GgmlError("UNSUPPORTED", `${source.label}: ${tensor} has the dtype ${describe(storedType)}; ${known}`);
  }
  const [start, end] = offsets;
  const needed = elementCount(shape) * elementBytes;
  if (end - start !== needed) {
    throw damaged(
      source,
      `${tensor} has ${end - start} bytes, but ${shapeText(shape)} of ${storedType} takes ${needed}`,
    );
  }
  return { name, dtype, shape, elementBytes, start, end };
}

/** The tensors, sorted by offset, must cover the data section exactly. */
function checkCoverage(records: readonly SafetensorsRecord[], dataStart: number, source: ByteSource): void {
  let covered = 0;
  for (const { name, start, end } of records) {
    if (start !== covered) {
      const reason = start < covered ? "overlaps the one before it" : "follows a gap";
      throw damaged(source, `tensor ${quote(name)} ${reason}: it starts at offset ${start}, and not ${covered}`);
    }
    if (dataStart + end > source.size) throw truncated(source, `tensor ${quote(name)}`, dataStart + end);
    covered = end;
  }
  const extra = source.size - dataStart - covered;
  if (extra > 0) throw damaged(source, `${extra} bytes at its end belong to no tensor`);
}

function lazyTensor(
  { name, dtype, shape, elementBytes, start }: SafetensorsRecord,
  dataStart: number,
  source: ByteSource,
): LazyTensor {
  const readStored: RangeReader = (target, byteOffset) => source.read(target, dataStart + start + byteOffset);
  if (elementBytes === LAYOUTS[dtype].blockBytes) return { name, dtype, shape, readRange: readStored };

  const zeroExtend = (bytes: Uint8Array, firstValue: number): Promise<void> =>
    withScratch(bytes.length / 2, async (stored) => {
      await readStored(stored, firstValue * elementBytes);
      if (elementBytes === 1 && bytes.byteOffset % 2 === 0) {
        // Far faster, which matters for the gigabytes of an MXFP4 model.
        new Uint16Array(bytes.buffer, bytes.byteOffset, stored.length).set(stored);
        return;
      }
      bytes.fill(0);
      for (let i = 0; i < stored.length; i++) bytes[2 * i - (i % elementBytes)] = stored[i];
    });
  return { name, dtype, shape, readRange: blockwiseReader(dtype, 1, zeroExtend) };
}
