// Reads IDX, the format of MNIST, raw or gzipped. A file is two zero bytes, a type code, a rank, a u32 size for each
// axis, and then the values, all big-endian.
import { GgmlError, messageOf } from "../base/errors.js";
import { elementCount } from "../dtypes/layout.js";
import { type ByteSource, CHUNK_BYTES, readPrefix } from "./io/byte-source.js";
import { drainIfPipe, type FileSource, locateFile } from "./locate.js";
import { damaged, type FileInfo, SNIFF_BYTES, shapeText, truncated, wrongFormat } from "./messages.js";

export interface IdxArray {
  /** Outermost first, such as `[60000, 28, 28]`. */
  readonly shape: readonly number[];
  /** The array's type is the file's element type. */
  readonly data: Uint8Array | Int8Array | Int16Array | Int32Array | Float32Array | Float64Array;
}

interface ArrayType {
  readonly BYTES_PER_ELEMENT: number;
  new (buffer: ArrayBuffer): IdxArray["data"];
}

interface IdxHeader {
  readonly type: ArrayType;
  readonly shape: number[];
  readonly dataStart: number;
  readonly end: number;
}

const ARRAY_TYPES: Readonly<Record<number, ArrayType | undefined>> = {
  8: Uint8Array,
  9: Int8Array,
  11: Int16Array,
  12: Int32Array,
  13: Float32Array,
  14: Float64Array,
};

const MAX_HEADER_BYTES = 4 + 4 * 255;
/** Deflate cannot shrink data by more than this factor. */
const MAX_DEFLATE_RATIO = 1032;

/** Reads a whole IDX file, such as one of MNIST's. Gzip compression is detected from the contents. */
export async function readIdx(file: FileSource): Promise<IdxArray> {
  const source = await locateFile(await drainIfPipe(file, undefined), {}).open();
  try {
    const head = await readPrefix(source, MAX_HEADER_BYTES);
    return await (head[0] === 0x1f && head[1] === 0x8b ? readGzipped(source) : readRaw(source, head));
  } finally {
    await source.close();
  }
}

async function readRaw(source: ByteSource, head: Uint8Array): Promise<IdxArray> {
  const header = parseHeader(source.label, head);
  checkSize(source, header);
  const bytes = allocate(source.label, header);
  await source.read(bytes, header.dataStart);
  return toArray(header, bytes);
}

/** Guards against gzip bombs: inflates no more than the header declares, and only if the file could hold that much. */
async function readGzipped(source: ByteSource): Promise<IdxArray> {
  const label = `${source.label}, once unpacked,`;
  const chunks = gunzip(source);
  try {
    let head = new Uint8Array();
    while (head.length < MAX_HEADER_BYTES) {
      const { done, value } = await chunks.next();
      if (done) break;
      head = Uint8Array.from([...head, ...value]);
    }
    const header = parseHeader(label, head);
    const { shape, dataStart, end } = header;
    if (end > source.size * MAX_DEFLATE_RATIO) {
      throw truncated(source, `its shape, ${shapeText(shape)},`, Math.ceil(end / MAX_DEFLATE_RATIO));
    }
    const bytes = allocate(source.label, header);
    let size = dataStart;
    const append = (chunk: Uint8Array): void => {
      if (size + chunk.length > end) checkSize({ label, size: size + chunk.length }, header);
      bytes.set(chunk, size - dataStart);
      size += chunk.length;
    };
    append(head.subarray(dataStart));
    for await (const chunk of chunks) append(chunk);
    checkSize({ label, size }, header);
    return toArray(header, bytes);
  } finally {
    await chunks.return(undefined);
  }
}

async function* gunzip(source: ByteSource): AsyncGenerator<Uint8Array> {
  let position = 0;
  const compressed = new ReadableStream({
    async pull(controller): Promise<void> {
      const chunk = new Uint8Array(Math.min(CHUNK_BYTES, source.size - position));
      await source.read(chunk, position);
      position += chunk.length;
      controller.enqueue(chunk);
      if (position === source.size) controller.close();
    },
  });
  try {
    yield* compressed.pipeThrough(new DecompressionStream("gzip"));
  } catch (cause) {
    if (cause instanceof GgmlError) throw cause;
    const reason = `its gzip data cannot be unpacked (${messageOf((cause as Error).cause ?? cause)})`;
    throw new GgmlError("FORMAT", `${source.label} is truncated or damaged: ${reason}; download or copy it again`, {
      cause,
    });
  }
}

/** `head` is the first `MAX_HEADER_BYTES` of the uncompressed file, or all of a shorter one. */
function parseHeader(label: string, head: Uint8Array): IdxHeader {
  const type = head[0] === 0 && head[1] === 0 ? ARRAY_TYPES[head[2]] : undefined;
  if (type === undefined) throw wrongFormat(label, "an IDX file", head.subarray(0, SNIFF_BYTES));
  const rank = head[3] ?? 0;
  const dataStart = 4 + 4 * rank;
  if (head.length < dataStart) throw truncated({ label, size: head.length }, "its header", dataStart);
  const view = new DataView(head.buffer, head.byteOffset);
  const shape = Array.from({ length: rank }, (_, axis) => view.getUint32(4 + 4 * axis));
  const count = shape.includes(0) ? 0 : elementCount(shape);
  return { type, shape, dataStart, end: dataStart + count * type.BYTES_PER_ELEMENT };
}

function checkSize(file: FileInfo, { shape, end }: IdxHeader): void {
  const what = `its shape, ${shapeText(shape)},`;
  if (file.size < end) throw truncated(file, what, end);
  if (file.size > end) throw damaged(file, `it goes on past the ${end} bytes that ${what} needs`);
}

function allocate(label: string, { shape, dataStart, end }: IdxHeader): Uint8Array<ArrayBuffer> {
  try {
    return new Uint8Array(end - dataStart);
  } catch (cause) {
    const need = `shape ${shapeText(shape)} needs ${end - dataStart} bytes`;
    throw new GgmlError("OUT_OF_MEMORY", `cannot read ${label}: ${need}, which cannot be allocated`, { cause });
  }
}

function toArray({ type, shape }: IdxHeader, bytes: Uint8Array<ArrayBuffer>): IdxArray {
  const width = type.BYTES_PER_ELEMENT;
  for (let at = 0; width > 1 && at < bytes.length; at += width) bytes.subarray(at, at + width).reverse();
  return { shape, data: new type(bytes.buffer) };
}
