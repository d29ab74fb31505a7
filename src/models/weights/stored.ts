// Declared weights, nested in objects and arrays, and how they become loaded ones.

import { checkOptions } from "../../base/checks.js";
import { isRecord, show } from "../../base/values.js";
import { concat, type DType, GgmlError, type Tensor, tensor, type Variable, zeros } from "../../index.js";
import type { Part, Role } from "./load.js";

/** A name in the checkpoint; or, where the formats differ, the one in transformers and the one in GGUF. */
export type Name = string | readonly [transformers: string, gguf: string];

/** @internal Gives a value once the tensors have been read. */
export type Later<Value> = () => Value | Promise<Value>;

/** @internal What a declaration asks for its tensors. Each request is checked against the checkpoint at once. */
export interface Loader {
  readonly isGguf: boolean;
  readonly linearLayers: LinearLayers;
  /** Which of how many layers is being declared, if any. */
  layer?: { readonly index: number; readonly count: number };
  /** Whether what is being declared only serves to compute another tensor. */
  isSource?: boolean;
  /** The parts, end to end along the first axis. Neighbours that come out in one type share a variable. */
  request(this: Loader, role: Role, parts: readonly Part[]): () => Variable[];
  has(name: string): boolean;
  /** Says that the second of two requested tensors may be a copy of the first, and is then to be held once. */
  tie(name: string, copy: string): void;
  /** Computes a tensor into a frozen variable. */
  keep(tensor: Tensor): Promise<Variable>;
}

/** A weight that has been declared with `stored`. Loading turns it into a `Value`. */
export class Stored<Value> {
  /** Only for the type checker. */
  declare protected readonly value: Value;
  /** @internal */
  readonly prepare: (loader: Loader) => Later<Value>;

  /** @internal */
  constructor(prepare: (loader: Loader) => Later<Value>) {
    this.prepare = prepare;
  }
}

export type WeightTree = Stored<unknown> | undefined | readonly WeightTree[] | { readonly [key: string]: WeightTree };

/** The same nesting, with each declaration's value in its place. */
export type Loaded<Tree> =
  Tree extends Stored<infer Value> ? Value : { readonly [Key in keyof Tree]: Loaded<Tree[Key]> };

/** @internal */
export function prepareTree(loader: Loader, tree: unknown): Later<unknown> {
  if (tree === undefined) return () => undefined;
  if (tree instanceof Stored) return tree.prepare(loader);
  if (!Array.isArray(tree) && !isRecord(tree)) {
    throw new GgmlError("ARGUMENT", `weights are declared with stored.tensor and its kin, not as ${show(tree)}`);
  }
  const branches = Object.entries(tree).map(([key, branch]) => [key, prepareTree(loader, branch)] as const);
  return async () => {
    const loaded = (Array.isArray(tree) ? [] : {}) as Record<string, unknown>;
    for (const [key, later] of branches) loaded[key] = await later();
    return loaded;
  };
}

/** @internal */
export function nameIn(isGguf: boolean, name: Name): string {
  return typeof name === "string" ? name : name[isGguf ? 1 : 0];
}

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

// Linear layers as functions, so that an architecture need not know how they are joined, stored or adapted.

/** `[..., inputs]` gives `[..., outputs]`. */
export type Linear = (x: Tensor) => Tensor;

export interface LinearOptions {
  readonly bias?: boolean;
  /** Whether transformers stores the weight as `[inputs, outputs]`, as it does for GPT-2. */
  readonly transposed?: boolean;
  /** Where GGUF files put each of transformers' rows, if they reorder them. Adapters have GGUF's order. */
  readonly ggufRow?: (row: number) => number;
}

/** @internal */
export interface LinearSpec extends LinearOptions {
  readonly name: Name;
  readonly shape: readonly [outputs: number, inputs: number];
}

/** A linear layer in a checkpoint, which `stored.joined` can also take. */
export class StoredLinear extends Stored<Linear> {
  /** @internal */
  readonly spec: LinearSpec;

  /** @internal */
  constructor(spec: LinearSpec) {
    super((loader) => prepareLinear(loader, [spec]));
    this.spec = spec;
  }
}

/**
 * @internal By a layer's name in GGUF: `[rank, inputs]` and `[outputs, rank]`, which add `scale * b * a` to its weight.
 * The token embedding's are `[tokens, rank]` and `[width, rank]`.
 */
export type LowRanks = ReadonlyMap<string, { readonly a: Tensor; readonly b: Tensor; readonly scale: number }>;

/** @internal A model's linear layers, and the adapter that they apply. */
export class LinearLayers {
  /** By name in GGUF. */
  readonly shapes = new Map<string, LinearSpec["shape"]>();
  /** The same for the token embedding and the output layer, which a loaded adapter may change too. */
  readonly vocabularyShapes = new Map<string, { readonly shape: LinearSpec["shape"]; readonly isLookup: boolean }>();
  adapter: LowRanks = new Map();

  /** Builds a graph with another adapter. Building is synchronous, so no other graph sees it. */
  adapted<T>(adapter: LowRanks, build: () => T): T {
    const before = this.adapter;
    this.adapter = adapter;
    try {
      return build();
    } finally {
      this.adapter = before;
    }
  }
}

