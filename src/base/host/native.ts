// The native host: maps generated machine code into executable pages and calls it, through the optional FFI package
// koffi. The calls of each operating system are bound in `systems/`.
import { messageOf } from "../errors.js";
import { requireIfInstalled } from "./packages.js";
import type { Koffi, OpenSystem, System, Unavailable } from "./systems/common.js";
import { linux } from "./systems/linux.js";
import { macOs } from "./systems/macos.js";
import { windows } from "./systems/windows.js";

export type { Unavailable };

/** Keyed by `process.platform`. */
export const SYSTEMS: Readonly<Partial<Record<string, OpenSystem>>> = { linux, darwin: macOs, win32: windows };

/** A C function of three pointers that returns a 32-bit integer. */
type NativeFunction = (first: number, second: number, third: number) => number;

/** What native code needs of the host. Addresses are plain numbers: user space has at most 48 bits. */
export interface NativeHost extends System {
  addressOf(buffer: ArrayBufferLike): number;
  functionAt(address: number): NativeFunction;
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
    const system = open(koffi, arch);
    return "unavailable" in system ? system : hostOf(koffi, system);
  } catch (error) {
    const [reason] = messageOf(error).split("\n");
    return { unavailable: `the optional dependency koffi failed to load: ${reason}` };
  }
}

/** Why the native backend must be asked for by name on this system, if it must. */
export function needsOptIn(): Unavailable | undefined {
  if (process.platform !== "win32" || process.arch !== "arm64") return undefined;
  return {
    unavailable: 'native code is untested on Windows on Arm, so it runs only if you ask for the backend "native"',
  };
}

let host: NativeHost | Unavailable | undefined;

export function loadNativeHost(): NativeHost | Unavailable {
  host ??= connect();
  return host;
}

/** For optional uses, such as returning memory, that do not justify loading koffi. */
export function nativeHostIfLoaded(): NativeHost | undefined {
  return host === undefined || "unavailable" in host ? undefined : host;
}
