import { expertLinear, type Tensor, tensor, zeros } from "ggml-ts";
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
  }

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
