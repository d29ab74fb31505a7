import type { Tensor } from "../api/tensor.js";
import type { DType } from "../dtypes/layout.js";

/** An input to fill with seeded values. */
export interface Input {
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
  readonly inputs: readonly Input[];
  build(...inputs: Tensor[]): Tensor;
  /** What `build` would give if it did not round, since gradients pass through a rounding unchanged. */
  readonly ideal?: OpCase["build"];
  /** The slopes that an op with kinks or jumps can have. */
  readonly derivatives?: readonly number[];
  /** The most normalised squared error that a backend may have against the reference. */
  readonly nmse: number;
  /** Large, and meant for timing. */
  readonly isPerf: boolean;
  /** Multiply-adds for each element of the result, where those and not bytes are the measure of speed. */
  readonly depth?: number;
}

export type Variant = Pick<OpCase, "inputs" | "build"> &
  Partial<Pick<OpCase, "settings" | "ideal" | "nmse" | "isPerf" | "depth">>;

/** As in ggml's tests. */
const DEFAULT_NMSE = 1e-7;
/** One rounding of an f16 result may go either way. */
export const F16_NMSE = 1e-6;
/** Backends may quantise the activations that meet a quantised weight. */
export const QUANTIZED_NMSE = 5e-4;

/** The cases of one op. Its name is the public one, then any that ggml has for it. */
export function cases(names: string, variants: readonly Variant[]): OpCase[] {
  const [op, ...ggml] = names.split(" ");
  return variants.map((variant) => ({ op, ggml, settings: "", nmse: DEFAULT_NMSE, isPerf: false, ...variant }));
}

export function describeCase({ op, inputs, settings }: OpCase): string {
  const described = inputs.map(({ dtype = "f32", shape, view, frozen }) =>
    [`${dtype}[${shape}]`, view, frozen && "frozen"].filter(Boolean).join(" "),
  );
  return `${op}(${[...described, settings].filter(Boolean).join(", ")})`;
}

export const f32 = (...shape: number[]): Input => ({ shape });
export const indicesBelow = (limit: number, ...shape: number[]): Input => ({ shape, dtype: "i32", range: [0, limit] });

/** An input as it is, in f16, and through both kinds of view. */
export function inEachForm(input: Input): Input[] {
  return [input, { ...input, dtype: "f16" }, { ...input, view: "permuted" }, { ...input, view: "gapped" }];
}

type Callable = (...args: never[]) => unknown;

/** A variant that calls a function, or a method of the first input, with the inputs and then these arguments. */
export function calling(callee: Callable | keyof Tensor, inputs: readonly Input[], ...args: unknown[]): Variant {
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

export function timed(variant: Variant, depth?: number): Variant {
  return { ...variant, isPerf: true, depth };
}
