import { GgmlError } from "../base/errors.js";
import type { DType } from "../dtypes/layout.js";
import type { TensorInfo, TensorSource } from "../dtypes/source.js";
import { describe } from "../formats/messages.js";
import { lazyTensorsOf } from "../formats/tensors/lazy-tensor.js";
import { recode } from "../formats/tensors/recode.js";
import { TensorTable } from "../formats/tensors/table.js";

/**
 * A view of `source` in other dtypes. Values are converted in small chunks as they are read, so memory stays bounded.
 * `source` must stay open while the view is in use.
 * @param typeFor Gives a tensor's new dtype, or undefined to keep its bytes as they are.
 * @example convertTensors(file, ({ shape }) => (shape.length === 2 && shape[1] % 32 === 0 ? "q8_0" : undefined))
 */
export function convertTensors(source: TensorSource, typeFor: (info: TensorInfo) => DType | undefined): TensorSource {
  if (typeof typeFor !== "function") {
    throw new GgmlError("ARGUMENT", `expected a function that gives each tensor's dtype, but got ${describe(typeFor)}`);
  }
  const tensors = lazyTensorsOf(source).map((tensor, i) => recode(tensor, typeFor(source.tensors[i]) ?? tensor.dtype));
  return new TensorTable("the converted source", tensors);
}