/** @internal */
export function prepareLinear(loader: Loader, specs: readonly LinearSpec[]): Later<Linear> {
  const { isGguf, linearLayers } = loader;
  if (specs.length === 0 || specs.some(({ shape }) => shape[1] !== specs[0].shape[1])) {
    throw new GgmlError("ARGUMENT", "stored.joined takes one or more linear layers with the same number of inputs");
  }
  for (const { name, shape } of specs) linearLayers.shapes.set(nameIn(true, name), shape);
  const weights = loader.request(
    "matrix",
    specs.map(({ name, shape, transposed }) => {
      const isTransposed = transposed && !isGguf;
      return { name: `${nameIn(isGguf, name)}.weight`, shape: isTransposed ? shape.toReversed() : shape, isTransposed };
    }),
  );
  const biasOf = ({ name, shape }: LinearSpec): { name: string; shape: number[] } => ({
    name: `${nameIn(isGguf, name)}.bias`,
    shape: [shape[0]],
  });
  const biases = specs.every(({ bias }) => bias)
    ? [loader.request("exact", specs.map(biasOf))]
    : specs.map((spec) => (spec.bias ? loader.request("exact", [biasOf(spec)]) : undefined));

  const linear = (x: Tensor): Tensor => {
    const product = sideBySide(weights().map((weight) => x.linear(weight)));
    const changes = specs.map((spec) => changeOf(x, spec, linearLayers.adapter, isGguf));
    const bias = biases.map((each) => each?.()[0]);
    return plus(plus(product, bias, specs), changes, specs);
  };
  return () => linear;
}

export interface EmbeddingOptions {
  /** The output layer's module. Without one, the embedding serves as that too. */
  readonly output?: Name;
  /**
   * Whether the checkpoint may hold just one of the two, as `tie_word_embeddings` says. If it holds both and they
   * differ, each is used, as in transformers.
   */
  readonly tied?: boolean;
}

/** A language model's two ends. */
export interface TokenEmbedding {
  /** i32 `[tokens]` gives `[tokens, width]`. */
  embed(tokens: Tensor): Tensor;
  /** `[rows, width]` gives logits, `[rows, vocabularySize]`. */
  unembed(x: Tensor): Tensor;
  /** The type that the output layer is held in. */
  readonly outputDtype: DType;
}

/** @internal */
export function prepareEmbedding(
  loader: Loader,
  name: Name,
  shape: LinearSpec["shape"],
  { output, tied = false }: EmbeddingOptions,
): Later<TokenEmbedding> {
  const { isGguf, linearLayers } = loader;
  const [own, head] = [name, output ?? name].map((each) => `${nameIn(isGguf, each)}.weight`);
  const last = tied && !loader.has(head) ? own : head;
  // safetensors' save_model keeps either one of two tensors that share their memory.
  const first = tied && !loader.has(own) && loader.has(head) ? head : own;
  const [table, matrix] = [first, last].map((each) => loader.request("vocabulary", [{ name: each, shape }]));
  if (tied) loader.tie(first, last);
  const [lookup, projection] = [nameIn(true, name), nameIn(true, output ?? "output")];
  linearLayers.vocabularyShapes.set(lookup, { shape, isLookup: true }).set(projection, { shape, isLookup: false });

  // As in PEFT, an adapter of one end leaves the other as it is, even where the two are tied.
  function embed(tokens: Tensor): Tensor {
    const rows = table()[0].getRows(tokens);
    const factors = linearLayers.adapter.get(lookup);
    return factors ? rows.add(factors.a.getRows(tokens).mul(factors.scale).linear(factors.b)) : rows;
  }
  function unembed(x: Tensor): Tensor {
    const spec = { name: projection, shape };
    return plus(x.linear(matrix()[0]), [changeOf(x, spec, linearLayers.adapter, isGguf)], [spec]);
  }
  return () => ({ embed, unembed, outputDtype: matrix()[0].dtype });
}

function changeOf(
  x: Tensor,
  { name, shape, ggufRow }: LinearSpec,
  adapter: LowRanks,
  isGguf: boolean,
): Tensor | undefined {
  const factors = adapter.get(nameIn(true, name));
  if (factors === undefined) return undefined;
  const { a, b, scale } = factors;
  const rows = ggufRow && !isGguf ? Array.from({ length: shape[0] }, (_, row) => ggufRow(row)) : undefined;
  return x
    .linear(a)
    .mul(scale)
    .linear(rows ? b.getRows(tensor(rows, { dtype: "i32" })) : b);
}

/** Adds a term to the outputs of each layer that has one. */
function plus(x: Tensor, terms: readonly (Tensor | undefined)[], specs: readonly LinearSpec[]): Tensor {
  const some = terms.find((term) => term !== undefined);
  if (some === undefined) return x;
  return x.add(sideBySide(terms.map((term, i) => term ?? zeros(some.shape.with(-1, specs[i].shape[0])))));
}

function sideBySide(parts: readonly Tensor[]): Tensor {
  return parts.length === 1 ? parts[0] : concat(parts, -1);
}
