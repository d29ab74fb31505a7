import { convertTensors } from "../../gguf.js";
import type { Device, DType, LoadOptions, TensorSource, Weights } from "../../index.js";
import { arrange } from "./arrange.js";
import { joined, type Loaded, mapWeights, Stack, type Weight, type WeightTree } from "./declare.js";
import { dtypeFor, type WeightType } from "./precision.js";

export interface WeightOptions extends Pick<LoadOptions, "signal" | "onProgress"> {
  readonly type: WeightType | undefined;
  readonly optionalPrefix: string;
}

/** Checks every declared weight against the checkpoint, and only then loads them. */
export async function loadWeights<Tree extends WeightTree>(
  device: Device,
  checkpoint: TensorSource,
  tree: Tree,
  { type, optionalPrefix, ...options }: WeightOptions,
): Promise<{ all: Weights; nested: Loaded<Tree> }> {
  const sources = new Map<string, TensorSource>();
  const prepare = ({ role, parts }: Weight): TensorSource =>
    convertTensors(arrange(checkpoint, parts, optionalPrefix), (stored) => dtypeFor(role, stored, type));
  const include = (weight: Weight): string => {
    const source = prepare(weight);
    sources.set(source.tensors[0].name, source);
    return source.tensors[0].name;
  };
  const names = new Map<Weight | Stack, string[]>();
  mapWeights(tree, (leaf) => {
    const weights = leaf instanceof Stack ? joinAlike(leaf, (matrix) => prepare(matrix).tensors[0].dtype) : [leaf];
    names.set(leaf, weights.map(include));
  });
  const all = await device.load(
    {
      tensors: [...sources.values()].flatMap((source) => source.tensors),
      readBytes: (name, target, offset) => (sources.get(name) as TensorSource).readBytes(name, target, offset),
    },
    options,
  );
  const nested = mapWeights(tree, (leaf) => {
    const variables = (names.get(leaf) as string[]).map((name) => all.get(name));
    return leaf instanceof Stack ? variables : variables[0];
  });
  return { all, nested: nested as Loaded<Tree> };
}

function joinAlike({ matrices }: Stack, dtypeOf: (matrix: Weight) => DType): Weight[] {
  const dtypes = matrices.map(dtypeOf);
  const starts = [...dtypes.keys()].filter((i) => dtypes[i] !== dtypes[i - 1]);
  return starts.map((start, i) => joined(matrices.slice(start, starts[i + 1])));
}
