import { openGguf } from "ggml-ts/gguf";
import { describe, expect, test } from "vitest";
import { needsImportance } from "../../src/dtypes/codec.js";
import { DTYPES } from "../../src/dtypes/layout.js";
import { expectError, fixture } from "../formats/support.js";
import { encoded, QUANTIZED, roundTripError, WEIGHTED } from "./support.js";

const file = await openGguf(fixture("blocks.gguf"));
const values = (await file.read("weights")).data as Float32Array;
const importance = (await file.read("importance")).data as Float32Array;
const row = values.subarray(0, importance.length);

describe.each(WEIGHTED)("%s", (dtype) => {
  test("importance lowers the weighted error, to at most 1.02 times ggml's", () => {
    const error = roundTripError(dtype, values, importance, importance);
    expect(error).toBeLessThan(0.95 * roundTripError(dtype, values, undefined, importance));
    expect(error).toBeLessThanOrEqual(1.02 * (file.metadata.get(`${dtype}.weighted_rmse`) as number));
  });

  test("only the ratios matter, and all zeros are equal", () => {
    const times = (factor: number): Uint8Array =>
      encoded(
        dtype,
        row,
        importance.map((weight) => weight * factor),
      );
    expect(times(2 ** 100)).toEqual(times(1));
    expect(times(2 ** -100)).toEqual(times(1));
    expect(times(0)).toEqual(
      encoded(
        dtype,
        row,
        importance.map(() => 1),
      ),
    );
  });

  test("columns without importance are still kept", () => {
    const half = importance.map((_, column) => Number(column < 128));
    expect(roundTripError(dtype, row, half)).toBeLessThan(1.1 * roundTripError(dtype, row));
  });
});

test("each row of a long run meets the same weights", () => {
  const weights = values.subarray(0, 768).map(Math.abs);
  const rows = Array.from({ length: 7 }, (_, i) => values.subarray(100 * i, 100 * i + 768));
  const whole = Float32Array.from(rows.flatMap((each) => [...each]));
  expect([...encoded("q4_k", whole, weights)]).toEqual(rows.flatMap((each) => [...encoded("q4_k", each, weights)]));
});

test.each(["q4_1", "q5_1"] as const)("%s loses nothing to importance when all values are far above zero", (dtype) => {
  const raised = row.map((value) => value + 1);
  expect(roundTripError(dtype, raised, importance, importance)).toBeLessThanOrEqual(
    roundTripError(dtype, raised, undefined, importance),
  );
});

test("the other types ignore importance", () => {
  for (const dtype of QUANTIZED.filter((each) => !WEIGHTED.includes(each))) {
    expect(encoded(dtype, row, importance)).toEqual(encoded(dtype, row));
  }
});

test("the types that need importance are ggml's", () => {
  expect(DTYPES.filter(needsImportance).sort()).toEqual(["iq1_s", "iq2_xs", "iq2_xxs"]);
});

test.each([-1, NaN, Infinity])("an importance of %d is refused with its column", (weight) => {
  const faulty = importance.slice().fill(weight, 300, 301);
  return expectError(() => encoded("q4_k", row, faulty), "ARGUMENT", new RegExp(`column 300 is ${weight}, but must`));
});

test.each([0, 100])("%d weights are no row", (length) => {
  return expectError(
    () => encoded("q4_k", row, new Float32Array(length)),
    "SHAPE",
    new RegExp(`256.*${length} weights`),
  );
});
