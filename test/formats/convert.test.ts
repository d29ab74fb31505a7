import fc from "fast-check";
import { convertTensors, type DType, openGguf, tensorsOf } from "ggml-ts/gguf";
import { expect, test } from "vitest";
import { bytesIn, expectError, fixture } from "./support.js";

const file = await openGguf(fixture("codecs.gguf"));
const only = (wanted: string, dtype: DType) =>
  convertTensors(file, ({ name }) => (name === wanted ? dtype : undefined));

test.each<[string, DType, string]>([
  ["source", "q8_0", "q8_0"],
  ["source", "q4_0", "q4_0"],
  ["source", "bf16", "bf16"],
  ["q4_0", "f32", "q4_0.decoded"],
  ["f16", "f32", "f16.decoded"],
])("any byte range of %s as %s is that of gguf-py's %s", async (name, dtype, expected) => {
  const converted = only(name, dtype);
  const whole = await bytesIn(file, expected);
  const check = fc.asyncProperty(fc.nat(whole.length), fc.nat(200), async (start, length) => {
    const part = new Uint8Array(Math.min(length, whole.length - start));
    await converted.readBytes(name, part, start);
    expect(part).toEqual(whole.slice(start, start + length));
  });
  await fc.assert(check, { seed: 1, numRuns: 60 });
  expect(await bytesIn(converted, name)).toEqual(whole);
});

test("reads of many chunks, side by side, are right and let timers run", async () => {
  const repeats = 2000;
  const source = await bytesIn(file, "source");
  const data = new Float32Array(new Uint8Array(Buffer.alloc(repeats * source.length, source)).buffer);
  const shape = [data.length];
  const tensors = tensorsOf({ q8_0: { data, shape, dtype: "q8_0" }, q4_0: { data, shape, dtype: "q4_0" } });
  let turns = 0;
  const timer = setInterval(() => turns++, 0);
  const results = await Promise.all(["q8_0", "q4_0"].map((name) => bytesIn(tensors, name)));
  clearInterval(timer);
  expect(turns).toBeGreaterThan(0);
  for (const [i, name] of ["q8_0", "q4_0"].entries()) {
    const once = await bytesIn(file, name);
    expect(Buffer.alloc(repeats * once.length, once).equals(results[i])).toBe(true);
  }
});

test("wide integers do not pass through f32", async () => {
  const tensors = tensorsOf({ ids: { data: BigInt64Array.of(16_777_217n), shape: [1], dtype: "i32" } });
  expect(new Int32Array((await bytesIn(tensors, "ids")).buffer)).toEqual(Int32Array.of(16_777_217));
});

test("a value that cannot be quantised is named by tensor and index", async () => {
  const data = new Float32Array(2 ** 20);
  data[1_000_001] = Infinity;
  const tensors = convertTensors(tensorsOf({ w: { data, shape: [1024, 1024] } }), () => "q4_0");
  await expectError(bytesIn(tensors, "w"), "ARGUMENT", /tensor "w".*Infinity at index 1000001/);
});

test("impossible conversions are refused before any reading", async () => {
  const data = new Float32Array(64);
  await expectError(() => tensorsOf({ w: { data, shape: [32, 2], dtype: "q8_0" } }), "SHAPE", /"w".*of 32.*\[32, 2\]/);
  await expectError(() => tensorsOf({ w: { data, shape: [3, 3] } }), "SHAPE", /takes 9 values.*has 64/);
  await expectError(() => tensorsOf({ w: { data, shape: [-8, -8] } }), "SHAPE", /whole numbers/);
  await expectError(() => tensorsOf({ w: data as never }), "ARGUMENT", /\{ data, shape \}/);
  await expectError(() => only("source", "q9" as DType), "DTYPE", /"source".*unknown dtype "q9"/);
});
