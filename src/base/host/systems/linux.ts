// Linux's calls for native code.
import { type Architecture, codeLoader, type Koffi, posixPages, type System } from "./common.js";

const MAP_PRIVATE_ANONYMOUS = 0x22;
const MADV_DONTNEED = 4;
const MADV_HUGEPAGE = 14;
const AT_HWCAP = 16;
const AT_HWCAP2 = 26;
const HWCAP_ASIMDDP = 1 << 20;
const HWCAP2_I8MM = 1 << 13;

export function linux(koffi: Koffi, architecture: Architecture): System {
  const libc = koffi.load(null);
  const madvise = libc.func("int madvise(intptr_t, size_t, int)");
  const clearCache =
    architecture === "arm64" ? koffi.load("libgcc_s.so.1").func("void __clear_cache(intptr_t, intptr_t)") : undefined;
  const discard: System["discard"] = (address, byteLength) => madvise(address, byteLength, MADV_DONTNEED) === 0;
  const pages = posixPages(koffi, libc, MAP_PRIVATE_ANONYMOUS, (start, size) => clearCache?.(start, start + size));
  return {
    architecture,
    isWindows: false,
    ...codeLoader(koffi, pages, discard),
    discard,
    discardLeavesZeros: true,
    preferHugePages: (address, byteLength) => void madvise(address, byteLength, MADV_HUGEPAGE),
    armFeatures() {
      const getauxval = libc.func("uint32_t getauxval(unsigned long)");
      return { dotprod: (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) !== 0, i8mm: (getauxval(AT_HWCAP2) & HWCAP2_I8MM) !== 0 };
    },
  };
}
