// gguf.h: creating a context, and reading and writing its file. As in C, a missing or malformed file, or a failed
// write, logs the reason and returns null or false.

import { checkInteger } from "../../base/checks.js";
import { type ErrorCode, GgmlError } from "../../base/errors.js";
import {
  appendSync,
  type SyncFiller,
  type SyncSource,
  sourceOfDescriptor,
  withSourceOfFile,
  writeAtomicallySync,
} from "../../base/host/sync-files.js";
import { describeValue } from "../../base/values.js";
import { LAYOUTS } from "../../dtypes/layout.js";
import { alignUp } from "../../formats/gguf/format.js";
import { FIRST_HEADER_READ, type GgufHeader, nextHeaderRead, parseGgufHeader } from "../../formats/gguf/header.js";
import { swapBlocks } from "../../formats/gguf/open.js";
import { layoutFile } from "../../formats/gguf/write.js";
import { CHUNK_BYTES } from "../../formats/io/byte-source.js";
import { localPath } from "../../formats/locate.js";
import { damaged, type FileInfo, quote, truncated } from "../../formats/messages.js";
import { storedBytes, unknownTypeError } from "../../formats/tensors/lazy-tensor.js";
import { GGML_LOG_LEVEL_ERROR, GGML_MAX_DIMS } from "../constants.js";
import { bytesAt, type Ref, typeOf } from "../core/arguments.js";
import { denseTensor, GgmlContext } from "../core/builder.js";
import { logLines } from "../core/log.js";
import { GgmlTensor, writeBytes } from "../core/tensor.js";
import { ggml_free } from "../ggml/context.js";
import { ggml_is_contiguous } from "../ggml/tensor.js";
import { checkGguf, GgufContext, type TensorEntry } from "./context.js";

export function gguf_init_empty(): GgufContext {
  return new GgufContext();
}

/** Leaves the tensors alone: they belong to their ggml context. */
export function gguf_free(ctx: GgufContext | null): void {
  if (ctx === null || ctx?.isFreed) return;
  checkGguf("gguf_free", ctx).isFreed = true;
  ctx.keys = [];
  ctx.tensors = [];
  ctx.tensorIds.clear();
}

export function gguf_get_version(ctx: GgufContext): number {
  return checkGguf("gguf_get_version", ctx).version;
}

/** Follows the key `general.alignment`, also when that is set or removed. */
export function gguf_get_alignment(ctx: GgufContext): number {
  return checkGguf("gguf_get_alignment", ctx).alignment;
}

/** Where the tensors' data starts in the file that was read, or 0 if none was. */
export function gguf_get_data_offset(ctx: GgufContext): number {
  return checkGguf("gguf_get_data_offset", ctx).dataOffset;
}

/** C's `struct gguf_init_params`. */
export interface GgufInitParams {
  /** Whether the tensors in `ctx` are left without memory and data. */
  readonly no_alloc?: boolean;
  /** If given, its `value` is set to a new context that holds the file's tensors. */
  readonly ctx?: Ref<GgmlContext | null> | null;
}

/** Supplies a file's bytes, like POSIX `pread`. A short count is retried, and a count of 0 ends the file. */
export type GgufReaderCallback<Data = unknown> = (
  userdata: Data,
  output: Uint8Array,
  offset: number,
  len: number,
) => number;

/**
 * Reads a file's header and, if `params.ctx` is given without `no_alloc`, its tensors.
 * @example const weights = { value: null }; gguf_init_from_file("model.gguf", { no_alloc: false, ctx: weights });
 */
export function gguf_init_from_file(fname: string | URL, params: GgufInitParams = {}): GgufContext | null {
  const path = localPath(fname);
  return init("gguf_init_from_file", params, () => withSourceOfFile(path, (source) => load(source, params)));
}

/** `file` is a descriptor from `fs.openSync`. It is read from its first byte, and left open. */
export function gguf_init_from_file_ptr(file: number, params: GgufInitParams = {}): GgufContext | null {
  const caller = "gguf_init_from_file_ptr";
  const label = `descriptor ${checkInteger([caller, "the file descriptor"], file, 0)}`;
  return init(caller, params, () => load(sourceOfDescriptor(file, label), params));
}

/** Copies what it needs, so `data` may change afterwards. */
export function gguf_init_from_buffer(
  data: ArrayBufferView,
  size: number,
  params: GgufInitParams = {},
): GgufContext | null {
  const bytes = bytesAt("gguf_init_from_buffer", data, size);
  function readSome(target: Uint8Array, position: number): number {
    const part = bytes.subarray(position, position + target.length);
    target.set(part);
    return part.length;
  }
  return init("gguf_init_from_buffer", params, () => load({ label: "the buffer", size, readSome }, params));
}

