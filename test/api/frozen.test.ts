import { grad, type Tensor, tensor, type Variable } from "ggml-ts";
import { describe, expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";
import { held, i32, values } from "./support.js";

// The rows fill no whole number of panels.
const [ROWS, DEPTH] = [70, 64];
const times = <T>(count: number, make: (index: number) => T): T[] => Array.from({ length: count }, (_, i) => make(i));
const dot = (a: number[], b: number[]): number => a.reduce((sum, value, i) => sum + value * b[i], 0);

/** Whole numbers whose extreme in each block gives a scale of 1, so that every format holds them exactly. */
function exactRows(count: number, extreme: number, seed: number): number[][] {
  return times(count, (row) =>
    times(DEPTH, (i) => (i % 32 === row % 32 ? extreme : ((row * row + i * seed + row * i) % 13) - 6)),
  );
}

const activations = exactRows(3, 127, 5);
const product = (rows: number[][], from = 0): number[] =>
  activations.flatMap((x) => rows.map((row) => dot(x.slice(from), row.slice(from))));

await describeEachDevice((device) => {
  const packs = device.info.backend !== "reference";
  const isPacked = (weight: Variable): boolean => weight.storage.packing !== undefined;
  const compute = async (result: Tensor): Promise<number[]> => values(await device.evaluate(result));
  const x = tensor(activations);

  describe.each([
    ["f32", 127],
    ["f16", 127],
    ["q8_0", 127],
    ["q4_0", -8],
  ] as const)("a frozen %s weight", (dtype, extreme) => {
    const rows = exactRows(ROWS, extreme, 3);
    const make = (frozen = true): Variable =>
      device.variable({ data: rows.flat(), shape: [ROWS, DEPTH], dtype }, { frozen });

    const checks: Record<string, (weight: Variable) => Promise<void>> = {
      read: async (weight) => expect(await held(weight)).toEqual(rows.flat()),
      async readBytes(weight) {
        const plain = new Uint8Array(weight.storage.byteLength);
        await make(false).readBytes(plain);
        for (const [offset, length] of [
          [0, 0],
          [1, 1],
          [33, plain.length - 40],
          [plain.length - 7, 7],
          [plain.length, 0],
        ]) {
          const target = new Uint8Array(length);
          await weight.readBytes(target, offset);
          expect(target.join()).toBe(plain.subarray(offset, offset + length).join());
        }
      },
      "row look-up": async (weight) =>
        expect(await compute(weight.getRows(tensor(i32(69, 0, 17))))).toEqual([rows[69], rows[0], rows[17]].flat()),
      "an aligned view": async (weight) =>
        expect(await compute(x.linear(weight.slice(0, 32, 67)))).toEqual(product(rows.slice(32, 67))),
      gradient: async (weight) =>
        expect(await compute(grad(x.linear(weight).sum(), x))).toEqual(
          activations.flatMap(() => times(DEPTH, (i) => rows.reduce((sum, row) => sum + row[i], 0))),
        ),
      async "the gradient of a transposed input"(weight) {
        const columns = tensor(times(DEPTH, (i) => activations.map((row) => row[i])));
        expect(await compute(grad(columns.transpose().linear(weight).sum(), columns))).toEqual(
          times(DEPTH, (i) => activations.map(() => rows.reduce((sum, row) => sum + row[i], 0))).flat(),
        );
      },
      async "a batch of gradients"(weight) {
        const halves = weight.slice(0, 0, 64).reshape([2, 32, DEPTH]);
        const inputs = tensor([activations, activations]);
        const sums = (from: number): number[] =>
          times(DEPTH, (i) => rows.slice(from, from + 32).reduce((sum, row) => sum + row[i], 0));
        expect(await compute(grad(inputs.matmul(halves.transpose()).sum(), inputs))).toEqual(
          [0, 32].flatMap((from) => activations.flatMap(() => sums(from))),
        );
      },
      "an unaligned view": async (weight) =>
        expect(await compute(x.linear(weight.slice(0, 3, 40)))).toEqual(product(rows.slice(3, 40))),
      "a view of columns": async (weight) =>
        expect(await compute(x.slice(1, 32).linear(weight.slice(1, 32)))).toEqual(product(rows, 32)),
      "an elementwise use": async (weight) =>
        expect(await compute(weight.add(1))).toEqual(rows.flat().map((value) => value + 1)),
    };
    const keepPacked = ["read", "readBytes", "row look-up", "an aligned view"];

    test.each(Object.keys(checks))("%s is right before and after packing", async (name) => {
      await checks[name](make());
      const weight = make();
      const { variableBytes } = device.stats;
      expect(await compute(x.linear(weight))).toEqual(product(rows));
      expect([isPacked(weight), device.stats.variableBytes]).toEqual([packs, variableBytes]);
      await checks[name](weight);
      if (keepPacked.includes(name) || name.includes("gradient")) expect(isPacked(weight)).toBe(packs);
      expect(await compute(x.linear(weight))).toEqual(product(rows));
    });

    test("can be written once packed, and is packed again", async () => {
      const weight = make();
      const program = device.compile(() => x.linear(weight));
      const other = exactRows(ROWS, extreme, 4);
      const [before, , after] = await Promise.all([
        program.run(),
        weight.write({ data: other.flat(), shape: [ROWS, DEPTH] }),
        program.run(),
      ]);
      expect([values(before), values(after), isPacked(weight)]).toEqual([product(rows), product(other), packs]);
    });

    test("two programs that want different forms settle on one", async () => {
      const weight = make();
      const [whole, part] = [weight, weight.slice(0, 3, 40)].map((each) => device.compile(() => x.linear(each)));
      const plans: number[] = [];
      for (let round = 0; round < 4; round++) {
        expect([values(await whole.run()), values(await part.run())]).toEqual([
          product(rows),
          product(rows.slice(3, 40)),
        ]);
        plans.push(device.stats.plans);
      }
      expect(plans[3]).toBe(plans[1]);
    });

    test("one program takes packed and plain weights in turn, with a plan for each", async () => {
      const [packed, plain] = [make(), make()];
      const program = device.compile((weight: Tensor) => x.linear(weight));
      await program.run(plain);
      await checks["an unaligned view"](plain);
      const plans: number[] = [];
      for (const weight of [packed, plain, packed, plain]) {
        expect(values(await program.run(weight))).toEqual(product(rows));
        plans.push(device.stats.plans);
      }
      expect(plans[3]).toBe(plans[1]);
    });
  });
});
