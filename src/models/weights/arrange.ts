// Joins and transposes a checkpoint's tensors as they are read. Only those being read are in memory.
import { convertTensors, storedBytes } from "../../gguf.js";
import { GgmlError, type TensorInfo, type TensorSource } from "../../index.js";

/** A tensor in the checkpoint, with the shape that it must have there. */
export interface Part {
  readonly name: string;
  readonly shape: readonly number[];
  readonly isTransposed?: boolean;
}

/** Other names that PyTorch and transformers have saved the same tensors under. */
const SPELLINGS = [
  [".weight_g", ".parametrizations.weight.original0"],
  [".weight_v", ".parametrizations.weight.original1"],
  ["LayerNorm.weight", "LayerNorm.gamma"],
  ["LayerNorm.bias", "LayerNorm.beta"],
];

type Reader = (target: Uint8Array, byteOffset: number) => Promise<void>;

/** Small enough that the rows read and the rows written both stay in the first-level cache. */
const TILE = 16;

/** A source with one tensor, made of these parts, in the type that they share or else in f32. */
export function arrange(checkpoint: TensorSource, parts: readonly Part[], optionalPrefix: string): TensorSource {
  const stored = parts.map((part) => find(checkpoint, part, optionalPrefix));
  const [first] = stored;
  const dtype = first.dtype !== "f64" && stored.every((each) => each.dtype === first.dtype) ? first.dtype : "f32";
  const uniform = convertTensors({ tensors: stored, readBytes: checkpoint.readBytes.bind(checkpoint) }, () => dtype);
  const pieces = uniform.tensors.map((info, i) => {
    const read: Reader = (target, byteOffset) => uniform.readBytes(info.name, target, byteOffset);
    const piece = { shape: info.shape, byteLength: storedBytes(info), read };
    return parts[i].isTransposed ? { ...piece, shape: info.shape.toReversed(), read: transposing(info, read) } : piece;
  });
  const rows = pieces.reduce((total, piece) => total + piece.shape[0], 0);

  return {
    tensors: [{ name: stored.map(({ name }) => name).join(" + "), dtype, shape: pieces[0].shape.with(0, rows) }],
    async readBytes(_name: string, target: Uint8Array, byteOffset: number): Promise<void> {
      let start = -byteOffset; // Where each piece starts, counted from the start of the target.
      for (const { byteLength, read } of pieces) {
        const [from, to] = [Math.max(start, 0), Math.min(start + byteLength, target.length)];
        if (from < to) await read(target.subarray(from, to), from - start);
        start += byteLength;
      }
    },
  };
}

function find(checkpoint: TensorSource, { name, shape }: Part, optionalPrefix: string): TensorInfo {
  const names = [name, ...SPELLINGS.filter(([usual]) => name.endsWith(usual)).map(([a, b]) => name.replace(a, b))];
  const bare = names.filter((each) => each.startsWith(optionalPrefix)).map((each) => each.slice(optionalPrefix.length));
  const found = checkpoint.tensors.find((each) => names.includes(each.name) || bare.includes(each.name));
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

/** Holds the transposed matrix from the first read until its last byte has been read. */
function transposing(info: TensorInfo, read: Reader): Reader {
  let whole: Uint8Array | undefined;
  return async (target: Uint8Array, byteOffset: number): Promise<void> => {
    whole ??= await readTransposed(info, read);
    target.set(whole.subarray(byteOffset, byteOffset + target.length));
    if (byteOffset + target.length === whole.length) whole = undefined;
  };
}

async function readTransposed(info: TensorInfo, read: Reader): Promise<Uint8Array> {
  const [rows, columns] = info.shape;
  const Elements = info.dtype === "f32" ? Int32Array : Int16Array;
  const [source, result] = [new Elements(rows * columns), new Elements(rows * columns)];
  await read(new Uint8Array(source.buffer), 0);
  for (let top = 0; top < rows; top += TILE) {
    const bottom = Math.min(top + TILE, rows);
    for (let column = 0; column < columns; column++) {
      for (let row = top; row < bottom; row++) result[column * rows + row] = source[row * columns + column];
    }
  }
  return new Uint8Array(result.buffer);
}