/** A `max_chunk_read` of 0 sets no limit. `max_expected_size` may be `Infinity`. */
export function gguf_init_from_callback<Data>(
  callback: GgufReaderCallback<Data>,
  userdata: Data,
  max_chunk_read: number,
  max_expected_size: number,
  params: GgufInitParams = {},
): GgufContext | null {
  const caller = "gguf_init_from_callback";
  if (typeof callback !== "function") {
    throw new GgmlError("ARGUMENT", `${caller}: expected a function, but got ${describeValue(callback)}`);
  }
  const limit = (name: string, bytes: number): number =>
    checkInteger([caller, name], Math.min(Number(bytes), Number.MAX_SAFE_INTEGER), 0);
  const chunk = limit("max_chunk_read", max_chunk_read) || Number.MAX_SAFE_INTEGER;
  const size = limit("max_expected_size", max_expected_size);
  function readSome(target: Uint8Array, position: number): number {
    const output = target.subarray(0, chunk);
    const count = checkInteger(
      [caller, "the callback's result"],
      callback(userdata, output, position, output.length),
      0,
    );
    if (count <= output.length) return count;
    throw new GgmlError("ARGUMENT", `${caller}: the callback was asked for ${output.length} bytes, but gave ${count}`);
  }
  return init(caller, params, () => load({ label: "the callback's file", size, readSome }, params));
}

/** The file appears whole or not at all, so after a failure any old file is as it was. */
export function gguf_write_to_file(ctx: GgufContext, fname: string | URL, only_meta: boolean): boolean {
  const path = localPath(fname);
  return write("gguf_write_to_file", ctx, only_meta, (fill) => writeAtomicallySync(path, fill));
}

/** `file` is a descriptor from `fs.openSync`. It is written at its position, and left open. */
export function gguf_write_to_file_ptr(ctx: GgufContext, file: number, only_meta: boolean): boolean {
  const caller = "gguf_write_to_file_ptr";
  const label = `descriptor ${checkInteger([caller, "the file descriptor"], file, 0)}`;
  return write(caller, ctx, only_meta, (fill) => appendSync(file, label, fill));
}

/** The bytes before the tensors' data, with their padding. */
export function gguf_get_meta_size(ctx: GgufContext): number {
  return paddedHeader("gguf_get_meta_size", ctx).length;
}

export function gguf_get_meta_data(ctx: GgufContext, data: ArrayBufferView): void {
  const meta = paddedHeader("gguf_get_meta_data", ctx);
  bytesAt("gguf_get_meta_data", data, meta.length).set(meta);
}

function init(caller: string, params: GgufInitParams, open: () => GgufContext): GgufContext | null {
  if (typeof params !== "object" || params === null) {
    throw new GgmlError("ARGUMENT", `${caller}: expected { no_alloc, ctx }, but got ${describeValue(params)}`);
  }
  const { ctx } = params;
  if (ctx && (typeof ctx !== "object" || ctx instanceof GgmlContext)) {
    const fix = "pass an object such as { value: null }, whose value becomes a new context";
    throw new GgmlError("ARGUMENT", `${caller}: params.ctx is an out-pointer; ${fix}`);
  }
  if (ctx) ctx.value = null;
  return nullOnFileError(caller, open);
}

function load(source: SyncSource, { no_alloc = false, ctx }: GgufInitParams): GgufContext {
  const header = readHeader(source, Boolean(ctx) && !no_alloc);
  const gguf = contextOf(header, source);
  if (!ctx) return gguf;
  const tensors = new GgmlContext({ no_alloc });
  try {
    for (const entry of gguf.tensors) {
      const { name, dtype, shape } = entry.info;
      const tensor = tensors.adopt(denseTensor(typeOf(dtype), shape.toReversed()));
      tensor.name = name;
      entry.data = tensor;
      if (!no_alloc) readTensor(source, header.dataStart + entry.offset, tensor, header.bigEndian);
    }
  } catch (error) {
    ggml_free(tensors);
    throw error;
  }
  ctx.value = tensors;
  return gguf;
}

function readHeader(source: SyncSource, needsData: boolean): GgufHeader {
  let prefix = new Uint8Array(0);
  for (let wanted = FIRST_HEADER_READ; ; ) {
    const grown = new Uint8Array(Math.min(wanted, source.size));
    grown.set(prefix);
    prefix = grown.subarray(0, prefix.length + readInto(source, grown.subarray(prefix.length), prefix.length));
    // A callback's size is only an upper bound.
    const file = { label: source.label, size: prefix.length < grown.length ? prefix.length : source.size };
    const parsed = (needsData ? undefined : parseIgnoringData(prefix, file)) ?? parseGgufHeader(prefix, file);
    if (typeof parsed !== "number") return parsed;
    wanted = nextHeaderRead(parsed);
  }
}

/** For a file that was written with `only_meta`, which ends where its data would start. */
function parseIgnoringData(prefix: Uint8Array, { label }: FileInfo): GgufHeader | undefined {
  try {
    const parsed = parseGgufHeader(prefix, { label, size: Number.MAX_SAFE_INTEGER });
    return typeof parsed === "number" ? undefined : parsed;
  } catch {
    return undefined;
  }
}

