// Faults that users of ggml and its neighbours have reported. Each test is named for the right behaviour.
import {
  attention,
  concat,
  conv1d,
  type DType,
  full,
  grad,
  type HostTensor,
  ones,
  rmsNorm,
  rope,
  type Tensor,
  tensor,
  zeros,
} from "ggml-ts";
import { adamW } from "ggml-ts/train";
import { expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";

const count = (length: number): number[] => Array.from({ length }, (_, i) => i + 1);
const shaped = (shape: number[], data: number[], dtype: DType = "f32"): Tensor => tensor({ data, shape, dtype });
const listOf = ({ data }: HostTensor): number[] => Array.from(data, (value) => value + 0);
const near = (values: number[], digits = 5): unknown[] => values.map((value) => expect.closeTo(value, digits));

await describeEachDevice((device) => {
  const values = async (...tensors: Tensor[]): Promise<number[][]> => (await device.evaluate(tensors)).map(listOf);

  test("a gradient does not depend on what was built before", async () => {
    const x = device.variable(Float32Array.of(1, 2, 3));
    await values(grad(x.exp().sum(), x));
    const loss = x.square().sum();
    expect(await values(loss, grad(loss, x), grad(loss, x))).toEqual([[14], [2, 4, 6], [2, 4, 6]]);
  });

  test("the gradient of a copy has the source's shape", async () => {
    const x = shaped([2, 3], count(6));
    const y = x.transpose().reshape([6]);
    const dx = grad(y.mul(tensor(count(6))).sum(), x);
    expect(dx.shape).toEqual([2, 3]);
    expect(await values(y, dx)).toEqual([
      [1, 4, 2, 5, 3, 6],
      [1, 3, 5, 2, 4, 6],
    ]);
  });

  test("the gradient of a copy between permuted views goes back to each element's source", async () => {
    const x = shaped([4, 3, 2, 1], count(24));
    const y = x.permute([2, 0, 1, 3]).reshape([4, 2, 3, 1]).permute([0, 2, 1, 3]);
    const [moved, dx] = await values(y, grad(y.mul(shaped([4, 3, 2, 1], count(24))).sum(), x));
    expect(moved.slice(0, 6)).toEqual([1, 7, 3, 9, 5, 11]);
    expect(dx).toEqual(count(24).map((value) => moved.indexOf(value) + 1));
  });

  test("graphs that differ only in storage, edges, ops or settings get their own plans", async () => {
    const [a, b] = [device.variable(Float32Array.of(1, 2)), tensor([3, 4])];
    for (const [graph, expected] of [
      [a.mul(2), [2, 4]],
      [b.mul(2), [6, 8]],
      [b.mul(3), [9, 12]],
      [b.add(3), [6, 7]],
      [a.sub(b).mul(a), [-2, -4]],
      [a.sub(b).mul(b), [-6, -8]],
      [b.flip(0).mul(2), [8, 6]],
    ] as const) {
      expect(await values(graph)).toEqual([expected]);
    }
  });

  test("a result that was never computed cannot be read", () => {
    expect(() => Number(ones([1]).exp())).toThrow(/holds no data/);
  });

  test("grouped heads are summed by group", async () => {
    const [a, b] = [shaped([2, 1, 1, 1], [2, 3]), shaped([2, 2, 1, 1], [1, 10, 100, 1000])];
    expect(await values(...grad(b.matmul(a).sum(), [a, b]))).toEqual([
      [11, 1100],
      [2, 2, 3, 3],
    ]);
  });

  test("a rule takes an incoming gradient that is not dense", async () => {
    const data = [-2, -1, -0.5, 0.5, 1, 2];
    const x = shaped([2, 3], data);
    const loss = x
      .silu()
      .transpose()
      .contiguous()
      .mul(shaped([3, 2], count(6)))
      .sum();
    const silu = (value: number): number => value / (1 + Math.exp(-value));
    const slopes = data.map((value, i) => ([1, 3, 5, 2, 4, 6][i] * (silu(value + 1e-5) - silu(value - 1e-5))) / 2e-5);
    expect(await values(grad(loss, x))).toEqual([near(slopes)]);
  });

  test("a gather's gradient counts repeats", async () => {
    const table = shaped([3, 2], count(6));
    expect(await values(grad(table.getRows(tensor(Int32Array.of(1, 1, 0))).sum(), table))).toEqual([
      [1, 1, 2, 2, 0, 0],
    ]);
  });

  test.each([[[[1], [2]]], [[[1, 2]]]])("gradients accumulate over the micro-batches %j", async (batches) => {
    const [w, total] = [device.variable(1), device.variable(0)];
    const optimizer = adamW(w, { learningRate: 0.1, weightDecay: 0.1 });
    const accumulate = device.compile((x: Tensor) =>
      total.assign(total.add(grad(w.mul(x).square().mean(), w).div(batches.length))),
    );
    const apply = device.compile(() => {
      optimizer.step(total);
      total.assign(0);
    });
    for (const [gradient, weight] of [
      [5, 0.89],
      [4.45, 0.781572],
    ]) {
      for (const batch of batches) await accumulate.run(Float32Array.from(batch));
      expect(listOf(await total.read())).toEqual(near([gradient]));
      await apply.run();
      expect(listOf(await w.read())).toEqual(near([weight]));
    }
  });

  test("validation does not run the optimiser", async () => {
    const w = device.variable(1);
    const optimizer = adamW(w);
    const loss = w.mul(2).square();
    await device.compile(() => optimizer.step(grad(loss, w))).explain();
    expect([await values(loss), await values(loss), await values(w)]).toEqual([[[4]], [[4]], [[1]]]);
  });

  test.each(["f32", "f16", "bf16"] as const)("a reduction follows strides in %s", async (dtype) => {
    expect(await values(shaped([2, 3], count(6), dtype).transpose().sum())).toEqual([[21]]);
  });

  test("an axis of size 1 does not make a view look dense", async () => {
    const copies = [
      [1, 8],
      [8, 1],
    ].map((shape) => shaped(shape, count(8)).transpose().contiguous());
    expect(await values(...copies)).toEqual([count(8), count(8)]);
  });

  test("the gradient of rmsNorm does not overwrite an input that it still needs", async () => {
    const [x, g] = [tensor([1, 0, 0, 0]), tensor([1, 0, 0, 0])];
    const dx = grad(rmsNorm(x, { eps: 1e-4 }).mul(g).sum(), x);
    // Keeping one input alive leaves only the other's memory to be reused.
    for (const kept of [[], [x], [g]]) expect((await values(dx, ...kept))[0]).toEqual(near([0.0007995, 0, 0, 0], 6));
  });

  test("reusing memory never writes into a weight", async () => {
    const sum = device.variable(Float32Array.of(1, 2)).add(tensor([10, 10]));
    expect([await values(sum), await values(sum)]).toEqual([[[11, 12]], [[11, 12]]]);
  });

  // It takes seconds to plan, and one-element steps never leave the calling thread.
  if (device.info.threads === 1) {
    test("a chain of 100,000 nodes runs forward and backward", async () => {
      const [x, one] = [tensor([0]), tensor([1])];
      let y = x;
      for (let i = 0; i < 100_000; i++) y = y.add(one);
      expect(await values(y, grad(y, x))).toEqual([[100_000], [1]]);
    });
  }

  test("conv1d keeps batches and channels apart", async () => {
    const y = conv1d(shaped([2, 1, 3], [1, 2, 3, 10, 20, 30]), shaped([2, 1, 2], [1, 1, 1, -1]));
    expect(y.shape).toEqual([2, 2, 2]);
    expect(await values(y)).toEqual([[3, 5, -1, -1, 30, 50, -10, -10]]);
  });

  test("a maximum does not start from zero", async () => {
    expect(await values(shaped([2, 2], [-4, -3, -2, -1]).max())).toEqual([[-1]]);
  });

  test.each<[string, (scores: Tensor, mask: Tensor) => Tensor]>([
    ["plain", (scores, mask) => scores.add(mask).softmax()],
    ["fused", (scores, mask) => attention(scores.unsqueeze(0), identity(), identity(), { mask, scale: 1 })],
  ])("a fully masked row gives zeros, and a NaN score gives NaN: %s", async (_, weigh) => {
    const [scores, mask] = [shaped([2, 2], [0, 0, 0, 0]), shaped([2, 2], [0, -Infinity, -Infinity, -Infinity])];
    const y = weigh(scores, mask);
    expect(await values(y, grad(y.mul(shaped([2, 2], count(4))).sum(), scores))).toEqual([
      [1, 0, 0, 0],
      [0, 0, 0, 0],
    ]);
    expect(await values(weigh(shaped([2, 2], [NaN, 0, 0, 0]), zeros([2, 2])))).toEqual([[NaN, NaN, 0.5, 0.5]]);
  });

  test.each([1, 7, 33, 67, 131])("a tile's padding takes no part in attention over %i keys", async (length) => {
    // Equal scores give the mean of the valid values, and are so low that any padding would outweigh them.
    const live = shaped([1, length, 1], count(length)).expand([1, length, 8]);
    const withTail = (x: Tensor): Tensor => concat([x, full([1, 3, 8], NaN)], 1);
    const y = attention(full([1, 5, 8], -8), withTail(ones([1, length, 8])), withTail(live), { length });
    expect(await values(y)).toEqual([near(new Array(40).fill((length + 1) / 2), 4)]);
  });

  test("a matmul of f16 rows does not overflow", async () => {
    const row = shaped([1, 32], new Array(32).fill(300), "f16");
    expect(await values(row.linear(row))).toEqual([[2_880_000]]);
  });

  test.each(["q8_0", "q4_0"] as const)("zero and tiny blocks stay finite in %s", async (dtype) => {
    const tiny = shaped(
      [4, 32],
      [0, 1e-40, 1e-30, 1e-11].flatMap((value) => new Array(32).fill(value)),
    );
    const [decoded, products] = await values(tiny.to(dtype), tiny.linear(ones([2, 32], { dtype })));
    expect([...decoded, ...products]).toEqual(near(new Array(136).fill(0), 7));
  });

  // Each block's peak is 127, so q8_0 holds these exactly.
  const block = (first: number): number[] => [...count(31).map((value) => first + value), 127];
  const blocks = [block(0), block(40)];

  test("a variable can be assigned a view that cuts through its quantised blocks", async () => {
    const [variable, neighbour] = [0, 1].map(() =>
      device.variable({ data: blocks.flat(), shape: [2, 32], dtype: "q8_0" }),
    );
    await device.compile(() => variable.assign(variable.flip(-1))).run();
    expect(await values(variable, neighbour)).toEqual([blocks.flatMap((row) => row.toReversed()), blocks.flat()]);
  });

  test("rows and slices of a view that cuts through quantised blocks are written as f32", async () => {
    const table = shaped([2, 32], blocks.flat(), "q8_0");
    const [first, half] = [tensor(Int32Array.of(0)), tensor([0.5])];
    const updates = [
      table.flip(-1).withRows(first, half),
      table.flip(-1).sliceScatter(half, 0, 0, 1),
      table.reshape([8, 8]).withRows(first, half),
    ];
    const flipped = [...new Array(32).fill(0.5), ...blocks[1].toReversed()];
    expect(updates.map(({ dtype }) => dtype)).toEqual(["f32", "f32", "f32"]);
    expect(await values(...updates)).toEqual([flipped, flipped, blocks.flat().fill(0.5, 0, 8)]);
  });

  test("erf in f64 is right to its last places, and never above one", async () => {
    // From mpmath, at 40 digits.
    const known = [
      [1e-5, 1.1283791670579e-5],
      [0.3, 0.3286267594591274],
      [0.999, 0.8422852702064969],
      [-1, -0.8427007929497149],
      [1.7, 0.9837904585907745],
      [2.9, 0.9999589021219005],
      [4.1, 0.9999999932999724],
      [-5.3, -0.9999999999999338],
      [5.8, 0.9999999999999998],
    ];
    const [found, tail] = await values(
      tensor(Float64Array.from(known, ([x]) => x)).erf(),
      tensor(Float64Array.from(count(2_000), (i) => 4 + i / 1_000)).erf(),
    );
    for (const [i, [x, y]] of known.entries())
      expect(Math.abs(found[i] / y - 1), `${x}`).toBeLessThanOrEqual(2 * Number.EPSILON);
    expect(tail).toEqual(tail.toSorted((a, b) => a - b));
    expect(tail.at(-1)).toBe(1);
  });

  test("RoPE divides by its frequency factors", async () => {
    const y = rope(tensor([[1, 0]]), tensor(Int32Array.of(1)), { frequencyFactors: tensor([8]) });
    expect(await values(y)).toEqual([near([0.992198, 0.124675])]);
  });
});

function identity(): Tensor {
  return shaped([1, 2, 2], [1, 0, 0, 1]);
}
