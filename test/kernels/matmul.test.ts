import { describe, expect, test } from "vitest";
import type { Engine } from "../../src/backends/cpu/engine.js";
import { type DType, elementCount, isQuantized, LAYOUTS } from "../../src/dtypes/layout.js";
import { matmul } from "../../src/kernels/matmul/plan.js";
import { hasMatmul } from "../../src/kernels/matmul/strategy.js";
import { everyTarget } from "../support/kernels.js";
import {
  type Case,
  compute,
  denseCase,
  exactActivations,
  paddedRows,
  type Random,
  region,
  seeded,
  span,
  stored,
  transposedCase,
  WEIGHT_TYPES,
  worstError,
} from "./matmul-support.js";

/** Sixteen roundings of f32, relative to the magnitudes summed. */
const TOLERANCE = 2 ** -20;

type Layout = "packed" | "along k" | "along n" | "scattered";
type Shape = readonly [batch: number[], rows: number, columns: number, depth: number];

function layoutsOf(dtype: DType): Layout[] {
  return isQuantized(dtype) ? ["packed", "along k"] : ["packed", "along k", "along n", "scattered"];
}

/** Batch strides for items of this size. Some axes are broadcast, if that is allowed. */
function batchStrides(random: Random, batch: number[], itemSize: number, broadcasts: boolean): number[] {
  const extents = batch.map((extent) => (broadcasts && random.int(0, 2) === 0 ? 1 : extent));
  return extents.map((extent, axis) => (extent === 1 ? 0 : itemSize * elementCount(extents.slice(axis + 1))));
}

function randomCase(
  engine: Engine,
  random: Random,
  dtype: DType,
  layout: Layout,
  shape: Shape,
  broadcasts = true,
): Case {
  const [batch, rows, columns, depth] = shape;
  const quantized = isQuantized(dtype);
  const packed = layout === "packed";
  const aRow = quantized ? depth : Math.max(1, depth + random.int(-2, 2));
  const aStrides = [...batchStrides(random, batch, rows * aRow, broadcasts), aRow, 1];
  const itemStrides = {
    packed: [depth, 1],
    "along k": [depth + random.int(0, 2) * LAYOUTS[dtype].blockLength, 1],
    "along n": [1, columns + random.int(0, 2)],
    scattered: [random.int(0, 5), random.int(0, 3)],
  }[layout];
  const itemSize = packed ? paddedRows(engine, columns) * depth : span([columns, depth], itemStrides);
  const bStrides = [...batchStrides(random, batch, itemSize, broadcasts), ...itemStrides];

  const aCount = span([...batch, rows, depth], aStrides);
  const a = quantized ? exactActivations(random, dtype, aCount) : Float32Array.from({ length: aCount }, random.float);
  const b = stored(dtype, Float32Array.from({ length: span([...batch, columns, depth], bStrides) }, random.float));
  return { dtype, batch, rows, columns, depth, a, aStrides, b, bStrides, packed };
}

