// Weight declarations. An architecture describes its weights as a tree of `stored.*` values. Loading takes two phases:
// `prepare` requests and checks each tensor, and the `Deferred` that it returns builds the value once all are read. The
// converter answers the same requests by writing the tensors.
import { checkOptions } from "../../base/checks.js";
import { isRecord, show } from "../../base/values.js";
import { concat, type DType, GgmlError, type Tensor, tensor, type Variable, zeros } from "../../index.js";
import { type FromFolder, type Name, nameIn, type TensorSpec, withSuffix } from "./checkpoint-tensors.js";
import { type ExpertLayer, type ExpertLinear, prepareExperts } from "./experts.js";
import type { LinearLayers, LoraAdapter } from "./linear-layers.js";

/** @internal Decides the dtype: matrices and experts take the load's `type`, a vocabulary 8 bits or more, the rest f32. */
export type WeightRole = "matrix" | "experts" | "vocabulary" | "exact";

/** @internal Gives a value once the tensors have been read. */
export type Deferred<Value> = () => Value | Promise<Value>;

/** @internal Where a declaration requests its tensors. Each request is checked against the checkpoint at once. */
export interface DeclarationContext {
  readonly isGguf: boolean;
  readonly linearLayers: LinearLayers;
  /** Which of how many layers is being declared, if any. */
  layer?: { readonly index: number; readonly count: number };
  /** Whether what is being declared only serves to compute another tensor. */
  isTemporary?: boolean;
  /** Concatenates the parts along an axis, by default the first. Consecutive parts of one dtype share a variable. */
  request(this: DeclarationContext, role: WeightRole, parts: readonly TensorSpec[], axis?: number): () => Variable[];
  has(name: string): boolean;
  /** Ties two requested tensors: if their contents are equal, only the first is kept. */
  tie(original: TensorSpec, copy: TensorSpec): void;
  /** Evaluates a tensor into a frozen variable. */
  materialize(tensor: Tensor): Promise<Variable>;
}

/** A weight that has been declared with `stored`. Loading turns it into a `Value`. */
export class Stored<Value> {
  /** Only for the type checker. */
  declare protected readonly value: Value;
  /** @internal */
  readonly prepare: (context: DeclarationContext) => Deferred<Value>;

  /** @internal */
  constructor(prepare: (context: DeclarationContext) => Deferred<Value>) {
    this.prepare = prepare;
  }
}

export type WeightTree = Stored<unknown> | undefined | readonly WeightTree[] | { readonly [key: string]: WeightTree };

/** The same nesting, with each declaration's value in its place. */
export type Loaded<Tree> =
  Tree extends Stored<infer Value> ? Value : { readonly [Key in keyof Tree]: Loaded<Tree[Key]> };

/** @internal */
export function prepareTree(context: DeclarationContext, tree: unknown): Deferred<unknown> {
  if (tree === undefined) return () => undefined;
  if (tree instanceof Stored) return tree.prepare(context);
  if (!Array.isArray(tree) && !isRecord(tree)) {
    throw new GgmlError(
      "ARGUMENT",
      `weights are declared with stored.tensor, stored.linear and so on, not as ${show(tree)}`,
    );
  }
  const branches = Object.entries(tree).map(([key, branch]) => [key, prepareTree(context, branch)] as const);
  return async () => {
    const loaded = (Array.isArray(tree) ? [] : {}) as Record<string, unknown>;
    for (const [key, resolve] of branches) loaded[key] = await resolve();
    return loaded;
  };
}

function variable(role: WeightRole, spec: TensorSpec): Stored<Variable> {
  return new Stored((context) => {
    const variables = context.request(role, [spec]);
    return () => variables()[0];
  });
}

export interface StoredOptions {
  /** Makes GGUF's tensor from those of a folder, where the layouts differ. It serves for a module's bias too. */
  readonly from?: FromFolder;
}

/**
 * Declares the weights that `checkpoint.load` reads, with the shapes that they have in GGUF. A module's tensors are its
 * name followed by `.weight` and `.bias`.
 */
