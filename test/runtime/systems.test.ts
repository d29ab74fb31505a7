// What can be checked of macOS and Windows on Linux: the calls that we make of them, and Microsoft's convention.
import { createRequire } from "node:module";
import { afterEach, describe, expect, test, vi } from "vitest";
import { selectBackend } from "../../src/backends/select.js";
import { type Koffi, loadNativeHost, type NativeHost, SYSTEMS, type System } from "../../src/base/host/native.js";
import { at } from "../../src/kernels/language/emitter.js";
import { stackProbeOffsets } from "../../src/kernels/targets/native.js";
import { Assembler, memory, R64, rbx, rcx, rdi, rdx, rsi, rsp, XMM } from "../../src/kernels/targets/x64/assembler.js";
import { avx2 } from "../../src/kernels/targets/x64/avx2.js";
import { windowsTrampoline } from "../../src/kernels/targets/x64/stubs.js";
import { engines } from "../support/kernels.js";
import { needsHardware } from "../support/skips.js";

const hasNative = engines.length > 1;
const ADDRESS = 2 ** 40;
const CODE = new Uint8Array(12);

type Functions = Record<string, (...args: never[]) => unknown>;

/** A system whose C functions are these, or else give 0, with the calls that it has made. */
function mocked(platform: string, functions: Functions): { system: System; calls: unknown[][] } {
  const calls: unknown[][] = [];
  const func = (declaration: string) => {
    const [, name, parameters] = declaration.match(/(\w+)\((.*)\)/) as string[];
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
  return { system: SYSTEMS[platform]?.(koffi, "arm64") as System, calls };
}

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

  const sysctlOf = (feature: string): Functions => ({
    sysctlbyname: (name: string, value: Int32Array) => void value.fill(Number(name === `hw.optional.arm.${feature}`)),
  });

  test.each<[string, string, Functions]>([
    ["linux", "dotprod", { getauxval: (type: number) => (type === 16 ? 2 ** 20 : 0) }],
    ["linux", "i8mm", { getauxval: (type: number) => (type === 26 ? 2 ** 13 : 0) }],
    ["darwin", "dotprod", sysctlOf("FEAT_DotProd")],
    ["darwin", "i8mm", sysctlOf("FEAT_I8MM")],
    ["win32", "dotprod", { IsProcessorFeaturePresent: (feature: number) => Number(feature === 43) }],
    ["win32", "i8mm", { IsProcessorFeaturePresent: (feature: number) => Number(feature === 66) }],
  ])("%s says whether the processor has %s", (platform, feature, functions) => {
    const none = { dotprod: false, i8mm: false };
    expect(mocked(platform, functions).system.armFeatures()).toEqual({ ...none, [feature]: true });
    expect(mocked(platform, {}).system.armFeatures()).toEqual(none);
  });
});

afterEach(() => void vi.restoreAllMocks());

test.runIf(hasNative).each([
  ["darwin", /untested on macOS.*"native"/],
  ["win32", /untested on Windows.*"native"/],
] as const)("on %s, auto takes wasm and says why, and native can be named", (platform, reason) => {
  vi.spyOn(process, "platform", "get").mockReturnValue(platform);
  const expected = { backend: { name: "wasm" }, fallbackReason: expect.stringMatching(reason) };
  expect(selectBackend("auto", 1)).toMatchObject(expected);
  expect(selectBackend("native", 1).backend.name).toBe("native");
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

test.runIf(engines.length > 1)("the Windows trampoline passes arguments, and keeps registers", (context) => {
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
