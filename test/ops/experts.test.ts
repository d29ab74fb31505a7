import { expertLinear, grad, type Tensor, tensor, zeros } from "ggml-ts";
import { expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";
import { engines } from "../support/kernels.js";

const times = <T>(count: number, make: (index: number) => T): T[] => Array.from({ length: count }, (_, i) => make(i));
const ids = (data: number[], shape = [data.length]) => ({ data: Int32Array.from(data), shape });

/** Whole numbers whose extreme in each block gives a scale of 1, so that the products are exact in every format. */
function exactRows(count: number, depth: number, extreme: number): number[][] {
  return times(count, (row) =>
    times(depth, (i) => (i % 32 === row % 32 ? extreme : ((row * row + i * (row + 3)) % 13) - 6)),
  );
}

const SIZES = [
  { title: "one token", experts: 8, outputs: 48, depth: 64, tokens: 1, used: 3 },
  { title: "rows that fill no panel", experts: 3, outputs: 13, depth: 32, tokens: 23, used: 2 },
  { title: "rows that fill only narrow panels", experts: 3, outputs: 24, depth: 32, tokens: 5, used: 2 },
  { title: "several groups for an expert", experts: 2, outputs: 32, depth: 32, tokens: 450, used: 1 },
  { title: "groups of every small size", experts: 14, outputs: 48, depth: 64, tokens: 60, used: 2 },
  { title: "several blocks of weights", experts: 2, outputs: 176, depth: 1056, tokens: 19, used: 1 },
];

await describeEachDevice((device) => {
  const panelRows = engines.find(({ name }) => name === device.info.backend)?.target.lanes;

  for (const [dtype, extreme] of [
    ["f32", 7],
    ["f16", 7],
    ["q8_0", 127],
    ["q4_0", -8],
  ] as const) {
    test.each(SIZES)(`${dtype} experts: $title`, async ({ experts, outputs, depth, tokens, used }) => {
      const rows = exactRows(tokens, depth, 127);
      const weights = exactRows(experts * outputs, depth, extreme);
      const x = { data: Float32Array.from(rows.flat()), shape: [tokens, 1, depth] };
      const routings = [
        times(tokens * used, (i) => ((i * i + i) % 11) % experts),
        times(tokens * used, () => experts - 1),
        // Expert `e` gets `e` rows, and the last one all the rest.
        times(tokens * used, (i) => Math.min(experts - 1, Math.floor((Math.sqrt(8 * i + 1) + 1) / 2))),
      ];
      const expected = routings.map((chosen) =>
        chosen.flatMap((id, use) => {
          const row = rows[Math.floor(use / used)];
          return times(outputs, (n) => weights[id * outputs + n].reduce((sum, w, i) => sum + w * row[i], 0));
        }),
      );
      for (const frozen of [false, true]) {
        const weight = device.variable({ data: weights.flat(), shape: [experts, outputs, depth], dtype }, { frozen });
        const program = device.compile(([x, chosen]: Tensor[]) => expertLinear(x, weight, chosen));
        for (const [i, chosen] of routings.entries()) {
          expect((await program.run([x, ids(chosen, [tokens, used])])).data).toEqual(Float32Array.from(expected[i]));
        }
        expect(weight.storage.packing !== undefined).toBe(
          panelRows !== undefined && frozen && outputs % panelRows === 0,
        );
      }
    });

    test.each(SIZES)(`the input's gradient reads frozen ${dtype} experts as they are: $title`, async (sizes) => {
      const { experts, outputs, depth, tokens, used } = sizes;
      const [weights, seeds] = [exactRows(experts * outputs, depth, extreme), exactRows(tokens * used, outputs, 7)];
      const chosen = times(tokens * used, (i) => ((i * i + i) % 11) % experts);
      const expected = new Float32Array(tokens * depth);
      for (const [use, id] of chosen.entries()) {
        const row = Math.floor(use / used) * depth;
        for (const [n, g] of seeds[use].entries()) {
          for (let i = 0; i < depth; i++) expected[row + i] += g * weights[id * outputs + n][i];
        }
      }
      const shape = [experts, outputs, depth];
      const weight = device.variable({ data: weights.flat(), shape, dtype }, { frozen: true });
      const seed = tensor({ data: seeds.flat(), shape: [tokens, used, outputs] });
      const program = device.compile(([x, chosen]: Tensor[]) => {
        const y = expertLinear(x, weight, chosen);
        return [grad(y.mul(seed).sum(), x), y];
      });
      const x = { data: new Float32Array(tokens * depth), shape: [tokens, 1, depth] };
      expect((await program.run([x, ids(chosen, [tokens, used])]))[0].data).toEqual(expected);
      // A copy in f32 could not read panels, and would unpack them.
      expect(weight.storage.packing !== undefined).toBe(panelRows !== undefined && outputs % panelRows === 0);
    });
  }

  test.each([
    { title: "edge tiles and an idle expert", dtype: "f32", experts: 4, outputs: 13, depth: 29, tokens: 9 },
    { title: "several blocks of rows", dtype: "f32", experts: 2, outputs: 9, depth: 48, tokens: 300 },
    { title: "several tasks and blocks of columns", dtype: "f32", experts: 3, outputs: 260, depth: 1030, tokens: 4 },
    { title: "f64", dtype: "f64", experts: 3, outputs: 7, depth: 19, tokens: 140 },
  ] as const)("the experts' gradient: $title", async ({ dtype, experts, outputs, depth, tokens }) => {
    const [rows, seeds] = [exactRows(tokens, depth, 7), exactRows(2 * tokens, outputs, 7)];
    const x = tensor({ data: rows.flat(), shape: [tokens, 1, depth], dtype });
    const seed = tensor({ data: seeds.flat(), shape: [tokens, 2, outputs], dtype });
    const weight = zeros([experts, outputs, depth], { dtype });
    const program = device.compile((chosen: Tensor) => grad(expertLinear(x, weight, chosen).mul(seed).sum(), weight));
    for (const chosen of [times(2 * tokens, (i) => ((i * i + i) % 3) % experts), times(2 * tokens, () => 1)]) {
      const expected = new Float64Array(weight.size);
      for (const [use, id] of chosen.entries()) {
        for (const [n, g] of seeds[use].entries()) {
          for (const [i, value] of rows[use >> 1].entries()) expected[(id * outputs + n) * depth + i] += g * value;
        }
      }
      const { data } = await program.run(ids(chosen, [tokens, 2]));
      expect(expected.findIndex((value, i) => value !== data[i])).toBe(-1);
    }
  });

  test("an infinite row reaches only the gradient of its own expert", async () => {
    const [x, weight] = [tensor([[Number.POSITIVE_INFINITY], [2]]), zeros([3, 1, 1])];
    const gradient = grad(expertLinear(x, weight, tensor(ids([0, 2]))).sum(), weight);
    expect([...(await device.evaluate(gradient)).data]).toEqual([Number.POSITIVE_INFINITY, 0, 2]);
  });

  test("an id out of range rejects the run, and the next run is right", async () => {
    const program = device.compile((chosen: Tensor) => expertLinear(tensor([2]), tensor([[[3]], [[5]]]), chosen));
    for (const id of [2, -1, 2 ** 31 - 1]) {
      await expect(program.run(ids([0, id]))).rejects.toThrow(
        `expertLinear: index ${id} is out of range for an axis of size 2`,
      );
    }
    expect([...(await program.run(ids([1, 0]))).data]).toEqual([10, 6]);
  });
});

test("shapes that do not fit are refused while building", () => {
  const chosen = tensor(ids([0, 0, 0, 0, 0, 0], [3, 2]));
  expect(() => expertLinear(zeros([3, 4]), zeros([2, 5, 4]), chosen)).toThrow("use x.unsqueeze(-2)");
  expect(() => expertLinear(zeros([3, 1, 4]), zeros([2, 4, 5]), chosen)).toThrow(
    "[experts, outputs, 4], not [2, 4, 5]",
  );
  expect(() => expertLinear(zeros([3, 4]), zeros([2, 5, 4]), zeros([3]))).toThrow("the ids must be integers");
});
