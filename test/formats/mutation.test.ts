import fc from "fast-check";
import { GgmlError, openGguf, openSafetensors } from "ggml-ts/gguf";
import { expect, test } from "vitest";
import { fixtureBytes } from "./support.js";

test.each([
  ["sample.gguf", openGguf],
  ["big-endian.gguf", openGguf],
  ["sample.safetensors", openSafetensors],
])("%s with bytes changed either reads or gives one printable error", async (name, open) => {
  const original = fixtureBytes(name);
  const byte = fc.oneof(fc.nat(255), fc.constantFrom(0, 1, 9, 255, ...Buffer.from('019-"[')));
  const edits = fc.array(fc.tuple(fc.nat(original.length - 1), byte), { minLength: 1, maxLength: 3 });
  const outcomes = new Set<string>();
  const check = fc.asyncProperty(edits, async (changes) => {
    const bytes = Buffer.from(original);
    for (const [at, value] of changes) bytes[at] = value;
    try {
      const file = await open(bytes);
      for (const tensor of file.tensors) await file.read(tensor.name);
      outcomes.add("read");
    } catch (error) {
      if (!(error instanceof GgmlError)) throw error;
      expect(error.message).not.toMatch(/\p{Cc}/u);
      outcomes.add(error.code);
    }
  });
  await fc.assert(check, { seed: 1, numRuns: 2000 });
  expect(outcomes).toEqual(new Set(["read", "FORMAT", "UNSUPPORTED"]));
});
