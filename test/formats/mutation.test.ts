import { gzipSync } from "node:zlib";
import fc from "fast-check";
import { GgmlError, openGguf, openSafetensors, type TensorFile } from "ggml-ts/gguf";
import { expect, test } from "vitest";
import { readIdx } from "../../src/formats/idx.js";
import { idxBytes } from "../support/idx.js";
import { fixtureBytes } from "./support.js";

/** Gives the bytes of values that it made. */
type Reader = (bytes: Buffer) => Promise<number>;

const allOf =
  (open: (bytes: Buffer) => Promise<TensorFile & { unknownTensors?: readonly { name: string }[] }>): Reader =>
  async (bytes) => {
    const file = await open(bytes);
    let total = 0;
    for (const { name } of [...file.tensors, ...(file.unknownTensors ?? [])])
      total += (await file.read(name)).data.byteLength;
    return total;
  };
const idx: Reader = async (bytes) => (await readIdx(bytes)).data.byteLength;
const IDX = idxBytes([2, 3, 2], Buffer.alloc(24, 7), 0x0b);

/** The densest type, q1_0, decodes to 29 times its size. */
const MOST_GROWTH = 29;
const ALL = ["read", "FORMAT", "UNSUPPORTED"];

test.each<[string, Buffer, Reader, number, string[]]>([
  ["GGUF", fixtureBytes("sample.gguf"), allOf(openGguf), 2000, ALL],
  ["big-endian GGUF", fixtureBytes("big-endian.gguf"), allOf(openGguf), 2000, ALL],
  ["safetensors", fixtureBytes("sample.safetensors"), allOf(openSafetensors), 2000, ALL],
  ["IDX", IDX, idx, 2000, ["read", "FORMAT"]],
  ["IDX, then gzipped,", IDX, (bytes) => idx(gzipSync(bytes)), 200, ["read", "FORMAT"]],
  ["gzipped IDX", gzipSync(IDX), idx, 200, ["read", "FORMAT"]],
])(
  "%s with bytes changed or cut either reads or gives one printable error",
  async (_, original, read, numRuns, expected) => {
    const place = fc.nat(original.length - 1);
    const byte = fc.oneof(fc.nat(255), fc.constantFrom(0, 1, 9, 255, ...Buffer.from('019-"[')));
    const edits = fc.array(fc.tuple(place, byte), { minLength: 1, maxLength: 3 });
    const length = fc.oneof({ weight: 9, arbitrary: fc.constant(original.length) }, { weight: 1, arbitrary: place });
    const outcomes = new Set<string>();
    const check = fc.asyncProperty(edits, length, async (changes, end) => {
      const bytes = Buffer.from(original);
      for (const [at, value] of changes) bytes[at] = value;
      try {
        expect(await read(bytes.subarray(0, end))).toBeLessThanOrEqual(MOST_GROWTH * end);
        outcomes.add("read");
      } catch (error) {
        if (!(error instanceof GgmlError)) throw error;
        expect(error.message).not.toMatch(/\p{Cc}/u);
        outcomes.add(error.code);
      }
    });
    await fc.assert(check, { seed: 1, numRuns });
    expect(outcomes).toEqual(new Set(expected));
  },
);
