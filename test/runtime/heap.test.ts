import fc from "fast-check";
import { afterEach, describe, expect, onTestFinished, test, vi } from "vitest";
import { Job } from "../../src/backends/cpu/threads/job.js";
import { allocate, type Block, heapUsage, wasmAddressOf, wasmMemory } from "../../src/backends/heap.js";
import { FreeRanges } from "../../src/base/free-ranges.js";
import { loadNativeHost, type NativeHost } from "../../src/base/host/native.js";
import { at } from "../../src/kernels/language/emitter.js";
import type { Kernel } from "../../src/kernels/task.js";
import { engines } from "../support/kernels.js";
import { stage, task, times, word } from "./programs/workloads.mjs";

const MIB = 2 ** 20;
const GIB = 2 ** 30;
const [wasm, native] = engines;

const held: Block[] = [];
function hold(block: Block): Block {
  held.push(block);
  return block;
}
afterEach(() => {
  for (const block of held.splice(0)) block.free();
});

const double: Kernel = {
  key: "test/double",
  emit(k) {
    const address = at(k.argument(0));
    k.f32.store("f32", address, k.f32.mul(k.f32.load("f32", address, { lanes: 1 }), 2), { lanes: 1 });
  },
};

/** Writes four floats at this offset, doubles them with a kernel, and reads them. */
function roundTrip(engine: typeof wasm, block: Block, offset: number): number[] {
  block.bytes(offset, 16).set(new Uint8Array(Float32Array.of(1, -2, 3.5, 4).buffer));
  const job = new Job(engine, [stage(times(4, (index) => task(double, [word(0, index)])))], { threads: 1 });
  job.bind([engine.addressOf(block) + offset]);
  job.runSync();
  job.dispose();
  return [...new Float32Array(block.bytes(offset, 16).slice().buffer)];
}

test("free ranges give the best fit, and merge with their neighbours", () => {
  const ranges = new FreeRanges();
  ranges.give(0, 300);
  ranges.give(400, 100);
  ranges.give(600, 200);
  expect(ranges.take(150, 1)).toBe(600);
  expect(ranges.take(100, 64)).toBe(0);
  expect(ranges.take(400, 1)).toBeUndefined();
  ranges.give(300, 100);
  expect(ranges.take(400, 1)).toBe(100);
});

test("live blocks are aligned and apart, and freeing them all leaves no holes", () => {
  const size = fc.oneof(fc.nat(200), fc.nat(70_000), fc.nat(3 * MIB));
  const before = heapUsage();
  const property = fc.property(
    fc.array(fc.tuple(size, fc.option(fc.nat(), { freq: 2 })), { maxLength: 200, size: "max" }),
    (steps) => {
      const live: Block[] = [];
      for (const [byteLength, victim] of steps) {
        if (victim !== null) live.splice(victim % live.length, 1)[0]?.free();
        live.push(allocate(byteLength));
      }
      let end = 0;
      for (const block of live.sort((a, b) => wasmAddressOf(a) - wasmAddressOf(b))) {
        const start = wasmAddressOf(block);
        expect(start % (block.byteLength >= 65_536 ? 4096 : 64)).toBe(0);
        expect(start).toBeGreaterThanOrEqual(end);
        end = start + Math.max(1, block.byteLength);
        block.free();
      }
      const { wasmBytes } = heapUsage();
      allocate(wasmBytes).free();
      expect(heapUsage()).toEqual({ ...before, wasmBytes });
    },
  );
  fc.assert(property);
});

test.each([0, 1, 100, 9 * MIB + 72])("clearing %i bytes zeroes them and no others", (byteLength) => {
  const blocks = times(3, () => hold(allocate(byteLength)));
  for (const block of blocks) block.bytes(0, byteLength).fill(7);
  blocks[1].clear();
  const holdsOnly = (block: Block, value: number) => Buffer.alloc(byteLength, value).equals(block.bytes(0, byteLength));
  expect([holdsOnly(blocks[0], 7), holdsOnly(blocks[1], 0), holdsOnly(blocks[2], 7)]).toEqual([true, true, true]);
});

test("a block that is cleared at once holds zeros, whether its memory is new, used or partly used", () => {
  for (const byteLength of [40 * MIB, 40 * MIB, 100, 41 * MIB]) {
    const block = allocate(byteLength);
    block.clear();
    const isZero = Buffer.alloc(byteLength).equals(block.bytes(0, byteLength));
    block.bytes(0, byteLength).fill(7);
    block.free();
    expect(isZero).toBe(true);
  }
});

