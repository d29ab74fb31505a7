// Planning and generating kernels take long enough to stall a server, so a first run pauses between their parts.
import { openDevice, type Tensor } from "ggml-ts";
import { afterAll, expect, test, vi } from "vitest";

// As if every part were slow.
vi.mock("../../src/base/host/event-loop.js", async (original) => ({
  ...(await original<object>()),
  yieldIfDue: () => new Promise((resolve) => setImmediate(resolve)),
}));

const device = await openDevice({ threads: 1 });
afterAll(() => device.dispose());

test("no turn of the event loop generates more than one kernel, and an abort stops the rest", async () => {
  const program = device.compile((x: Tensor) => [x.exp().sum(), x.tanh().max(), x.sin().mean(), x.log1p().min()]);
  const data = new Float32Array(1000);
  const controller = new AbortController();
  const { kernels } = device.stats;
  const outcome = program.run(data, { signal: controller.signal }).catch((error) => error);
  while (device.stats.kernels === kernels) await new Promise((resolve) => setImmediate(resolve));
  controller.abort();
  expect(await outcome).toMatchObject({ code: "ABORTED" });
  expect(device.stats.kernels).toBe(kernels + 1);
  expect((await program.run(data)).map((result) => result.item())).toEqual([1000, 0, 0, 0]);
  expect(device.stats.kernels).toBeGreaterThan(kernels + 1);
});

test.each([2, 2 ** 21])("%i values are copied at the call, before any pause", async (length) => {
  const data = new Float32Array(length).fill(1);
  const result = device.compile((x: Tensor) => x.add(1).sum()).run(data);
  data.fill(9);
  expect((await result).item()).toBe(2 * length);
});

test("a run that is aborted while its weights are being packed leaves them whole", async () => {
  await using threaded = await openDevice({ threads: 2 });
  const [rows, depth] = [1024, 512];
  const data = Float32Array.from({ length: rows * depth }, (_, i) => i % 251);
  const [other, ...weights] = [0, 1, 2].map(() => threaded.variable({ data, shape: [rows, depth] }, { frozen: true }));
  // With packing's own kernels cached, the next to be generated comes after packing has started.
  await threaded.compile((x: Tensor) => x.linear(other)).run(new Float32Array(depth));
  const program = threaded.compile((x: Tensor) => weights.map((weight) => x.cos().floor().linear(weight)));
  const controller = new AbortController();
  const { kernels } = threaded.stats;
  const outcome = program.run(new Float32Array(depth), { signal: controller.signal }).catch((error) => error);
  while (threaded.stats.kernels === kernels) await new Promise((resolve) => setImmediate(resolve));
  controller.abort();
  expect(await outcome).toMatchObject({ code: "ABORTED" });
  const rowSums = Float32Array.from({ length: rows }, (_, row) =>
    data.subarray(row * depth, (row + 1) * depth).reduce((sum, each) => sum + each),
  );
  for (const result of await program.run(new Float32Array(depth))) expect(result.data).toEqual(rowSums);
});
