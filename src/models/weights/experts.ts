// The linear layers of a mixture of experts. Each is one tensor with a matrix for every expert, of which a token reads
// only those that it chose.
import { checkOptions } from "../../base/checks.js";
import { concat, expertLinear, GgmlError, type Tensor, type Variable, zeros } from "../../index.js";
import { type FromFolder, type Name, nameIn, type TensorSpec, withSuffix } from "./checkpoint-tensors.js";
import type { LinearLayers } from "./linear-layers.js";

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

/** @internal The part of a `DeclarationContext` that experts need. */
interface ExpertContext {
  readonly linearLayers: LinearLayers;
  request(role: "experts" | "exact", parts: readonly TensorSpec[], axis: number): () => Variable[];
}

/** @internal */
export function prepareExperts(context: ExpertContext, given: readonly ExpertLayer[]): ExpertLinear {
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
  // Each expert's matrix has the outputs of all the layers, so that one matmul serves them.
  const weights = context.request("experts", parts(".weight", 3), 1);
  const biases = first.bias ? context.request("exact", parts(".bias", 2), 1) : undefined;
  const { linearLayers } = context;
  for (const { name, shape } of layers)
    linearLayers.untrainedShapes.set(nameIn(true, name), { shape, isLookup: false });

  return (x: Tensor, ids: Tensor): Tensor => {
    let output = sideBySide(weights().map((weight) => expertLinear(x, weight, ids)));
    if (biases) output = output.add(biases()[0].getRows(ids));
    const deltas = layers.map(({ name }) => {
      const factors = linearLayers.adapter.get(nameIn(true, name));
      return factors && expertLinear(expertLinear(x, factors.a, ids).mul(factors.scale), factors.b, ids);
    });
    if (deltas.every((delta) => delta === undefined)) return output;
    return output.add(sideBySide(deltas.map((delta, i) => delta ?? zeros(output.shape.with(-1, layers[i].shape[1])))));
  };
}

function sideBySide(outputs: readonly Tensor[]): Tensor {
  return outputs.length === 1 ? outputs[0] : concat(outputs, -1);
}
