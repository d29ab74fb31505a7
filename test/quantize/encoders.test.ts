import { execFileSync } from "node:child_process";
import { setImmediate } from "node:timers/promises";
import { GGML_TYPE_Q4_K, GGML_TYPE_Q8_0, ggml_quantize_chunk } from "ggml-ts/compat";
import { type ConvertTensorsOptions, convertTensors, type DType, tensorsOf } from "ggml-ts/gguf";
import { beforeEach, describe, expect, onTestFinished, test, vi } from "vitest";
import { KernelError } from "../../src/backends/cpu/engines/linker.js";
import { heapUsage } from "../../src/backends/heap.js";
import { MessageThread } from "../../src/base/message-thread.js";
import { bytesFor, LAYOUTS } from "../../src/dtypes/layout.js";
import { CHUNK_VALUES } from "../../src/formats/tensors/lazy-tensor.js";
import { encodeWork } from "../../src/kernels/encode/tensor.js";
import type { Encoding } from "../../src/kernels/encode/types.js";
import { EncoderPool } from "../../src/quantize/encoder-pool.js";
import { decoded, encoded, GRIDS, QUANTIZED } from "../dtypes/support.js";
import { BUILT, bytesIn, expectError } from "../formats/support.js";
import { Dice } from "../support/dice.js";
import { everyTarget, runWork } from "../support/kernels.js";
import { needsCorrect } from "../support/skips.js";

const FLOATS = ["f32", "f16", "bf16"] as const;
const KERNEL_TYPES = ["q8_0", "q4_0", "q4_k"] as const;

const noise = (i: number): number => Math.sin(i * i) + Math.sin(3 * i * i + 1) + Math.sin(7 * i * i + 2);
const valuesOf = (count: number, valueAt = noise): Float32Array =>
  Float32Array.from({ length: count }, (_, i) => valueAt(i));

const PATTERNS: Record<string, (i: number) => number> = {
  noise,
  zeros: () => 0,
  "negative zeros": () => -0,
  constant: () => -3,
  positive: (i) => 5 + noise(i),
  "far below zero": (i) => noise(i) - 1000,
  outliers: (i) => noise(i) * (i % 61 === 0 ? 50 : 1),
  sparse: (i) => (i % 40 === 0 ? noise(i) : 0),
  halves: (i) => (i % 32 === 0 ? 127 : (i % 64) - 31.5),
  "equal peaks": (i) => (i % 3 === 0 ? 8 : -8) * (i % 2),
  large: (i) => noise(i) * 2e4,
  small: (i) => noise(i) * 1e-3,
  tiny: (i) => noise(i) * 1e-7,
  "scales with no inverse": (i) => noise(i) * 1e-38,
  subnormal: (i) => noise(i) * 1e-44,
};
const patterns = Object.values(PATTERNS);
const everyPattern = valuesOf(256 * patterns.length, (i) => patterns[i >> 8](i));

/** Blocks of many magnitudes. Some hold only a few values, so that trials tie; some peak just below a power of two. */
function randomBlocks(count: number): Float32Array {
  const dice = new Dice(count);
  const blocks = Array.from({ length: count }, () => {
    const [size, kind] = [2 ** dice.int(-30, 8), dice.int(0, 3)];
    if (kind === 0) return valuesOf(256, () => size * dice.int(-4, 4));
    if (kind === 1)
      return valuesOf(256, () => size * (dice.oneIn(20) ? 1 - dice.int(0, 40) * 2 ** -24 : dice.next() - 0.7));
    return valuesOf(256, () => size * (dice.next() + dice.next() - 1) ** (2 * kind - 3));
  });
  return Float32Array.from(blocks.flatMap((block) => [...block]));
}

function expectSameBytes(actual: Uint8Array, expected: Uint8Array): void {
  expect(actual.length).toBe(expected.length);
  expect(actual.findIndex((byte, i) => byte !== expected[i])).toBe(-1);
}

