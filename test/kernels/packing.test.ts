import { describe, expect, test } from "vitest";
import { bytesFor, isQuantized, LAYOUTS } from "../../src/dtypes/layout.js";
import { decodeRows } from "../../src/kernels/matmul/decode.js";
import { unpackPanels } from "../../src/kernels/matmul/pack.js";
import { everyTarget, runWork } from "../support/kernels.js";
import { decoded, packedCopy, region, seeded, stored, WEIGHT_TYPES } from "./matmul-support.js";

describe.each(everyTarget)("on $name $target.name", (engine) => {
  const { target } = engine;

  describe.each(WEIGHT_TYPES)("%s", (dtype) => {
    const { blockLength } = LAYOUTS[dtype];

    test.each([
      [1, 1, 1],
      [16, 8, 1],
      [13, 11, 1],
      [301, isQuantized(dtype) ? 37 : 603, 1],
      [301, isQuantized(dtype) ? 37 : 603, 3],
    ])("unpacking restores every bit of %d rows of %d blocks, packed on %d threads", (rows, blocks, threads) => {
      const random = seeded(rows);
      const depth = blocks * blockLength;
      const plain = Uint8Array.from({ length: bytesFor(dtype, rows * depth) }, () => random.int(0, 255));
      const packed = packedCopy(engine, dtype, plain, depth, threads);
      const restored = new Uint8Array(packed.length);
      unpackPanels(target, dtype, depth, packed, restored);
      expect(Buffer.from(restored.subarray(0, plain.length)).equals(plain)).toBe(true);
    });

    describe.each(isQuantized(dtype) ? [true, false] : [true])("decoding rows (packed: %s)", (packed) => {
      const rows = 21;

      function lookUp(blocks: number, indices: Int32Array | undefined, threads: number): [Float32Array, Float32Array] {
        const depth = blocks * blockLength;
        const rowStride = packed ? depth : depth + blockLength;
        const length = (rows - 1) * rowStride + depth;
        const plain = stored(dtype, Float32Array.from({ length }, seeded(blocks).float));
        const wanted = indices ?? Int32Array.from({ length: rows - 2 }, (_, row) => row);
        const count = wanted.length;
        const out = new Float32Array(count * depth).fill(Number.NaN);
        const lookup = { dtype, packed, pointer: region(0), rows, depth, rowStride, count, out: region(1) };
        const work = decodeRows(target, { ...lookup, indices: indices && region(2) }, threads);
        runWork(engine, work, [packed ? packedCopy(engine, dtype, plain, depth) : plain, out, wanted], threads);

        const values = decoded(dtype, plain, length);
        return [out, out.map((_, i) => values[wanted[Math.floor(i / depth)] * rowStride + (i % depth)])];
      }

      test.each([1, 8, 19])("gives the codec's values for rows of %d blocks", (blocks) => {
        const random = seeded(1);
        const indices = Int32Array.from({ length: 90 }, (_, i) => (i < rows ? rows - 1 - i : random.int(0, rows - 1)));
        for (const [actual, expected] of [lookUp(blocks, indices, 3), lookUp(blocks, undefined, 3)]) {
          expect(actual).toEqual(expected);
        }
      });

      test.each([-1, rows, 2 ** 31 - 1])("fails on index %d, and names it", (index) => {
        expect(() => lookUp(1, Int32Array.of(0, index), 1)).toThrow(expect.objectContaining({ detail: index }));
      });
    });
  });
});
