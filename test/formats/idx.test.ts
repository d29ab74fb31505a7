import { randomBytes } from "node:crypto";
import { gzipSync } from "node:zlib";
import { readIdx } from "ggml-ts/train";
import { describe, expect, test } from "vitest";
import { idxBytes } from "../support/idx.js";

const refusal = (message: RegExp) => ({ name: "GgmlError", code: "FORMAT", message: expect.stringMatching(message) });
const SMALL = idxBytes([2, 3], [1, 2, 3, 4, 5, 255]);

describe.each([
  ["raw", (bytes: Buffer) => bytes],
  ["gzipped", (bytes: Buffer) => gzipSync(bytes)],
])("%s", (_, pack) => {
  test.each([
    [0x08, "01ff", Uint8Array.of(1, 255)],
    [0x09, "01ff", Int8Array.of(1, -1)],
    [0x0b, "0102fffe", Int16Array.of(258, -2)],
    [0x0c, "01020304fffffffe", Int32Array.of(0x01020304, -2)],
    [0x0d, "3fc00000c0000000", Float32Array.of(1.5, -2)],
    [0x0e, "3ff8000000000000c000000000000000", Float64Array.of(1.5, -2)],
  ])("type %i", async (type, hex, data) => {
    expect(await readIdx(pack(idxBytes([1, 2], Buffer.from(hex, "hex"), type)))).toEqual({ shape: [1, 2], data });
  });

  test("no items, and more than one chunk of them", async () => {
    expect(await readIdx(pack(idxBytes([0, 28], [])))).toEqual({ shape: [0, 28], data: new Uint8Array() });
    const values = randomBytes(4_300_000);
    const { data } = await readIdx(new Blob([new Uint8Array(pack(idxBytes([430, 100, 100], values)))]));
    expect(values.equals(data as Uint8Array)).toBe(true);
  });

  test.each<[string, Buffer, RegExp]>([
    ["cut values", SMALL.subarray(0, -1), /truncated.* 17 bytes, but its shape, \[2, 3\], needs at least 18/],
    ["a cut header", SMALL.subarray(0, 9), /truncated.* 9 bytes, but its header needs at least 12/],
    ["extra bytes", Buffer.concat([SMALL, Buffer.alloc(100_000)]), /goes on past the 18 bytes/],
    ["a huge shape", idxBytes([2 ** 32 - 1, 2 ** 32 - 1, 28], [1]), /truncated.*\[4294967295, 4294967295, 28\]/],
    ["an unknown type", idxBytes([1], [1], 0x0a), /not an IDX file: it starts with/],
    ["nothing", Buffer.alloc(0), /not an IDX file: it is empty/],
    ["a web page", Buffer.from("<!DOCTYPE html><title>403</title>"), /not an IDX file: it is an HTML/],
  ])("refuses %s", async (_, bytes, message) => {
    await expect(readIdx(pack(bytes))).rejects.toMatchObject(refusal(message));
  });

  test("refuses the file cut at any byte", async () => {
    const whole = pack(SMALL);
    for (let length = 0; length < whole.length; length++) {
      await expect(readIdx(whole.subarray(0, length))).rejects.toMatchObject(refusal(/truncated|not an IDX file/));
    }
  });
});

test("a gzipped file's checksum is checked", async () => {
  const packed = gzipSync(idxBytes([100_000], randomBytes(100_000)));
  packed[50_000] ^= 1;
  await expect(readIdx(packed)).rejects.toMatchObject(refusal(/gzip data cannot be unpacked \(.+\)/));
});
