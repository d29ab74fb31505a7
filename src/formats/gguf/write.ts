import { checkOptions } from "../../base/checks.js";
import { GgmlError, throwIfAborted } from "../../base/errors.js";
import { yieldIfDue } from "../../base/host/event-loop.js";
import { checkWritable, writeAtomically } from "../../base/host/file-writer.js";
import { isRecord } from "../../base/values.js";
import { LAYOUTS } from "../../dtypes/layout.js";
import type { TensorInfo, TensorSource } from "../../dtypes/source.js";
import { checkGgufName, KINDS, kindOfFile, wrongKind } from "../destination.js";
import { CHUNK_BYTES, type TransferOptions } from "../io/byte-source.js";
import { localPath } from "../locate.js";
import { describe, quote } from "../messages.js";
import { type LazyTensor, lazyTensorsOf, storedBytes } from "../tensors/lazy-tensor.js";
import { ByteWriter } from "./byte-writer.js";
import { parseGgufHeader } from "./header.js";
import { type GgufMetadataInput, storedValuesOf } from "./metadata.js";
import { portabilityWarnings } from "./portability.js";
import { COUNT_KEY } from "./split.js";
import type { StoredValue } from "./stored-value.js";
import { ALIGNMENT_KEY, alignUp, DEFAULT_ALIGNMENT, isAlignment, kindOf, LIMITS, MAGIC } from "./value-types.js";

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
  const plan = planFile(values, tensors);
  await writeAtomically(file, (writer) => emit(plan, writer.write, file, options));
}

/** An adapter is useless without its model, which is the likeliest GGUF file to be named by mistake. */
async function checkAdapterPath(path: string): Promise<void> {
  await checkWritable(path);
  const old = await kindOfFile(path);
  if (old === KINDS.model || old === KINDS.shard) throw wrongKind(path, KINDS.adapter, old);
}

/** The file that `writeGguf` would write, in memory. */
export async function ggufBytes(
  contents: GgufContents,
  options: GgufWriteOptions = {},
): Promise<Uint8Array<ArrayBuffer>> {
  options = checkOptions(options, WRITE_OPTIONS);
  const { values, tensors } = checkContents(contents, options);
  const plan = planFile(values, tensors);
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

export function planFile<Tensor extends TensorInfo>(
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
    writer.kind(kindOf(type));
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
