// The grouped GEMM on every target. Its oracle is the plain matmul, which quantized.test.ts checks against f64.
import { expertLinear, type Tensor } from "ggml-ts";
import { afterAll, describe, expect, test } from "vitest";
import { deviceOn, GuardedBackend } from "../support/guarded-backend.js";
import { engines } from "../support/kernels.js";

/** Each expert's rows: an idle one, and groups for each kernel and for its shorter tiles. */
const LOADS = [1, 0, 7, 27, 2];
const [OUTPUTS, DEPTH] = [32, 256];

const wave = (length: number, step: number) => Float32Array.from({ length }, (_, i) => Math.sin(i * i * step));

describe.each(engines)("packed experts on $name", (engine) => {
  const device = deviceOn(new GuardedBackend(engine, 2));
  afterAll(() => device.dispose());

  test.each(["q4_k", "mxfp4"] as const)("give each row what its expert alone does, in %s", async (dtype) => {
    const sorted = LOADS.flatMap((rows, expert) => new Array<number>(rows).fill(expert));
    const ids = Int32Array.from(sorted, (_, row) => sorted[(5 * row) % sorted.length]);
    const shape = [LOADS.length, OUTPUTS, DEPTH];
    const weights = device.variable({ data: wave(shape[0] * OUTPUTS * DEPTH, 0.37), shape, dtype }, { frozen: true });
    const program = device.compile(([x, chosen]: Tensor[]) => [
      expertLinear(x, weights, chosen),
      x.linear(weights.reshape([-1, DEPTH])),
    ]);
    const [routed, all] = await program.run([
      { data: wave(ids.length * DEPTH, 0.11), shape: [ids.length, DEPTH] },
      ids,
    ]);
    const expected = [...ids].flatMap((id, row) => {
      const start = (row * LOADS.length + id) * OUTPUTS;
      return [...all.data.slice(start, start + OUTPUTS)];
    });
    expect([...routed.data]).toEqual(expected);
    expect(weights.storage.packing).toBeDefined();
  });
});
