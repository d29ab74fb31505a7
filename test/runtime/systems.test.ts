// What can be checked of macOS and Windows on Linux: the calls that we make of them, and Microsoft's convention.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { afterEach, describe, expect, test, vi } from "vitest";
import { selectBackend } from "../../src/backends/select.js";
import { loadNativeHost, type NativeHost, SYSTEMS } from "../../src/base/host/native.js";
import type { Architecture, Koffi, System } from "../../src/base/host/systems/common.js";
import { at } from "../../src/kernels/language/emitter.js";
import { stackProbeOffsets } from "../../src/kernels/targets/native.js";
import { Assembler, memory, R64, rbx, rcx, rdi, rdx, rsi, rsp, XMM } from "../../src/kernels/targets/x64/assembler.js";
import { avx2 } from "../../src/kernels/targets/x64/avx2.js";
import { windowsTrampoline } from "../../src/kernels/targets/x64/stubs.js";
import { engines } from "../support/kernels.js";
import { needsHardware } from "../support/skips.js";

/** The mocks bind a function of libc, and the caller below follows System V. */
const hasNative = engines.length > 1 && process.platform !== "win32";
const ADDRESS = 2 ** 40;
const CODE = new Uint8Array(12);

/** A function that is null is absent from its library. */
type Functions = Record<string, ((...args: never[]) => unknown) | null>;

/** A system whose C functions are these, or else give 0, with the calls that it has made since it opened. */
function mocked(
  platform: string,
  functions: Functions,
  architecture: Architecture = "arm64",
): { system: System; calls: unknown[][] } {
  const calls: unknown[][] = [];
  const func = (declaration: string) => {
    const [, name, parameters] = declaration.match(/(\w+)\((.*)\)/) as string[];
    if (functions[name] === null) throw new Error(`Cannot find function '${name}' in shared library`);
    // koffi must be able to read the declaration, for which any symbol will do.
    createRequire(import.meta.url)("koffi")
      .load(null)
      .func(declaration.replace(name, "getpid"));
    return (...args: never[]) => {
      expect(args.length, name).toBe(parameters.split(",").filter(Boolean).length);
      calls.push([name, ...args]);
      return functions[name]?.(...args) ?? 0;
    };
  };
  const koffi = { load: () => ({ func }), errno: functions.errno ?? (() => 13) } as unknown as Koffi;
  const system = SYSTEMS[platform]?.(koffi, architecture) as System;
  calls.length = 0;
  return { system, calls };
}

const refusalOf = (...args: Parameters<typeof mocked>): unknown => Reflect.get(mocked(...args).system, "unavailable");

const sysctlOf = (set: string): Functions => ({
  sysctlbyname: (name: string, value: Int32Array) => void value.fill(Number(name === set)),
});

