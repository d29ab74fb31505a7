// gguf.h: writing a file. If the system refuses, that is logged and the result is false.
import { checkInteger } from "../../base/checks.js";
import { GgmlError } from "../../base/errors.js";
import { appendSync, type SyncFiller, writeAtomicallySync } from "../../base/host/sync-files.js";
import { alignUp } from "../../formats/gguf/format.js";
import { layoutFile } from "../../formats/gguf/write.js";
import { CHUNK_BYTES } from "../../formats/io/byte-source.js";
import { localPath } from "../../formats/locate.js";
import { quote } from "../../formats/messages.js";
import { storedBytes } from "../../formats/tensors/lazy-tensor.js";
import { bytesAt } from "../core/arguments.js";
import { ggml_is_contiguous } from "../ggml/shapes.js";
import { GgmlTensor } from "../tensor.js";
import { checkGguf, type GgufContext, type TensorEntry, unlessFileFails } from "./state.js";

/** The header with its padding. */
function metaOf(caller: string, ctx: GgufContext): Uint8Array {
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

/** Checks everything before the first byte is written. */
function write(caller: string, ctx: GgufContext, onlyMeta: boolean, output: (fill: SyncFiller) => void): boolean {
  const meta = metaOf(caller, ctx);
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
  return unlessFileFails(caller, () => output(fill)) !== null;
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
  return metaOf("gguf_get_meta_size", ctx).length;
}

export function gguf_get_meta_data(ctx: GgufContext, data: ArrayBufferView): void {
  const meta = metaOf("gguf_get_meta_data", ctx);
  bytesAt("gguf_get_meta_data", data, meta.length).set(meta);
}
