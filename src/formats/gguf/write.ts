import { checkOptions } from "../../base/checks.js";
import { GgmlError, throwIfAborted } from "../../base/errors.js";
import { yieldIfDue } from "../../base/host/event-loop.js";
import { checkWritable, writeAllAtomically, writeAtomically } from "../../base/host/file-writer.js";
import { isRecord } from "../../base/values.js";
import type { TensorInfo, TensorSource } from "../../dtypes/layout.js";
import { LAYOUTS } from "../../dtypes/layout.js";
import { checkGgufName, FILE_KINDS, kindOfFile, wrongKind } from "../destination.js";
import type { Progress } from "../io/byte-source.js";
import { CHUNK_BYTES, type TransferOptions } from "../io/byte-source.js";
import { localPath } from "../locate.js";
import { describe, quote } from "../messages.js";
import { type LazyTensor, lazyTensorsOf, storedBytes } from "../tensors/lazy-tensor.js";
import {
  ALIGNMENT_KEY,
  alignUp,
  COUNT_KEY,
  DEFAULT_ALIGNMENT,
  INDEX_KEY,
  isAlignment,
  LIMITS,
  MAGIC,
  shardName,
  TENSOR_COUNT_KEY,
  valueKindOf,
} from "./format.js";
import { parseGgufHeader } from "./header.js";
import type { GgufEntry, StoredValue } from "./metadata.js";
import { type GgufMetadataInput, storedValuesOf, storeValue } from "./metadata.js";
import { ByteWriter } from "./serialize.js";

export interface GgufContents {
  /** Whole numbers become u32 (i32 in arrays) or wider, and others f32. `ggufValue` gives an exact type. */
  readonly metadata?: GgufMetadataInput;
  readonly tensors?: TensorSource;
}

export interface GgufWriteOptions extends TransferOptions {
  /** Told of what ggml and llama.cpp would refuse in the file. It is called first, so throwing stops the write. */
  readonly onWarning?: (message: string) => void;
}

/** A file, laid out and checked before any of it is written. */
interface Plan<Tensor = LazyTensor> {
  readonly header: Uint8Array;
  readonly tensors: readonly Tensor[];
  readonly alignment: number;
  readonly size: number;
}

const VERSION = 3;
export const WRITE_OPTIONS = ["signal", "onProgress", "onWarning"] as const;

/**
 * Writes a GGUF file, a few megabytes at a time. The file appears whole or not at all, so after a failure or an abort
 * any old file is as it was. `path` may be the file that the tensors are read from.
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
  if (!values.has(COUNT_KEY)) checkGgufName(file);
  if (values.has("adapter.type")) await checkAdapterPath(file);
  const plan = layoutFile(values, tensors);
  await writeAtomically(file, (writer) => emit(plan, writer.write, file, options));
}

/** An adapter is useless without its model, which is the likeliest GGUF file to be named by mistake. */
async function checkAdapterPath(path: string): Promise<void> {
  await checkWritable(path);
  const old = await kindOfFile(path);
  if (old === FILE_KINDS.model || old === FILE_KINDS.shard) throw wrongKind(path, FILE_KINDS.adapter, old);
}

/** The file that `writeGguf` would write, in memory. */
export async function ggufBytes(
  contents: GgufContents,
  options: GgufWriteOptions = {},
): Promise<Uint8Array<ArrayBuffer>> {
  options = checkOptions(options, WRITE_OPTIONS);
  const { values, tensors } = checkContents(contents, options);
  const plan = layoutFile(values, tensors);
  let bytes: Uint8Array<ArrayBuffer>;
  try {
    bytes = new Uint8Array(plan.size);
  } catch (cause) {
    throw new GgmlError("OUT_OF_MEMORY", `cannot hold ${plan.size} bytes in one array; use writeGguf`, { cause });
  }
  await emit(plan, async (chunk, position) => bytes.set(chunk, position), "", options);
  return bytes;
}