export const stored = {
  /** One tensor, by its whole name, held in f32. */
  tensor(name: Name, shape: readonly number[], options: StoredOptions = {}): Stored<Variable> {
    return variable("exact", { name, shape, ...checkOptions(options, ["from"]) });
  },

  /** A module's weight, and its bias if asked for, in f32: the options of a norm, or the operands of a convolution. */
  module(
    name: Name,
    shape: readonly number[],
    options: StoredOptions & { readonly bias?: boolean } = {},
  ): { weight: Stored<Variable>; bias: Stored<Variable> | undefined } {
    const { bias, from } = checkOptions(options, ["bias", "from"]);
    return {
      weight: variable("exact", { name: withSuffix(name, ".weight"), shape, from }),
      bias: bias ? variable("exact", { name: withSuffix(name, ".bias"), shape: [shape[0]], from }) : undefined,
    };
  },

  /** A module with a row for each token, as a plain variable. It is never quantised below 8 bits. */
  vocabulary(
    name: Name,
    shape: readonly [tokens: number, width: number],
    options: StoredOptions = {},
  ): Stored<Variable> {
    return variable("vocabulary", { name: withSuffix(name, ".weight"), shape, ...checkOptions(options, ["from"]) });
  },

  /** A language model's token embedding and output layer, held as `vocabulary` is. An adapter can change either. */
  embedding(
    name: Name,
    shape: readonly [tokens: number, width: number],
    options: EmbeddingOptions = {},
  ): Stored<TokenEmbedding> {
    const checked = checkOptions(options, ["output", "tied"]);
    return new Stored((context) => prepareEmbedding(context, name, shape, checked));
  },

  /** A linear layer, loaded as a function. It takes the type that the model is loaded in, and LoRA can adapt it. */
  linear(name: Name, shape: readonly [outputs: number, inputs: number], options: LinearOptions = {}): StoredLinear {
    return new StoredLinear({
      name,
      shape,
      ...checkOptions(options, ["bias", "transposed", "ggufRow", "from", "exact"]),
    });
  },

  /**
   * Fuses linear layers that read one input, such as Q, K and V, and concatenates their outputs. One large matmul is
   * faster.
   */
  joined(...layers: readonly StoredLinear[]): Stored<Linear> {
    const specs = layers.map(({ spec }) => spec);
    return new Stored((context) => prepareLinear(context, specs));
  },

  /**
   * A linear layer of a mixture of experts, loaded as a function, in the type that the model is loaded in. Several that
   * read one input are fused, as by `joined`.
   */
  experts(...layers: readonly ExpertLayer[]): Stored<ExpertLinear> {
    return new Stored((context) => {
      const linear = prepareExperts(context, layers);
      return () => linear;
    });
  },

  /** An array of layers. A count beyond what the checkpoint holds fails at the first missing tensor. */
  layers<Tree extends WeightTree>(count: number, layer: (index: number) => Tree): Stored<readonly Loaded<Tree>[]> {
    return new Stored((context) => {
      const layers: Stored<unknown>[] = [];
      for (let index = 0; index < count; index++) {
        const resolve = prepareTree({ ...context, layer: { index, count } }, layer(index));
        layers.push(new Stored(() => resolve));
      }
      return prepareTree(context, layers) as Deferred<never>;
    });
  },

  /** Whatever `build` makes of some weights once they have loaded, such as a function that applies them. */
  block<Tree extends WeightTree, Value>(weights: Tree, build: (weights: Loaded<Tree>) => Value): Stored<Value> {
    return new Stored((context) => {
      const resolve = prepareTree(context, weights) as Deferred<never>;
      return async () => build(await resolve());
    });
  },

  /**
   * A tensor that is computed from others once, while the model loads, such as a weight under weight norm.
   * The sources are then freed, unless the same `load` also declares them on their own.
   */
  computed<Tree extends WeightTree>(sources: Tree, compute: (sources: Loaded<Tree>) => Tensor): Stored<Variable> {
    return new Stored((context) => {
      const resolve = prepareTree({ ...context, isTemporary: true }, sources) as Deferred<never>;
      return async () => context.materialize(compute(await resolve()));
    });
  },
};

/** `[..., inputs]` gives `[..., outputs]`. */
export type Linear = (x: Tensor) => Tensor;

export interface LinearOptions extends StoredOptions {
  readonly bias?: boolean;
  /** Holds the weight in f32, and keeps it out of fine-tuning, as suits the router of a mixture of experts. */
  readonly exact?: boolean;
  /** Whether transformers stores the weight as `[inputs, outputs]`, as it does for GPT-2. */
  readonly transposed?: boolean;
  /**
   * Where GGUF files put each of transformers' rows, if they reorder them. Unlike with `from`, the outputs come in the
   * order of the files that were loaded. Adapters have GGUF's order.
   */
  readonly ggufRow?: (row: number) => number;
}

/** @internal */
interface LinearSpec extends LinearOptions {
  readonly name: Name;
  readonly shape: readonly [outputs: number, inputs: number];
}

/** A linear layer in a checkpoint, which `stored.joined` can also take. */
export class StoredLinear extends Stored<Linear> {
  /** @internal */
  readonly spec: LinearSpec;

  /** @internal */
  constructor(spec: LinearSpec) {
    super((context) => prepareLinear(context, [spec]));
    this.spec = spec;
  }
}

