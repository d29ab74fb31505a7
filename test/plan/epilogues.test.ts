// Which steps become epilogues, and that doing so changes no bit of a result.
import { conv1d, conv2d, type Device, type DType, type Tensor } from "ggml-ts";
import { describe, expect, test } from "vitest";
import { CpuBackend } from "../../src/backends/cpu/backend.js";
import { encode } from "../../src/dtypes/codec.js";
import { bytesFor, elementCount } from "../../src/dtypes/layout.js";
import { deviceOn, GuardedBackend } from "../support/guarded-backend.js";
import { engines } from "../support/kernels.js";

const values = (shape: number[]) => ({
  data: Float32Array.from({ length: elementCount(shape) }, (_, i) => Math.sin(i * i + shape.length)),
  shape,
});

/** Makes a frozen weight, or with `frozen` false a trainable one. */
type Weights = (shape: number[], dtype?: DType, frozen?: boolean) => Tensor;
type Network = (weight: Weights) => (x: Tensor) => Tensor[];

function weightsOn(device: Device): Weights {
  return (shape, dtype = "f32", frozen = true) => {
    const bytes = new Uint8Array(bytesFor(dtype, elementCount(shape)));
    encode(dtype, values(shape).data, bytes);
    return device.variable({ dtype, shape, bytes }, { frozen });
  };
}

const gated =
  (dtype: DType, depth: number, width: number, frozen = true): Network =>
  (weight) => {
    const gateUp = weight([2 * width, depth], dtype, frozen);
    return (x) => {
      const [gate, up] = x.linear(gateUp).split(width, -1);
      return [gate.silu().mul(up)];
    };
  };

/** `y` takes the weights that `shapes` give. */
const layer =
  (shapes: number[][], y: (x: Tensor, ...weights: Tensor[]) => Tensor | Tensor[], frozen = true): Network =>
  (weight) => {
    const weights = shapes.map((shape) => weight(shape, "f32", frozen));
    return (x) => [y(x, ...weights)].flat();
  };

// biome-ignore format: a table
/** A name, the input's shape, the steps that it should take, and the network. */
const CASES: [string, number[], number, Network][] = [
  ["a bias and an activation, through the reshape of a batch", [3, 70, 48], 1, layer([[301, 48], [301]], (x, w, b) => x.linear(w, b).gelu())],
  ["a residual that is also the matmul's input", [130, 200], 1, layer([[200, 200]], (x, w) => x.add(x.linear(w)))],
  ["a residual, with several blocks along K", [40, 1100], 2, layer([[50, 1100], [50, 400]], (x, w, skip) => x.slice(1, 0, 400).linear(skip).add(x.linear(w)))],
  ["a result that is also used as it is", [33, 20], 1, layer([[19, 20]], (x, w) => [x.linear(w), x.linear(w).gt(0), x.linear(w).gt(0).to("f16")])],
  ["a sine, which borrows the scratch memory that holds B", [300, 24], 1, layer([[64, 24]], (x, w) => x.linear(w).sin(), false)],
  ["a transposed weight", [21, 40], 1, layer([[40, 77]], (x, w) => x.matmul(w).relu())],
  ["a batch of matmuls", [2, 9, 150, 8], 1, layer([[9, 8, 70]], (x, w) => x.matmul(w).mul(0.5), false)],
  ["a single column", [90, 64], 1, layer([[1, 64], [1]], (x, w, b) => x.linear(w, b).sigmoid())],
  ["a gate from a second matmul", [20, 64], 2, layer([[96, 64], [1, 96, 64]], (x, gate, up) => x.linear(gate).silu().mul(x.linear(up.squeeze(0))))],
  ...[1, 5, 70].flatMap((rows): [string, number[], number, Network][] => [
    [`joined f32 gates, for ${rows} rows`, [rows, 1056], 1, gated("f32", 1056, 48)],
    [`joined q4_0 gates, for ${rows} rows`, [rows, 64], 2, gated("q4_0", 64, 400)],
    [`joined q8_0 gates that are not packed, for ${rows} rows`, [rows, 64], 2, gated("q8_0", 64, 48, false)],
    [`no gates that start inside a panel, for ${rows} rows`, [rows, 64], 2, gated("f32", 64, 50)],
  ]),
  ["joined gates in a batch of matmuls", [2, 9, 700, 8], 1, layer([[9, 8, 64]], (x, w) => x.matmul(w).split(16, -1).reduce((a, b) => a.mul(b).sin()), false)],
  ["joined gates in a batch of small matmuls", [40, 3, 8], 1, layer([[40, 8, 32]], (x, w) => x.matmul(w).split(16, -1).reduce((a, b) => a.mul(b)), false)],
  ["joined gates whose matmul is a result too", [70, 24], 1, layer([[64, 24]], (x, w) => [x.linear(w), x.linear(w).split(32, -1).reduce((a, b) => a.mul(b))])],
  ["no map that reads across the result", [40, 8], 2, layer([[40, 8]], (x, w) => x.linear(w).add(x.linear(w).transpose()))],
  ["a grouped convolution's residual", [2, 12, 30, 29], 1, layer([[12, 4, 3, 3], [12]], (x, w, bias) => conv2d(x, w, { bias, padding: 1, groups: 3 }).add(x).relu())],
  ["a Winograd convolution's residual", [2, 32, 22, 35], 1, layer([[32, 32, 3, 3]], (x, w) => conv2d(x, w, { padding: 1 }).add(x).relu())],
  ["a scale for each channel of a 1-D Winograd convolution", [32, 403], 1, layer([[48, 32, 3], [48, 1]], (x, w, scale) => conv1d(x, w, { stride: 2 }).mul(scale).gelu())],
];