export function checkContents(
  contents: GgufContents,
  { onWarning }: GgufWriteOptions,
): { values: Map<string, StoredValue>; tensors: LazyTensor[] } {
  const stray = isRecord(contents) && Object.keys(contents).find((key) => key !== "metadata" && key !== "tensors");
  if (stray !== undefined) {
    const given = stray === false ? describe(contents) : `an object with the property ${quote(stray)}`;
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

export function layoutFile<Tensor extends TensorInfo>(
  values: ReadonlyMap<string, StoredValue>,
  tensors: readonly Tensor[],
): Plan<Tensor> {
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
  // The reader has the last word on limits, so that nothing is written which could not be opened.
  parseGgufHeader(header, { label: "the file to be written", size });
  return { header, tensors, alignment, size };
}

/** What a tensor adds to a header. */
export function recordBytes(tensor: LazyTensor): number {
  const writer = new ByteWriter();
  writeRecord(writer, tensor, 0);
  return writer.finish().length;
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

export async function emit(
  { header, tensors, alignment, size }: Plan,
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

export interface GgufShardOptions extends GgufWriteOptions {
  /** The most tensors in a shard. The default is 128, or no limit if `maxBytes` is given. */
  readonly maxTensors?: number;
  /** The largest size of a shard's file. A tensor or metadata that is larger by itself gets a shard of its own. */
  readonly maxBytes?: number;
}

type ShardValues = (index: number, count: number) => Map<string, StoredValue>;

const DEFAULT_MAX_TENSORS = 128;
/** The count is stored as a u16. */
const MOST_SHARDS = 65535;

/**
 * Writes a model as `PREFIX-00001-of-0000N.gguf` and so on, as llama.cpp splits one, and returns the paths.
 * No shard gets its name until all are written. To merge them, open any one and write it with `writeGguf`.
 * @example await writeGgufShards("model", { metadata: file.metadata, tensors: file }, { maxBytes: 2e9 });
 */
export function writeGgufShards(
  prefix: string | URL,
  contents: GgufContents,
  options: GgufShardOptions = {},
): Promise<string[]> {
  return writeShards(prefix, contents, options);
}

/** @internal What the shards' paths start with. */
export function stemOf(prefix: string | URL): string {
  const stem = localPath(prefix).replace(/\.gguf$/, "");
  if (!/[/\\]$/.test(stem)) return stem;
  throw new GgmlError("ARGUMENT", `${stem} is a folder; add the start of the shards' names, as in ${stem}model`);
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
      [INDEX_KEY, storeValue("u16", index)],
      [TENSOR_COUNT_KEY, storeValue("i32", tensors.length)],
      [COUNT_KEY, storeValue("u16", count)],
    ]);
  const groups = groupTensors(tensors, valuesOf, options);
  if (groups.length > MOST_SHARDS) {
    throw new GgmlError(
      "ARGUMENT",
      `${groups.length} shards are more than the ${MOST_SHARDS} allowed; make them larger`,
    );
  }

  const plans = groups.map((group, index) => layoutFile(valuesOf(index, groups.length), group));
  const paths = plans.map((_, index) => shardName(stem, index, plans.length));
  await checkPaths?.(paths);
  const total = plans.reduce((sum, { size }) => sum + size, 0);
  let written = 0;
  const onProgress = ({ file, loaded }: Progress): void =>
    options.onProgress?.({ file, loaded: written + loaded, total });
  await writeAllAtomically(paths, async (writer, index) => {
    await emit(plans[index], writer.write, paths[index], { signal: options.signal, onProgress });
    written += plans[index].size;
  });
  return paths;
}

function groupTensors(
  tensors: readonly LazyTensor[],
  valuesOf: ShardValues,
  options: GgufShardOptions,
): LazyTensor[][] {
  const maxBytes = checkLimit("maxBytes", options.maxBytes) ?? Infinity;
  const maxTensors =
    checkLimit("maxTensors", options.maxTensors) ?? (options.maxBytes ? Infinity : DEFAULT_MAX_TENSORS);
  const [first, later] = [0, 1].map((index) => layoutFile(valuesOf(index, 0), []));
  const emptyShard = ({ header, alignment }: typeof first): ShardGroup => ({
    tensors: [],
    headerBytes: header.length,
    dataBytes: 0,
    alignment,
  });
  const shards = [emptyShard(first)];
  for (const tensor of tensors) {
    const last = shards[shards.length - 1];
    if (last.tensors.length >= maxTensors || sizeWith(last, tensor) > maxBytes) shards.push(emptyShard(later));
    const shard = shards[shards.length - 1];
    shard.tensors.push(tensor);
    shard.headerBytes += recordBytes(tensor);
    shard.dataBytes += alignUp(storedBytes(tensor), shard.alignment);
  }
  return shards.map((shard) => shard.tensors);
}

interface ShardGroup {
  readonly tensors: LazyTensor[];
  readonly alignment: number;
  headerBytes: number;
  dataBytes: number;
}

function sizeWith({ headerBytes, dataBytes, alignment }: ShardGroup, tensor: LazyTensor): number {
  return alignUp(headerBytes + recordBytes(tensor), alignment) + dataBytes + alignUp(storedBytes(tensor), alignment);
}

function checkLimit(name: string, limit: number | undefined): number | undefined {
  if (limit === undefined || (Number.isSafeInteger(limit) && limit >= 1)) return limit;
  throw new GgmlError("ARGUMENT", `${name} is a whole number from 1 up, but got ${describe(limit)}`);
}

const MOST_AXES = 4;
const LONGEST_NAME = 63;
const LONGEST_KEY = 65_535;

type Fault = readonly [what: string, culprits: readonly string[]];

const encoder = new TextEncoder();

/** One message for each kind of thing that other readers may refuse, however many keys or tensors have it. */
export function portabilityWarnings(values: ReadonlyMap<string, GgufEntry>, tensors: readonly TensorInfo[]): string[] {
  const keys = (test: (entry: GgufEntry, key: string) => boolean): string[] =>
    [...values].filter(([key, entry]) => test(entry, key)).map(([key]) => `key ${quote(key)}`);
  const named = (test: (tensor: TensorInfo) => boolean): string[] =>
    tensors.filter(test).map(({ name }) => `tensor ${quote(name)}`);
  const faults: Fault[] = [
    ["nested arrays", keys(({ type }) => type === "array[]")],
    ["an alignment that is not a u32", keys(({ type }, key) => key === ALIGNMENT_KEY && type !== "u32")],
    [
      "an alignment that is no power of two",
      keys(({ value }, key) => key === ALIGNMENT_KEY && !/^10*$/.test(Number(value).toString(2))),
    ],
    [`more than ${MOST_AXES} axes`, named(({ shape }) => shape.length > MOST_AXES)],
    [`a name of over ${LONGEST_NAME} bytes`, named(({ name }) => encoder.encode(name).length > LONGEST_NAME)],
    ["names that differ only after a NUL", named(isRepeatInC())],
  ];
  const breaches: Fault[] = [
    ["an alignment that is no multiple of 8", keys(({ value }, key) => key === ALIGNMENT_KEY && Number(value) % 8 > 0)],
    [
      `a key that is not ASCII of up to ${LONGEST_KEY} bytes`,
      keys((_, key) => key.length > LONGEST_KEY || /\P{ASCII}/u.test(key)),
    ],
  ];
  return [
    ...messagesFor("ggml and llama.cpp will refuse this file", faults),
    ...messagesFor("this file breaks the GGUF specification", breaches),
  ];
}

function messagesFor(outcome: string, faults: readonly Fault[]): string[] {
  return faults
    .filter(([, culprits]) => culprits.length > 0)
    .map(([fault, [first, ...rest]]) => {
      const others = rest.length > 0 ? ` and ${rest.length} more` : "";
      return `${outcome}, because of ${fault}: ${first}${others}`;
    });
}

/** C compares names only as far as their first NUL. */
function isRepeatInC(): (tensor: TensorInfo) => boolean {
  const seen = new Set<string>();
  return ({ name }: TensorInfo): boolean => seen.size === seen.add(name.split("\0", 1)[0]).size;
}
