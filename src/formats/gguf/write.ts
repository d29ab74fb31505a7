// Writes GGUF: to a file, to memory, or split into shards. The header is laid out and validated first, and then the
// tensors are streamed in chunks. Files are written atomically.
import { checkInteger, checkOptions } from "../../base/checks.js";
import { GgmlError, throwIfAborted } from "../../base/errors.js";
import { yieldIfDue } from "../../base/host/event-loop.js";
import { checkWritable, writeAllAtomically, writeAtomically } from "../../base/host/file-writer.js";
import { isRecord } from "../../base/values.js";
import { LAYOUTS, type TensorInfo, type TensorSource } from "../../dtypes/layout.js";
import { checkGgufName, FILE_KINDS, kindOfFile, wrongKind } from "../destination.js";
import { CHUNK_BYTES, type Progress, type TransferOptions } from "../io/byte-source.js";
import { localPath } from "../locate.js";
import { describe, quote } from "../messages.js";
import { type LazyTensor, lazyTensorsOf, storedBytes } from "../tensors/lazy-tensor.js";
import {
  ALIGNMENT_KEY,
  alignUp,
  DEFAULT_ALIGNMENT,
  isAlignment,
  LIMITS,
  MAGIC,
  SPLIT_COUNT_KEY,
  SPLIT_INDEX_KEY,
  SPLIT_TENSORS_KEY,
  shardName,
  valueKindOf,
} from "./format.js";
import { parseGgufHeader } from "./header.js";
import { type GgufEntry, type GgufMetadataInput, type StoredValue, storedValuesOf, storeValue } from "./metadata.js";
import { ByteWriter } from "./serialize.js";

export interface GgufContents {
  /** Whole numbers become u32 (i32 in arrays) or wider, and others f32. `ggufValue` gives an exact type. */
  readonly metadata?: GgufMetadataInput;
  readonly tensors?: TensorSource;
}

export interface GgufWriteOptions extends TransferOptions {
  /**
   * Called for anything in the file that ggml and llama.cpp would refuse. It runs before the write, so throwing from it
   * cancels the write.
   */
  readonly onWarning?: (message: string) => void;
}

/** A file's encoded header and total size, computed before anything is written. */
interface FileLayout<Tensor = LazyTensor> {
  readonly header: Uint8Array;
  readonly tensors: readonly Tensor[];
  readonly alignment: number;
  readonly size: number;
}

export interface GgufShardOptions extends GgufWriteOptions {
  /** The maximum number of tensors in a shard. The default is 128, or no limit if `maxBytes` is given. */
  readonly maxTensors?: number;
  /** The maximum size of a shard's file. A tensor, or the metadata, that alone exceeds it gets a shard of its own. */
  readonly maxBytes?: number;
}

type ShardValues = (index: number, count: number) => Map<string, StoredValue>;

type Violation = readonly [rule: string, offenders: readonly string[]];

const VERSION = 3;
const WRITE_OPTIONS = ["signal", "onProgress", "onWarning"] as const;

const DEFAULT_MAX_TENSORS = 128;
/** The count is stored as a u16. */
const MAX_SHARDS = 65535;

const GGML_MAX_DIMS = 4;
const GGML_MAX_NAME_BYTES = 63;
const MAX_KEY_BYTES = 65_535;

const encoder = new TextEncoder();

/**
 * Writes a GGUF file, streaming a few megabytes at a time. The write is atomic: after a failure or an abort, any old
 * file is unchanged. `path` may be the file that the tensors are read from.
 * @example await writeGguf("out.gguf", { metadata: file.metadata.with({ "general.name": "mine" }), tensors: file });
 */
export async function writeGguf(
  path: string | URL,
  contents: GgufContents,
  options: GgufWriteOptions = {},
): Promise<void> {
  options = checkOptions(options, WRITE_OPTIONS);
  const file = localPath(path);
  const { values, tensors } = checkContents(contents, options);
  if (!values.has(SPLIT_COUNT_KEY)) checkGgufName(file);
  if (values.has("adapter.type")) await checkAdapterPath(file);
  const layout = layoutFile(values, tensors);
  await writeAtomically(file, (writer) => streamFile(layout, writer.write, file, options));
}

