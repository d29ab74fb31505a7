import { openGguf } from "ggml-ts/gguf";
import { describe, expect, test } from "vitest";
import { bytesFor } from "../../src/dtypes/layout.js";
import { encodeOnKernels } from "../../src/quantize/kernel-encoder.js";
import { decoded } from "../dtypes/support.js";
import { valuesIn } from "../formats/support.js";
import { engines } from "../support/kernels.js";
import { sharedPath } from "../support/tools.js";

const path = sharedPath("gguf/quants.gguf");

describe("generated encoders", () => {
  test.each(engines)("q4_k on $name loses no more than 1.02 times what ggml does", async (engine) => {
    await using file = await openGguf(path);
    const values = await valuesIn(file, "source");
    const count = values.length;
    const chunk = { name: "source", from: "f32", to: "q4_k", importance: undefined, first: 0, count } as const;
    const bytes = new Uint8Array(bytesFor("q4_k", count));
    await encodeOnKernels(chunk, (stored) => file.readBytes("source", stored, 0), bytes, 1, engine);
    const error = Math.hypot(...decoded("q4_k", bytes).map((value, i) => value - values[i])) / Math.sqrt(count);
    expect(error).toBeLessThanOrEqual(1.02 * (file.metadata.get("quants.rmse.q4_k") as number));
  });
});
