// The description of an op test case, helpers for writing cases, and the seeded data for their inputs.
import type { Device, Variable } from "../api/device.js";
import type { HostData } from "../api/host-tensor.js";
import type { Tensor } from "../api/tensor.js";
import { decode } from "../dtypes/codec.js";
import { bytesFor, type DType, elementCount, isFloat, isQuantized, LAYOUTS } from "../dtypes/layout.js";

/** An input to fill with seeded values. */
export interface CaseInput {
  readonly shape: readonly number[];
  /** The default is f32. */
  readonly dtype?: DType;
  /** Values are uniform in `[low, high)`. The default is -1 to 1; integers are rounded down. */
  readonly range?: readonly [number, number];
  /** A weight, which a backend may pack. */
  readonly frozen?: boolean;
  /** Passes the op a non-contiguous view: one with its axes reversed in memory, or one that skips elements. */
  readonly view?: "permuted" | "gapped";
}

export interface OpCase {
  /** The name in the public API. */
  readonly op: string;
  /** ggml's names for it, which `-o` takes too. */
  readonly ggml: readonly string[];
  /** The arguments that `build` passes, as the case's description shows them. */
  readonly settings: string;
  readonly inputs: readonly CaseInput[];
  build(...inputs: Tensor[]): Tensor;
  /** `build` without its rounding, for finite differences, since the gradient of a rounding is straight-through. */
  readonly unrounded?: OpCase["build"];
  /** The derivatives that a piecewise linear op can have. */
  readonly derivatives?: readonly number[];
  /** The largest NMSE that a backend may have against the reference. */
  readonly nmse: number;
  /** Large, and meant for timing. */
  readonly isPerf: boolean;
  /** Multiply-adds for each element of the result (a matmul's K), if speed is measured in FLOP/s and not bytes. */
  readonly depth?: number;
}

export type CaseVariant = Pick<OpCase, "inputs" | "build"> &
  Partial<Pick<OpCase, "settings" | "unrounded" | "nmse" | "isPerf" | "depth">>;

/** As in ggml's tests. */
const DEFAULT_NMSE = 1e-7;
/** One rounding of an f16 result may go either way. */
export const F16_NMSE = 1e-6;
/** Backends may quantise the activations in a matmul with a quantised weight. */
export const QUANTIZED_NMSE = 5e-4;

/** The cases of one op. `names` has the public name, then any that ggml has for it. */
export function cases(names: string, variants: readonly CaseVariant[]): OpCase[] {
  const [op, ...ggml] = names.split(" ");
  return variants.map((variant) => ({ op, ggml, settings: "", nmse: DEFAULT_NMSE, isPerf: false, ...variant }));
}

export function describeCase({ op, inputs, settings }: OpCase): string {
  const described = inputs.map(({ dtype = "f32", shape, view, frozen }) =>
    [`${dtype}[${shape}]`, view, frozen && "frozen"].filter(Boolean).join(" "),
  );
  return `${op}(${[...described, settings].filter(Boolean).join(", ")})`;
}

export const f32 = (...shape: number[]): CaseInput => ({ shape });
export const indicesBelow = (limit: number, ...shape: number[]): CaseInput => ({
  shape,
  dtype: "i32",
  range: [0, limit],
});

/** An input as it is, in f16, and through both kinds of view. */
export function inputVariants(input: CaseInput): CaseInput[] {
  return [input, { ...input, dtype: "f16" }, { ...input, view: "permuted" }, { ...input, view: "gapped" }];
}

type Callable = (...args: never[]) => unknown;

/** A variant that calls a function, or a method of the first input, with the inputs and then these arguments. */
export function calling(
  callee: Callable | keyof Tensor,
  inputs: readonly CaseInput[],
  ...args: unknown[]
): CaseVariant {
  return {
    inputs,
    settings: args.map((arg) => JSON.stringify(arg).replaceAll('"', "")).join(", "),
    nmse: inputs.some((input) => input.dtype === "f16") ? F16_NMSE : DEFAULT_NMSE,
    build(first, ...rest) {
      const isMethod = typeof callee !== "function";
      return Reflect.apply(isMethod ? (first[callee] as Callable) : callee, first, [
        ...(isMethod ? [] : [first]),
        ...rest,
        ...args,
      ]);
    },
  };
}

/** `calling`, for each of the first input's `inputVariants`. */
export function callingEach(
  callee: Callable | keyof Tensor,
  [first, ...rest]: readonly CaseInput[],
  ...args: unknown[]
): CaseVariant[] {
  return inputVariants(first).map((input) => calling(callee, [input, ...rest], ...args));
}

export function timed(variant: CaseVariant, depth?: number): CaseVariant {
  return { ...variant, isPerf: true, depth };
}

const DISTINCT_BLOCKS = 61;

/** Blocks of random bits, which include quants that no encoder chooses. Only those of modest magnitude are kept. */
function randomBlocks(dtype: DType, count: number, random: () => number): Uint8Array {
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  const values = new Float32Array(blockLength);
  const pool: Uint8Array[] = [];
  while (pool.length < DISTINCT_BLOCKS) {
    const block = new Uint8Array(blockBytes).map(() => 256 * random());
    decode(dtype, block, values);
    const peak = values.reduce((largest, value) => Math.max(largest, Math.abs(value)), 0);
    if (peak > 0.25 && peak < 4) pool.push(block);
  }
  const bytes = new Uint8Array(bytesFor(dtype, count));
  for (let at = 0; at < bytes.length; at += blockBytes) bytes.set(pool[Math.floor(random() * pool.length)], at);
  return bytes;
}

/** The data to store for an input. For a view it is larger, or in another order. */
export function dataFor(
  { shape: viewShape, dtype = "f32", range = [-1, 1], view }: CaseInput,
  random: () => number,
): HostData {
  const shape =
    view === "permuted"
      ? viewShape.toReversed()
      : view === "gapped"
        ? viewShape.map((extent) => 2 * extent + 1)
        : viewShape;
  if (isQuantized(dtype)) return { dtype, shape, bytes: randomBlocks(dtype, elementCount(shape), random) };
  const [low, high] = dtype === "bool" ? [0, 2] : range;
  const data = new Float64Array(elementCount(shape)).map(() => low + (high - low) * random());
  return { dtype, shape, data: isFloat(dtype) ? Float32Array.from(data) : data.map(Math.floor) };
}

/** The view of the stored data that the op gets. */
export function applyView({ view }: CaseInput, stored: Tensor): Tensor {
  const axes = [...stored.shape.keys()];
  if (view === "permuted") return stored.permute(axes.reverse());
  return view === "gapped" ? axes.reduce((part, axis) => part.slice(axis, 1, undefined, 2), stored) : stored;
}

/** Calls `work` with the inputs' data in variables, and frees them afterwards. */
export async function withVariables<T>(
  device: Device,
  inputs: readonly CaseInput[],
  data: readonly HostData[],
  work: (variables: Variable[]) => Promise<T>,
): Promise<T> {
  const variables = inputs.map(({ frozen = false }, i) => device.variable(data[i], { frozen }));
  try {
    return await work(variables);
  } finally {
    await Promise.all(variables.map((variable) => variable.dispose()));
  }
}
