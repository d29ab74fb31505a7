import { describe, expect, test } from "vitest";
import { bytesFor, DTYPES, type DType, isQuantized, LAYOUTS } from "../../src/dtypes/layout.js";
import { times } from "../../src/kernels/loops.js";
import { decodeRows } from "../../src/kernels/matmul/decode.js";
import { unpackPanels } from "../../src/kernels/matmul/pack.js";
import { GRID_FORMATS } from "../../src/kernels/weights/grids.js";
import { everyInt8Target, everyTarget, runWork } from "../support/kernels.js";
import { needsCorrect } from "../support/skips.js";
import {
  type Case,
  compute,
  decoded,
  denseCase,
  exactActivations,
  packedCopy,
  type Random,
  region,
  seeded,
  transposedCase,
  worstError,
} from "./matmul-support.js";

/** Sixteen roundings of f32, relative to the magnitudes summed. */
const TOLERANCE = 2 ** -20;

/** Blocks of random bytes, drawn again until the largest weight lies within these bounds. */
function randomBlocks(random: Random, dtype: DType, count: number, least: number, most: number): Uint8Array {
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  const bytes = new Uint8Array(count * blockBytes);
  for (let start = 0; start < bytes.length; ) {
    const block = bytes.subarray(start, start + blockBytes);
    for (let i = 0; i < blockBytes; i++) block[i] = random.int(0, 255);
    const largest = decoded(dtype, block, blockLength).reduce((max, weight) => Math.max(max, Math.abs(weight)), 0);
    if (largest >= least && largest <= most) start += blockBytes;
  }
  return bytes;
}

/** Extreme quants and sub-block scales: blocks that are one byte throughout, but for a scale near one at either end. */
function extremeBlocks(dtype: DType): Uint8Array {
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  const isModerate = (block: Uint8Array): boolean =>
    decoded(dtype, block, blockLength).every((x) => Math.abs(x) < 1e20);
  const uniform = [0x00, 0x77, 0x7f, 0x80, 0xff].map((byte) => new Uint8Array(blockBytes).fill(byte));
  const withScales = uniform.flatMap((block) => [0, blockBytes - 4].map((at) => block.slice().fill(0x3c, at, at + 4)));
  return Buffer.concat([...uniform, ...withScales].filter(isModerate));
}

