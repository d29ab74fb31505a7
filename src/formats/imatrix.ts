// Reads importance matrices as llama-imatrix writes them. For each weight, an entry holds the mean square of the
// activations that multiply each column. A stack of experts has one set of columns per expert.
import { checkOptions } from "../base/checks.js";
import { GgmlError, throwIfAborted } from "../base/errors.js";
import { dataViewOf } from "../dtypes/codec.js";
import { elementCount } from "../dtypes/layout.js";
import { MAGIC } from "./gguf/format.js";
import { type GgufFile, openGguf } from "./gguf/open.js";
import { isHubAddress, parseHubAddress } from "./hub/address.js";
import { type ByteSource, readPrefix, type TransferOptions } from "./io/byte-source.js";
import { drainIfPipe, type FileSource, locateFile } from "./locate.js";
import { damaged, type FileInfo, quote, SNIFF_BYTES, shapeText, truncated, wrongFormat } from "./messages.js";

export interface Imatrix {
  readonly label: string;
  /** By weight name. Every value is finite and non-negative. */
  readonly entries: ReadonlyMap<string, Float32Array>;
}

type ImatrixEntries = Map<string, Float32Array>;

const LIMITS = { entries: 2 ** 16, nameBytes: 1024, fileBytes: 2 ** 31 };
const [SUMS_SUFFIX, COUNTS_SUFFIX] = [".in_sum2", ".counts"];

/** Reads a whole importance matrix, in GGUF or in the older .dat format. */
export async function readImatrix(source: FileSource, options: TransferOptions = {}): Promise<Imatrix> {
  options = checkOptions(options, ["signal", "onProgress"]);
  // A bare repository resolves to its model, which would be downloaded only to be refused.
  if (typeof source === "string" && isHubAddress(source) && parseHubAddress(source).path === "") {
    throw new GgmlError("ARGUMENT", `${source} is a repository, not an importance matrix; add the file's name`);
  }
  const contents = await drainIfPipe(source, options.signal);
  const file = await locateFile(contents, options).open();
  let gguf: GgufFile | undefined;
  try {
    if (file.size > LIMITS.fileBytes) {
      const reason = `it has ${file.size} bytes, and the limit is ${LIMITS.fileBytes}`;
      throw new GgmlError("FORMAT", `${file.label} is too large for an importance matrix: ${reason}`);
    }
    const head = await readPrefix(file, SNIFF_BYTES);
    if (String.fromCharCode(...head.subarray(0, MAGIC.length)) === MAGIC) gguf = await openGguf(contents, options);
    const entries = await (gguf ? readGgufEntries(gguf, file, options) : readDatEntries(file, head, options));
    for (const [name, values] of entries) {
      const bad = values.find((value) => !(value >= 0 && value < Infinity));
      if (bad !== undefined) throw damaged(file, `the entry ${quote(name)} holds ${bad}, which is no mean of squares`);
    }
    return { label: file.label, entries };
  } finally {
    await Promise.all([file.close(), gguf?.close()]);
  }
}

/** Each entry is two tensors: the sums of squares, [matrices, columns], and each matrix's token count. */
async function readGgufEntries(gguf: GgufFile, file: FileInfo, { signal }: TransferOptions): Promise<ImatrixEntries> {
  const byName = new Map(gguf.tensors.map((tensor) => [tensor.name, tensor]));
  const entries: ImatrixEntries = new Map();
  for (const sums of gguf.tensors.filter(({ name }) => name.endsWith(SUMS_SUFFIX))) {
    throwIfAborted(signal);
    const name = sums.name.slice(0, -SUMS_SUFFIX.length);
    const counts = byName.get(name + COUNTS_SUFFIX);
    if (!counts) throw damaged(file, `it has ${quote(sums.name)} but no ${quote(name + COUNTS_SUFFIX)}`);
    const columns = sums.shape.at(-1) ?? 0;
    const matrices = elementCount(counts.shape);
    const shapesAgree = columns * matrices > 0 && columns * matrices === elementCount(sums.shape);
    if (!shapesAgree || sums.dtype !== "f32" || counts.dtype !== "f32") {
      const [first, second] = [sums, counts].map(({ dtype, shape }) => `${dtype} ${shapeText(shape)}`);
      throw damaged(file, `${quote(name)} needs an f32 count for each row of f32 sums, but has ${second} for ${first}`);
    }
    const values = (await gguf.read(sums.name)).data as Float32Array;
    const tokens = (await gguf.read(counts.name)).data as Float32Array;
    for (let i = 0; i < values.length; i++) {
      const count = tokens[Math.floor(i / columns)];
      // An expert that no token was routed to gets uniform importance.
      values[i] = count === 0 ? 1 : values[i] / count;
    }
    entries.set(name, values);
  }
  if (entries.size > 0) return entries;
  const reason = `no tensor's name ends in ${SUMS_SUFFIX}; make one with llama-imatrix`;
  throw new GgmlError("FORMAT", `${file.label} is a GGUF file but not an importance matrix: ${reason}`);
}

/**
 * The legacy format: an entry count, then each entry's name, call count and sums. The trailer only describes the
 * calibration text, and is ignored.
 */
async function readDatEntries(
  file: ByteSource,
  head: Uint8Array,
  { signal }: TransferOptions,
): Promise<ImatrixEntries> {
  let position = 0;
  async function take(length: number, what: string): Promise<Uint8Array> {
    if (position + length > file.size) throw truncated(file, what, position + length);
    const bytes = new Uint8Array(length);
    await file.read(bytes, position);
    position += length;
    return bytes;
  }
  const readU32 = async (what: string): Promise<number> => dataViewOf(await take(4, what)).getUint32(0, true);

  const count = file.size < 4 ? 0 : await readU32("the count of entries");
  // The format has no magic number, so an absurd count is the only sign of another kind of file.
  if (count === 0 || count > LIMITS.entries) throw wrongFormat(file.label, "an importance matrix", head);
  const entries: ImatrixEntries = new Map();
  while (entries.size < count) {
    throwIfAborted(signal);
    const entry = `entry ${entries.size + 1} of ${count}`;
    const nameBytes = await readU32(entry);
    if (nameBytes === 0 || nameBytes > LIMITS.nameBytes) {
      throw damaged(file, `the name of ${entry} has ${nameBytes} bytes, and not 1 to ${LIMITS.nameBytes}`);
    }
    const name = new TextDecoder().decode(await take(nameBytes, entry));
    if (entries.has(name)) throw damaged(file, `it has a duplicate entry, ${quote(name)}`);
    const calls = Math.max(1, await readU32(entry));
    const sums = new Float32Array((await take(4 * (await readU32(entry)), `the entry ${quote(name)}`)).buffer);
    for (let i = 0; i < sums.length; i++) sums[i] /= calls;
    entries.set(name, sums);
  }
  return entries;
}