/** Returns the bytes of the file that `writeGguf` would write. */
export async function ggufBytes(
  contents: GgufContents,
  options: GgufWriteOptions = {},
): Promise<Uint8Array<ArrayBuffer>> {
  options = checkOptions(options, WRITE_OPTIONS);
  const { values, tensors } = checkContents(contents, options);
  const layout = layoutFile(values, tensors);
  let bytes: Uint8Array<ArrayBuffer>;
  try {
    bytes = new Uint8Array(layout.size);
  } catch (cause) {
    throw new GgmlError("OUT_OF_MEMORY", `cannot hold ${layout.size} bytes in one array; use writeGguf`, { cause });
  }
  await streamFile(layout, async (chunk, position) => bytes.set(chunk, position), "", options);
  return bytes;
}

/**
 * Writes a model as `PREFIX-00001-of-0000N.gguf` and so on, in llama.cpp's split format, and returns the paths. No
 * shard appears until all are written. To merge them, open any one and write it with `writeGguf`.
 * @example await writeGgufShards("model", { metadata: file.metadata, tensors: file }, { maxBytes: 2e9 });
 */
export function writeGgufShards(
  prefix: string | URL,
  contents: GgufContents,
  options: GgufShardOptions = {},
): Promise<string[]> {
  return writeShards(prefix, contents, options);
}

/** @internal `checkPaths` may refuse the shards' paths before any is written. */
export async function writeShards(
  prefix: string | URL,
  contents: GgufContents,
  options: GgufShardOptions,
  checkPaths?: (paths: readonly string[]) => Promise<void>,
): Promise<string[]> {
  const stem = stemOf(prefix);
  options = checkOptions(options, [...WRITE_OPTIONS, "maxTensors", "maxBytes"]);
  const { values, tensors } = checkContents(contents, options);
  const valuesOf: ShardValues = (index, count) =>
    new Map([
      ...(index === 0 ? values : []),
      [SPLIT_INDEX_KEY, storeValue("u16", index)],
      [SPLIT_TENSORS_KEY, storeValue("i32", tensors.length)],
      [SPLIT_COUNT_KEY, storeValue("u16", count)],
    ]);
  const groups = groupTensors(tensors, valuesOf, options);
  if (groups.length > MAX_SHARDS) {
    const message = `${groups.length} shards are more than the ${MAX_SHARDS} allowed; make them larger`;
    throw new GgmlError("ARGUMENT", message);
  }

  const layouts = groups.map((group, index) => layoutFile(valuesOf(index, groups.length), group));
  const paths = layouts.map((_, index) => shardName(stem, index, layouts.length));
  await checkPaths?.(paths);
  const total = layouts.reduce((sum, { size }) => sum + size, 0);
  let written = 0;
  const onProgress = ({ file, loaded }: Progress): void =>
    options.onProgress?.({ file, loaded: written + loaded, total });
  await writeAllAtomically(paths, async (writer, index) => {
    await streamFile(layouts[index], writer.write, paths[index], { signal: options.signal, onProgress });
    written += layouts[index].size;
  });
  return paths;
}

/** @internal The common prefix of the shards' paths. */
export function stemOf(prefix: string | URL): string {
  const stem = localPath(prefix).replace(/\.gguf$/, "");
  if (!/[/\\]$/.test(stem)) return stem;
  throw new GgmlError("ARGUMENT", `${stem} is a folder; add the start of the shards' names, as in ${stem}model`);
}

/** Fills shards greedily, in order. Only the first shard has the model's metadata, and so its alignment. */
function groupTensors(
  tensors: readonly LazyTensor[],
  valuesOf: ShardValues,
  options: GgufShardOptions,
): LazyTensor[][] {
  for (const name of ["maxBytes", "maxTensors"] as const) {
    if (options[name] !== undefined) checkInteger(name, options[name], 1);
  }
  const { maxBytes = Infinity, maxTensors = options.maxBytes ? Infinity : DEFAULT_MAX_TENSORS } = options;
  const [first, later] = [0, 1].map((index) => layoutFile(valuesOf(index, 0), []));
  const groups: LazyTensor[][] = [[]];
  let [headerBytes, dataBytes, alignment] = [first.header.length, 0, first.alignment];
  for (const tensor of tensors) {
    const [record, data] = [recordBytes(tensor), storedBytes(tensor)];
    const size = alignUp(headerBytes + record, alignment) + dataBytes + alignUp(data, alignment);
    if (groups[groups.length - 1].length >= maxTensors || size > maxBytes) {
      groups.push([]);
      [headerBytes, dataBytes, alignment] = [later.header.length, 0, later.alignment];
    }
    groups[groups.length - 1].push(tensor);
    headerBytes += record;
    dataBytes += alignUp(data, alignment);
  }
  return groups;
}

