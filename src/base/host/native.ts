// The native host: maps generated machine code into executable pages and calls it, through the optional FFI package
// koffi. Pages follow W^X: they are written first, and only then made executable. The first half of the file is
// portable, and the second binds the calls of Linux, macOS and Windows.
import { getSystemErrorName } from "node:util";
import { isMainThread } from "node:worker_threads";
import { GgmlError, messageOf } from "../errors.js";
import { requireIfInstalled } from "./packages.js";

/** A C function of three pointers that returns a 32-bit integer. */
type NativeFunction = (first: number, second: number, third: number) => number;

/** What native code needs of the host. Addresses are plain numbers: user space has at most 48 bits. */
export interface NativeHost extends System {
  addressOf(buffer: ArrayBufferLike): number;
  functionAt(address: number): NativeFunction;
}

export interface Unavailable {
  readonly unavailable: string;
}

function hostOf(koffi: Koffi, system: System): NativeHost {
  // koffi converts a number to intptr_t twice as fast as to a pointer type.
  const signature = koffi.proto("int", ["intptr_t", "intptr_t", "intptr_t"]);
  // koffi aborts if its thread is terminated while it binds a function, so each is bound once, while opening.
  const functions = new Map<number, NativeFunction>();
  return {
    ...system,
    addressOf: (buffer: ArrayBufferLike): number => Number(koffi.address(new Uint8Array(buffer, 0, 1))),
    functionAt(address: number): NativeFunction {
      const bound = functions.get(address) ?? koffi.decode(BigInt(address), signature);
      functions.set(address, bound);
      return bound;
    },
  };
}

function connect(): NativeHost | Unavailable {
  const { platform, arch } = process;
  const open = SYSTEMS[platform];
  if (!open || (arch !== "x64" && arch !== "arm64")) {
    const supported = "Linux, macOS or Windows on x64 or arm64";
    return { unavailable: `native code needs ${supported}, and this is ${platform} on ${arch}` };
  }
  try {
    const koffi = requireIfInstalled<Koffi>("koffi");
    if (!koffi) return { unavailable: "the optional dependency koffi is not installed (npm install koffi)" };
    return hostOf(koffi, open(koffi, arch));
  } catch (error) {
    const [reason] = messageOf(error).split("\n");
    return { unavailable: `the optional dependency koffi failed to load: ${reason}` };
  }
}

/** Why the native backend must be asked for by name on this system, if it must. */
export function needsOptIn(): Unavailable | undefined {
  const { platform } = process;
  if (platform === "linux" || !SYSTEMS[platform]) return undefined;
  const name = platform === "darwin" ? "macOS" : "Windows";
  return { unavailable: `native code is untested on ${name}, so it runs only if you ask for the backend "native"` };
}

let host: NativeHost | Unavailable | undefined;

export function loadNativeHost(): NativeHost | Unavailable {
  host ??= connect();
  return host;
}

/** For optional uses, such as madvise, that do not justify loading koffi. */
export function nativeHostIfLoaded(): NativeHost | undefined {
  return host === undefined || "unavailable" in host ? undefined : host;
}

export interface System {
  readonly architecture: "x64" | "arm64";
  /** Whether C functions on x86-64 follow Microsoft's calling convention, rather than System V's. */
  readonly isWindows: boolean;
  /** Copies code to fresh executable pages, which any thread may run, and returns their address. */
  mapCode(code: Uint8Array): number;
  unmapCode(address: number, byteLength: number): void;
  /** Returns whole pages to the OS, after which they read as zeros. False if it refuses, as for locked memory. */
  discard(address: number, byteLength: number): boolean;
  preferHugePages(address: number, byteLength: number): void;
  /** On AArch64, only the OS can read the feature registers. */
  armFeatures(): ArmFeatures;
}

export interface ArmFeatures {
  /** FEAT_DotProd: `sdot`. */
  readonly dotprod: boolean;
  /** FEAT_I8MM: `smmla`. */
  readonly i8mm: boolean;
}

type CFunction = (...args: (number | string | ArrayBufferView)[]) => number;

