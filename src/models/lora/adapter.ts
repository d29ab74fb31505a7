// LoRA adapters as llama.cpp stores them: a GGUF file with two factors for each adapted weight.

import { show } from "../../base/values.js";
import { Config } from "../../formats/transformers/config.js";
import { GgmlError, type LoadOptions, type TensorInfo, type Variable, type Weights } from "../../index.js";
import { type ArrayTensor, type GgufContents, type GgufFile, ggufValue, tensorsOf } from "../../tensor-files.js";
import type { LoadedNetwork } from "../load.js";

const LABEL = "the adapter";
const FACTOR_NAME = /^(.+)\.weight\.lora_[ab]$/;

/** By a linear layer's name in GGUF: `[rank, inputs]` and `[outputs, rank]`. */
type LoraFactors = Readonly<Record<string, { readonly a: Variable; readonly b: Variable }>>;

export const factorName = (layer: string, factor: "a" | "b"): string => `${layer}.weight.lora_${factor}`;

/** What multiplies the product of a layer's factors. An alpha of 0 means that the file has none. */
export const updateScale = (strength: number, alpha: number, rank: number): number =>
  (strength * (alpha || rank)) / rank;

/** The contents of an adapter's GGUF file. They are a copy, which outlives the factors. */
export async function adapterContents(
  architecture: string,
  alpha: number,
  factors: LoraFactors,
): Promise<GgufContents> {
  const tensors = new Map<string, ArrayTensor>();
  for (const [layer, pair] of Object.entries(factors)) {
    for (const factor of ["a", "b"] as const) tensors.set(factorName(layer, factor), await pair[factor].read());
  }
  const metadata = {
    "general.architecture": architecture,
    "general.type": "adapter",
    "adapter.type": "lora",
    "adapter.lora.alpha": ggufValue("f32", alpha),
  };
  return { metadata, tensors: tensorsOf(tensors) };
}

/** Checks what can be checked before the model's weights are read, and gives the adapter's alpha. */
export function checkAdapter({ metadata }: GgufFile, architectures: readonly string[]): number {
  if (metadata.get("general.type") !== "adapter") {
    throw new GgmlError("FORMAT", 'the file given as the LoRA adapter is not one: its general.type is not "adapter"');
  }
  const config = new Config(LABEL, Object.fromEntries(metadata));
  config.choice("adapter.type", ["lora"]);
  if (config.has("adapter.alora.invocation_tokens")) {
    throw new GgmlError("UNSUPPORTED", `${LABEL} is an activated LoRA, which applies only after certain tokens`);
  }
  // adapter.lora.task_name and prompt_prefix only describe the adapter, and llama.cpp does not apply them either.
  const own = config.text("general.architecture");
  if (!architectures.includes(own)) {
    throw new GgmlError("FORMAT", `${LABEL} is for a ${show(own)} model, but this one is ${show(architectures[0])}`);
  }
  return config.number("adapter.lora.alpha", 0);
}

/** Makes the model's linear layers apply the adapter from now on, and gives its weights for the model to own. */
export async function applyAdapter(
  { device, architecture, ggufArchitecture, linearLayers }: LoadedNetwork<unknown>,
  file: GgufFile,
  strength: number,
  options: Pick<LoadOptions, "signal">,
): Promise<Weights> {
  const alpha = checkAdapter(file, [architecture, ggufArchitecture]);
  const layers = adaptedWeights(file.tensors, (layer) => {
    const shape = linearLayers.shapes.get(layer);
    return linearLayers.untrainedShapes.get(layer) ?? (shape && { shape, isLookup: false });
  });
  const weights = await device.load(file, options);
  linearLayers.adapter = new Map(
    [...layers].map(([layer, { rank }]) => {
      const [a, b] = [weights.get(factorName(layer, "a")), weights.get(factorName(layer, "b"))];
      return [layer, { a, b, scale: updateScale(strength, alpha, rank) }];
    }),
  );
  return weights;
}

/** A weight that an adapter may change: a matrix, a stack of experts' matrices, or the token embedding. */
interface Adaptable {
  readonly shape: readonly number[];
  readonly isLookup: boolean;
}

export interface AdaptedWeight extends Adaptable {
  readonly rank: number;
}

/** Checks an adapter's tensors against the model's weights, and gives those that it changes, by layer. */
export function adaptedWeights(
  tensors: readonly TensorInfo[],
  weightOf: (layer: string) => Adaptable | undefined,
): Map<string, AdaptedWeight> {
  if (tensors.length === 0) throw new GgmlError("FORMAT", `${LABEL} has no tensors`);
  const shapes = new Map(tensors.map(({ name, shape }) => [name, shape]));
  const adapted = new Map<string, AdaptedWeight>();
  for (const { name } of tensors) {
    const layer = FACTOR_NAME.exec(name)?.[1] ?? "";
    const weight = weightOf(layer);
    if (weight === undefined) {
      const causes = "it is for another model, or changes a norm, a bias or another weight that takes no adapter";
      throw new GgmlError("UNSUPPORTED", `${LABEL}'s tensor ${show(name)} fits none of the linear layers; ${causes}`);
    }
    const { shape: whole, isLookup } = weight;
    // llama.cpp keeps the embedding's first factor with a row for each token.
    const rank = shapes.get(factorName(layer, "a"))?.at(isLookup ? -1 : -2) ?? 0;
    for (const [factor, wanted] of [
      ["a", whole.with(isLookup ? -1 : -2, rank)],
      ["b", isLookup ? [whole[1], rank] : whole.with(-1, rank)],
    ] as const) {
      const [tensor, shape] = [show(factorName(layer, factor)), shapes.get(factorName(layer, factor))];
      if (shape === undefined) throw new GgmlError("NOT_FOUND", `${LABEL} lacks the tensor ${tensor}`);
      if (rank > 0 && String(shape) === String(wanted)) continue;
      const problem = `has shape [${shape.join(", ")}], but the model needs [${wanted.join(", ")}]`;
      throw new GgmlError("SHAPE", `${LABEL}'s tensor ${tensor} ${problem}; was it made for another model?`);
    }
    adapted.set(layer, { ...weight, rank });
  }
  return adapted;
}
