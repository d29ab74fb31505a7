import { openDevice } from "ggml-ts";
import { afterAll, expect, test } from "vitest";
import { engines } from "../support/kernels.js";
import { outcome } from "../support/random-graphs.js";

const SEEDS = 60;

const plain = await openDevice({ backend: "reference", debug: { fusion: false, memoryReuse: false } });
const devices = [await openDevice({ backend: "reference" })];
const titles = ["reference"];
for (const { name } of engines) {
  for (const [fusion, memoryReuse, threads] of [
    [true, true, 1],
    [true, true, 3],
    [false, true, 3],
    [true, false, 1],
    [false, false, 1],
  ] as const) {
    devices.push(await openDevice({ backend: name, threads, debug: { fusion, memoryReuse } }));
    titles.push(`${name}, fusion ${fusion}, reuse ${memoryReuse}, ${threads} threads`);
  }
}
afterAll(() => Promise.all([plain, ...devices].map((device) => device.dispose())));

test.each(Array.from({ length: SEEDS }, (_, seed) => seed))(
  "random program %i is the same however it is planned",
  async (seed) => {
    const expected = await outcome(plain, seed);
    for (const [i, device] of devices.entries()) expect(await outcome(device, seed), titles[i]).toEqual(expected);
  },
);