describe.each(everyTarget)("on $name $target.name", (engine) => {
  const { target } = engine;

  function expectDecoding(dtype: DType, plain: Uint8Array, blocksInRow: number, packed: boolean): void {
    const depth = blocksInRow * LAYOUTS[dtype].blockLength;
    const rows = plain.length / bytesFor(dtype, depth);
    const out = new Float32Array(rows * depth).fill(Number.NaN);
    const lookup = { dtype, packed, pointer: region(0), rows, depth, rowStride: depth, count: rows, out: region(1) };
    runWork(engine, decodeRows(target, lookup, 1), [packed ? packedCopy(engine, dtype, plain, depth) : plain, out]);
    const expected = decoded(dtype, plain, out.length);
    expect(out.findIndex((value, i) => value !== expected[i])).toBe(-1);
  }

  test.each(["mxfp4", "nvfp4"] as const)("decodes every one-byte scale of %s", (dtype) => {
    const { blockBytes } = LAYOUTS[dtype];
    const scaleOrCodes = (i: number): number => (i % blockBytes === 0 ? i / blockBytes : 0x91);
    expectDecoding(
      dtype,
      Uint8Array.from({ length: 256 * blockBytes }, (_, i) => scaleOrCodes(i)),
      target.lanes,
      true,
    );
  });

  describe.each(DTYPES.filter(isQuantized))("%s", (dtype) => {
    const { blockLength } = LAYOUTS[dtype];
    const depth = 3 * blockLength;

    test("matches an f64 matmul on random blocks, packed or not", (context) => {
      if (dtype in GRID_FORMATS) needsCorrect(context, engine, "gather");
      const random = seeded(1);
      const b = randomBlocks(random, dtype, 3 * 19, 1, 1e4);
      for (const [rows, packed] of [
        [1, true],
        [3, true],
        [3, false],
        [target.tuning.maxGemvRows - 1, true],
        [target.tuning.maxGemvRows + 1, true],
        [target.tuning.maxGemvRows + 1, false],
      ] as const) {
        const given = denseCase(dtype, exactActivations(random, dtype, rows * depth), b, depth, packed);
        expect(worstError(given, compute(engine, given)), `${rows} rows`).toBeLessThan(TOLERANCE);
      }
    });

    test.each([true, false])("matches an f64 matmul with transposeB (packed: %s)", (packed) => {
      const random = seeded(4);
      const a = Float32Array.from({ length: 2 * target.lanes }, random.float);
      const given = transposedCase(dtype, a, randomBlocks(random, dtype, 3 * target.lanes, 1, 1e4), depth, packed);
      expect(worstError(given, compute(engine, given))).toBeLessThan(TOLERANCE);
    });

    test("does not saturate on extreme quants", () => {
      const blocks = extremeBlocks(dtype);
      const { blockBytes } = LAYOUTS[dtype];
      // The same shape as above, to use the same kernels.
      const b = Uint8Array.from({ length: 3 * 19 * blockBytes }, (_, i) => {
        const row = Math.floor(i / (3 * blockBytes));
        return blocks[(row * blockBytes + (i % blockBytes)) % blocks.length];
      });
      for (const [rows, value] of [1, target.tuning.maxGemvRows + 1].flatMap((rows) =>
        [127, -127].map((value) => [rows, value]),
      )) {
        const given = denseCase(dtype, new Float32Array(rows * depth).fill(value), b, depth);
        expect(worstError(given, compute(engine, given))).toBeLessThan(TOLERANCE);
      }
    });

    test.each([true, false])("decodes rows to the codec's values (packed: %s)", (packed) => {
      const blocks = packed ? target.lanes : 3;
      expectDecoding(dtype, randomBlocks(seeded(2), dtype, 11 * blocks, 0, 1e38), blocks, packed);
    });

    test("is restored by unpacking", () => {
      const plain = randomBlocks(seeded(3), dtype, 3 * 19, 0, Infinity);
      const packed = packedCopy(engine, dtype, plain, depth);
      const restored = new Uint8Array(packed.length);
      unpackPanels(target, dtype, depth, packed, restored);
      expect(Buffer.from(restored.subarray(0, plain.length)).equals(plain)).toBe(true);
    });
  });
});

const armTargets = everyInt8Target.filter(({ target }) => target.int8Dot === "signed");

describe.each(armTargets)("the GEMM on $name $target.name", (engine) => {
  test.each(DTYPES.filter(isQuantized))("%s has the bits of the GEMV, with any number of rows left over", (dtype) => {
    const random = seeded(5);
    const depth = 2 * LAYOUTS[dtype].blockLength;
    const b = randomBlocks(random, dtype, 2 * 23, 1, 1e4);
    const rowsOf = (a: Float32Array, start: number, end: number): Case =>
      denseCase(dtype, a.subarray(start * depth, end * depth), b, depth);

    const exact = rowsOf(exactActivations(random, dtype, 11 * depth), 0, 11);
    expect(worstError(exact, compute(engine, exact))).toBeLessThan(TOLERANCE);

    // Scales that are not powers of two make each rounding show. The GEMV is one target's, so all must agree.
    const a = Float32Array.from({ length: 11 * depth }, random.float);
    const expected = times(11, (row) => [...compute(armTargets[0], rowsOf(a, row, row + 1))]);
    for (const rows of [9, 10, 11]) {
      expect(rows).toBeGreaterThan(engine.target.tuning.maxGemvRows);
      expect([...compute(engine, rowsOf(a, 0, rows))]).toEqual(expected.slice(0, rows).flat());
    }
  });
});
