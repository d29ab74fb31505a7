import { totalmem } from "node:os";
import { type Device, openDevice, type Tensor, type TensorSource, tensor, type Weights } from "ggml-ts";
import { beforeEach, describe, expect, onTestFinished, test } from "vitest";
import { heapUsage } from "../../src/backends/heap.js";
import { failure, values } from "../api/support.js";
import { needsHardware } from "../support/skips.js";

const GIB = 2 ** 30;
const [ROWS, DEPTH] = [8192, 8192];
const PERIOD = 251;

/** Small whole numbers, so that sums are exact. A row's first two entries say which tensor and row it is. */
const pattern = Float32Array.from({ length: DEPTH + PERIOD }, (_, i) => ((i * i) % PERIOD) - 125);
function rowOf(index: number, row: number, target = new Float32Array(DEPTH)): Float32Array {
  const shift = (row + 17 * index) % PERIOD;
  target.set(pattern.subarray(shift, shift + DEPTH));
  target.set([1000 * index, row]);
  return target;
}

function generated(count: number): TensorSource {
  return {
    tensors: Array.from({ length: count }, (_, index) => ({ name: `${index}`, dtype: "f32", shape: [ROWS, DEPTH] })),
    async readBytes(name, target, byteOffset) {
      for (let at = 0; at < target.length; at += 4 * DEPTH) {
        rowOf(
          Number(name),
          (byteOffset + at) / (4 * DEPTH),
          new Float32Array(target.buffer as ArrayBuffer, target.byteOffset + at, DEPTH),
        );
      }
    },
  };
}

const x = Float32Array.from({ length: DEPTH }, (_, i) => 1 + (i % 3));
const dot = (row: Float32Array): number => row.reduce((sum, value, i) => sum + value * x[i], 0);
/** Each row's product with x. Past its first two entries, a row is one of a few. */
const tails = Array.from({ length: PERIOD }, (_, shift) => dot(rowOf(0, shift).fill(0, 0, 2)));
const productOf = (index: number): number[] =>
  Array.from({ length: ROWS }, (_, row) => tails[(row + 17 * index) % PERIOD] + 1000 * index * x[0] + row * x[1]);

/** One run that multiplies by every weight, and so packs them all. */
async function checkProducts(device: Device, weights: Weights): Promise<void> {
  const program = device.compile((input: Tensor) => [...weights].map(([, weight]) => input.linear(weight)));
  const inputs = { data: x, shape: [1, DEPTH] };
  expect((await program.explain(inputs)).steps.every(({ backend }) => backend === device.info.backend)).toBe(true);
  for (const [index, result] of (await program.run(inputs)).entries()) expect(values(result)).toEqual(productOf(index));
  for (const [name, weight] of weights) {
    expect(weight.storage.packing).toBeDefined();
    expect((await device.evaluate(weight.getRows(tensor(Int32Array.of(ROWS - 1))))).data).toEqual(
      rowOf(Number(name), ROWS - 1),
    );
  }
}

async function open(backend: "native" | "wasm"): Promise<Device> {
  const device = await openDevice({ backend });
  onTestFinished(() => device.dispose());
  return device;
}

describe("4.5 GiB of weights", () => {
  beforeEach((context) => needsHardware(context, totalmem() >= 8 * GIB, "8 GiB of memory"));
  const source = generated(18);

  test("are right on native, with wasm working beside it", async () => {
    const [native, wasm] = [await open("native"), await open("wasm")];
    const weights = await native.load(source);
    expect(native.stats.variableBytes).toBeGreaterThan(4 * GIB);
    await Promise.all([checkProducts(native, weights), checkProducts(wasm, await wasm.load(generated(2)))]);
    await native.dispose();
    expect(heapUsage().spillBytes).toBe(0);
  });

  test("are too much for wasm, which stays usable", async () => {
    const wasm = await open("wasm");
    const { usedBytes } = heapUsage();
    expect(await failure(wasm.load(source))).toMatch(/^OUT_OF_MEMORY.*use the native backend/);
    expect(heapUsage().usedBytes).toBe(usedBytes);
    await checkProducts(wasm, await wasm.load(generated(2)));
  });
});