function contextOf({ version, dataStart, values, tensors, unknownTensors }: GgufHeader, file: FileInfo): GgufContext {
  if (unknownTensors.length > 0) throw unknownTypeError(`open ${file.label}`, unknownTensors[0]);
  const gguf = new GgufContext();
  gguf.version = version;
  // C counts the header's padding only where data follows it.
  gguf.dataOffset = tensors.length > 0 ? dataStart : layoutFile(values, []).header.length;
  gguf.keys = Array.from(values, ([key, value]) => ({ key, value }));
  for (const { offset, ...info } of tensors) {
    if (gguf.tensorIds.has(info.name)) throw damaged(file, `it has a duplicate tensor, ${quote(info.name)}`);
    if (info.shape.length > GGML_MAX_DIMS) {
      const reason = `tensor ${quote(info.name)} has ${info.shape.length} axes, and the C API holds ${GGML_MAX_DIMS}`;
      throw new GgmlError("UNSUPPORTED", `${file.label}: ${reason}; open it with ggml-ts/gguf`);
    }
    gguf.addTensor({ info, offset, data: undefined });
  }
  return gguf;
}

function readTensor(source: SyncSource, start: number, tensor: GgmlTensor, bigEndian: boolean): void {
  const { dtype, byteLength } = tensor;
  const step = CHUNK_BYTES - (CHUNK_BYTES % LAYOUTS[dtype].blockBytes);
  for (let offset = 0; offset < byteLength; offset += step) {
    writeBytes("gguf_init", tensor, { offset, size: Math.min(step, byteLength - offset) }, (blocks) => {
      const count = readInto(source, blocks, start + offset);
      if (count < blocks.length) {
        const file = { label: source.label, size: start + offset + count };
        throw truncated(file, `tensor ${quote(tensor.name)}`, start + byteLength);
      }
      if (bigEndian) swapBlocks(dtype, blocks);
    });
  }
}

/** Returns the number of bytes read, which is short only at the end of the source. */
function readInto(source: SyncSource, target: Uint8Array, position: number): number {
  let done = 0;
  for (let count = 1; count > 0 && done < target.length; done += count) {
    count = source.readSome(target.subarray(done), position + done);
  }
  return done;
}

/** Checks everything before the first byte is written. */
function write(caller: string, ctx: GgufContext, onlyMeta: boolean, output: (fill: SyncFiller) => void): boolean {
  const meta = paddedHeader(caller, ctx);
  const { alignment, tensors } = ctx;
  const fillers = onlyMeta ? [] : tensors.map((entry) => dataFiller(caller, entry));
  const fill: SyncFiller = (append) => {
    append(meta);
    for (const [id, fillData] of fillers.entries()) {
      const size = storedBytes(tensors[id].info);
      fillData(append);
      append(new Uint8Array(alignUp(size, alignment) - size));
    }
  };
  return nullOnFileError(caller, () => output(fill)) !== null;
}

function paddedHeader(caller: string, ctx: GgufContext): Uint8Array {
  const { keys, tensors } = checkGguf(caller, ctx);
  const values = new Map(keys.map(({ key, value }) => [key, value]));
  const infos = tensors.map(({ info }) => info);
  const { header, alignment } = layoutFile(values, infos);
  const padded = new Uint8Array(alignUp(header.length, alignment));
  padded.set(header);
  return padded;
}

function dataFiller(caller: string, { info, data }: TensorEntry): SyncFiller {
  const subject = `${caller}: tensor ${quote(info.name)}`;
  const size = storedBytes(info);
  if (size === 0) return () => {};
  if (data === undefined) {
    throw new GgmlError("USAGE", `${subject} has no data; call gguf_set_tensor_data, or write with only_meta`);
  }
  if (!(data instanceof GgmlTensor)) {
    const bytes = bytesAt(subject, data, size);
    return (append) => append(bytes);
  }
  if (data.dtype !== info.dtype) {
    const fix = "convert it with ggml_quantize_chunk, and call gguf_set_tensor_data";
    throw new GgmlError("USAGE", `${subject} is to be ${info.dtype}, but its data is ${data.dtype}; ${fix}`);
  }
  if (!ggml_is_contiguous(data)) {
    throw new GgmlError("SHAPE", `${subject} is not contiguous; compute its ggml_cont, and add that instead`);
  }
  const storage = data.readable(caller);
  return (append) => {
    // Copied out, so that a packed weight stays packed.
    const buffer = new Uint8Array(Math.min(CHUNK_BYTES, size));
    for (let done = 0; done < size; done += buffer.length) {
      const chunk = buffer.subarray(0, size - done);
      storage.read(chunk, data.view_offs + done);
      append(chunk);
    }
  };
}

const FILE_ERRORS: readonly ErrorCode[] = ["FORMAT", "UNSUPPORTED", "IO", "NOT_FOUND"];

/** Logs a file error and returns null, as C does. Misuse of the API still throws. */
function nullOnFileError<T>(caller: string, action: () => T): T | null {
  try {
    return action();
  } catch (error) {
    if (!(error instanceof GgmlError && FILE_ERRORS.includes(error.code))) throw error;
    logLines([`${caller}: ${error.message}`], GGML_LOG_LEVEL_ERROR);
    return null;
  }
}
