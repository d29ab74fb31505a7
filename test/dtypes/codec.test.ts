import { runInNewContext } from "node:vm";
import { openGguf } from "ggml-ts/gguf";
import { describe, expect, test } from "vitest";
import { decodeToArray, dtypeOfArray } from "../../src/dtypes/arrays.js";
import { decode, encode } from "../../src/dtypes/codec.js";
import { bytesFor, DTYPES, type DType, isQuantized } from "../../src/dtypes/layout.js";
import { bytesIn, expectError, fixture } from "../formats/support.js";
import { encoded } from "./support.js";

const file = await openGguf(fixture("codecs.gguf"));
const source = (await file.read("source")).data as Float32Array;

function roundTrip(dtype: DType, values: number[]): number[] {
  const result = new Float64Array(values.length);
  decode(dtype, encoded(dtype, Float64Array.from(values)), result);
  return [...result];
}

describe.each(["q8_0", "q4_0", "f16", "bf16"] as const)("%s against gguf-py", (dtype) => {
  const thrice = <T>(items: Iterable<T>): T[] => [...items, ...items, ...items];

  test.each([Float32Array, Float64Array])("the same bytes and values, with %o", async (Values) => {
    const bytes = thrice(await bytesIn(file, dtype));
    expect([...encoded(dtype, Values.from(thrice(source)))]).toEqual(bytes);
    const values = new Values(3 * source.length);
    decode(dtype, Uint8Array.from(bytes), values);
    expect([...values]).toEqual(thrice((await file.read(`${dtype}.decoded`)).data as Float32Array));
  });
});

describe("plain types", () => {
  test.each([
    ["i8", [2.9, -2.9, 128, -129, NaN, Infinity], [2, -2, -128, 127, 0, 0]],
    ["i16", [2.9, -2.9, 32768, 65537, NaN], [2, -2, -32768, 1, 0]],
    ["i32", [2.9, -2.9, 2 ** 31, 2 ** 40 + 5, NaN], [2, -2, -(2 ** 31), 5, 0]],
    ["i64", [-0.5, -2.9, -(2 ** 53) + 1, 2 ** 63, 2 ** 64 + 4096, NaN], [0, -2, -(2 ** 53) + 1, -(2 ** 63), 4096, 0]],
    ["bool", [0, -0, 0.25, 256, NaN], [0, 0, 1, 1, 1]],
    ["f32", [0.1, 1e39, -0], [Math.fround(0.1), Infinity, -0]],
    ["f64", [0.1, 1e300, NaN], [0.1, 1e300, NaN]],
  ] as [DType, number[], number[]][])("%s", (dtype, values, expected) => {
    expect(roundTrip(dtype, values)).toEqual(expected);
  });

  test("decodeToArray gives each its own array, exact and detached from the bytes", () => {
    const bytes = new Uint8Array(9).fill(255).subarray(1);
    bytes[7] = 127;
    const array = decodeToArray("i64", bytes);
    bytes.fill(0);
    expect(array).toEqual(BigInt64Array.of(2n ** 63n - 1n));
    const plain = DTYPES.filter((dtype) => !isQuantized(dtype));
    const kinds = plain.map((dtype) => dtypeOfArray(decodeToArray(dtype, bytes)));
    expect(kinds).toEqual(plain.map((dtype) => (dtype.endsWith("f16") ? "f32" : dtype)));
  });

  test("dtypeOfArray knows arrays of another realm, and nothing else", () => {
    expect(dtypeOfArray(runInNewContext("new Int32Array(1)"))).toBe("i32");
    for (const other of [[1], new Uint32Array(1), new DataView(new ArrayBuffer(1)), null]) {
      expect(dtypeOfArray(other)).toBeUndefined();
    }
  });
});

test("bad sizes are refused", async () => {
  await expectError(() => encode("q8_0", new Float32Array(33), new Uint8Array(68)), "SHAPE", /blocks of 32.*33/);
  await expectError(() => decode("q4_0", new Uint8Array(17), new Float32Array(32)), "ARGUMENT", /18 bytes.*17/);
});

test("sizes pass 32 bits", () => {
  expect(bytesFor("q8_0", 12288 * 256000)).toBe(3_342_336_000);
});
