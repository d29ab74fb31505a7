// Parses and validates a GGUF header. A header does not store its own length, so the parser works on a prefix of the
// file, and asks for a longer one if it runs out. Values are skipped at first and decoded only once the whole header is
// at hand, which keeps those retries cheap. Arrays wait until they are used.
import { GgmlError, throwIfAborted } from "../../base/errors.js";
import { yieldIfDue } from "../../base/host/event-loop.js";
import { DTYPES, hasWholeBlocks, LAYOUTS, type TensorInfo } from "../../dtypes/layout.js";
import { type ByteSource, readPrefix } from "../io/byte-source.js";
import {
  damaged,
  describe,
  type FileInfo,
  quote,
  SNIFF_BYTES,
  shapeText,
  truncated,
  wrongFormat,
} from "../messages.js";
import { isExtent, storedBytes, type UnknownTensor } from "../tensors/lazy-tensor.js";
import { ALIGNMENT_KEY, alignUp, DEFAULT_ALIGNMENT, isAlignment, LIMITS, MAGIC, type ValueKind } from "./format.js";
import { StoredValue } from "./metadata.js";
import { Cursor, NeedMoreBytes } from "./serialize.js";

interface TensorRecord extends TensorInfo {
  /** Relative to `dataStart`. */
  readonly offset: number;
}

export interface GgufHeader {
  readonly version: number;
  readonly bigEndian: boolean;
  readonly alignment: number;
  readonly dataStart: number;
  readonly values: ReadonlyMap<string, StoredValue>;
  readonly tensors: readonly TensorRecord[];
  readonly unknownTensors: readonly UnknownTensor[];
}

interface ValueSpan {
  readonly kind: ValueKind;
  readonly start: number;
  readonly end: number;
}

const DTYPES_BY_ID = new Map(DTYPES.map((dtype) => [LAYOUTS[dtype].ggmlId, dtype]));

const MIN_KEY_BYTES = 13;
const MIN_TENSOR_RECORD_BYTES = 24;

export const FIRST_HEADER_READ = 2 ** 16;
/** This growth factor reaches the end of a large vocabulary in four reads. */
const READ_GROWTH = 6;
const MAX_READ_AHEAD = 2 ** 25;

export async function readHeader(source: ByteSource, signal: AbortSignal | undefined): Promise<GgufHeader> {
  let prefix = await readPrefix(source, FIRST_HEADER_READ);
  for (;;) {
    throwIfAborted(signal);
    const parsed = parseGgufHeader(prefix, source);
    await yieldIfDue();
    if (typeof parsed !== "number") return parsed;
    prefix = await readPrefix(source, nextHeaderRead(parsed), prefix);
  }
}

export function nextHeaderRead(needed: number): number {
  return Math.min(READ_GROWTH * needed, needed + MAX_READ_AHEAD);
}

/**
 * Parses the header at the start of `prefix`, and validates it against the file's size. If the prefix is too short,
 * returns the minimum length to try next.
 */
export function parseGgufHeader(prefix: Uint8Array, file: FileInfo): GgufHeader | number {
  if (String.fromCharCode(...prefix.subarray(0, MAGIC.length)) !== MAGIC) {
    const wanted = Math.min(file.size, SNIFF_BYTES);
    if (prefix.length < wanted) return wanted;
    throw wrongFormat(file.label, "a GGUF file", prefix);
  }
  try {
    return parse(prefix, file);
  } catch (thrown) {
    if (thrown instanceof NeedMoreBytes) return thrown.byteLength;
    throw thrown;
  }
}

