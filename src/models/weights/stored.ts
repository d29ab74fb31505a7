import type { Tensor, Variable } from "../../index.js";
import { checkOptions } from "../checks.js";
import {
  type EmbeddingOptions,
  type Linear,
  type LinearOptions,
  prepareEmbedding,
  prepareLinear,
  StoredLinear,
  type TokenEmbedding,
} from "./linear.js";
import type { Role } from "./precision.js";
import { type Later, type Loaded, type Name, nameIn, prepareTree, Stored, type WeightTree } from "./tree.js";

function variable(role: Role, name: Name, suffix: string, shape: readonly number[]): Stored<Variable> {
  return new Stored((loader) => {
    const variables = loader.request(role, [{ name: nameIn(loader.isGguf, name) + suffix, shape }]);
    return () => variables()[0];
  });
}

/**
 * Declares the weights that `checkpoint.load` reads, with the shapes that they must have. A module's tensors are its
 * name followed by `.weight` and `.bias`.
 */
export const stored = {
  /** One tensor, by its whole name, held in f32. */
  tensor(name: Name, shape: readonly number[]): Stored<Variable> {
    return variable("exact", name, "", shape);
  },

  /** A module's weight, and its bias if asked for, in f32: the options of a norm, or the operands of a convolution. */
  module(
    name: Name,
    shape: readonly number[],
    options: { readonly bias?: boolean } = {},
  ): { weight: Stored<Variable>; bias: Stored<Variable> | undefined } {
    const { bias } = checkOptions(options, ["bias"]);
    return {
      weight: variable("exact", name, ".weight", shape),
      bias: bias ? variable("exact", name, ".bias", [shape[0]]) : undefined,
    };
  },

  /** A module with a row for each token, as a plain variable. It is never quantised below 8 bits. */
  vocabulary(name: Name, shape: readonly [tokens: number, width: number]): Stored<Variable> {
    return variable("vocabulary", name, ".weight", shape);
  },

  /** A language model's token embedding and output layer, held as `vocabulary` is. An adapter can change either. */
  embedding(
    name: Name,
    shape: readonly [tokens: number, width: number],
    options: EmbeddingOptions = {},
  ): Stored<TokenEmbedding> {
    const checked = checkOptions(options, ["output", "tied"]);
    return new Stored((loader) => prepareEmbedding(loader, name, shape, checked));
  },

  /** A linear layer, loaded as a function. It takes the type that the model is loaded in, and LoRA can adapt it. */
  linear(name: Name, shape: readonly [outputs: number, inputs: number], options: LinearOptions = {}): StoredLinear {
    return new StoredLinear({ name, shape, ...checkOptions(options, ["bias", "transposed", "ggufRow"]) });
  },

  /** Linear layers that read one input, as one with their outputs side by side. One large product is faster. */
  joined(...layers: readonly StoredLinear[]): Stored<Linear> {
    const specs = layers.map(({ spec }) => spec);
    return new Stored((loader) => prepareLinear(loader, specs));
  },

  /** An array of like trees. A count that the checkpoint does not bear out fails at the first missing tensor. */
  layers<Tree extends WeightTree>(count: number, layer: (index: number) => Tree): Stored<readonly Loaded<Tree>[]> {
    return new Stored((loader) => {
      const layers: Stored<unknown>[] = [];
      for (let index = 0; index < count; index++) {
        const later = prepareTree({ ...loader, layer: { index, count } }, layer(index));
        layers.push(new Stored(() => later));
      }
      return prepareTree(loader, layers) as Later<never>;
    });
  },

  /**
   * A tensor that is computed from others once, while the model loads, such as a weight under weight norm.
   * The sources are then freed, unless the same `load` also declares them on their own.
   */
  computed<Tree extends WeightTree>(sources: Tree, compute: (sources: Loaded<Tree>) => Tensor): Stored<Variable> {
    return new Stored((loader) => {
      const later = prepareTree({ ...loader, isSource: true }, sources) as Later<never>;
      return async () => loader.keep(compute(await later()));
    });
  },
};
