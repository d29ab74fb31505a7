import { type DType, type Tensor, tensor } from "ggml-ts";
import { expect, test } from "vitest";
import { bytesFor } from "../../src/dtypes/layout.js";
import { decoded, encoded } from "../dtypes/support.js";
import { describeEachDevice } from "../support/each-device.js";

const WIDTH = 256;
const data = Float32Array.from({ length: 9 * WIDTH }, (_, i) => Math.sin(i * i) * (1 + (i >> 8)));
const rowsOf = (values: Float32Array): Tensor => tensor({ data: values, shape: [values.length / WIDTH, WIDTH] });
const row = (index: number): number[] => [...data.subarray(index * WIDTH, (index + 1) * WIDTH)];

await describeEachDevice(
  (device) => {
    async function expectOnlyKernels(body: () => Tensor | undefined): Promise<void> {
      const { steps } = await device.compile(body).explain();
      expect(new Set(steps.map(({ backend }) => backend))).toEqual(new Set([device.info.backend]));
    }

    // Their blocks are whole words, whole pairs of bytes, and an odd number of bytes.
    test.each<DType>(["q4_k", "q8_0", "q5_0", "mxfp4", "iq2_xs"])("%s: assign, setRows and withRows", async (dtype) => {
      const table = device.variable({ shape: [9, WIDTH], dtype });
      const indices = tensor({ data: Int32Array.of(7, 2, 7), shape: [3] });
      const write = (): undefined => {
        table.assign(rowsOf(data).flip(0).to(dtype));
        table.setRows(indices, rowsOf(data).slice(0, 3, 6));
      };
      await expectOnlyKernels(write);
      await device.compile(write).run();
      const stored = new Uint8Array(bytesFor(dtype, data.length));
      await table.readBytes(stored);
      expect([...stored]).toEqual([...encoded(dtype, Float32Array.from([8, 7, 4, 5, 4, 3, 2, 5, 0].flatMap(row)))]);

      const updated = (): Tensor => table.slice(0, 1).withRows(indices, rowsOf(data).slice(0, 0, 3));
      await expectOnlyKernels(updated);
      const expected = decoded(dtype, encoded(dtype, Float32Array.from([7, 4, 1, 4, 3, 2, 5, 2].flatMap(row))));
      const actual = (await device.evaluate(updated())).data;
      expect(expected.findIndex((value, i) => value !== actual[i])).toBe(-1);
    });

    test("integers, f64 and another quantised type are quantised through f32", async () => {
      const integers = data.map((_, i) => (i % 32 === 0 ? 127 : (i % 11) - 5));
      for (const from of ["i32", "f64", "q8_0"] as const) {
        const convert = (): Tensor => tensor({ data: integers, shape: [9, WIDTH], dtype: from }).to("q8_1");
        await expectOnlyKernels(convert);
        expect((await device.evaluate(convert())).data).toEqual(integers);
      }
    });

    test.each([
      [Number.NaN, "the value NaN at index %i is not finite"],
      [-(2 ** 40), "the value -1099511627776 at index %i is too large for a block's scale"],
    ])("%f is refused with the scalar encoder's words", async (bad, words) => {
      const spoilt = rowsOf(data.with(5 * WIDTH + 70, bad)).slice(0, 2);
      const refusal = (op: string, index: number) => ({
        code: "ARGUMENT",
        message: `${op}: cannot quantise to q5_0: ${words.replace("%i", String(index))}`,
      });
      await expect(device.evaluate(spoilt.to("q5_0"))).rejects.toMatchObject(refusal("to", 3 * WIDTH + 70));
      const table = device.variable({ shape: [7, WIDTH], dtype: "q5_0" });
      const update = table.withRows(tensor({ data: new Int32Array(7), shape: [7] }), spoilt);
      await expect(device.evaluate(update)).rejects.toMatchObject(refusal("withRows", 70));
    });
  },
  ({ threads }) => threads === 1,
);
