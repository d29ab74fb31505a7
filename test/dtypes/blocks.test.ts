import { openGguf } from "ggml-ts/gguf";
import { describe, expect, test } from "vitest";
import { LAYOUTS } from "../../src/dtypes/layout.js";
import { bytesIn, expectError, fixture, valuesIn } from "../formats/support.js";
import { decoded, EXACT, encoded, GRIDS, QUANTIZED, roundTripError, SEARCHED } from "./support.js";

const file = await openGguf(fixture("blocks.gguf"));
const edges = (await file.read("edges")).data as Float32Array;
const weights = (await file.read("weights")).data as Float32Array;

test.each(QUANTIZED)("random bytes of %s decode as in ggml", async (dtype) => {
  expect(decoded(dtype, await bytesIn(file, `${dtype}.random`))).toEqual(await valuesIn(file, `${dtype}.decoded`));
});

test.each(EXACT)("%s encodes to ggml's bytes", async (dtype) => {
  expect([...encoded(dtype, edges)]).toEqual([...(await bytesIn(file, `${dtype}.edges`))]);
});

describe.each(SEARCHED)("%s", (dtype) => {
  test("loses no more than 1.02 times what ggml does", () => {
    expect(roundTripError(dtype, weights)).toBeLessThanOrEqual(1.02 * (file.metadata.get(`${dtype}.rmse`) as number));
  });
});

describe.each(SEARCHED.filter((dtype) => !GRIDS.includes(dtype)))("%s", (dtype) => {
  test.each([3, -3])("keeps a constant %d, and a lone one, to the precision of an f16", (value) => {
    for (const values of [new Float32Array(256).fill(value), new Float32Array(256).fill(value, 70, 71)]) {
      // The IQ4 types have no level at zero, and a lone value leaves a 127th of itself on its neighbours.
      expect(roundTripError(dtype, values)).toBeLessThan(dtype.startsWith("iq4") ? 3 / 127 : 3 * 2 ** -10);
    }
  });
});

describe.each(QUANTIZED)("%s", (dtype) => {
  const withOne = (value: number): Float64Array => new Float64Array(8192).fill(1).fill(value, 5003, 5004);

  test.each([0, 1e-45, 1e-40, 1e-37, 1e-30, 1e-11])("blocks of %d decode to almost zero", (value) => {
    for (const signs of [[1], [-1], [1, -1, 0]]) {
      const values = Float32Array.from(
        { length: LAYOUTS[dtype].blockLength },
        (_, i) => value * signs[i % signs.length],
      );
      for (const importance of [undefined, values.map(() => 0), values.map((_, i) => i % 5)]) {
        expect(Math.max(...decoded(dtype, encoded(dtype, values, importance)).map(Math.abs))).toBeLessThanOrEqual(1e-7);
      }
    }
  });

  test.each([
    [NaN, /NaN at index 5003 is not finite/],
    [-Infinity, /-Infinity at index 5003 is not finite/],
    [1e300, /1e\+300 at index 5003 is too large/],
  ])("%d is refused with its index", (value, message) => {
    return expectError(() => encoded(dtype, withOne(value)), "ARGUMENT", message);
  });

  const hasWideScale = dtype === "mxfp4" || dtype === "q8_k";
  test.each([1e30, -1e30, 3.4e38, -3.4e38])(`%d is ${hasWideScale ? "kept" : "refused"}`, async (value) => {
    if (hasWideScale)
      expect(Math.abs(decoded(dtype, encoded(dtype, withOne(value)))[5003] / value - 1)).toBeLessThan(0.25);
    else await expectError(() => encoded(dtype, withOne(value)), "ARGUMENT", /at index 5003 is too large/);
  });
});
