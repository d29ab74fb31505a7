// Linear layers as functions, so that an architecture need not know how they are joined, stored or adapted.
import { concat, type DType, GgmlError, type Tensor, tensor, zeros } from "../../index.js";
import { type Later, type Loader, type Name, nameIn, Stored } from "./tree.js";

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