function converted(data: Float32Array, dtype: DType, options?: ConvertTensorsOptions): Promise<Uint8Array> {
  const source = tensorsOf({ w: { data, shape: [data.length / 256, 256] } });
  return bytesIn(
    convertTensors(source, () => dtype, options),
    "w",
  );
}

function scalarMessage(dtype: DType, values: Float32Array): string {
  try {
    encoded(dtype, values);
  } catch (error) {
    return (error as Error).message;
  }
  return expect.fail("the scalar encoder took the values");
}

describe.each(everyTarget)("$name kernels", (engine) => {
  /** With no scalar encoder to fall back on. */
  function generated({ from, to }: Encoding, values: Float32Array, threads = 1, matchesScalar = false): Uint8Array {
    const count = values.length;
    const bytes = new Uint8Array(bytesFor(to, count)).fill(0xff);
    const problem = { from, to, count, matchesScalar, values: { region: 0, offset: 0 }, out: { region: 1, offset: 0 } };
    runWork(engine, encodeWork(engine.target, problem, threads), [encoded(from, values), bytes], threads);
    return bytes;
  }
  const roundedTo = (from: DType, values: Float32Array) => Float32Array.from(decoded(from, encoded(from, values)));

  describe.each(FLOATS)("from %s", (from) => {
    test.for(["q8_0", "q4_0"] as const)("%s has the scalar encoder's bytes", (to, context) => {
      if (from === "f16" && to === "q4_0") needsCorrect(context, engine, "vcvtps2ph");
      const tails = [1, 2, 3, 4, 5, 6, 7, 9].map((blocks) => valuesOf(32 * blocks));
      for (const values of [everyPattern, ...tails]) {
        expectSameBytes(generated({ from, to }, values), encoded(to, roundedTo(from, values)));
      }
    });

    test("q4_k has the same bytes as from f32, in whichever lane", async () => {
      const whole = generated({ from, to: "q4_k" }, everyPattern);
      const tail = roundedTo(from, everyPattern).subarray(256 * 4);
      expectSameBytes(await converted(tail, "q4_k"), whole.subarray(bytesFor("q4_k", 256 * 4)));
    });
  });

  const isEmulated = engine.name !== "native" && engine.name !== "wasm";
  // The emulated targets differ only in their int8 dot products, which no encoder uses.
  const types = isEmulated && engine !== everyTarget[0] ? [] : QUANTIZED;

  describe.each(types)("%s", (to) => {
    const { blockLength } = LAYOUTS[to];
    const exact = (values: Float32Array): Uint8Array => generated({ from: "f32", to }, values, 1, true);

    beforeEach((context) => {
      if (GRIDS.includes(to)) needsCorrect(context, engine, "gather");
    });

    test("has the scalar encoder's bytes", () => {
      // These two cannot hold the large pattern.
      const patterns =
        to === "nvfp4" || to === "q8_1" ? everyPattern.map((x) => (Math.abs(x) > 2000 ? 1 : x)) : everyPattern;
      for (const values of [patterns, randomBlocks(isEmulated ? 16 : 200), valuesOf(3 * blockLength)]) {
        expectSameBytes(exact(values), encoded(to, values));
      }
    });

    test("refuses the values that the scalar encoder refuses, and gives their block", () => {
      const sizes = isEmulated ? [] : [2784, 2784.001, 65519, 65520, 5e5, 6e5, 8e6, 9e6, 3e7, 2e8, 3e8, 3.4028234e38];
      for (const [i, bad] of [
        Number.NaN,
        Number.NEGATIVE_INFINITY,
        1e12,
        ...sizes,
        ...sizes.map((x) => -x),
      ].entries()) {
        const index = (101 * i + 7) % (16 * blockLength);
        const values = valuesOf(16 * blockLength).fill(bad, index, index + 1);
        let expected: Uint8Array;
        try {
          expected = encoded(to, values);
        } catch {
          expect(() => exact(values)).toThrow(expect.objectContaining({ detail: Math.floor(index / blockLength) }));
          continue;
        }
        expectSameBytes(exact(values), expected);
      }
    });
  });

  test.each(Object.keys(PATTERNS))("q4_k loses about what the scalar encoder does: %s", (name) => {
    const values = valuesOf(256 * 32, PATTERNS[name]);
    const error = (bytes: Uint8Array) => Math.hypot(...decoded("q4_k", bytes).map((value, i) => value - values[i]));
    const scalar = error(encoded("q4_k", values));
    expect(error(generated({ from: "f32", to: "q4_k" }, values))).toBeLessThanOrEqual(1.05 * scalar);
  });

  test.each(KERNEL_TYPES)("%s does not depend on how its blocks are split among threads", (to) => {
    const values = valuesOf(256 * 259);
    expectSameBytes(generated({ from: "f32", to }, values, 3), generated({ from: "f32", to }, values));
  });

  test.each(KERNEL_TYPES)("%s fails on a value that it cannot hold, wherever that is", (to) => {
    for (const bad of [Number.NaN, Number.POSITIVE_INFINITY, Number.NEGATIVE_INFINITY, 1e12, -3e38]) {
      for (const index of [0, 31, 300, 256 * 9 - 1]) {
        const values = valuesOf(256 * 9).fill(bad, index, index + 1);
        expect(() => generated({ from: "f32", to }, values)).toThrow(KernelError);
      }
    }
  });
});