function checkContents(
  contents: GgufContents,
  { onWarning }: GgufWriteOptions,
): { values: Map<string, StoredValue>; tensors: LazyTensor[] } {
  const unknownKey = isRecord(contents) && Object.keys(contents).find((key) => key !== "metadata" && key !== "tensors");
  if (unknownKey !== undefined) {
    const given = unknownKey === false ? describe(contents) : `an object with the property ${quote(unknownKey)}`;
    throw new GgmlError("ARGUMENT", `a GGUF file is written from { metadata, tensors }, but got ${given}`);
  }
  const values = storedValuesOf(contents.metadata ?? {});
  const tensors = contents.tensors === undefined ? [] : lazyTensorsOf(contents.tensors);
  const names = new Set<string>();
  for (const { name } of tensors) {
    if (names.has(name)) throw new GgmlError("ARGUMENT", `duplicate tensor name ${quote(name)}`);
    names.add(name);
  }
  if (onWarning) for (const message of portabilityWarnings(values, tensors)) onWarning(message);
  return { values, tensors };
}

/** Refuses to overwrite a model with an adapter. The base model is the GGUF file most likely to be named by mistake. */
async function checkAdapterPath(path: string): Promise<void> {
  await checkWritable(path);
  const old = await kindOfFile(path);
  if (old === FILE_KINDS.model || old === FILE_KINDS.shard) throw wrongKind(path, FILE_KINDS.adapter, old);
}

export function layoutFile<Tensor extends TensorInfo>(
  values: ReadonlyMap<string, StoredValue>,
  tensors: readonly Tensor[],
): FileLayout<Tensor> {
  const alignment = values.get(ALIGNMENT_KEY)?.value ?? DEFAULT_ALIGNMENT;
  if (!isAlignment(alignment)) {
    const rule = `a u32 from 1 to ${LIMITS.alignment}, and for ggml a power of two`;
    throw new GgmlError("ARGUMENT", `${ALIGNMENT_KEY} must be ${rule}, but it is ${describe(alignment)}`);
  }

  const writer = new ByteWriter();
  writer.bytes(new TextEncoder().encode(MAGIC));
  writer.fixed("u32", VERSION);
  writer.fixed("u64", tensors.length);
  writer.fixed("u64", values.size);
  for (const [key, { type, bytes }] of values) {
    writer.string(key);
    writer.kind(valueKindOf(type));
    writer.bytes(bytes);
  }
  let dataBytes = 0;
  for (const tensor of tensors) {
    writeRecord(writer, tensor, dataBytes);
    dataBytes += alignUp(storedBytes(tensor), alignment);
  }
  const header = writer.finish();
  const size = alignUp(header.length, alignment) + dataBytes;
  // Parsing the header applies the reader's limits, so that every written file can be opened.
  parseGgufHeader(header, { label: "the file to be written", size });
  return { header, tensors, alignment, size };
}

function writeRecord(writer: ByteWriter, { name, dtype, shape }: TensorInfo, offset: number): void {
  const { ggmlId } = LAYOUTS[dtype];
  if (ggmlId === undefined) {
    throw new GgmlError("DTYPE", `tensor ${quote(name)}: GGUF has no type for ${dtype}; convert it to i8`);
  }
  if (shape.length > LIMITS.rank) {
    throw new GgmlError("SHAPE", `tensor ${quote(name)} has ${shape.length} axes, and the limit is ${LIMITS.rank}`);
  }
  writer.string(name);
  writer.fixed("u32", shape.length);
  for (const extent of shape.toReversed()) writer.fixed("u64", extent);
  writer.fixed("u32", ggmlId);
  writer.fixed("u64", offset);
}