interface Library {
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

type Architecture = System["architecture"];
type CodeLoader = Pick<System, "mapCode" | "unmapCode">;

/** A system's page operations. On failure, `map` and `makeExecutable` return the failed call and its error. */
interface PageOps {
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

function codeLoader(pages: PageOps): CodeLoader {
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

const PROT_READ_WRITE = 3;
const PROT_READ_EXECUTE = 5;
const MAP_PRIVATE_ANONYMOUS = { linux: 0x22, macOs: 0x1002 };
const MAP_FAILED = -1;

function posixPages(koffi: Koffi, libc: Library, flags: number, flush: PageOps["flush"]): PageOps {
  const mmap = libc.func("intptr_t mmap(intptr_t, size_t, int, int, int, long)");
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

const MADV_DONTNEED = 4;
const MADV_HUGEPAGE = 14;
const AT_HWCAP = 16;
const AT_HWCAP2 = 26;
const HWCAP_ASIMDDP = 1 << 20;
const HWCAP2_I8MM = 1 << 13;

function linux(koffi: Koffi, architecture: Architecture): System {
  const libc = koffi.load(null);
  const madvise = libc.func("int madvise(intptr_t, size_t, int)");
  const clearCache =
    architecture === "arm64" ? koffi.load("libgcc_s.so.1").func("void __clear_cache(intptr_t, intptr_t)") : undefined;
  const discard: System["discard"] = (address, byteLength) => madvise(address, byteLength, MADV_DONTNEED) === 0;
  const pages = posixPages(koffi, libc, MAP_PRIVATE_ANONYMOUS.linux, (start, size) =>
    clearCache?.(start, start + size),
  );
  return {
    architecture,
    isWindows: false,
    ...codeLoader(isWorkerOfNode() ? { ...pages, ...collectedPages(koffi, discard) } : pages),
    discard,
    preferHugePages: (address, byteLength) => void madvise(address, byteLength, MADV_HUGEPAGE),
    armFeatures() {
      const getauxval = libc.func("uint32_t getauxval(unsigned long)");
      return { dotprod: (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) !== 0, i8mm: (getauxval(AT_HWCAP2) & HWCAP2_I8MM) !== 0 };
    },
  };
}

/** Only Linux's madvise guarantees that discarded pages read as zeros. */
const NO_MADVISE: Pick<System, "discard" | "preferHugePages"> = { discard: () => false, preferHugePages: () => {} };

/**
 * These pages are not MAP_JIT. Writing to MAP_JIT pages needs `pthread_jit_write_protect_np`, which stops the thread
 * from executing any of them, and so from returning to its JavaScript caller. Ordinary pages work if the program does
 * not use the hardened runtime, or is entitled to unsigned executable memory, as Node is. Otherwise `mprotect` fails.
 */
function macOs(koffi: Koffi, architecture: Architecture): System {
  const libc = koffi.load("/usr/lib/libSystem.B.dylib");
  const flush = libc.func("void sys_icache_invalidate(intptr_t, size_t)");
  return {
    architecture,
    isWindows: false,
    ...codeLoader(posixPages(koffi, libc, MAP_PRIVATE_ANONYMOUS.macOs, flush)),
    ...NO_MADVISE,
    armFeatures() {
      const sysctl = libc.func("int sysctlbyname(const char *, void *, void *, intptr_t, size_t)");
      const has = (name: string): boolean => {
        const value = new Int32Array(1);
        return sysctl(name, value, BigUint64Array.of(BigInt(value.byteLength)), 0, 0) === 0 && value[0] !== 0;
      };
      return { dotprod: has("hw.optional.arm.FEAT_DotProd"), i8mm: has("hw.optional.arm.FEAT_I8MM") };
    },
  };
}

const MEM_COMMIT_RESERVE = 0x3000;
const MEM_RELEASE = 0x8000;
const PAGE_READWRITE = 0x04;
const PAGE_EXECUTE_READ = 0x20;
const CURRENT_PROCESS = -1;
const PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE = 43;
const PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE = 66;

function windows(koffi: Koffi, architecture: Architecture): System {
  const kernel = koffi.load("kernel32.dll");
  const allocate = kernel.func("intptr_t VirtualAlloc(intptr_t, size_t, uint32_t, uint32_t)");
  const protect = kernel.func("int VirtualProtect(intptr_t, size_t, uint32_t, void *)");
  const flush = kernel.func("int FlushInstructionCache(intptr_t, intptr_t, size_t)");
  const free = kernel.func("int VirtualFree(intptr_t, size_t, uint32_t)");
  const lastError = kernel.func("uint32_t GetLastError()");
  return {
    architecture,
    isWindows: true,
    ...codeLoader({
      map: (byteLength) =>
        allocate(0, byteLength, MEM_COMMIT_RESERVE, PAGE_READWRITE) || `VirtualAlloc: error ${lastError()}`,
      copy: koffi.load("ntdll.dll").func("void RtlMoveMemory(intptr_t, const void *, size_t)"),
      makeExecutable: (address, byteLength) =>
        protect(address, byteLength, PAGE_EXECUTE_READ, new Uint32Array(1))
          ? undefined
          : `VirtualProtect: error ${lastError()}`,
      flush: (address, byteLength) => flush(CURRENT_PROCESS, address, byteLength),
      unmap: (address) => free(address, 0, MEM_RELEASE),
    }),
    ...NO_MADVISE,
    armFeatures() {
      const isPresent = kernel.func("int IsProcessorFeaturePresent(uint32_t)");
      return {
        dotprod: isPresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE) !== 0,
        i8mm: isPresent(PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE) !== 0,
      };
    },
  };
}

/** Keyed by `process.platform`. */
export const SYSTEMS: Readonly<Partial<Record<string, (koffi: Koffi, architecture: Architecture) => System>>> = {
  linux,
  darwin: macOs,
  win32: windows,
};