function prepareLinear(context: DeclarationContext, specs: readonly LinearSpec[]): Deferred<Linear> {
  const { isGguf, linearLayers } = context;
  if (specs.length === 0 || specs.some(({ shape }) => shape[1] !== specs[0].shape[1])) {
    throw new GgmlError("ARGUMENT", "stored.joined takes one or more linear layers with the same number of inputs");
  }
  for (const { name, shape, exact } of specs) {
    if (exact) linearLayers.untrainedShapes.set(nameIn(true, name), { shape, isLookup: false });
    else linearLayers.shapes.set(nameIn(true, name), shape);
  }
  const weights = context.request(
    specs.some(({ exact }) => exact) ? "exact" : "matrix",
    specs.map(({ name, shape, transposed, ggufRow, from }) => ({
      name: withSuffix(name, ".weight"),
      shape,
      ggufRow,
      from: from ?? (transposed ? (folder) => folder.read(shape.toReversed()).transpose() : undefined),
    })),
  );
  const biasOf = ({ name, shape, ggufRow, from }: LinearSpec): TensorSpec => ({
    name: withSuffix(name, ".bias"),
    shape: [shape[0]],
    ggufRow,
    from,
  });
  const biases = specs.every(({ bias }) => bias)
    ? [context.request("exact", specs.map(biasOf))]
    : specs.map((spec) => (spec.bias ? context.request("exact", [biasOf(spec)]) : undefined));

  const linear = (x: Tensor): Tensor => {
    const output = concatOutputs(weights().map((weight) => x.linear(weight)));
    const deltas = specs.map((spec) => loraDelta(x, spec, linearLayers.adapter, isGguf));
    const bias = biases.map((each) => each?.()[0]);
    return addPerLayer(addPerLayer(output, bias, specs), deltas, specs);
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

/** A language model's token embedding and output layer. */
export interface TokenEmbedding {
  /** i32 `[tokens]` gives `[tokens, width]`. */
  embed(tokens: Tensor): Tensor;
  /** `[rows, width]` gives logits, `[rows, vocabularySize]`. */
  unembed(x: Tensor): Tensor;
  /** The type that the output layer is held in. */
  readonly outputDtype: DType;
}

function prepareEmbedding(
  context: DeclarationContext,
  name: Name,
  shape: LinearSpec["shape"],
  { output, tied = false }: EmbeddingOptions,
): Deferred<TokenEmbedding> {
  const { isGguf, linearLayers } = context;
  const [own, head] = [name, output ?? name].map((each) => ({ name: withSuffix(each, ".weight"), shape }));
  const [hasOwn, hasHead] = [own, head].map((each) => context.has(nameIn(isGguf, each.name)));
  // safetensors' save_model keeps either one of two tensors that share their memory.
  const standIn = isGguf ? head : { name: [nameIn(false, head.name), nameIn(true, own.name)] as const, shape };
  const table = context.request("vocabulary", [tied && !hasOwn && hasHead ? standIn : own]);
  const isShared = output === undefined || (tied && !(hasOwn && hasHead));
  const matrix = isShared ? table : context.request("vocabulary", [head]);
  if (tied && !isShared) context.tie(own, head);
  const [lookup, projection] = [nameIn(true, name), nameIn(true, output ?? "output")];
  linearLayers.untrainedShapes.set(lookup, { shape, isLookup: true }).set(projection, { shape, isLookup: false });

  // As in PEFT, adapting the embedding or the output layer leaves the other as it is, even if they are tied.
  function embed(tokens: Tensor): Tensor {
    const rows = table()[0].getRows(tokens);
    const factors = linearLayers.adapter.get(lookup);
    return factors ? rows.add(factors.a.getRows(tokens).mul(factors.scale).linear(factors.b)) : rows;
  }
  function unembed(x: Tensor): Tensor {
    const spec = { name: projection, shape };
    return addPerLayer(x.linear(matrix()[0]), [loraDelta(x, spec, linearLayers.adapter, isGguf)], [spec]);
  }
  return () => ({ embed, unembed, outputDtype: matrix()[0].dtype });
}

function loraDelta(
  x: Tensor,
  { name, shape, ggufRow }: LinearSpec,
  adapter: LoraAdapter,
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

/** Adds a term, such as a bias, to the outputs of each of the fused layers that has one. */
function addPerLayer(x: Tensor, terms: readonly (Tensor | undefined)[], specs: readonly LinearSpec[]): Tensor {
  const some = terms.find((term) => term !== undefined);
  if (some === undefined) return x;
  return x.add(concatOutputs(terms.map((term, i) => term ?? zeros(some.shape.with(-1, specs[i].shape[0])))));
}

function concatOutputs(parts: readonly Tensor[]): Tensor {
  return parts.length === 1 ? parts[0] : concat(parts, -1);
}
