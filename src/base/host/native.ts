import { createRequire } from "node:module";
import { getSystemErrorName } from "node:util";
import { GgmlError, messageOf } from "../errors.js";

/** A System V function of three pointers that returns a 32-bit integer. */
export type NativeFunction = (first: number, second: number, third: number) => number;

/** What native code needs of the operating system. Addresses are plain numbers: user space has 47 bits. */
export interface NativeHost {
  addressOf(buffer: ArrayBufferLike): number;
  /** Gives whole pages back, after which they read as zeros. The system may refuse, as for locked memory. */
  discard(address: number, byteLength: number): boolean;
  preferHugePages(address: number, byteLength: number): void;
  /** Copies code to fresh pages, which are never writable and executable at once. */
  mapCode(code: Uint8Array): number;
  unmapCode(address: number, byteLength: number): void;
  functionAt(address: number): NativeFunction;
}

export interface Unavailable {
  readonly unavailable: string;
}

/** The part of koffi that is used. It is optional, so its own types may be absent. */
interface Koffi {
  load(path: null): { func(declaration: string): (...args: (number | Uint8Array)[]) => number };
  address(view: Uint8Array): bigint;
  proto(result: string, parameters: string[]): object;
  decode(address: bigint, type: object): NativeFunction;
  errno(): number;
}

const PROT_READ_WRITE = 3;
const PROT_READ_EXECUTE = 5;
const MAP_PRIVATE_ANONYMOUS = 0x22;
const MAP_FAILED = -1;
const MADV_DONTNEED = 4;
const MADV_HUGEPAGE = 14;

function linuxHost(koffi: Koffi): NativeHost {
  const libc = koffi.load(null);
  const mmap = libc.func("intptr_t mmap(intptr_t, size_t, int, int, int, long)");
  const munmap = libc.func("int munmap(intptr_t, size_t)");
  const mprotect = libc.func("int mprotect(intptr_t, size_t, int)");
  const madvise = libc.func("int madvise(intptr_t, size_t, int)");
  const memcpy = libc.func("void memcpy(intptr_t, const void *, size_t)");
  // koffi converts a number to intptr_t twice as fast as to a pointer type.
  const signature = koffi.proto("int", ["intptr_t", "intptr_t", "intptr_t"]);
  const lastError = (): string => getSystemErrorName(-koffi.errno());

  return {
    addressOf: (buffer: ArrayBufferLike): number => Number(koffi.address(new Uint8Array(buffer, 0, 1))),
    discard: (address: number, byteLength: number): boolean => madvise(address, byteLength, MADV_DONTNEED) === 0,
    preferHugePages: (address: number, byteLength: number): void => void madvise(address, byteLength, MADV_HUGEPAGE),
    mapCode(code: Uint8Array): number {
      const address = mmap(0, code.length, PROT_READ_WRITE, MAP_PRIVATE_ANONYMOUS, -1, 0);
      if (address === MAP_FAILED) {
        throw new GgmlError("OUT_OF_MEMORY", `cannot map ${code.length} bytes for code (mmap: ${lastError()})`);
      }
      memcpy(address, code, code.length);
      if (mprotect(address, code.length, PROT_READ_EXECUTE) === 0) return address;
      const reason = lastError();
      munmap(address, code.length);
      throw new GgmlError("BACKEND", `the system refuses to make generated code executable (mprotect: ${reason})`);
    },
    unmapCode: (address: number, byteLength: number): void => void munmap(address, byteLength),
    functionAt: (address: number): NativeFunction => koffi.decode(BigInt(address), signature),
  };
}

function connect(): NativeHost | Unavailable {
  if (process.platform !== "linux" || process.arch !== "x64") {
    return { unavailable: `native code needs Linux on x64, and this is ${process.platform} on ${process.arch}` };
  }
  try {
    return linuxHost(createRequire(import.meta.url)("koffi"));
  } catch (error) {
    const [reason] = messageOf(error).split("\n");
    return reason === "Cannot find module 'koffi'"
      ? { unavailable: "the optional dependency koffi is not installed (npm install koffi)" }
      : { unavailable: `the optional dependency koffi failed to load: ${reason}` };
  }
}

let host: NativeHost | Unavailable | undefined;

export function loadNativeHost(): NativeHost | Unavailable {
  host ??= connect();
  return host;
}

/** For those who can use the host, but have no reason to load it. */
export function nativeHostIfLoaded(): NativeHost | undefined {
  return host === undefined || "unavailable" in host ? undefined : host;
}