describe.each(engines)("on $name $target.name", (engine) => {
  test.each(CASES)("an anchor takes %s", async (_, shape, steps, network) => {
    await using fused = deviceOn(new GuardedBackend(engine, 3));
    await using unfused = deviceOn(new GuardedBackend(engine, 1), { fusion: false });
    const [program, expected] = [fused, unfused].map((device) => device.compile(network(weightsOn(device))));
    const x = values(shape);
    expect((await program.explain(x)).steps).toHaveLength(steps);
    const bytesOf = ({ data }: { data: ArrayBufferView }): string =>
      Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("base64");
    expect((await program.run(x)).map(bytesOf)).toEqual((await expected.run(x)).map(bytesOf));
  });

  test("joined gates are never stored", async () => {
    await using device = deviceOn(new CpuBackend(engine, 1));
    const { liveBytes } = await device.compile(gated("f32", 16, 64)(weightsOn(device))).explain(values([100, 16]));
    expect(liveBytes).toBe(4 * 100 * (16 + 64));
  });

  test("a matmul is computed in the variable that it is assigned to, unless the step reads that", async () => {
    const assigned = async (device: Device): Promise<unknown[]> => {
      const [x, w, y] = [0, 1, 2].map(() => device.variable(values([100, 100])));
      const updates = [() => x.linear(w), () => x.linear(w).add(y), () => y.linear(w).tanh(), () => x.linear(y)];
      const results: unknown[] = [];
      for (const update of updates) {
        await device.compile(() => y.assign(update())).run();
        results.push((await y.read()).data.join());
      }
      return results;
    };
    await using fused = deviceOn(new GuardedBackend(engine, 3));
    await using unfused = deviceOn(new GuardedBackend(engine, 1), { fusion: false });
    expect(await assigned(fused)).toEqual(await assigned(unfused));
    const [x, y] = [0, 1].map(() => fused.variable({ shape: [8, 8] }));
    expect((await fused.compile(() => y.assign(x.linear(x).relu())).explain()).arenaBytes).toBe(0);
  });
});

test("only a brief matmul of variables joins the commit phase, which cannot be aborted", async () => {
  await using device = deviceOn(new CpuBackend(engines[0], 1));
  const stepsFor = async (size: number, prepare = (x: Tensor): Tensor => x): Promise<number> => {
    const [x, y] = [0, 1].map(() => device.variable({ shape: [size, size] }));
    return (await device.compile(() => y.assign(prepare(x).linear(x).relu())).explain()).steps.length;
  };
  expect([await stepsFor(64), await stepsFor(64, (x) => x.exp()), await stepsFor(1400)]).toEqual([1, 3, 2]);
});
