// Work that is large enough to be laid out in a special way: with transposed operands, or over many narrow rows.
import { concat, type DType, openDevice, type Tensor, tensor, where } from "ggml-ts";
import { afterAll, describe, expect, test } from "vitest";
import { evaluateGuarded } from "../support/guarded-backend.js";
import { everyTarget } from "../support/kernels.js";

/** Small integers, so that every result is exact in any order of summation. */
function integers(shape: number[], dtype: DType = "f32", seed = 1): Tensor {
  const data = new Float32Array(shape.reduce((a, b) => a * b));
  for (let i = 0; i < data.length; i++) data[i] = ((Math.imul(i + seed, 0x9e3779b1) >>> 20) % 23) - 11;
  return tensor({ data, shape }, { dtype });
}

const [x, y] = [integers([301, 75]), integers([75, 301], "f32", 2)];
const cube = integers([19, 35, 41]);

const CASES: Record<string, () => Tensor> = {
  "one transposed operand": () => x.transpose().add(y),
  "a transposed result": () => x.transpose().sub(y.transpose().contiguous().transpose().mul(2)),
  "a transposed part of a result": () =>
    concat([x.transpose().add(y.flip(1).transpose().contiguous().transpose()), y], 1),
  "a transposed operand that is broadcast": () => integers([3, 75, 301]).mul(x.transpose()),
  "operands along three axes": () =>
    cube.add(integers([41, 19, 35]).permute([1, 2, 0])).mul(integers([35, 41, 19]).permute([2, 0, 1])),
  "a flipped and transposed operand": () => x.flip(0).transpose().add(y),
  "rows of a power of two": () =>
    integers([512, 40])
      .transpose()
      .add(integers([40, 512])),
  "a reduction along the lanes": () => x.transpose().mul(y).add(y.abs()).sum(1),
  "a reduction across the lanes": () => x.transpose().mul(y).sum(0),
  "a reduction whose result is used": () =>
    x
      .transpose()
      .sub(x.transpose().max(1, { keepDims: true }))
      .add(y),
  "a transposed mask": () => where(integers([301, 75], "bool").transpose(), y, 0),
  ...Object.fromEntries(
    (["f16", "bf16", "i32", "i16", "i8", "bool"] as const).flatMap((dtype) => [
      [`a transposing copy of ${dtype}`, () => integers([43, 21], dtype).transpose().contiguous()],
      [`a transposed operand of ${dtype}`, () => integers([301, 75], dtype).transpose().add(y)],
      [`a transposed result of ${dtype}`, () => x.transpose().to(dtype)],
    ]),
  ),
  "a long sum of squares": () => integers([70_001]).square().sum(),
  "a long list of single elements": () => integers([3, 12]).gather(1, integers([3, 131], "i32").abs()),
  "a long list of narrow rows, added": () =>
    integers([12, 3]).withRowsAdded(integers([131], "i32").abs(), integers([131, 3])),
  "a sum of narrow rows": () => integers([4_131, 3]).sum(0),
  "a sum of narrow rows, with one left over": () => integers([2, 2_081, 2, 5]).sum(1),
  "a minimum of narrow rows": () =>
    integers([2_050, 15])
      .add(integers([2_050, 1]).cumsum(0))
      .min(0),
};

const reference = await openDevice({ backend: "reference" });
afterAll(() => reference.dispose());

describe.each(Object.entries(CASES))("%s", async (_, build) => {
  const result = build();
  const { data } = await reference.evaluate(result);
  test.each(everyTarget)("$name $target.name", async (engine) => {
    const [actual] = await evaluateGuarded(engine, [result], 3);
    expect(actual.length).toBe(data.length);
    expect(actual.findIndex((value, i) => value !== data[i])).toBe(-1);
  });
});

describe.each(everyTarget)("$name $target.name", (engine) => {
  test.each([0, 77, 130])("a bad index at %i of a long list fails the run", async (position) => {
    for (const index of [12, -1, 2 ** 31 - 1, -(2 ** 31)]) {
      const picked = integers([12]).gather(0, tensor(new Int32Array(131).fill(11).with(position, index)));
      await expect(evaluateGuarded(engine, [picked], 1)).rejects.toThrow(`index ${index} is out of range`);
    }
  });
});
