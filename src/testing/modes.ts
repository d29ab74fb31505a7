// The modes of `ggml-ts test-ops`: compare with the reference, check gradients, report kernel support, or time a case.
import { compare } from "../api/compare.js";
import { concat } from "../api/creation.js";
import type { Device } from "../api/device.js";
import { grad } from "../api/grad.js";
import type { HostData } from "../api/host-tensor.js";
import type { Tensor } from "../api/tensor.js";
import { now } from "../base/host/event-loop.js";
import { bytesFor, elementCount, isFloat } from "../dtypes/layout.js";
import { applyView, dataFor, type OpCase, withVariables } from "./case.js";
import { checkGradientsAgainst, uniform, weightedLoss } from "./check-gradients.js";

export interface Verdict {
  readonly passed: boolean;
  readonly text: string;
}

export interface ModeContext {
  readonly device: Device;
  readonly reference: Device;
  readonly seed: number;
}

type TestMode = (opCase: OpCase, context: ModeContext) => Promise<Verdict>;

function dataOf({ inputs }: OpCase, seed: number): HostData[] {
  const random = uniform(seed);
  return inputs.map((input) => dataFor(input, random));
}

function resultOf({ inputs, build }: OpCase, stored: readonly Tensor[]): Tensor {
  return build(...inputs.map((input, i) => applyView(input, stored[i])));
}

function onDevice<T>(
  device: Device,
  opCase: OpCase,
  data: readonly HostData[],
  work: (result: Tensor) => Promise<T>,
): Promise<T> {
  return withVariables(device, opCase.inputs, data, (variables) => work(resultOf(opCase, variables)));
}

const test: TestMode = async (opCase, { device, reference, seed }) => {
  const data = dataOf(opCase, seed);
  const expected = await onDevice(reference, opCase, data, (result) => reference.evaluate(result));
  const { nmse } = compare(await onDevice(device, opCase, data, (result) => device.evaluate(result)), expected);
  // Agreeing on NaNs would show nothing.
  if (expected.data.some(Number.isNaN)) return { passed: false, text: "FAIL: the reference gives a NaN" };
  const passed = nmse <= opCase.nmse;
  return { passed, text: passed ? "OK" : `FAIL: NMSE ${nmse.toExponential(2)} > ${opCase.nmse}` };
};

const GRADIENT_SAMPLES = 12;

/** A case whose result is this case's gradients, flattened and concatenated. */
function gradientsOf(opCase: OpCase, seed: number): OpCase {
  const build = (...inputs: Tensor[]): Tensor => {
    const floats = inputs.filter(({ dtype }) => isFloat(dtype));
    return concat(grad(weightedLoss(opCase.build(...inputs), seed), floats).map((each) => each.flatten()));
  };
  return { ...opCase, build };
}

/** Finite differences check the VJPs at sampled elements, and the reference backend checks the kernels at all. */
const gradients: TestMode = async (opCase, context) => {
  const { device, seed } = context;
  const forward = (...stored: Tensor[]): Tensor => resultOf(opCase, stored);
  const unrounded = (...stored: Tensor[]): Tensor =>
    resultOf({ ...opCase, build: opCase.unrounded ?? opCase.build }, stored);
  const options = { points: 2, derivatives: opCase.derivatives, samples: GRADIENT_SAMPLES, seed } as const;
  const { passed, summary } = await withVariables(device, opCase.inputs, dataOf(opCase, seed), (variables) =>
    checkGradientsAgainst(device, forward, unrounded, variables, options),
  );
  return passed ? test(gradientsOf(opCase, seed), context) : { passed, text: `FAIL: ${summary}` };
};

const support: TestMode = (opCase, { device, seed }) =>
  onDevice(device, opCase, dataOf(opCase, seed), async (result) => {
    const { steps } = await device.compile(() => result).explain();
    const fallbacks = steps.filter(({ backend }) => backend === "reference" || backend !== device.info.backend);
    const others = [...new Set(fallbacks.map(({ backend }) => backend))].join(" and ");
    const portion = fallbacks.length === steps.length ? "" : ` for ${fallbacks.length} of ${steps.length} steps`;
    const text = fallbacks.length === 0 ? "kernels" : others + portion;
    return { passed: true, text };
  });

const TIMED_MILLISECONDS = 250;

const perf: TestMode = (opCase, { device, seed }) =>
  onDevice(device, opCase, dataOf(opCase, seed), async (result) => {
    await using kept = device.variable({ shape: result.shape, dtype: result.dtype });
    const program = device.compile(() => kept.assign(result));
    await program.run();
    let runs = 0;
    const start = now();
    for (; now() - start < TIMED_MILLISECONDS; runs++) await program.run();
    const nanoseconds = ((now() - start) * 1e6) / runs;
    const tensors = [result, ...opCase.inputs];
    const bytes = tensors.reduce((total, { shape, dtype = "f32" }) => total + bytesFor(dtype, elementCount(shape)), 0);
    const rate =
      opCase.depth === undefined
        ? `${(bytes / nanoseconds).toFixed(1)} GB/s`
        : `${((2 * result.size * opCase.depth) / nanoseconds).toFixed(1)} GFLOP/s`;
    return { passed: true, text: `${runs} runs, ${(nanoseconds / 1e3).toFixed(1)} us a run, ${rate}` };
  });

export const MODES = { test, grad: gradients, perf, support } satisfies Record<string, TestMode>;
export type ModeName = keyof typeof MODES;
