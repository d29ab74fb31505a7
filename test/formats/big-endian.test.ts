import { type DType, openGguf } from "ggml-ts/gguf";
import { expect, test } from "vitest";
import { LAYOUTS, type QuantizedDType } from "../../src/dtypes/layout.js";
import { bytesIn, fixture, valuesIn } from "./support.js";

/**
 * Each block as ggml's decoders load it, in the notation of Python's struct: B is a byte, H has two and I four.
 * Some fields that ggml declares as bytes or halves are loaded as words: q5's high bits, and the xxs types' signs.
 */
const LOADS: Record<QuantizedDType | "bf16", string> = {
  bf16: "H",
  q1_0: "H 16B",
  q2_0: "H 16B",
  q4_0: "H 16B",
  q4_1: "2H 16B",
  q5_0: "H I 16B",
  q5_1: "2H I 16B",
  q8_0: "H 32B",
  q8_1: "2H 32B",
  q2_k: "80B 2H",
  q3_k: "108B H",
  q4_k: "2H 140B",
  q5_k: "2H 172B",
  q6_k: "208B H",
  q8_k: "I 256B 16H",
  iq1_s: "H 32B 8H",
  iq1_m: "48B 4H",
  iq2_xxs: `H${" 4B I".repeat(8)}`,
  iq2_xs: "H 32H 8B",
  iq2_s: "H 80B",
  iq3_xxs: "H 64B 8I",
  iq3_s: "H 108B",
  iq4_nl: "H 16B",
  iq4_xs: "2H 132B",
  tq1_0: "52B H",
  tq2_0: "64B H",
  mxfp4: "17B",
  nvfp4: "36B",
};

function widthsOf(loads: string): number[] {
  return loads
    .split(" ")
    .flatMap((run) => Array(Number(run.slice(0, -1) || 1)).fill(2 ** "BHI".indexOf(run.slice(-1))));
}

/** A big-endian file with no keys, and one tensor "t" of one axis. */
function bigEndianFile(dtype: DType, littleEndian: Uint8Array, widths: number[]): Buffer {
  const { ggmlId, blockLength, blockBytes } = LAYOUTS[dtype];
  const header = Buffer.alloc(64);
  header.write("GGUF");
  header.writeUInt32BE(3, 4);
  header.writeBigUInt64BE(1n, 8);
  header.writeBigUInt64BE(1n, 24);
  header.write("t", 32);
  header.writeUInt32BE(1, 33);
  header.writeBigUInt64BE(BigInt((littleEndian.length / blockBytes) * blockLength), 37);
  header.writeUInt32BE(Number(ggmlId), 45);
  const data = Buffer.from(littleEndian);
  for (let at = 0; at < data.length; ) {
    for (const width of widths) {
      data.subarray(at, at + width).reverse();
      at += width;
    }
  }
  return Buffer.concat([header, data]);
}

const blocks = await openGguf(fixture("blocks.gguf"));

test.each(Object.entries(LOADS) as [DType, string][])("big-endian %s", async (dtype, loads) => {
  const widths = widthsOf(loads);
  expect(widths.reduce((sum, width) => sum + width)).toBe(LAYOUTS[dtype].blockBytes);
  const [bytes, values] =
    dtype === "bf16"
      ? [Uint8Array.of(0xc0, 0x3f, 0x20, 0xc1), [1.5, -10]]
      : [await bytesIn(blocks, `${dtype}.random`), await valuesIn(blocks, `${dtype}.decoded`)];
  const file = await openGguf(bigEndianFile(dtype, bytes, widths));
  expect(await bytesIn(file, "t")).toEqual(bytes);
  expect(await valuesIn(file, "t")).toEqual(values);
});
