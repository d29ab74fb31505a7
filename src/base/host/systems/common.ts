// What native code needs of an operating system, and the part of loading code that all systems share. Pages follow
// W^X: they are written first, and only then made executable.
import { getSystemErrorName } from "node:util";
import { isMainThread } from "node:worker_threads";
import { GgmlError, messageOf } from "../../errors.js";

export type Architecture = "x64" | "arm64";

export interface Unavailable {
  readonly unavailable: string;
}

/** Binds a system's calls, or says why generated code must not run in this process. */
export type OpenSystem = (koffi: Koffi, architecture: Architecture) => System | Unavailable;

export interface System {
  readonly architecture: Architecture;
  /** Whether C functions on x86-64 follow Microsoft's calling convention, rather than System V's. */
  readonly isWindows: boolean;
  /** Copies code to fresh executable pages, which any thread may run, and returns their address. */
  mapCode(code: Uint8Array): number;
  unmapCode(address: number, byteLength: number): void;
  /**
   * Returns whole pages to the OS. They stay accessible throughout, since a worker may still read a freed job table.
   * False if the OS refuses, as for locked memory.
   */
  discard(address: number, byteLength: number): boolean;
  /** Whether discarded pages read as zeros. Otherwise they are unspecified until written. */
  readonly discardLeavesZeros: boolean;
  preferHugePages?(address: number, byteLength: number): void;
  /** Exempts the calling thread from power throttling, and returns a function that undoes that. */
  unthrottleThread?(): () => void;
  /** On AArch64, only the OS can read the feature registers. */
  armFeatures(): ArmFeatures;
}

export interface ArmFeatures {
  /** FEAT_DotProd: `sdot`. */
  readonly dotprod: boolean;
  /** FEAT_I8MM: `smmla`. */
  readonly i8mm: boolean;
}

export type CFunction = (...args: (number | string | ArrayBufferView)[]) => number;

export interface Library {
  func(declaration: string): CFunction;
}

/** The part of koffi that is used. It is optional, so its own types may be absent. */
export interface Koffi {
  load(path: string | null): Library;
  address(view: Uint8Array): bigint;
  proto(result: string, parameters: string[]): object;
  decode(address: bigint, type: object): (...args: number[]) => number;
  errno(): number;
}

type CodeLoader = Pick<System, "mapCode" | "unmapCode">;

/** A system's page operations. On failure, `map` and `makeExecutable` return the failed call and its error. */
export interface PageOps {
  map(byteLength: number): number | string;
  copy: CFunction;
  makeExecutable(address: number, byteLength: number): string | undefined;
  /** Invalidates the instruction cache for the range, on every core. */
  flush?(address: number, byteLength: number): void;
  unmap(address: number, byteLength: number): void;
}

function outOfCodeMemory(byteLength: number, failure: string): GgmlError {
  return new GgmlError("OUT_OF_MEMORY", `cannot map ${byteLength} bytes for code (${failure})`);
}

export function codeLoader(koffi: Koffi, own: PageOps, discard: System["discard"]): CodeLoader {
  const pages = isWorkerOfNode() ? { ...own, ...collectedPages(koffi, discard) } : own;
  return {
    mapCode(code) {
      const address = pages.map(code.length);
      if (typeof address === "string") throw outOfCodeMemory(code.length, address);
      pages.copy(address, code, code.length);
      const failure = pages.makeExecutable(address, code.length);
      if (failure !== undefined) {
        pages.unmap(address, code.length);
        // This happens when the process has reached vm.max_map_count.
        if (failure.endsWith("ENOMEM")) throw outOfCodeMemory(code.length, failure);
        throw new GgmlError("BACKEND", `the system refuses to make generated code executable (${failure})`);
      }
      pages.flush?.(address, code.length);
      return address;
    },
    unmapCode: pages.unmap,
  };
}

const ResizableBuffer = ArrayBuffer as new (byteLength: number, options: { maxByteLength: number }) => ArrayBuffer;

/**
 * Pages that are freed with their thread, since a terminated worker cannot unmap its own. V8 maps each resizable buffer
 * on whole pages, and unmaps it when it is collected or its worker ends. Node has stopped that worker's own workers by
 * then, so none is still running the code.
 */
function collectedPages(koffi: Koffi, discard: System["discard"]): Pick<PageOps, "map" | "unmap"> {
  const buffers = new Map<number, ArrayBuffer>();
  return {
    map(byteLength) {
      try {
        const buffer = new ResizableBuffer(byteLength, { maxByteLength: byteLength });
        const address = Number(koffi.address(new Uint8Array(buffer)));
        buffers.set(address, buffer);
        return address;
      } catch (error) {
        return messageOf(error);
      }
    },
    unmap(address, byteLength) {
      // Garbage collection may be a long way off.
      discard(address, byteLength);
      buffers.delete(address);
    },
  };
}

/** Bun and Deno may keep their buffers, or end their workers, in other ways. */
function isWorkerOfNode(): boolean {
  return !isMainThread && !("bun" in process.versions || "deno" in process.versions);
}

export const PROT_READ_WRITE = 3;
const PROT_READ_EXECUTE = 5;
export const MMAP = "intptr_t mmap(intptr_t, size_t, int, int, int, long)";
const MAP_FAILED = -1;

/** `flags` is the system's MAP_PRIVATE | MAP_ANONYMOUS. */
export function posixPages(koffi: Koffi, libc: Library, flags: number, flush: PageOps["flush"]): PageOps {
  const mmap = libc.func(MMAP);
  const mprotect = libc.func("int mprotect(intptr_t, size_t, int)");
  const lastError = (): string => getSystemErrorName(-koffi.errno());
  return {
    map(byteLength) {
      const address = mmap(0, byteLength, PROT_READ_WRITE, flags, -1, 0);
      return address === MAP_FAILED ? `mmap: ${lastError()}` : address;
    },
    copy: libc.func("void memcpy(intptr_t, const void *, size_t)"),
    makeExecutable: (address, byteLength) =>
      mprotect(address, byteLength, PROT_READ_EXECUTE) === 0 ? undefined : `mprotect: ${lastError()}`,
    flush,
    unmap: libc.func("int munmap(intptr_t, size_t)"),
  };
}
