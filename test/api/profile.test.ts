import { inspect } from "node:util";
import { attention, customOp, type Device, openDevice, type Tensor } from "ggml-ts";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { abortedAtLook, cpuBackends, f32, failure, held, i32, values } from "./support.js";

const wave = (...shape: number[]) => ({
  data: new Float32Array(shape.reduce((a, b) => a * b)).map((_, i) => Math.sin(i)),
  shape,
});

describe.each(["reference" as const, ...cpuBackends])("profile on %s", (backend) => {
  let device: Device;
  beforeAll(async () => {
    device = await openDevice({ backend, threads: 2 });
  });
  afterAll(() => device.dispose());

  test("has the results and the effects of one run, and leaves the plan as it was", async () => {
    const weight = device.variable(wave(48, 64), { frozen: true });
    const runs = device.variable(0);
    const program = device.compile((x: Tensor) => {
      runs.assign(runs.add(1));
      return { y: x.linear(weight).softmax(-1) };
    });
    const { outputs } = await program.profile(wave(8, 64));
    expect(await held(runs)).toEqual([1]);
    const { plans } = device.stats;
    expect(values(outputs.y)).toEqual(values((await program.run(wave(8, 64))).y));
    await program.profile(wave(8, 64));
    expect(device.stats.plans).toBe(plans);
    expect(await held(runs)).toEqual([3]);
  });

  test("adds up steps that are alike, with their operations and bytes", async () => {
    const weight = device.variable(wave(16, 16));
    const program = device.compile((x: Tensor) => x.linear(weight).linear(weight).linear(weight));
    const profile = await program.profile(wave(4, 16));
    const [op] = profile.ops;
    expect(profile.ops).toMatchObject([
      {
        name: "linear (dot)",
        shapes: "f32 [4, 16], f32 [16, 16] -> f32 [4, 16]",
        backend,
        count: 3,
        flops: 3 * 2 * 4 * 16 * 16,
        bytes: 3 * 4 * (64 + 256 + 64),
      },
    ]);
    expect(op.gigaflopsPerSecond * op.milliseconds * 1e6).toBeCloseTo(op.flops);
    expect(op.gigabytesPerSecond * op.milliseconds * 1e6).toBeCloseTo(op.bytes);
    expect(profile.milliseconds).toBe(op.milliseconds);
  });

  test("counts only the rows and the valid keys that are touched", async () => {
    const table = device.variable(wave(1000, 8));
    const cache = device.variable(wave(1, 100, 8));
    const program = device.compile(({ ids, length }) => {
      const rows = table.getRows(ids).unsqueeze(0);
      cache.setRows(ids, rows);
      return attention(rows, cache, cache.mul(2), { causal: true, length });
    });
    const { ops } = await program.profile({ ids: i32(8, 9), length: i32(10) });
    const named = (name: string) => ops.find((op) => op.name === name);
    expect(named("getRows")).toMatchObject({ flops: 0, bytes: 8 + 64 + 64 });
    expect(named("setRows")).toMatchObject({ flops: 0, bytes: 8 + 64 + 64 });
    // The two queries see 9 and 10 keys.
    expect(named("attention")).toMatchObject({ flops: 19 * 2 * 16, bytes: 64 + 2 * 10 * 32 + 4 + 64 });
  });

  test("writes all of its variables or none when aborted, and names a bad index", async () => {
    const [a, b] = [device.variable(f32(0, 0)), device.variable(f32(0, 0, 0))];
    const program = device.compile((ids: Tensor) => {
      const one = a.unsqueeze(-1).getRows(ids).sum().mul(0).add(1);
      a.assign(a.add(one));
      b.assign(b.add(one));
    });
    expect(await failure(program.profile(i32(5)))).toBe(await failure(program.run(i32(5))));
    let looks = 0;
    while ((await failure(program.profile(i32(0), { signal: abortedAtLook(looks) }))).startsWith("ABORTED")) {
      expect([...(await held(a)), ...(await held(b))]).toEqual([0, 0, 0, 0, 0]);
      looks++;
    }
    expect(looks).toBeGreaterThan(2);
    expect([...(await held(a)), ...(await held(b))]).toEqual([1, 1, 1, 1, 1]);
  });
});

test("the table and the trace show fused steps, and those that fell to the reference", async () => {
  const device = await openDevice({ backend: "wasm" });
  const same = customOp({
    name: "same",
    result: (x: Tensor) => ({ shape: x.shape }),
    compute: (output, x) => output.data.set(x.data),
  });
  const profile = await device.compile((x: Tensor) => same(x.exp().add(x))).profile(wave(2, 3));
  expect(inspect(profile)).toBe(String(profile));
  const lines = String(profile).split("\n");
  expect(lines[0].trim().split(/ +/)).toEqual(["ms", "share", "count", "GFLOP/s", "GB/s", "backend", "op", "shapes"]);
  expect(lines).toContainEqual(expect.stringMatching(/ 1 +[\d.]+ +[\d.]+ +wasm +exp\+add +f32 \[2, 3\]/));
  expect(lines).toContainEqual(expect.stringMatching(/ 1 +- +[\d.]+ +reference +same /));
  expect(lines[3]).toMatch(/100\.0% +2 .* total$/);

  const { traceEvents } = JSON.parse(profile.toChromeTrace());
  expect(traceEvents).toMatchObject([
    { name: "exp+add", cat: "wasm", ph: "X", ts: 0, args: { flops: 12, bytes: 48 } },
    { name: "same", cat: "reference", ph: "X" },
  ]);
  expect(traceEvents[1].ts).toBeGreaterThanOrEqual(traceEvents[0].dur);

  expect(String(await device.compile(() => ({})).profile())).toMatch(/0\.000 +0\.0% +0 /);
  expect(await failure(device.compile(() => ({})).profile({}, { runs: 3 } as object))).toMatch(/no option "runs"/);
  await device.dispose();
});
