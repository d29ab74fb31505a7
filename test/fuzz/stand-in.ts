import { type Device, type DType, GgmlError, openDevice, type Tensor, Variable } from "ggml-ts";
import { type Layer, type Layers, layers } from "ggml-ts/train";
import { mapTree } from "../../src/base/values.js";

const device = await openDevice({ backend: "reference" });

interface Signature {
  readonly dtype: DType;
  readonly shape: readonly number[];
}

/** A variable without memory, which is enough to build a graph. */
export function standIn({ name, kind, dtype, shape }: Signature & { name?: string; kind?: string }): Variable {
  return new Variable(device, { name, dtype, shape, frozen: kind === "frozen" }, undefined);
}

/** Layers that take each variable from `supply`. */
function layersFrom(supply: (wanted: Signature) => Tensor): Layers {
  const variable = (contents: Int32Array | Signature): Tensor =>
    supply(
      ArrayBuffer.isView(contents)
        ? { dtype: "i32", shape: [contents.length] }
        : { dtype: contents.dtype ?? "f32", shape: contents.shape },
    );
  return layers(Object.assign(Object.create(device) as Device, { variable }));
}

/** The variables that a layer makes, in order, each with its path if it is part of the state. */
export function variablesMadeBy(make: (nn: Layers) => Layer): (Signature & { statePath?: string })[] {
  const made: Variable[] = [];
  const { state } = make(layersFrom((wanted) => made[made.push(standIn(wanted)) - 1]));
  const paths = new Map<unknown, string>();
  mapTree(state, (leaf, path) => paths.set(leaf, path));
  return made.map((each) => ({ dtype: each.dtype, shape: each.shape, statePath: paths.get(each) }));
}

/** A layer of ggml-ts/train on a case's own tensors, in place of the variables that it would make. */
export function layerOn<Made extends Layer>(tensors: readonly Tensor[], make: (nn: Layers) => Made): Made {
  // A near repeat of a statement may have changed a size, or an operand.
  const refuse = (): never => {
    throw new GgmlError("ARGUMENT", "the tensors do not fit the layer");
  };
  let next = 0;
  const layer = make(
    layersFrom(({ shape }) => (`${tensors[next]?.shape}` === `${shape}` ? tensors[next++] : refuse())),
  );
  mapTree(layer.state, (leaf) => (leaf instanceof Variable && !leaf.frozen) || refuse());
  return layer;
}
