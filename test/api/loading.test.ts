import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { openDevice, type TensorSource } from "ggml-ts";
import { expect, test } from "vitest";

const LENGTH = 5 * 2 ** 20;
/** Enough bytes for several readers. */
const tensors = ["0", "1", "2", "3"].map((name) => ({ name, dtype: "i8" as const, shape: [LENGTH] }));

test("reads several tensors at once, each into its own variable, with steady progress", async () => {
  const device = await openDevice({ backend: "wasm", threads: 2 });
  let [reading, most] = [0, 0];
  const readBytes: TensorSource["readBytes"] = async (name, target) => {
    most = Math.max(most, ++reading);
    await sleep(1);
    target[LENGTH - 1] = Number(name) + 1;
    reading--;
  };
  const seen: number[] = [];
  const weights = await device.load({ tensors, readBytes }, { onProgress: ({ loaded }) => seen.push(loaded) });
  expect(most).toBe(2);
  expect(seen).toEqual([1, 2, 3, 4].map((count) => count * LENGTH));
  for (const [name, variable] of weights) expect((await variable.read()).data.at(-1)).toBe(Number(name) + 1);
  await device.dispose();
});

test("a failed read stops the others, and frees nothing while they write", async () => {
  const device = await openDevice({ backend: "wasm", threads: 2 });
  const heldAtEnd: number[] = [];
  const readBytes: TensorSource["readBytes"] = async (name) => {
    if (name === "0") throw new Error("unreadable");
    await sleep(20);
    heldAtEnd.push(device.stats.variableBytes);
  };
  await expect(device.load({ tensors, readBytes })).rejects.toThrow("unreadable");
  expect(heldAtEnd).toEqual([4 * LENGTH]);
  expect(device.stats.variableBytes).toBe(0);
  await device.dispose();
});

/** Two variables whose reads end when the test says so. */
async function gatedLoad() {
  const device = await openDevice({ backend: "wasm", threads: 1 });
  let settle = (_error?: Error): void => {};
  const gate = new Promise<void>((resolve, reject) => {
    settle = (error) => (error ? reject(error) : resolve());
  });
  const readBytes: TensorSource["readBytes"] = async (_name, target) => {
    await gate;
    target.set(new Uint8Array(Float32Array.of(1, 2).buffer));
  };
  const infos = ["a", "b"].map((name) => ({ name, dtype: "f32" as const, shape: [2] }));
  const { weights, reads } = await device.startLoad({ tensors: infos, readBytes }, {});
  return { device, a: weights.get("a"), b: weights.get("b"), reads, settle };
}

test("while weights are read, only work that uses their values waits", async () => {
  const { device, a, b, reads, settle } = await gatedLoad();
  const program = device.compile(({ x }) => x.add(a));
  const x = Float32Array.of(10, 20);
  expect((await program.explain({ x })).steps).toHaveLength(1);
  expect([...(await device.variable(x).read()).data]).toEqual([10, 20]);

  const waiting = [program.run({ x }), a.read(), b.write(x).then(() => b.read())];
  x.fill(0);
  await sleep(5);
  settle();
  expect((await Promise.all(waiting)).map(({ data }) => [...data])).toEqual([
    [11, 22],
    [1, 2],
    [10, 20],
  ]);
  await reads.finished;
  await device.dispose();
});

test("a failed read fails the work that waits for it, and a variable is freed only after it", async () => {
  const { device, a, b, reads, settle } = await gatedLoad();
  const disposal = b.dispose();
  const outcomes = Promise.allSettled([device.evaluate(a.mul(2)), a.read(), reads.finished]);
  await sleep(5);
  const held = device.stats.variableBytes;
  const reason = new Error("unreadable");
  settle(reason);
  expect(await outcomes).toEqual(Array(3).fill({ status: "rejected", reason }));
  await disposal;
  expect(device.stats.variableBytes).toBe(held / 2);
  await device.dispose();
});

test("idle work gives way to other work, and starts again later", async () => {
  await using device = await openDevice({ backend: "reference" });
  const signals: AbortSignal[] = [];
  const started = async (count: number): Promise<void> => {
    while (signals.length < count) await sleep(5);
  };
  device.runtime.whenIdle(async (signal) => {
    const isFirst = signals.push(signal) === 1;
    await device.runtime.enqueue(() => isFirst && once(signal, "abort"), signal);
  });
  await started(1);
  expect(signals[0].aborted).toBe(false);
  expect([...(await device.variable(Float32Array.of(7)).read()).data]).toEqual([7]);
  await started(2);
  expect(signals.map(({ aborted }) => aborted)).toEqual([true, false]);
});