function parse(prefix: Uint8Array, file: FileInfo): GgufHeader {
  // The version is small, so its first two bytes are zero only in a big-endian file.
  const bigEndian = prefix[4] === 0 && prefix[5] === 0;
  const bytes = bigEndian ? new Uint8Array(prefix) : prefix;
  const cursor = new Cursor(bytes, MAGIC.length, file, bigEndian);
  const version = cursor.u32();
  if (version !== 2 && version !== 3) {
    const fix = version === 1 ? "convert the original model again" : "it may be damaged, or need a newer ggml-ts";
    throw new GgmlError("UNSUPPORTED", `${file.label} has GGUF version ${version}, and not 2 or 3; ${fix}`);
  }
  const tensorCount = cursor.u64();
  const keyCount = cursor.u64();
  cursor.checkCount(keyCount, MIN_KEY_BYTES, LIMITS.keys, "keys");
  cursor.checkCount(tensorCount, MIN_TENSOR_RECORD_BYTES, LIMITS.tensors, "tensors");

  const spans = scanKeys(cursor, keyCount, file);
  const records = Array.from({ length: tensorCount }, (_, index) => readTensorRecord(cursor, file, index));
  const tensors = records.filter((record) => "dtype" in record);
  const unknownTensors = records.filter((record) => "typeId" in record);
  const values = new Map<string, StoredValue>();
  for (const [key, { kind, start, end }] of spans) {
    values.set(key, new StoredValue(kind, new Uint8Array(bytes.subarray(start, end))));
  }

  const alignment = values.get(ALIGNMENT_KEY)?.value ?? DEFAULT_ALIGNMENT;
  if (!isAlignment(alignment)) {
    throw damaged(file, `${ALIGNMENT_KEY} is ${describe(alignment)}, and not a u32 from 1 to ${LIMITS.alignment}`);
  }
  const dataStart = alignUp(cursor.position, alignment);
  const header = { version, bigEndian, alignment, dataStart, values, tensors, unknownTensors };
  checkTensorOffsets(header, file);
  return header;
}

function scanKeys(cursor: Cursor, count: number, file: FileInfo): Map<string, ValueSpan> {
  const spans = new Map<string, ValueSpan>();
  while (spans.size < count) {
    cursor.context = "the name of a key";
    const key = cursor.string();
    if (key === "") throw damaged(file, "it has a key with no name");
    if (spans.has(key)) throw damaged(file, `it has a duplicate key, ${quote(key)}`);
    cursor.context = `key ${quote(key)}`;
    const kind = cursor.kind();
    const start = cursor.position;
    cursor.skipValue(kind);
    spans.set(key, { kind, start, end: cursor.position });
  }
  return spans;
}

function readTensorRecord(cursor: Cursor, file: FileInfo, index: number): TensorRecord | UnknownTensor {
  cursor.context = "the name of a tensor";
  const name = cursor.string();
  const tensor = `tensor ${quote(name)}`;
  cursor.context = `the record of ${tensor}`;
  const rank = cursor.u32();
  cursor.checkCount(rank, 8, LIMITS.rank, "axes");
  const shape = Array.from({ length: rank }, () => cursor.u64()).reverse();
  const typeId = cursor.u32();
  const offset = cursor.u64();

  if (!shape.every(isExtent)) throw damaged(file, `${tensor} has the impossible shape ${shapeText(shape)}`);
  const dtype = DTYPES_BY_ID.get(typeId);
  if (!dtype) return { name, typeId, shape, index };
  if (!hasWholeBlocks(dtype, shape)) {
    throw damaged(file, `${tensor} has the shape ${shapeText(shape)}, whose rows are not whole blocks of ${dtype}`);
  }
  return { name, dtype, shape, offset };
}

/** Allows gaps, any order and missing final padding. They are harmless, though ggml refuses them. */
function checkTensorOffsets({ tensors, dataStart, alignment }: GgufHeader, file: FileInfo): void {
  let previous: TensorRecord | undefined;
  for (const tensor of tensors.filter((each) => storedBytes(each) > 0).sort((a, b) => a.offset - b.offset)) {
    const { name, offset } = tensor;
    const end = dataStart + offset + storedBytes(tensor);
    if (end > file.size) throw truncated(file, `tensor ${quote(name)}`, end);
    if (offset % alignment !== 0) {
      throw damaged(file, `tensor ${quote(name)} is at offset ${offset}, which is no multiple of ${alignment}`);
    }
    if (previous && offset < previous.offset + storedBytes(previous)) {
      throw damaged(file, `the tensors ${quote(previous.name)} and ${quote(name)} overlap`);
    }
    previous = tensor;
  }
}