describe.runIf(hasNative)("loading code", () => {
  test.each([
    ["linux", 0x22, ["__clear_cache", ADDRESS, ADDRESS + 12]],
    ["darwin", 0x1002, ["sys_icache_invalidate", ADDRESS, 12]],
  ])("%s writes, protects and then flushes", (platform, flags, flush) => {
    const { system, calls } = mocked(platform, { mmap: () => ADDRESS });
    system.unmapCode(system.mapCode(CODE), 12);
    expect(calls).toEqual([
      ["mmap", 0, 12, 3, flags, -1, 0],
      ["memcpy", ADDRESS, CODE, 12],
      ["mprotect", ADDRESS, 12, 5],
      flush,
      ["munmap", ADDRESS, 12],
    ]);
  });

  test("Windows writes, protects and then flushes", () => {
    const { system, calls } = mocked("win32", { VirtualAlloc: () => ADDRESS, VirtualProtect: () => 1 });
    system.unmapCode(system.mapCode(CODE), 12);
    expect(calls).toEqual([
      ["VirtualAlloc", 0, 12, 0x3000, 4],
      ["RtlMoveMemory", ADDRESS, CODE, 12],
      ["VirtualProtect", ADDRESS, 12, 0x20, expect.any(Uint32Array)],
      ["FlushInstructionCache", -1, ADDRESS, 12],
      ["VirtualFree", ADDRESS, 0, 0x8000],
    ]);
  });

  test.each<[string, Functions, RegExp, string]>([
    ["darwin", { mmap: () => -1 }, /cannot map 12 bytes/, "mmap"],
    ["darwin", { mmap: () => ADDRESS, mprotect: () => -1 }, /refuses.*mprotect: EACCES/, "munmap"],
    ["linux", { mmap: () => ADDRESS, mprotect: () => -1, errno: () => 12 }, /cannot map 12 bytes.*ENOMEM/, "munmap"],
    ["win32", { GetLastError: () => 8 }, /cannot map 12 bytes.*error 8/, "GetLastError"],
    ["win32", { VirtualAlloc: () => ADDRESS, GetLastError: () => 1655 }, /refuses.*error 1655/, "VirtualFree"],
  ])("%s names a failure, and keeps no pages", (platform, functions, message, lastCall) => {
    const { system, calls } = mocked(platform, functions);
    expect(() => system.mapCode(CODE)).toThrow(message);
    expect(calls.at(-1)?.[0]).toBe(lastCall);
  });

  test.each<[string, string, Functions]>([
    ["linux", "dotprod", { getauxval: (type: number) => (type === 16 ? 2 ** 20 : 0) }],
    ["linux", "i8mm", { getauxval: (type: number) => (type === 26 ? 2 ** 13 : 0) }],
    ["darwin", "dotprod", sysctlOf("hw.optional.arm.FEAT_DotProd")],
    ["darwin", "i8mm", sysctlOf("hw.optional.arm.FEAT_I8MM")],
    ["win32", "dotprod", { IsProcessorFeaturePresent: (feature: number) => Number(feature === 43) }],
    ["win32", "i8mm", { IsProcessorFeaturePresent: (feature: number) => Number(feature === 66) }],
  ])("%s says whether the processor has %s", (platform, feature, functions) => {
    const none = { dotprod: false, i8mm: false };
    expect(mocked(platform, functions).system.armFeatures()).toEqual({ ...none, [feature]: true });
    expect(mocked(platform, {}).system.armFeatures()).toEqual(none);
  });
});

describe.runIf(hasNative)("returning pages", () => {
  const SIZE = 2 ** 21;

  test.each<[string, Functions, Functions, boolean, unknown[][]]>([
    ["linux", {}, { madvise: () => -1 }, true, [["madvise", ADDRESS, SIZE, 4]]],
    ["darwin", { mmap: () => ADDRESS }, { mmap: () => -1 }, true, [["mmap", ADDRESS, SIZE, 3, 0x1012, -1, 0]]],
    [
      "win32",
      { VirtualAlloc: () => ADDRESS },
      {},
      false,
      [
        ["VirtualAlloc", ADDRESS, SIZE, 0x80000, 4],
        ["VirtualUnlock", ADDRESS, SIZE],
      ],
    ],
  ])("%s never unmaps them, and says whether it worked", (platform, working, failing, leavesZeros, expected) => {
    const { system, calls } = mocked(platform, working);
    expect([system.discard(ADDRESS, SIZE), system.discardLeavesZeros]).toEqual([true, leavesZeros]);
    expect(calls).toEqual(expected);
    expect(mocked(platform, failing).system.discard(ADDRESS, SIZE)).toBe(false);
  });
});