describe("convertTensors", () => {
  const values = valuesOf(2 ** 17 + 256);

  test.each([...KERNEL_TYPES, "q5_0"] as const)("%s does not depend on the threads", async (dtype) => {
    const alone = await converted(values, dtype, { threads: 1 });
    for (const threads of [2, 3]) expectSameBytes(await converted(values, dtype, { threads }), alone);
  });

  test.each(KERNEL_TYPES)("%s is the same from an array at any offset as from a source that is read", async (dtype) => {
    const data = valuesOf(CHUNK_VALUES + 513).subarray(1);
    const arrays = tensorsOf({ w: { data, shape: [data.length / 256, 256] } });
    const source = { tensors: arrays.tensors, readBytes: arrays.readBytes.bind(arrays) };
    const read = await bytesIn(
      convertTensors(source, () => dtype),
      "w",
    );
    expectSameBytes(await converted(data, dtype), read);
    if (dtype !== "q4_k") expectSameBytes(read, encoded(dtype, data));
  });

  test("an array that is transferred while it is encoded is an error", async () => {
    const data = valuesOf(2 * CHUNK_VALUES);
    const pending = converted(data, "q8_0");
    await null;
    structuredClone(data, { transfer: [data.buffer] });
    await expect(pending).rejects.toMatchObject({ code: "SHAPE" });
  });

  test.each([...KERNEL_TYPES, "q5_0"] as const)("%s names the first bad value, and frees its memory", async (dtype) => {
    await converted(values, dtype, { threads: 2 });
    const { blocks } = heapUsage();
    for (const bad of [Number.NaN, Number.NEGATIVE_INFINITY, 1e12]) {
      const spoilt = values.with(9001, bad).with(100_000, bad);
      const message = `tensor "w": ${scalarMessage(dtype, spoilt)}`;
      await expect(converted(spoilt, dtype, { threads: 2 })).rejects.toMatchObject({ code: "ARGUMENT", message });
    }
    expect(heapUsage().blocks).toBe(blocks);
  });

  test.each(["q4_0", "q4_k"] as const)("%s with importance has the scalar encoder's bytes", async (dtype) => {
    const [part, importance] = [values.subarray(0, 2 ** 15), valuesOf(256, (i) => i % 7)];
    const bytes = await converted(part, dtype, { threads: 2, importance: () => importance });
    expectSameBytes(bytes, encoded(dtype, part, importance));
  });

  test("the process ends by itself after using both kinds of thread", () => {
    const script = `import { convertTensors, ggufBytes, tensorsOf } from ${JSON.stringify(BUILT)};
      const w = { data: Float32Array.from({ length: 2 ** 18 }, (_, i) => Math.sin(i)), shape: [2 ** 18] };
      const types = { a: "q4_k", b: "iq3_s" };
      const options = { threads: 2, importance: ({ name }) => (name === "b" ? w.data.map(Math.abs) : undefined) };
      await ggufBytes({ tensors: convertTensors(tensorsOf({ a: w, b: w }), ({ name }) => types[name], options) });
      console.log("done");`;
    const args = ["--input-type=module", "-e", script];
    expect(execFileSync(process.execPath, args, { encoding: "utf8", timeout: 60_000 })).toBe("done\n");
  });
});

