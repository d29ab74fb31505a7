import fc from "fast-check";
import { type GgufInput, type GgufType, ggufBytes, ggufValue, openGguf } from "ggml-ts/gguf";
import { expect, test } from "vitest";

const integer = (bits: number, isSigned: boolean): fc.Arbitrary<GgufInput> => {
  const min = isSigned ? -(2n ** BigInt(bits - 1)) : 0n;
  return fc.bigInt({ min, max: min + 2n ** BigInt(bits) - 1n }).map((value) => (bits === 64 ? value : Number(value)));
};
const text = fc.string({ unit: "binary" });
const SCALARS: [string, fc.Arbitrary<GgufInput>][] = [
  ...[8, 16, 32, 64].flatMap((bits): typeof SCALARS => [
    [`u${bits}`, integer(bits, false)],
    [`i${bits}`, integer(bits, true)],
  ]),
  ["f32", fc.float()],
  ["f64", fc.double()],
  ["bool", fc.boolean()],
  ["string", text],
];
const typed = (type: string, value: fc.Arbitrary<GgufInput>) =>
  fc.record({ type: fc.constant(type as GgufType), value });
const entry = fc.oneof(
  ...SCALARS.flatMap(([type, value]) => [typed(type, value), typed(`${type}[]`, fc.array(value))]),
  typed("array[]", fc.array(fc.array(text, { minLength: 1 }))),
);
const key = fc.oneof(fc.string({ unit: "binary", minLength: 1 }), fc.constantFrom("__proto__", "constructor", "0"));

test("any keys come back in their order, with their types and values, and rewrite to the same bytes", async () => {
  const pairs = fc.uniqueArray(fc.tuple(key, entry), { selector: ([name]) => name });
  const check = fc.asyncProperty(pairs, async (entries) => {
    const given = new Map(entries.map(([name, { type, value }]) => [name, ggufValue(type, value)]));
    const bytes = await ggufBytes({ metadata: given });
    const { metadata } = await openGguf(bytes);
    const read = [...metadata].map(([name, value]) => [name, { type: metadata.entry(name)?.type, value }]);
    expect(read).toEqual(entries);
    expect(await ggufBytes({ metadata })).toEqual(bytes);
  });
  await fc.assert(check, { seed: 1, numRuns: 200 });
});
