import fc from "fast-check";
import { GgmlError } from "ggml-ts/gguf";
import { expect, test } from "vitest";
import { readImatrix } from "../../src/formats/imatrix.js";
import { datImatrix, ggufImatrix } from "../quantize/made-up-models.js";
import { expectError, fixtureBytes } from "./support.js";

const DAT = datImatrix({ "a.weight": [2, 4, 6], "b.weight": [8, 0] }, 2);
const GGUF = await ggufImatrix({
  "a.weight.in_sum2": [
    [2, 4],
    [0, 0],
    [9, 3],
  ],
  "a.weight.counts": [[2], [0], [3]],
});

async function entriesOf(bytes: Uint8Array): Promise<[string, number[]][]> {
  return [...(await readImatrix(bytes)).entries].map(([name, values]) => [name, [...values]]);
}

function withNumber(offset: number, value: number): Buffer {
  const bytes = Buffer.from(DAT);
  bytes.writeInt32LE(value, offset);
  return bytes;
}

test("the older format's sums are divided by its calls", async () => {
  expect(await entriesOf(DAT)).toEqual([
    ["a.weight", [1, 2, 3]],
    ["b.weight", [4, 0]],
  ]);
});

test("each expert's sums are divided by its own count, and an unused expert gets ones", async () => {
  expect(await entriesOf(GGUF)).toEqual([["a.weight", [1, 2, 1, 1, 3, 1]]]);
});

test.each<[string, Uint8Array | Promise<Uint8Array>, RegExp]>([
  ["an empty file", new Uint8Array(), /not an importance matrix: it is empty/],
  ["a Git LFS pointer", Buffer.from("version https://git-lfs.github.com/spec/v1\n"), /Git LFS pointer/],
  ["a model", fixtureBytes("sample.gguf"), /a GGUF file but not an importance matrix/],
  ["a cut file", DAT.subarray(0, -1), /truncated.*"b.weight"/],
  ["a negative count", withNumber(0, -1), /not an importance matrix/],
  ["a huge name", withNumber(4, 2 ** 30), /name of entry 1 of 2 has 1073741824 bytes/],
  ["a huge entry", withNumber(20, 2 ** 31 - 1), /truncated.*needs at least 8589934612/],
  ["a duplicate", Buffer.from(DAT.toString("latin1").replace("b.w", "a.w"), "latin1"), /duplicate entry, "a.weight"/],
  ["NaN", datImatrix({ a: [1, Number.NaN] }), /"a" holds NaN/],
  ["a negative sum", datImatrix({ a: [-1] }), /"a" holds -1/],
  ["sums without counts", ggufImatrix({ "a.in_sum2": [[1]] }), /but no "a.counts"/],
  ["too many counts", ggufImatrix({ "a.in_sum2": [[1, 2]], "a.counts": [[1], [1]] }), /f32 \[2, 1\] for f32 \[1, 2\]/],
])("%s is refused", async (_, bytes, message) => {
  await expectError(readImatrix(await bytes), "FORMAT", message);
});

test.each([
  ["dat", DAT],
  ["GGUF", GGUF],
])("%s with bytes changed either reads or gives one printable error", async (_, original) => {
  const place = fc.nat(original.length - 1);
  const edits = fc.array(fc.tuple(place, fc.oneof(fc.nat(255), fc.constantFrom(0, 1, 127, 255))), { maxLength: 3 });
  const outcomes = new Set<string>();
  const check = fc.asyncProperty(edits, fc.option(place, { freq: 2 }), async (changes, end) => {
    const bytes = Buffer.from(original);
    for (const [at, value] of changes) bytes[at] = value;
    try {
      const values = (await entriesOf(bytes.subarray(0, end ?? undefined))).flatMap(([, each]) => each);
      expect(4 * values.length).toBeLessThan(bytes.length);
      expect(values.filter((value) => !Number.isFinite(value) || value < 0)).toEqual([]);
      outcomes.add("read");
    } catch (error) {
      if (!(error instanceof GgmlError)) throw error;
      expect(error.message).not.toMatch(/\p{Cc}/u);
      outcomes.add("refused");
    }
  });
  await fc.assert(check, { seed: 1, numRuns: 2000 });
  expect(outcomes).toEqual(new Set(["read", "refused"]));
});
