import type { Device, Variable } from "../api/device.js";
import type { HostData } from "../api/host-tensor.js";
import type { Tensor } from "../api/tensor.js";
import { decode } from "../dtypes/codec.js";
import type { DType } from "../dtypes/layout.js";
import { bytesFor, elementCount, isFloat, isQuantized, LAYOUTS } from "../dtypes/layout.js";

/** An input to fill with seeded values. */
export interface CaseInput {
  readonly shape: readonly number[];
  /** The default is f32. */
  readonly dtype?: DType;
  /** Uniform from the first up to the second. The default is -1 to 1; integers are rounded down. */
  readonly range?: readonly [number, number];
  /** A weight, which a backend may pack. */
  readonly frozen?: boolean;
  /** The op gets a view with these values: one whose axes lie in reverse order, or that skips elements. */
  readonly view?: "permuted" | "gapped";
}

export interface OpCase {
  /** The name in the public API. */
  readonly op: string;
  /** ggml's names for it, which `-o` takes too. */
  readonly ggml: readonly string[];
  /** The settings that `build` passes, for the case's line. */
  readonly settings: string;
  readonly inputs: readonly CaseInput[];
  build(...inputs: Tensor[]): Tensor;
  /** What `build` would give if it did not round, since gradients pass through a rounding unchanged. */
  readonly unrounded?: OpCase["build"];
  /** The slopes that an op with kinks or jumps can have. */
  readonly derivatives?: readonly number[];
  /** The most normalised squared error that a backend may have against the reference. */
  readonly nmse: number;
  /** Large, and meant for timing. */
  readonly isPerf: boolean;
  /** Multiply-adds for each element of the result, where those and not bytes are the measure of speed. */
  readonly depth?: number;
}

export type CaseVariant = Pick<OpCase, "inputs" | "build"> &
  Partial<Pick<OpCase, "settings" | "unrounded" | "nmse" | "isPerf" | "depth">>;

/** As in ggml's tests. */
const DEFAULT_NMSE = 1e-7;
/** One rounding of an f16 result may go either way. */
export const F16_NMSE = 1e-6;
/** Backends may quantise the activations that meet a quantised weight. */
export const QUANTIZED_NMSE = 5e-4;

/** The cases of one op. Its name is the public one, then any that ggml has for it. */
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

export function timed(variant: CaseVariant, depth?: number): CaseVariant {
  return { ...variant, isPerf: true, depth };
}

const DISTINCT_BLOCKS = 61;

/** Blocks of random bits, which reach codes that no encoder chooses, kept where their values are of a modest size. */
function randomBlocks(dtype: DType, count: number, random: () => number): Uint8Array {
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  const values = new Float32Array(blockLength);
  const pool: Uint8Array[] = [];
  while (pool.length < DISTINCT_BLOCKS) {
    const block = new Uint8Array(blockBytes).map(() => 256 * random());
    decode(dtype, block, values);
    const peak = values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
    if (peak > 0.25 && peak < 4) pool.push(block);
  }
  const bytes = new Uint8Array(bytesFor(dtype, count));
  for (let at = 0; at < bytes.length; at += blockBytes) bytes.set(pool[Math.floor(random() * pool.length)], at);
  return bytes;
}

/** What to store for an input. A view has more of it, or has it in another order. */
export function dataFor(
  { shape: seen, dtype = "f32", range = [-1, 1], view }: CaseInput,
  random: () => number,
): HostData {
  const shape =
    view === "permuted" ? seen.toReversed() : view === "gapped" ? seen.map((extent) => 2 * extent + 1) : seen;
  if (isQuantized(dtype)) return { dtype, shape, bytes: randomBlocks(dtype, elementCount(shape), random) };
  const [low, high] = dtype === "bool" ? [0, 2] : range;
  const data = new Float64Array(elementCount(shape)).map(() => low + (high - low) * random());
  return { dtype, shape, data: isFloat(dtype) ? Float32Array.from(data) : data.map(Math.floor) };
}

/** The input, from what was stored for it. */
export function applyView({ view }: CaseInput, stored: Tensor): Tensor {
  const axes = [...stored.shape.keys()];
  if (view === "permuted") return stored.permute(axes.reverse());
  return view === "gapped" ? axes.reduce((part, axis) => part.slice(axis, 1, undefined, 2), stored) : stored;
}

/** Does some work with the inputs' data in variables, which are freed afterwards. */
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
