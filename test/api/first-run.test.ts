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