describe.runIf(hasNative)("macOS", () => {
  // From the signature of Node 24.23.0 for Apple silicon, which has both entitlements that will do.
  const [DER, XML] = ["der", "xml"].map((form) =>
    readFileSync(new URL(`../fixtures/macos/node-entitlements-${form}.bin`, import.meta.url), "latin1"),
  );
  const [UNSIGNED, UNPROTECTED] = ["allow-unsigned-executable-memory", "disable-executable-page-protection"];
  const without = (blob: string, ...keys: string[]): string =>
    keys.reduce((rest, key) => rest.replace(key, "x".repeat(key.length)), blob);
  const [LINKER_SIGNED, HARDENED, ENFORCEMENT] = [0x22020203, 0x22010311, 0x1000];

  /** `csops` fails for a blob that is not given, and writes nothing for an empty one. */
  const signed = (flags: number, der?: string, xml?: string): Functions => ({
    csops(_pid: number, operation: number, result: Uint32Array | Buffer) {
      if (operation === 0) return void result.fill(flags);
      const blob = { 16: der, 7: xml }[operation];
      return blob === undefined ? -1 : void (result as Buffer).write(blob, "latin1");
    },
  });

  test.each<[string, Functions]>([
    ["unsigned", signed(0)],
    ["signed by the linker, with CS_KILL", signed(LINKER_SIGNED)],
    ["Node", signed(HARDENED, DER, XML)],
    ["Node, on a system that has no DER", signed(HARDENED, undefined, XML)],
    ["entitled in XML alone", signed(HARDENED, "", XML)],
    ["entitled to unsigned memory alone", signed(HARDENED, without(DER, UNPROTECTED))],
    ["entitled to unprotected pages alone", signed(HARDENED, without(DER, UNSIGNED))],
  ])("runs native code in a program that is %s", (_, functions) => {
    expect(refusalOf("darwin", functions)).toBeUndefined();
  });

  const jitOnly = [DER, XML].map((blob) => without(blob, UNSIGNED, UNPROTECTED));
  test.each<[string, Functions]>([
    ["no entitlements", signed(HARDENED, "", "")],
    ["entitlements that cannot be read", signed(HARDENED)],
    ["only allow-jit, as Electron's default is", signed(HARDENED | ENFORCEMENT, ...jitOnly)],
    ["only allow-jit in XML", signed(HARDENED, "", jitOnly[1])],
    ["the entitlement in XML but not in DER", signed(HARDENED, jitOnly[0], XML)],
    ["false entitlements in DER", signed(HARDENED, DER.replaceAll("\x01\x01\xff", "\x01\x01\x00"))],
    ["false entitlements in XML", signed(HARDENED, "", XML.replaceAll("<true/>", "<false/>"))],
    ["entitlements in a comment", signed(HARDENED, "", XML.replace("<dict>", "<!--  ").replace("</dict>", "    -->"))],
    ["a blob of another kind", signed(HARDENED, `\xfb${DER.slice(1)}`)],
  ])("names the entitlement to a hardened program with %s", (_, functions) => {
    expect(refusalOf("darwin", functions)).toMatch(/needs the entitlement com.apple.security.cs.allow-unsigned-exec/);
  });

  test.each<[string, Functions, RegExp]>([
    ["csops fails", { csops: () => -1 }, /does not say/],
    ["signing is enforced", signed(LINKER_SIGNED | ENFORCEMENT), /only signed code/],
    ["signing is enforced despite the entitlement", signed(HARDENED | ENFORCEMENT, DER, XML), /only signed code/],
    ["Rosetta is translating", sysctlOf("sysctl.proc_translated"), /Rosetta.*install Node for Arm/],
  ])("refuses when %s", (_, functions, reason) => {
    expect(refusalOf("darwin", functions, "x64")).toMatch(reason);
  });
});

