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
