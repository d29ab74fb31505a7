// Random tensors on the host, the same on every run.
import { type DType, type HostBytes, openDevice } from "ggml-ts";

/** A whole number of blocks in every dtype. */
const RUN_LENGTH = 256;
const DISTINCT_RUNS = 256;

export function bytesOf({ buffer, byteOffset, byteLength }: ArrayBufferView): Uint8Array {
  return new Uint8Array(buffer, byteOffset, byteLength);
}

export function floatsOf({ bytes }: Pick<HostBytes, "bytes">): Float32Array<ArrayBuffer> {
  return new Float32Array(bytes.buffer as ArrayBuffer, bytes.byteOffset, bytes.length / 4);
}

export function hostTensor(values: Float32Array | Int32Array, shape: readonly number[]): HostBytes {
  return { dtype: values instanceof Int32Array ? "i32" : "f32", shape, bytes: bytesOf(values) };
}

export function sizeOf(shape: readonly number[]): number {
  return shape.reduce((size, extent) => size * extent, 1);
}

/** Uniform in [-1, 1), and the same for the same seed. */
export function randomValues(length: number, seed: number): Float32Array {
  const values = new Float32Array(length);
  let state = Math.imul(seed + 1, 0x9e3779b9);
  for (let i = 0; i < length; i++) {
    state ^= state << 13;
    state ^= state >>> 17;
    state ^= state << 5;
    values[i] = state / 2 ** 31;
  }
  return values;
}

/** Uniform from 0 up to the limit, which is left out. */
export function randomIntegers(length: number, limit: number, seed: number): Int32Array {
  return new Int32Array(randomValues(length, seed).map((value) => Math.min(((value + 1) / 2) * limit, limit - 1)));
}

export function randomTensor(shape: readonly number[], seed: number, magnitude = 1): HostBytes {
  const values = randomValues(sizeOf(shape), seed);
  for (let i = 0; i < values.length; i++) values[i] *= magnitude;
  return hostTensor(values, shape);
}

/** From f32. */
export async function convert(tensor: HostBytes, dtype: DType): Promise<HostBytes> {
  await using device = await openDevice({ backend: "reference" });
  const variable = device.variable({ data: floatsOf(tensor), shape: tensor.shape, dtype });
  const bytes = new Uint8Array(device.stats.variableBytes);
  await variable.readBytes(bytes);
  return { dtype, shape: tensor.shape, bytes };
}

/** Some encoders are slow, so these matrices are drawn from a few encoded runs of values. */
export async function matrixMaker(dtype: DType): Promise<(shape: readonly number[], seed: number) => HostBytes> {
  const { bytes: pool } = await convert(randomTensor([DISTINCT_RUNS, RUN_LENGTH], 0), dtype);
  const runBytes = pool.length / DISTINCT_RUNS;
  const runs = Array.from({ length: DISTINCT_RUNS }, (_, i) => pool.subarray(i * runBytes, (i + 1) * runBytes));
  return (shape, seed) => {
    const picks = randomIntegers(Math.ceil(sizeOf(shape) / RUN_LENGTH), DISTINCT_RUNS, seed);
    const bytes = new Uint8Array(picks.length * runBytes);
    for (let i = 0; i < picks.length; i++) bytes.set(runs[picks[i]], i * runBytes);
    return { dtype, shape, bytes: bytes.subarray(0, (sizeOf(shape) * runBytes) / RUN_LENGTH) };
  };
}

/** Swaps the last two axes of a tensor in f32 or f16. */
export function transposed({ dtype, shape, bytes }: HostBytes): HostBytes {
  const Elements = dtype === "f32" ? Uint32Array : Uint16Array;
  const source = new Elements(bytes.buffer as ArrayBuffer, bytes.byteOffset, sizeOf(shape));
  const target = new Elements(source.length);
  const [rows, columns] = shape.slice(-2);
  for (let start = 0; start < source.length; start += rows * columns) {
    for (let row = 0; row < rows; row++) {
      for (let i = 0; i < columns; i++) target[start + i * rows + row] = source[start + row * columns + i];
    }
  }
  return { dtype, shape: [...shape.slice(0, -2), columns, rows], bytes: bytesOf(target) };
}
