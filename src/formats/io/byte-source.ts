// Random access to a file's bytes, whether they are on disk, in memory or in a Blob. url-source.ts adds HTTP.
import { GgmlError, messageOf } from "../../base/errors.js";
import { FileReader } from "../../base/host/file-reader.js";

/** The progress of one file's download or write, in bytes. */
export interface Progress {
  readonly file: string;
  readonly loaded: number;
  readonly total: number;
}

export interface TransferOptions {
  /** Aborting rejects the call with the code `ABORTED`. */
  readonly signal?: AbortSignal;
  readonly onProgress?: (progress: Progress) => void;
}

export interface ByteSource {
  /** The file's name in error messages. */
  readonly label: string;
  readonly size: number;
  readonly isOnDisk?: boolean;
  /** Fills `target`. The range must lie within the file. */
  read(target: Uint8Array, position: number): Promise<void>;
  close(): Promise<void>;
}

/** Large transfers are cut into chunks of this size, to bound their memory. */
export const CHUNK_BYTES = 2 ** 22;

export async function openLocalFile(path: string, label = path): Promise<ByteSource> {
  const reader = await FileReader.open(path);
  return { label, size: reader.size, isOnDisk: true, read: reader.read.bind(reader), close: reader.close.bind(reader) };
}

export function sourceOfBytes(bytes: Uint8Array): ByteSource {
  const label = "the given buffer";
  const size = bytes.length;
  return {
    label,
    size,
    async read(target: Uint8Array, position: number): Promise<void> {
      if (bytes.length < size) throw new GgmlError("IO", `cannot read ${label}: it has been transferred or resized`);
      target.set(bytes.subarray(position, position + target.length));
    },
    async close(): Promise<void> {},
  };
}

export function sourceOfBlob(blob: Blob, label: string): ByteSource {
  return {
    label,
    size: blob.size,
    async read(target: Uint8Array, position: number): Promise<void> {
      try {
        for (let done = 0; done < target.length; done += CHUNK_BYTES) {
          const part = blob.slice(position + done, position + Math.min(done + CHUNK_BYTES, target.length));
          target.set(new Uint8Array(await part.arrayBuffer()), done);
        }
      } catch (cause) {
        throw new GgmlError("IO", `cannot read ${label}: ${messageOf(cause)}`, { cause });
      }
    },
    async close(): Promise<void> {},
  };
}

/** Reads the first `length` bytes, or the whole of a shorter file. `known` is a prefix that was read earlier. */
export async function readPrefix(
  source: ByteSource,
  length: number,
  known: Uint8Array = new Uint8Array(),
): Promise<Uint8Array> {
  const prefix = new Uint8Array(Math.min(length, source.size));
  prefix.set(known);
  await source.read(prefix.subarray(known.length), known.length);
  return prefix;
}

export async function closeAll(sources: readonly ByteSource[]): Promise<void> {
  await Promise.all(sources.map((source) => source.close()));
}

/** Runs `open`, which registers each source with `keep`. If it throws, all registered sources are closed. */
export async function closingOnFailure<T>(
  open: (keep: (source: ByteSource) => ByteSource, kept: readonly ByteSource[]) => Promise<T>,
): Promise<T> {
  const kept: ByteSource[] = [];
  const keep = (source: ByteSource): ByteSource => {
    kept.push(source);
    return source;
  };
  try {
    return await open(keep, kept);
  } catch (error) {
    await closeAll(kept);
    throw error;
  }
}
