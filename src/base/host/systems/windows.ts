// Windows' calls for native code. `VirtualProtect` makes new code a valid target for Control Flow Guard, and fails
// under Arbitrary Code Guard, so neither needs asking about.
import {
  type Architecture,
  type CFunction,
  codeLoader,
  type Koffi,
  type Library,
  type PageOps,
  type System,
  type Unavailable,
} from "./common.js";

const CURRENT_PROCESS = -1;
const CURRENT_THREAD = -2;
const PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE = 43;
const PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE = 66;

export function windows(koffi: Koffi, architecture: Architecture): System | Unavailable {
  const kernel = koffi.load("kernel32.dll");
  if (architecture === "x64" && isArmMachine(kernel)) {
    return { unavailable: "this is an x64 program that Windows emulates; install Node for Arm (arm64)" };
  }
  const { pages, discard } = virtualMemory(koffi, kernel);
  const isPresent = kernel.func("int IsProcessorFeaturePresent(uint32_t)");
  return {
    architecture,
    isWindows: true,
    ...codeLoader(koffi, pages, discard),
    discard,
    discardLeavesZeros: false,
    unthrottleThread: unthrottler(kernel),
    armFeatures: () => ({
      dotprod: isPresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE) !== 0,
      i8mm: isPresent(PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE) !== 0,
    }),
  };
}

/** For a function that older systems or Wine lack. There it returns FALSE, as on any failure. */
function bindIfPresent(library: Library, declaration: string): CFunction {
  try {
    return library.func(declaration);
  } catch {
    return () => 0;
  }
}

const IMAGE_FILE_MACHINE_ARM64 = 0xaa64;

function isArmMachine(kernel: Library): boolean {
  const query = bindIfPresent(kernel, "int IsWow64Process2(intptr_t, void *, void *)");
  const machine = new Uint16Array(1);
  return query(CURRENT_PROCESS, new Uint16Array(1), machine) !== 0 && machine[0] === IMAGE_FILE_MACHINE_ARM64;
}

const MEM_COMMIT_RESERVE = 0x3000;
const MEM_RELEASE = 0x8000;
const MEM_RESET = 0x80000;
const PAGE_READWRITE = 0x04;
const PAGE_EXECUTE_READ = 0x20;

function virtualMemory(koffi: Koffi, kernel: Library): { pages: PageOps; discard: System["discard"] } {
  const allocate = kernel.func("intptr_t VirtualAlloc(intptr_t, size_t, uint32_t, uint32_t)");
  const protect = kernel.func("int VirtualProtect(intptr_t, size_t, uint32_t, void *)");
  const flush = kernel.func("int FlushInstructionCache(intptr_t, intptr_t, size_t)");
  const free = kernel.func("int VirtualFree(intptr_t, size_t, uint32_t)");
  const unlock = kernel.func("int VirtualUnlock(intptr_t, size_t)");
  const lastError = kernel.func("uint32_t GetLastError()");
  return {
    pages: {
      map: (byteLength) =>
        allocate(0, byteLength, MEM_COMMIT_RESERVE, PAGE_READWRITE) || `VirtualAlloc: error ${lastError()}`,
      copy: koffi.load("ntdll.dll").func("void RtlMoveMemory(intptr_t, const void *, size_t)"),
      makeExecutable: (address, byteLength) =>
        protect(address, byteLength, PAGE_EXECUTE_READ, new Uint32Array(1))
          ? undefined
          : `VirtualProtect: error ${lastError()}`,
      flush: (address, byteLength) => flush(CURRENT_PROCESS, address, byteLength),
      unmap: (address) => free(address, 0, MEM_RELEASE),
    },
    // Decommitting would give zeros, but the pages fault until they are committed again, and that can fail.
    discard(address, byteLength) {
      if (!allocate(address, byteLength, MEM_RESET, PAGE_READWRITE)) return false;
      // Unlocking pages that are not locked takes them out of the working set, though it reports an error.
      unlock(address, byteLength);
      return true;
    },
  };
}

const THREAD_POWER_THROTTLING = 3;
const THROTTLING_VERSION = 1;
const EXECUTION_SPEED = 1;
/** IDLE_PRIORITY_CLASS and BELOW_NORMAL_PRIORITY_CLASS. */
const LOW_PRIORITY_CLASSES = [0x40, 0x4000];

/** THREAD_POWER_THROTTLING_STATE. What the control mask names is off, and the system manages the rest. */
function throttlingState(controlMask: number): Uint32Array {
  return Uint32Array.of(THROTTLING_VERSION, controlMask, 0);
}

/**
 * Windows lowers the clock of a program that is not in focus, and crowds its threads onto a few efficient cores. A
 * program that has asked to be in the background, by its priority or by a policy for the thread, is left there.
 */
function unthrottler(kernel: Library): System["unthrottleThread"] {
  const get = bindIfPresent(kernel, "int GetThreadInformation(intptr_t, int, void *, uint32_t)");
  const set = bindIfPresent(kernel, "int SetThreadInformation(intptr_t, int, void *, uint32_t)");
  const priorityClass = kernel.func("uint32_t GetPriorityClass(intptr_t)");
  const call = (action: CFunction, state: Uint32Array): boolean =>
    action(CURRENT_THREAD, THREAD_POWER_THROTTLING, state, state.byteLength) !== 0;
  return () => {
    const before = throttlingState(0);
    // Only Windows 11 22H2 and later can tell.
    const hasOwnPolicy = call(get, before) && before[1] !== 0;
    if (hasOwnPolicy || LOW_PRIORITY_CLASSES.includes(priorityClass(CURRENT_PROCESS))) return () => {};
    call(set, throttlingState(EXECUTION_SPEED));
    return () => void call(set, throttlingState(0));
  };
}