describe("workers", () => {
  const values = valuesOf(2 ** 16);
  const expected = encoded("q5_0", values);
  const chunk = { name: "w", from: "f32", to: "q5_0", importance: undefined, first: 0, count: values.length } as const;
  const poolOf = (code: string) => new EncoderPool(new URL(`data:text/javascript,${encodeURIComponent(code)}`));

  async function encodeIn(pool: EncoderPool): Promise<void> {
    const bytes = new Uint8Array(expected.length);
    await pool.encode(chunk, async (stored) => stored.set(new Uint8Array(values.buffer)), bytes, 2);
    expectSameBytes(bytes, expected);
  }

  /** The caller does not wait for a worker to start, so it takes some rounds before one claims a slice. */
  async function encodeUntil(pool: EncoderPool, isDone: () => boolean): Promise<void> {
    const deadline = Date.now() + 60_000;
    while (!isDone()) {
      expect(Date.now()).toBeLessThan(deadline);
      await encodeIn(pool);
      await setImmediate();
    }
  }

  test("a worker's slices have the scalar encoder's bytes", async () => {
    const waits = vi.spyOn(MessageThread.prototype, "handled");
    onTestFinished(() => waits.mockRestore());
    await encodeUntil(new EncoderPool(), () => waits.mock.calls.length >= 3);
  });

  test("the caller does the work of one that cannot start", () => encodeIn(poolOf("throw new Error('broken')")));

  test("one that dies with a slice is an error, and the pool goes on without it", async () => {
    const pool = poolOf(`import { parentPort } from "node:worker_threads";
      parentPort.on("message", ({ claims, thread }) => {
        if (Atomics.compareExchange(claims, claims.length - 1, 0, thread) === 0) process.exit(3);
        parentPort.postMessage(undefined);
      });`);
    await expectError(
      encodeUntil(pool, () => false),
      "BACKEND",
      /worker thread died.*code 3/,
    );
    await encodeIn(pool);
  });
});

describe("ggml_quantize_chunk", () => {
  test("gives convertTensors' q4_k, a row at a time", async () => {
    const bytes = new Uint8Array(bytesFor("q4_k", everyPattern.length));
    for (const row of patterns.keys())
      ggml_quantize_chunk(GGML_TYPE_Q4_K, everyPattern, bytes, 256 * row, 1, 256, null);
    expectSameBytes(bytes, await converted(everyPattern, "q4_k"));
  });

  test("takes more than a chunk, and counts a bad value's index from the start of src", async () => {
    const values = valuesOf(CHUNK_VALUES + 512);
    const bytes = new Uint8Array(bytesFor("q8_0", values.length));
    const quantizeFrom = (src: Float32Array, row: number) =>
      ggml_quantize_chunk(GGML_TYPE_Q8_0, src, bytes, 256 * row, src.length / 256 - row, 256, null);
    quantizeFrom(values, 0);
    expectSameBytes(bytes, encoded("q8_0", values));
    const index = values.length - 1;
    await expectError(() => quantizeFrom(values.with(index, Number.NaN), 1), "ARGUMENT", RegExp(`index ${index} is`));
  });
});
