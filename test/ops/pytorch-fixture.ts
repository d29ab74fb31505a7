// Reads what the scripts in test/oracles/ops/ recorded, and compares results with it.
import { readdirSync, readFileSync } from "node:fs";
import { type DType, grad, type HostBytes, type HostTensor, type Tensor, tensor } from "ggml-ts";
import { decodeToArray } from "../../src/dtypes/arrays.js";

export interface Recorded {
  readonly name: string;
  /** Special values: no absolute tolerance, and signs of zero count. */
  readonly edge: boolean;
  readonly inputs: readonly HostBytes[];
  readonly value: HostBytes;
  /** Of `weightedSum(value)`, for the inputs that have one. */
  readonly gradients: readonly (HostBytes | null)[];
}

type Stored = [dtype: DType, shape: number[], base64: string];

const unpack = ([dtype, shape, base64]: Stored): HostBytes => ({
  dtype,
  shape,
  bytes: Uint8Array.from(Buffer.from(base64, "base64")),
});

export type Case = (...inputs: Tensor[]) => Tensor;

const FIXTURES = new URL("../fixtures/ops/", import.meta.url);

export const FAMILIES: readonly string[] = readdirSync(FIXTURES).map((file) => file.replace(".jsonl", ""));

export function recordedFor(family: string): Recorded[] {
  return readFileSync(new URL(`${family}.jsonl`, FIXTURES), "utf8")
    .trim()
    .split("\n")
    .map((line) => JSON.parse(line))
    .map(({ name, edge, inputs, value, gradients }) => ({
      name,
      edge,
      inputs: inputs.map(unpack),
      value: unpack(value),
      gradients: gradients.map((gradient: Stored | null) => gradient && unpack(gradient)),
    }));
}

export function weightedSum(y: Tensor): Tensor {
  const data = Float32Array.from({ length: y.size }, (_, i) => Math.sin(1.7 * i + 0.3) + 0.25);
  return y.mul(tensor({ data, shape: y.shape })).sum();
}

export const gradientOf =
  (forward: Case): Case =>
  (x, ...rest) =>
    grad(weightedSum(forward(x, ...rest)), x);

export const signature = ({ dtype, shape }: Omit<HostBytes, "bytes">): string => `${dtype}[${shape}]`;

/** A few roundings of each dtype. Integers and booleans are exact. */
const TOLERANCES: Partial<Record<DType, number>> = { f64: 1e-12, f32: 1e-5, f16: 2 ** -9, bf16: 2 ** -6 };
/** Results below the normal range of f32 may be flushed to zero. */
const SMALLEST_NORMAL = 2 ** -126;

/** How a result of the case differs from PyTorch's, if it does. */
export function difference(actual: HostTensor, expected: HostBytes, recorded: Recorded): string | undefined {
  if (signature(actual) !== signature(expected)) return `${signature(actual)} should be ${signature(expected)}`;
  const wanted = Array.from(decodeToArray(expected.dtype, expected.bytes) as ArrayLike<number | bigint>, Number);
  const isConversion = recorded.edge && recorded.inputs[0].dtype !== expected.dtype;
  // A gradient is only as precise as the value through which it flows.
  const tolerance = isConversion
    ? 0
    : Math.max(...[expected, recorded.value].map(({ dtype }) => TOLERANCES[dtype] ?? 0));
  // An element that comes of cancellation is as uncertain as its neighbours are.
  const finite = wanted.filter(Number.isFinite);
  const typical = recorded.edge ? 0 : finite.reduce((sum, value) => sum + Math.abs(value) / finite.length, 0);
  const agrees = (a: number, b: number): boolean => {
    if (!Number.isFinite(b) || (recorded.edge && a === 0 && b === 0)) return Object.is(a, b);
    return Math.abs(a - b) <= tolerance * (Math.abs(b) + typical) + SMALLEST_NORMAL;
  };
  const spell = (value: number): string => (Object.is(value, -0) ? "-0" : String(value));
  const wrong = [...wanted.keys()].filter((i) => !agrees(actual.data[i], wanted[i]));
  const examples = wrong.slice(0, 4).map((i) => `[${i}] is ${spell(actual.data[i])}, not ${spell(wanted[i])}`);
  return wrong.length === 0 ? undefined : `${wrong.length} of ${wanted.length} differ: ${examples.join("; ")}`;
}