describe.each(everyTarget)("matmul on $name $target.name", (engine) => {
  describe.each(WEIGHT_TYPES)("%s", (dtype) => {
    const { blockLength } = LAYOUTS[dtype];

    test.each(layoutsOf(dtype))("matches an f64 matmul on ragged, batched shapes: %s", (layout) => {
      const random = seeded(dtype.length * 100 + dtype.charCodeAt(1) + layout.charCodeAt(layout.length - 1));
      for (let round = 0; round < 12; round++) {
        const batch = Array.from({ length: round % 3 }, () => random.int(1, 3));
        const rows = round < 6 ? round + 1 : random.int(7, 30);
        const depth = isQuantized(dtype) ? blockLength * random.int(1, 3) : random.int(1, 40);
        const shape: Shape = [batch, rows, random.int(1, 70), depth];
        const given = randomCase(engine, random, dtype, layout, shape);
        expect(worstError(given, compute(engine, given)), JSON.stringify(shape)).toBeLessThan(TOLERANCE);
      }
    });

    test.each(layoutsOf(dtype))(
      "is right on wide, deep and narrow shapes, and the same on 1 and 3 threads: %s",
      (layout) => {
        const random = seeded(7);
        const shapes: Shape[] = [
          [[], 19, 261, isQuantized(dtype) ? 2080 : 1031],
          [[2], 1, 301, 352],
          [[], 203, 21, 96],
          [[2], 7, 10, isQuantized(dtype) ? 128 : 131],
          [[], 67, 3, isQuantized(dtype) ? 544 : 525],
          [[], 11, 1, 64],
        ];
        for (const shape of shapes) {
          const given = randomCase(engine, random, dtype, layout, shape);
          const alone = compute(engine, given);
          expect(worstError(given, alone), JSON.stringify(shape)).toBeLessThan(TOLERANCE);
          expect(Buffer.from(compute(engine, given, 3).buffer).equals(Buffer.from(alone.buffer))).toBe(true);
        }
      },
    );

    test.each(isQuantized(dtype) ? [true, false] : [true])(
      "with transposeB, gives the same on 1 and 3 threads (packed: %s)",
      (packed) => {
        const random = seeded(12);
        const values = (length: number): Float32Array => Float32Array.from({ length }, random.float);
        for (const [rows, width, depth] of [
          [1, 1, 1],
          [19, 301, 1035],
          [3, 45, 19],
        ]) {
          const columns = Math.ceil(width / blockLength) * blockLength;
          const given = transposedCase(
            dtype,
            values(rows * depth),
            stored(dtype, values(depth * columns)),
            columns,
            packed,
          );
          const alone = compute(engine, given);
          expect(worstError(given, alone), `${rows} rows`).toBeLessThan(TOLERANCE);
          expect(Buffer.from(compute(engine, given, 3).buffer).equals(Buffer.from(alone.buffer))).toBe(true);
        }
      },
    );

    test("leaves out the further rows of a packed weight's last panel", () => {
      const random = seeded(8);
      const weights = Float32Array.from({ length: 16 * 32 }, random.float);
      const given = {
        ...denseCase(dtype, exactActivations(random, dtype, 20 * 32), stored(dtype, weights), 32),
        columns: 11,
      };
      expect(worstError(given, compute(engine, given))).toBeLessThan(TOLERANCE);
    });
  });

  test("multiplies thousands of small matrices, many to a call", () => {
    const given = randomCase(engine, seeded(9), "f32", "along k", [[3000], 8, 8, 8], false);
    expect(worstError(given, compute(engine, given, 3))).toBeLessThan(TOLERANCE);
    const a = { dtype: given.dtype, pointer: region(0), strides: given.aStrides };
    const { tasks } = matmul(engine.target, { ...given, a, b: { ...a, strides: given.bStrides }, out: region(1) }, 1);
    expect(tasks.flatMap((task) => task.calls).length).toBeLessThan(100);
  });

  test("takes the overlapping windows of a convolution", () => {
    const random = seeded(10);
    const [rows, columns, depth] = [13, 7001, 10];
    const a = Float32Array.from({ length: rows * depth }, random.float);
    const b = stored("f32", Float32Array.from({ length: span([columns, depth], [5, 1]) }, random.float));
    const given = { ...denseCase("f32", a, b, depth, false), columns, bStrides: [5, 1] };
    expect(worstError(given, compute(engine, given, 3))).toBeLessThan(TOLERANCE);
  });

  test.each([true, false])("sums f16 products beyond the range of f16 (packed: %s)", (packed) => {
    const row = new Float32Array(32).fill(300);
    expect([...compute(engine, denseCase("f16", row, stored("f16", row), 32, packed))]).toEqual([2_880_000]);
  });

  test("keeps f32 activations whole against f16 weights", () => {
    const given = denseCase("f16", Float32Array.of(1 + 2 ** -20, 1e30), stored("f16", Float32Array.of(1)), 1);
    expect(compute(engine, given)).toEqual(given.a);
  });

  const HALF_ONE = [0x00, 0x3c];
  const blockOf = (dtype: DType, byte: number): Uint8Array =>
    Uint8Array.of(...HALF_ONE, ...new Uint8Array(LAYOUTS[dtype].blockBytes - 2).fill(byte));

  test.each([
    ["q4_0", 0xff, 7],
    ["q4_0", 0x00, -8],
    ["q8_0", 0x7f, 127],
    ["q8_0", 0x80, -128],
  ] as const)("does not saturate with every %s byte at %d", (dtype, byte, weight) => {
    const a = new Float32Array(64).fill(127).fill(-127, 32);
    const expected = 32 * 127 * weight;
    expect([...compute(engine, denseCase(dtype, a, blockOf(dtype, byte), 32))]).toEqual([expected, -expected]);
  });

  describe.each(["q8_0", "q4_0"] as const)("activations for %s", (dtype) => {
    test("are rounded to the nearest of 255 steps", () => {
      const random = seeded(11);
      const a = Float32Array.from({ length: 5 * 32 }, random.float);
      const identity = Float32Array.from({ length: 32 * 32 }, (_, i) => (i % 33 === 0 ? 1016 : 0));
      const out = compute(engine, denseCase(dtype, a, stored(dtype, identity), 32));
      for (const [i, value] of a.entries()) {
        const step = Math.max(...a.subarray(i - (i % 32), i - (i % 32) + 32).map(Math.abs)) / 127;
        expect(Math.abs(out[i] / 1016 - value)).toBeLessThan(0.501 * step);
      }
    });

    test("give zeros where they are zero or tiny", () => {
      const a = Float32Array.from({ length: 3 * 32 }, (_, i) => [0, 1e-44, 1e-38][Math.floor(i / 32)]);
      expect([...compute(engine, denseCase(dtype, a, blockOf(dtype, 0x7f), 32))]).toEqual([0, 0, 0]);
    });

    test.each([Number.NaN, Infinity, -Infinity])("pass %d on from any position, to that row alone", (bad) => {
      const a = Float32Array.from({ length: 33 * 32 }, (_, i) => (i % 33 === 0 ? bad : 1));
      const out = compute(engine, denseCase(dtype, a, blockOf(dtype, 0x7f), 32));
      expect([...out].map(Number.isFinite)).toEqual([...new Array(32).fill(false), true]);
    });
  });
});

test("hasMatmul names the weight types with kernels", () => {
  expect(WEIGHT_TYPES.every(hasMatmul)).toBe(true);
  expect((["i32", "f64", "bool"] as const).some(hasMatmul)).toBe(false);
});
