// Each kernel against the reference backend, on this GPU as it is, and on the least that a GPU can be.
import { attention, compare, conv2d, type Device, type DType, grad, openDevice, type Tensor, tensor } from "ggml-ts";
import { afterAll, describe, expect, test } from "vitest";
import { DTYPES, isQuantized } from "../../src/dtypes/layout.js";
import { gpuForTest, LEAST, openGpu, wave } from "./support.js";

const reference = await openDevice({ backend: "reference" });
afterAll(() => reference.dispose());

type Input = ReturnType<typeof wave> & { dtype?: DType };

async function check(device: Device, inputs: Input[], build: (...variables: Tensor[]) => Tensor[]): Promise<void> {
  const [program, oracle] = [device, reference].map((each) => {
    const variables = inputs.map((input) => each.variable(input));
    return each.compile(() => build(...variables));
  });
  const [actual, expected] = await Promise.all([program.run(), oracle.run()]);
  for (const [i, result] of actual.entries())
    expect(compare(result, expected[i]).nmse, `result ${i}`).toBeLessThan(1e-11);
  expect(new Set((await program.explain()).steps.map(({ backend }) => backend))).toEqual(new Set(["webgpu"]));
}

const ints = (values: number[]): Tensor => tensor(values, { dtype: "i32" });
const COMMON: DType[] = ["f32", "f16", "q8_0", "q4_0", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k"];

describe.each([
  ["as it is", {}],
  ["at the least", LEAST],
])("a GPU %s", async (_, limits) => {
  const { device } = await openGpu(limits);
  afterAll(() => device.dispose());

  test.each(limits === LEAST ? (["f32", "f16", "q4_0", "q6_k"] as const) : COMMON)(
    "multiplies by %s weights where they lie",
    (dtype) =>
      check(device, [wave([70, 512]), { ...wave([131, 512], 2), dtype }, wave([70, 131], 3)], (x, weight, g) => [
        x.linear(weight),
        x.slice(0, 0, 3).linear(weight),
        g.matmul(weight),
        weight.getRows(ints([130, 0, 64, 0])),
      ]),
  );

  test("attends over a cache in f16 and q8_0, with grouped heads and live lengths", () =>
    check(
      device,
      [
        wave([2, 6, 37, 32]),
        { ...wave([2, 2, 150, 32], 2), dtype: "f16" },
        { ...wave([2, 2, 150, 96], 3), dtype: "q8_0" },
      ],
      (q, k, v) =>
        [q, q.slice(2, 0, 1)].map((each) => attention(each, k, v, { causal: true, length: ints([150, 67]) })),
    ));

  test.each([true, false])("attends within a window, causal: %s", (causal) =>
    check(device, [wave([2, 2, 150, 8]), wave([2, 1, 160, 8], 2), wave([2, 1, 160, 8], 3)], (q, k, v) =>
      [q, q.slice(2, 0, 1)].map((each) => attention(each, k, v, { causal, window: 70, length: ints([155, 67]) })),
    ),
  );

  test("convolves, with both gradients", () =>
    check(device, [wave([6, 4, 19, 23]), wave([10, 2, 3, 2], 2), wave([10], 3)], (x, weight, bias) => {
      const y = conv2d(x, weight, { bias, groups: 2, stride: [2, 1], padding: 1, dilation: [1, 2] });
      return [y, ...grad(y.square().sum(), [x, weight, bias])];
    }));

  test("reduces short, long and strided rows", () =>
    check(device, [wave([5, 5000]), wave([1100, 40], 2)], (long, tall) => [
      long.softmax(),
      long.max(0),
      tall.square().sum(0),
      tall.min(1),
    ]));

  test("adds to and sets repeated rows of a large table", () =>
    check(device, [wave([900, 50]), wave([4, 50], 2)], (table, rows) => [
      table.withRowsAdded(ints([899, 3, 899, 400]), rows),
      table.withRows(ints([899, 3, 899, 400]), rows),
    ]));
});

test.each(DTYPES.filter(isQuantized))("decodes %s as the reference does", async (dtype) => {
  const { device } = await gpuForTest();
  await check(device, [{ ...wave([3, 256]), dtype }], (weight) => [weight.to("f32")]);
});

test("handles a tensor above the binding limit, in a dispatch of more than 65,535 groups", async () => {
  const { device, gpu } = await gpuForTest({ pageBytes: 2 ** 27 });
  const [rows, width] = [2 ** 15 + 100, 1024];
  expect((rows * width) / 64).toBeGreaterThan(gpu.limits.maxComputeWorkgroupsPerDimension);
  const table = device.variable({ shape: [rows, width] });
  const numbers = { data: Float32Array.from({ length: rows }, (_, row) => row), shape: [rows, 1] };
  await device.compile(({ numbers }) => table.assign(table.add(numbers))).run({ numbers });
  const { sums, last } = await device.evaluate({
    sums: tensor(new Array(width).fill(0.25)).linear(table),
    last: table.getRows(ints([rows - 1])),
  });
  expect(sums.data).toEqual(numbers.data.map((row) => 256 * row));
  expect(new Set(last.data)).toEqual(new Set([rows - 1]));
});
