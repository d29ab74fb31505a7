// gguf.h: opening a file. One that is missing or malformed logs why, and gives null.
import { checkInteger } from "../../base/checks.js";
import { GgmlError } from "../../base/errors.js";
import { sourceOfDescriptor, withSourceOfFile } from "../../base/host/sync-files.js";
import { describeValue } from "../../base/values.js";
import { localPath } from "../../formats/locate.js";
import { GgmlContext } from "../context.js";
import { bytesAt } from "../core/arguments.js";
import { type GgufInitParams, load } from "./load.js";
import { type GgufContext, unlessFileFails } from "./state.js";

export type { GgufInitParams };

/** Puts up to `len` bytes from `offset` in `output`, and gives their number. 0 means the end. */
export type GgufReaderCallback<Data = unknown> = (
  userdata: Data,
  output: Uint8Array,
  offset: number,
  len: number,
) => number;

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
  return unlessFileFails(caller, open);
}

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
