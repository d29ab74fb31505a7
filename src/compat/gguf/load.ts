// Turns a source of bytes into a GGUF context and, if that is asked for, a ggml context of its tensors.
import { GgmlError } from "../../base/errors.js";
import type { SyncSource } from "../../base/host/sync-files.js";
import { LAYOUTS } from "../../dtypes/layout.js";
import { FIRST_HEADER_READ, type GgufHeader, nextHeaderRead, parseGgufHeader } from "../../formats/gguf/header.js";
import { swapBlocks } from "../../formats/gguf/open.js";
import { layoutFile } from "../../formats/gguf/write.js";
import { CHUNK_BYTES } from "../../formats/io/byte-source.js";
import { damaged, type FileInfo, quote, truncated } from "../../formats/messages.js";
import { unknownTypeError } from "../../formats/tensors/lazy-tensor.js";
import { GGML_MAX_DIMS } from "../constants.js";
import { denseTensor, GgmlContext } from "../context.js";
import type { Ref } from "../core/arguments.js";
import { writeBytes } from "../core/buffer.js";
import { ggml_free } from "../ggml/contexts.js";
import type { GgmlTensor } from "../tensor.js";
import { typeOf } from "../types.js";
import { GgufContext } from "./state.js";

/** C's `struct gguf_init_params`. */
export interface GgufInitParams {
  /** Whether the tensors in `ctx` are left without memory and data. */
  readonly no_alloc?: boolean;
  /** If it is given, its `value` is set to a new context that has the file's tensors. */
  readonly ctx?: Ref<GgmlContext | null> | null;
}

/** Gives the number of bytes read, which falls short only at the end of the source. */
function readInto(source: SyncSource, target: Uint8Array, position: number): number {
  let done = 0;
  for (let count = 1; count > 0 && done < target.length; done += count) {
    count = source.readSome(target.subarray(done), position + done);
  }
  return done;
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
      const fault = `tensor ${quote(info.name)} has ${info.shape.length} axes, and the C API holds ${GGML_MAX_DIMS}`;
      throw new GgmlError("UNSUPPORTED", `${file.label}: ${fault}; open it with ggml-ts/gguf`);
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

export function load(source: SyncSource, { no_alloc = false, ctx }: GgufInitParams): GgufContext {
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