/** The size of a tensor's record in the header. */
function recordBytes(tensor: LazyTensor): number {
  const writer = new ByteWriter();
  writeRecord(writer, tensor, 0);
  return writer.finish().length;
}

async function streamFile(
  { header, tensors, alignment, size }: FileLayout,
  write: (chunk: Uint8Array, position: number) => Promise<void>,
  file: string,
  { signal, onProgress }: TransferOptions,
): Promise<void> {
  let position = 0;
  async function append(chunk: Uint8Array): Promise<void> {
    if (chunk.length === 0) return;
    await write(chunk, position);
    position += chunk.length;
    onProgress?.({ file, loaded: position, total: size });
    await yieldIfDue();
    throwIfAborted(signal);
  }
  const pad = (): Promise<void> => append(new Uint8Array(alignUp(position, alignment) - position));

  await append(header);
  await pad();
  const buffer = new Uint8Array(Math.min(CHUNK_BYTES, size));
  for (const tensor of tensors) {
    const total = storedBytes(tensor);
    const step = CHUNK_BYTES - (CHUNK_BYTES % LAYOUTS[tensor.dtype].blockBytes);
    for (let done = 0; done < total; done += step) {
      const chunk = buffer.subarray(0, Math.min(step, total - done));
      await tensor.readRange(chunk, done);
      await append(chunk);
    }
    await pad();
  }
}

/** One warning for each rule of other readers that the file breaks, however many keys or tensors break it. */
function portabilityWarnings(values: ReadonlyMap<string, GgufEntry>, tensors: readonly TensorInfo[]): string[] {
  const keys = (test: (entry: GgufEntry, key: string) => boolean): string[] =>
    [...values].filter(([key, entry]) => test(entry, key)).map(([key]) => `key ${quote(key)}`);
  const named = (test: (tensor: TensorInfo) => boolean): string[] =>
    tensors.filter(test).map(({ name }) => `tensor ${quote(name)}`);
  const ggmlViolations: Violation[] = [
    ["nested arrays", keys(({ type }) => type === "array[]")],
    ["an alignment that is not a u32", keys(({ type }, key) => key === ALIGNMENT_KEY && type !== "u32")],
    [
      "an alignment that is no power of two",
      keys(({ value }, key) => key === ALIGNMENT_KEY && !/^10*$/.test(Number(value).toString(2))),
    ],
    [`more than ${GGML_MAX_DIMS} axes`, named(({ shape }) => shape.length > GGML_MAX_DIMS)],
    [
      `a name of over ${GGML_MAX_NAME_BYTES} bytes`,
      named(({ name }) => encoder.encode(name).length > GGML_MAX_NAME_BYTES),
    ],
    ["names that differ only after a NUL", named(duplicateCStringTest())],
  ];
  const specViolations: Violation[] = [
    ["an alignment that is no multiple of 8", keys(({ value }, key) => key === ALIGNMENT_KEY && Number(value) % 8 > 0)],
    [
      `a key that is not ASCII of up to ${MAX_KEY_BYTES} bytes`,
      keys((_, key) => key.length > MAX_KEY_BYTES || /\P{ASCII}/u.test(key)),
    ],
  ];
  return [
    ...messagesFor("ggml and llama.cpp will refuse this file", ggmlViolations),
    ...messagesFor("this file breaks the GGUF specification", specViolations),
  ];
}

function messagesFor(outcome: string, violations: readonly Violation[]): string[] {
  return violations
    .filter(([, offenders]) => offenders.length > 0)
    .map(([rule, [first, ...rest]]) => {
      const others = rest.length > 0 ? ` and ${rest.length} more` : "";
      return `${outcome}, because of ${rule}: ${first}${others}`;
    });
}

/** Returns a stateful test for names that equal an earlier one up to their first NUL, as C compares them. */
function duplicateCStringTest(): (tensor: TensorInfo) => boolean {
  const seen = new Set<string>();
  return ({ name }: TensorInfo): boolean => seen.size === seen.add(name.split("\0", 1)[0]).size;
}
