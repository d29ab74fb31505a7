import { convertTensors } from "../../gguf.js";
import type { Device, LoadOptions, TensorSource, Weights } from "../../index.js";
import { arrange } from "./arrange.js";
import { type Loaded, mapWeights, type Weight, type WeightTree } from "./declare.js";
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
  const names = new Map<Weight, string>();
  const sources = new Map<string, TensorSource>();
  mapWeights(tree, (weight) => {
    const arranged = arrange(checkpoint, weight.parts, optionalPrefix);
    const converted = convertTensors(arranged, (stored) => dtypeFor(weight.role, stored, type));
    names.set(weight, converted.tensors[0].name);
    sources.set(converted.tensors[0].name, converted);
  });
  const all = await device.load(
    {
      tensors: [...sources.values()].flatMap((source) => source.tensors),
      readBytes: (name, target, offset) => (sources.get(name) as TensorSource).readBytes(name, target, offset),
    },
    options,
  );
  return { all, nested: mapWeights(tree, (weight) => all.get(names.get(weight) as string)) as Loaded<Tree> };
}