describe.runIf(hasNative)("Windows", () => {
  afterEach(() => void vi.restoreAllMocks());

  const onMachine = (machine: number): Functions => ({
    IsWow64Process2: (_process: number, _emulated: Uint16Array, native: Uint16Array) => native.fill(machine).length,
  });

  test("says to install Node for Arm only where it emulates x64", () => {
    expect(refusalOf("win32", onMachine(0xaa64), "x64")).toMatch(/emulates; install Node for Arm/);
    expect(refusalOf("win32", onMachine(0xaa64), "arm64")).toBeUndefined();
    expect(refusalOf("win32", onMachine(0x8664), "x64")).toBeUndefined();
    expect(refusalOf("win32", { IsWow64Process2: null }, "x64")).toBeUndefined();
  });

  const withPolicy = (controlMask: number): Functions => ({
    GetThreadInformation: (_thread: number, _kind: number, state: Uint32Array) => state.fill(controlMask, 1).length,
  });
  const offThenManaged = [1, 0].map((mask) => ["SetThreadInformation", -2, 3, Uint32Array.of(1, mask, 0), 12]);

  test.each<[string, Functions, unknown[]]>([
    ["turns throttling off and hands it back", withPolicy(0), offThenManaged],
    ["does so where it cannot be queried", { GetThreadInformation: null }, offThenManaged],
    ["leaves a thread's own throttling policy", withPolicy(1), []],
    ["leaves a process of low priority throttled", { GetPriorityClass: () => 0x4000 }, []],
  ])("%s", (_, functions, expected) => {
    const { system, calls } = mocked("win32", functions);
    system.unthrottleThread?.()();
    expect(calls.filter(([name]) => name === "SetThreadInformation")).toEqual(expected);
  });

  test.each([
    ["win32", "x64", "native", undefined],
    ["darwin", "arm64", "native", undefined],
    ["win32", "arm64", "wasm", expect.stringMatching(/untested on Windows on Arm.*"native"/)],
  ] as const)("on %s and %s, auto takes %s, and native can be named", (platform, arch, name, fallbackReason) => {
    vi.spyOn(process, "platform", "get").mockReturnValue(platform);
    vi.spyOn(process, "arch", "get").mockReturnValue(arch);
    expect(selectBackend("auto", 1)).toMatchObject({ backend: { name }, fallbackReason });
    expect(selectBackend("native", 1).backend.name).toBe("native");
  });
});

test("a large frame is touched from the top down to its bottom, and no page is skipped", () => {
  expect(stackProbeOffsets(256)).toEqual([]);
  for (const bytes of [4000, 4096, 4112, 70_000]) {
    const offsets = [bytes, ...stackProbeOffsets(bytes)];
    expect(offsets.at(-1)).toBe(0);
    expect(offsets.slice(1).every((offset, i) => offset < offsets[i] && offsets[i] - offset < 4096)).toBe(true);
  }
});

/**
 * `(state, kernel, trampoline)`: calls as Windows does, with `state` as the arguments and, 256 bytes on, the scratch.
 * It loads the registers that must be kept from `state`, and stores them there afterwards, 512 bytes on.
 */
function windowsCaller(): Uint8Array {
  const a = new Assembler();
  const kept = [...XMM.slice(6, 16), rsi, rdi];
  const mnemonic = (index: number): string => (kept[index].kind === "xmm" ? "movups" : "mov");
  a.emit("push", rbx);
  a.emit("add", rsp, -32);
  a.emit("mov", rbx, rdi);
  a.emit("mov", R64[10], rdx);
  a.emit("mov", R64[8], rsi);
  a.emit("mov", rcx, rbx);
  a.emit("lea", rdx, memory(rbx, 256));
  for (const [index, register] of kept.entries()) a.emit(mnemonic(index), register, memory(rbx, 16 * index));
  a.emit("call", R64[10]);
  for (const [index, register] of kept.entries()) a.emit(mnemonic(index), memory(rbx, 512 + 16 * index), register);
  a.emit("add", rsp, 32);
  a.emit("pop", rbx);
  a.emit("ret");
  return a.finish();
}

test.runIf(hasNative)("the Windows trampoline passes arguments, and keeps registers", (context) => {
  needsHardware(context, process.arch === "x64", "x86-64");
  const host = loadNativeHost() as NativeHost;
  const kernel = avx2.assemble((k) => {
    const words = Array.from({ length: 20 }, (_, index) => k.word.add(k.argument(0), index));
    const vectors = words.map(k.i32.fromWord);
    k.i32.store("i32", at(k.scratch, 4), vectors.reduce(k.i32.add), { lanes: 1 });
    k.fail(words.reduce(k.word.add));
  });
  const state = new Int32Array(new SharedArrayBuffer(1024));
  // Ten whole vectors, and then two general registers in 16 bytes each.
  const before = Array.from({ length: 48 }, (_, index) => (index >= 40 && index % 4 >= 2 ? 0 : 1000 + index));
  state.set(before);
  const [caller, entry, through] = [windowsCaller(), kernel, windowsTrampoline()].map(host.mapCode);
  expect(host.functionAt(caller)(host.addressOf(state.buffer), entry, through)).toBe(1);
  expect([...state.subarray(64, 66)]).toEqual([20_190, 20_190]);
  expect([...state.subarray(128, 176)]).toEqual(before);
});
