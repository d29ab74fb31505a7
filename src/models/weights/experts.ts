// The linear layers of a mixture of experts. Each is one tensor with a matrix for every expert, of which a token reads
// only those that it chose.
import { checkOptions } from "../../base/checks.js";
import { concat, expertLinear, GgmlError, type Tensor, type Variable } from "../../index.js";
import { type FromFolder, type Name, type TensorSpec, withSuffix } from "./checkpoint-tensors.js";

/** A linear layer with a weight, and perhaps a bias, for each expert. */
export interface ExpertLayer {
  /** The module, whose tensors are its name followed by `.weight` and `.bias`. */
  readonly name: Name;
  readonly shape: readonly [experts: number, outputs: number, inputs: number];
  /** Whether it has a bias, which is `[experts, outputs]`. */
  readonly bias?: boolean;
  /** Makes the weight, and the bias too, from a folder's tensors. */
  readonly from?: FromFolder;
}

/**
 * With i32 ids of shape `[tokens, used]`, an input of `[tokens, 1, inputs]` or `[tokens, used, inputs]` gives `[tokens,
 * used, outputs]`.
 */
export type ExpertLinear = (x: Tensor, ids: Tensor) => Tensor;

/** @internal Requests tensors that are concatenated along their outputs, within each expert. */
type Request = (role: "experts" | "exact", parts: readonly TensorSpec[]) => () => Variable[];

/** @internal */
export function prepareExperts(request: Request, given: readonly ExpertLayer[]): ExpertLinear {
  const layers = given.map((layer) => checkOptions(layer, ["name", "shape", "bias", "from"]));
  const [first] = layers;
  const fits = ({ shape, bias }: ExpertLayer): boolean =>
    shape?.length === 3 && shape[0] === first.shape[0] && shape[2] === first.shape[2] && !bias === !first.bias;
  if (first === undefined || !layers.every(fits)) {
    const rule = "one or more layers of shape [experts, outputs, inputs], which differ only in their outputs";
    throw new GgmlError("ARGUMENT", `stored.experts takes ${rule}`);
  }
  const parts = (suffix: string, rank: number): TensorSpec[] =>
    layers.map(({ name, shape, from }) => ({ name: withSuffix(name, suffix), shape: shape.slice(0, rank), from }));
  const weights = request("experts", parts(".weight", 3));
  const biases = first.bias ? request("exact", parts(".bias", 2)) : undefined;
  return (x: Tensor, ids: Tensor): Tensor => {
    const outputs = weights().map((weight) => expertLinear(x, weight, ids));
    const output = outputs.length === 1 ? outputs[0] : concat(outputs, -1);
    return biases ? output.add(biases()[0].getRows(ids)) : output;
  };
}