test.runIf(native)("clearing gives zeros even where discarded pages hold anything, as on Windows", () => {
  const host = loadNativeHost() as NativeHost;
  const used = allocate(40 * MIB);
  const base = (used.nativeAddress as number) - wasmAddressOf(used);
  vi.spyOn(host, "discardLeavesZeros", "get").mockReturnValue(false);
  const discard = vi.spyOn(host, "discard").mockImplementation((address, byteLength) => {
    Buffer.from(wasmMemory().buffer, address - base, byteLength).fill(7);
    return true;
  });
  onTestFinished(() => void vi.restoreAllMocks());
  // Growing by half leaves memory that has never been allocated.
  const { wasmBytes } = heapUsage();
  const blocks = [used];
  while (heapUsage().wasmBytes === wasmBytes) blocks.push(allocate(4 * MIB));
  for (const block of blocks) block.free();
  expect(discard).toHaveBeenCalled();
  for (const block of times(blocks.length + 12, () => hold(allocate(4 * MIB)))) {
    block.clear();
    expect(Buffer.alloc(block.byteLength).equals(block.bytes(0, block.byteLength))).toBe(true);
  }
});

test("a block refuses bad sizes, views outside it and use after freeing, which is idempotent", () => {
  for (const size of [-1, 1.5, Number.NaN])
    expect(() => allocate(size)).toThrow(expect.objectContaining({ code: "ARGUMENT" }));
  const before = heapUsage();
  const block = allocate(10);
  expect(() => block.bytes(8, 3)).toThrow("3 bytes at offset 8 lie outside a block of 10");
  block.free();
  block.free();
  expect(heapUsage()).toEqual(before);
  expect(() => block.bytes(0, 1)).toThrow(expect.objectContaining({ code: "DISPOSED" }));
});

test.each([
  [4 * GIB + 1, false],
  [2 ** 50, true],
])("asking for %i bytes (spill: %s) fails, and the heap goes on", (byteLength, spill) => {
  const before = heapUsage();
  const error = { code: "OUT_OF_MEMORY", message: expect.stringContaining(`${byteLength} bytes`) };
  expect(() => allocate(byteLength, { spill })).toThrow(expect.objectContaining(error));
  expect(heapUsage()).toEqual(before);
  expect(roundTrip(wasm, hold(allocate(16)), 0)).toEqual([2, -4, 7, 8]);
});

// These reserve gigabytes, but touch only a few pages.
describe("past 2 GiB", () => {
  test("blocks that may spill do, and leave room for WebAssembly", () => {
    const [first, second] = times(2, () => hold(allocate(1.25 * GIB, { spill: true })));
    expect([first.wasmAddress, second.wasmAddress]).toEqual([expect.any(Number), undefined]);
    expect(() => wasm.addressOf(second)).toThrow(/outside the WebAssembly memory/);
    expect(heapUsage().wasmBytes).toBeLessThanOrEqual(2 * GIB);
    second.free();
    expect(heapUsage().spillBytes).toBe(0);
  });

  test.each(engines)("four floats at byte 3,038,874,944 survive a write, a $name kernel and a read", (engine) => {
    const block = hold(allocate(3 * GIB));
    expect(roundTrip(engine, block, 3_038_874_944 - wasmAddressOf(block))).toEqual([2, -4, 7, 8]);
  });

  test("blocks spill at 2 GiB even when the WebAssembly memory has grown past that", () => {
    allocate(3.5 * GIB).free();
    expect(hold(allocate(3 * GIB, { spill: true })).wasmAddress).toBeUndefined();
  });

  test.runIf(native && process.platform === "linux")(
    "huge pages are asked for in whole pages of 64 KiB, which some Arm systems have",
    () => {
      const advise = vi.spyOn(loadNativeHost() as Required<NativeHost>, "preferHugePages");
      hold(native.allocate(2.5 * GIB));
      expect(advise.mock.calls.flat().map((bytes) => bytes % 2 ** 16)).toEqual([0, 0]);
      advise.mockRestore();
    },
  );

  test.runIf(native)("native code reaches past 4 GiB in one page-aligned block", () => {
    const block = hold(native.allocate(4.5 * GIB));
    expect(native.addressOf(block) % 4096).toBe(0);
    expect(roundTrip(native, block, 4.25 * GIB)).toEqual([2, -4, 7, 8]);
  });
});

test.runIf(native)("with the native host, freeing many blocks gives their pages back to the system", ({ skip }) => {
  skip(process.memoryUsage.rss() === 0, "qemu does not report resident memory");
  const blocks = times(256, () => allocate(MIB / 2));
  for (const block of blocks) block.bytes(0, block.byteLength).fill(1);
  const resident = process.memoryUsage.rss();
  for (const block of blocks) block.free();
  expect(resident - process.memoryUsage.rss()).toBeGreaterThan(64 * MIB);
});
