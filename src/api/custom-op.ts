// Ops that users write in JavaScript. Each becomes a primitive whose reference implementation calls their function.
import { checkOptions } from "../base/checks.js";
import { GgmlError, messageOf, refuse } from "../base/errors.js";
import { describeValue } from "../base/values.js";
import { allocateArray } from "../dtypes/arrays.js";
import { type DType, elementCount } from "../dtypes/layout.js";
import type { HostView } from "../graph/host-view.js";
import { apply, type Op } from "../graph/node.js";
import { checkDType, checkShape, checkWholeBlocks } from "../ops/checks.js";
import { applyRule, argumentNodes, type GradientRule } from "./grad.js";
import { HostTensor, type NumberArray } from "./host-tensor.js";
import { build, Tensor } from "./tensor.js";

export interface CustomOp<Inputs extends readonly Tensor[]> {
  /** The op's name in errors and in `explain`. */
  readonly name: string;
  /**
   * Shape inference: the result's shape, and its dtype unless f32. It is called while tracing, so throw here for bad
   * inputs.
   */
  result(...inputs: Inputs): { readonly shape: readonly number[]; readonly dtype?: DType };
  /**
   * Fills `output.data`, which starts as zeros, from contiguous copies of the inputs. It runs on the calling thread. It
   * must be synchronous and pure, since equal calls are computed once.
   */
  compute(output: HostTensor, ...inputs: { [K in keyof Inputs]: HostTensor }): void;
  /** The VJP. Without one, `grad` throws on reaching the op. */
  readonly gradient?: GradientRule<Inputs>;
}

function hostTensorLike({ dtype, shape }: HostView): HostTensor {
  const data = allocateArray(dtype === "i64" ? "f64" : dtype, elementCount(shape));
  return new HostTensor(dtype, shape, data as NumberArray);
}

/** Calls a user's function during a run, and turns its failure into a GgmlError. */
export function callUserCode(call: () => unknown): unknown {
  let returned: unknown;
  try {
    returned = call();
  } catch (cause) {
    throw new GgmlError("USAGE", `its function threw: ${messageOf(cause)}`, { cause });
  }
  if (!(returned instanceof Promise)) return returned;
  returned.catch(() => {});
  throw new GgmlError("USAGE", "its function returned a promise, but must be synchronous");
}

/** Whether `compute` returned its values and left `output` zero. An arrow function may return an array by accident. */
function isLostResult(returned: unknown, output: HostTensor): boolean {
  const values = (returned as Partial<HostTensor> | null | undefined)?.data ?? returned;
  if (!Array.isArray(values) && !ArrayBuffer.isView(values)) return false;
  const hasValue = (array: unknown): boolean => Array.prototype.some.call(array ?? [], Boolean);
  return hasValue(values) && !hasValue(output.data);
}

/** Defines an op in JavaScript. It works on every device, since the plan is split around it. */
export function customOp<Inputs extends readonly Tensor[] = [Tensor]>(
  definition: CustomOp<Inputs>,
): (...inputs: Inputs) => Tensor {
  const known = ["name", "result", "compute", "gradient"] as const;
  const { name, result, compute, gradient } = checkOptions(definition, known, "customOp");
  if (typeof name !== "string" || [result, compute, gradient ?? compute].some((part) => typeof part !== "function")) {
    throw new GgmlError(
      "ARGUMENT",
      "customOp needs a name, the functions result and compute, and perhaps the function gradient",
    );
  }
  const op: Op<undefined> = {
    name,
    kind: "opaque",
    infer(inputs) {
      const given = result(...(inputs.map((input) => new Tensor(input)) as readonly Tensor[] as Inputs));
      if (!Array.isArray(given?.shape))
        refuse("ARGUMENT", `result() must return { shape, dtype }, not ${describeValue(given)}`);
      const [dtype, shape] = [checkDType(given.dtype ?? "f32"), checkShape(given.shape)];
      checkWholeBlocks(dtype, shape);
      return { dtype, shape };
    },
    gradient: gradient && ((g, node) => applyRule(gradient, g, node.inputs, node)),
    reference(out, views) {
      const [output, ...inputs] = [out, ...views].map(hostTensorLike);
      for (const [i, input] of inputs.entries()) input.data.set(views[i].read());
      const returned = callUserCode(() => compute(output, ...(inputs as { [K in keyof Inputs]: HostTensor })));
      if (isLostResult(returned, output)) {
        throw new GgmlError("USAGE", "compute returned its values, but must write them into output.data");
      }
      if (output.data?.length !== elementCount(out.shape)) {
        throw new GgmlError("USAGE", "compute replaced output.data, but must write into it");
      }
      out.write(Float64Array.from(output.data));
    },
  };
  return (...inputs) => build(name, () => apply(op, argumentNodes(inputs)));
}
