import { type Device, GgmlError, type HostTensor, type Tensor, type TensorSource, type Variable } from "ggml-ts";
import { expect } from "vitest";
import { engines } from "../support/kernels.js";

export const cpuBackends = engines.map(({ name }) => name);

export const f32 = (...numbers: number[]): Float32Array => Float32Array.from(numbers);
export const i32 = (...numbers: number[]): Int32Array => Int32Array.from(numbers);
export const values = (result: HostTensor): number[] => Array.from(result.data);
export const held = async (variable: Variable): Promise<number[]> => values(await variable.read());

/** The error that an action throws or rejects with, as `CODE: message`. */
export async function failure(action: Promise<unknown> | (() => unknown)): Promise<string> {
  try {
    await (typeof action === "function" ? action() : action);
  } catch (error) {
    expect(error).toBeInstanceOf(GgmlError);
    return `${(error as GgmlError).code}: ${(error as GgmlError).message}`;
  }
  return "no error";
}

/** A signal that reads as aborted from its nth look on, which a timer could hit only by luck. */
export function abortedAtLook(n: number): AbortSignal {
  let looks = 0;
  return Object.defineProperty(new AbortController().signal, "aborted", { get: () => ++looks > n });
}

/** `x + count`, for a square x, in steps that cannot be fused. */
export function chain(x: Tensor, identity: Tensor, count: number): Tensor {
  let result = x;
  for (let i = 0; i < count; i++) result = result.matmul(identity).add(1);
  return result;
}

export function identityOf(size: number): { data: Float32Array; shape: number[] } {
  return { data: new Float32Array(size * size).map((_, i) => Number(i % (size + 1) === 0)), shape: [size, size] };
}

/** A program that takes many turns of the event loop, and whose result is `steps`. It counts its finished runs. */
export function longProgram(device: Device) {
  const size = device.info.backend === "reference" ? 64 : 320;
  const steps = 100;
  const identity = device.variable(identityOf(size));
  const runs = device.variable(0);
  const program = device.compile(() => {
    runs.assign(runs.add(1));
    return chain(identity.mul(0), identity, steps).max();
  });
  return { program, runs, steps, identity };
}

export function sourceOf(arrays: Record<string, Float32Array>): TensorSource {
  return {
    tensors: Object.entries(arrays).map(([name, { length }]) => ({ name, dtype: "f32", shape: [length] })),
    readBytes: async (name, target, offset) => target.set(new Uint8Array(arrays[name].buffer, offset, target.length)),
  };
}
