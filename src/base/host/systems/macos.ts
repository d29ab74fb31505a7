// macOS's calls for native code, and the check of whether this process may run any.
//
// The pages are not MAP_JIT. Writing to those needs `pthread_jit_write_protect_np`, which stops the thread from
// executing any of them, and so from returning to its JavaScript caller. Where code signing is enforced, `mprotect`
// makes ordinary pages executable without complaint, and the kernel kills the process at its first fetch from one.
import { Buffer } from "node:buffer";
import {
  type Architecture,
  type CFunction,
  codeLoader,
  type Koffi,
  MMAP,
  PROT_READ_WRITE,
  posixPages,
  type System,
  type Unavailable,
} from "./common.js";

const MAP_PRIVATE_ANONYMOUS = 0x1002;
const MAP_FIXED = 0x10;

export function macOs(koffi: Koffi, architecture: Architecture): System | Unavailable {
  const libc = koffi.load("/usr/lib/libSystem.B.dylib");
  const sysctl = libc.func("int sysctlbyname(const char *, void *, void *, intptr_t, size_t)");
  const isSet = (name: string): boolean => {
    const value = new Int32Array(1);
    return sysctl(name, value, BigUint64Array.of(BigInt(value.byteLength)), 0, 0) === 0 && value[0] !== 0;
  };
  if (isSet("sysctl.proc_translated")) {
    return { unavailable: "this is an x64 program that Rosetta translates; install Node for Arm (arm64)" };
  }
  const unavailable = whyCodeIsUnsafe(libc.func("int csops(int, unsigned int, void *, size_t)"));
  if (unavailable !== undefined) return { unavailable };

  const mmap = libc.func(MMAP);
  // MADV_DONTNEED frees nothing here, and MADV_FREE leaves the contents unspecified. MAP_FIXED swaps pages atomically.
  const discard: System["discard"] = (address, byteLength) =>
    mmap(address, byteLength, PROT_READ_WRITE, MAP_PRIVATE_ANONYMOUS | MAP_FIXED, -1, 0) === address;
  const flush = libc.func("void sys_icache_invalidate(intptr_t, size_t)");
  return {
    architecture,
    isWindows: false,
    ...codeLoader(koffi, posixPages(koffi, libc, MAP_PRIVATE_ANONYMOUS, flush), discard),
    discard,
    discardLeavesZeros: true,
    armFeatures: () => ({ dotprod: isSet("hw.optional.arm.FEAT_DotProd"), i8mm: isSet("hw.optional.arm.FEAT_I8MM") }),
  };
}

const THIS_PROCESS = 0;
const CS_OPS_STATUS = 0;
const CS_ENFORCEMENT = 0x1000;
const CS_RUNTIME = 0x10000;

/** Either lets a program with the hardened runtime execute ordinary pages. `allow-jit` covers only MAP_JIT. */
const ENTITLEMENTS = [
  "com.apple.security.cs.allow-unsigned-executable-memory",
  "com.apple.security.cs.disable-executable-page-protection",
];

/**
 * The kernel's fault handler goes by CS_ENFORCEMENT. The policy that sets it is closed source, so a hardened program
 * must also show the entitlement that Apple documents. CS_KILL is harmless alone: it applies once a page is refused.
 */
function whyCodeIsUnsafe(csops: CFunction): string | undefined {
  const status = new Uint32Array(1);
  if (csops(THIS_PROCESS, CS_OPS_STATUS, status, status.byteLength) !== 0) {
    return "macOS does not say whether this program may run generated code (csops failed)";
  }
  if (status[0] & CS_RUNTIME && !isEntitled(csops)) {
    return `this program has macOS's hardened runtime, so native code needs the entitlement ${ENTITLEMENTS[0]}`;
  }
  return status[0] & CS_ENFORCEMENT ? "macOS lets this program run only signed code" : undefined;
}

const CS_OPS_ENTITLEMENTS_BLOB = 7;
const CS_OPS_DER_ENTITLEMENTS_BLOB = 16;
const CSMAGIC_EMBEDDED_ENTITLEMENTS = 0xfade7171;
const CSMAGIC_EMBEDDED_DER_ENTITLEMENTS = 0xfade7172;
const DER_UTF8_STRING = "\x0c";
const DER_TRUE = "\x01\x01\xff";

/** A signature has its entitlements in DER, which newer systems go by, or as an XML property list, or both. */
function isEntitled(csops: CFunction): boolean {
  const der = readBlob(csops, CS_OPS_DER_ENTITLEMENTS_BLOB, CSMAGIC_EMBEDDED_DER_ENTITLEMENTS);
  if (der !== undefined) {
    return ENTITLEMENTS.some((key) => der.includes(DER_UTF8_STRING + String.fromCharCode(key.length) + key + DER_TRUE));
  }
  const xml = readBlob(csops, CS_OPS_ENTITLEMENTS_BLOB, CSMAGIC_EMBEDDED_ENTITLEMENTS) ?? "";
  const compact = xml.replace(/<!--.*?-->|\s/gs, "");
  return ENTITLEMENTS.some((key) => compact.includes(`<key>${key}</key><true/>`));
}

/** A big-endian magic number, and a length that includes this header. */
const BLOB_HEADER_BYTES = 8;
const MAX_BLOB_BYTES = 2 ** 16;

/** A blob's contents, one character to a byte. Where there is none, `csops` may fail or leave the buffer zero. */
function readBlob(csops: CFunction, operation: number, magic: number): string | undefined {
  const blob = Buffer.alloc(MAX_BLOB_BYTES);
  if (csops(THIS_PROCESS, operation, blob, blob.length) !== 0 || blob.readUInt32BE(0) !== magic) return undefined;
  return blob.toString("latin1", BLOB_HEADER_BYTES, blob.readUInt32BE(4));
}
