// Joins and transposes a checkpoint's tensors as they are read. Only those being read are in memory.
import { type FindTensor, transposed } from "../../formats/transformers/rearrange.js";
import { convertTensors, storedBytes } from "../../gguf.js";
import { GgmlError, type TensorInfo, type TensorSource } from "../../index.js";

/** A tensor in the checkpoint, with the shape that it must have there. */
export interface Part {
  readonly name: string;
  readonly shape: readonly number[];
  readonly isTransposed?: boolean;
}

/** A source with one tensor, made of these parts, in the type that they share or else in f32. */
export function arrange(checkpoint: TensorSource, parts: readonly Part[], find: FindTensor): TensorSource {
  const stored = parts.map((part) => checked(part, find(part.name)));
  const [first] = stored;
  const dtype = first.dtype !== "f64" && stored.every((each) => each.dtype === first.dtype) ? first.dtype : "f32";
  const uniform = convertTensors({ tensors: stored, readBytes: checkpoint.readBytes.bind(checkpoint) }, () => dtype);
  const pieces = uniform.tensors.map((info, i) => {
    const readRange = (target: Uint8Array, at: number): Promise<void> => uniform.readBytes(info.name, target, at);
    const piece = { ...info, readRange };
    return { ...(parts[i].isTransposed ? transposed(piece) : piece), byteLength: storedBytes(info) };
  });
  const rows = pieces.reduce((total, piece) => total + piece.shape[0], 0);

  return {
    tensors: [{ name: stored.map(({ name }) => name).join(" + "), dtype, shape: pieces[0].shape.with(0, rows) }],
    async readBytes(_name: string, target: Uint8Array, byteOffset: number): Promise<void> {
      let start = -byteOffset; // Where each piece starts, counted from the start of the target.
      for (const { byteLength, readRange } of pieces) {
        const [from, to] = [Math.max(start, 0), Math.min(start + byteLength, target.length)];
        if (from < to) await readRange(target.subarray(from, to), from - start);
        start += byteLength;
      }
    },
  };
}

function checked({ name, shape }: Part, found: TensorInfo | undefined): TensorInfo {
  if (found === undefined) {
    throw new GgmlError("NOT_FOUND", `the model's weights lack the tensor "${name}", which its config calls for`);
  }
  if (/^(i\d+|bool)$/.test(found.dtype)) {
    const fix = "use the model's unquantised weights, and ask for the type q8_0 or q4_0";
    throw new GgmlError("UNSUPPORTED", `tensor "${found.name}" is stored as ${found.dtype}, not as floats; ${fix}`);
  }
  if (String(found.shape) !== String(shape)) {
    const shapes = `has shape [${found.shape.join(", ")}], but the model's config calls for [${shape.join(", ")}]`;
    throw new GgmlError("SHAPE", `tensor "${found.name}" ${shapes}; do the config and the weights belong together?`);
  }
  return found;
}
