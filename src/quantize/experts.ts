import { elementCount } from "../dtypes/layout.js";
import type { TensorSource } from "../dtypes/source.js";
import { type LazyTensor, lazyTensorsOf, storedBytes } from "../formats/tensors/lazy-tensor.js";
import { TensorTable } from "../formats/tensors/sources.js";
import type { Choice } from "./choices.js";
import { convertTensors } from "./convert.js";

/** A tensor, or one expert of it, with at most one weight for each column. */
interface Piece extends Choice {
  readonly tensor: LazyTensor;
}

function piecesOf(tensor: LazyTensor, choice: Choice): Piece[] {
  const { importance } = choice;
  const columns = tensor.shape[tensor.shape.length - 1];
  if (!importance || importance.length === columns) return [{ ...choice, tensor }];
  const matrix = { ...tensor, shape: tensor.shape.slice(-2) };
  return Array.from({ length: elementCount(tensor.shape.slice(0, -2)) }, (_, expert) => {
    const readRange = (target: Uint8Array, byteOffset: number): Promise<void> =>
      tensor.readRange(target, expert * storedBytes(matrix) + byteOffset);
    return {
      ...choice,
      tensor: { ...matrix, name: `${tensor.name}, expert ${expert}`, readRange },
      importance: importance.subarray(expert * columns, (expert + 1) * columns),
    };
  });
}

/** The tensors of `source` in their chosen types. Each expert of a stack is encoded with its own importance. */
export function convertByExpert(source: TensorSource, choices: readonly Choice[], threads?: number): LazyTensor[] {
  const groups = lazyTensorsOf(source).map((tensor, i) => piecesOf(tensor, choices[i]));
  const pieces = new Map(groups.flat().map((piece) => [piece.tensor.name, piece]));
  const table = new TensorTable(
    "the model",
    groups.flat().map(({ tensor }) => tensor),
  );
  const converted = convertTensors(table, ({ name }) => pieces.get(name)?.dtype, {
    threads,
    importance: ({ name }) => pieces.get(name)?.importance,
  });

  return choices.map(({ tensor, dtype }, i): LazyTensor => {
    const pieceBytes = storedBytes({ ...groups[i][0].tensor, dtype });
    async function readRange(target: Uint8Array, byteOffset: number): Promise<void> {
      for (let done = 0; done < target.length; ) {
        const { name } = groups[i][Math.floor((byteOffset + done) / pieceBytes)].tensor;
        const within = (byteOffset + done) % pieceBytes;
        const part = target.subarray(done, done + pieceBytes - within);
        await converted.readBytes(name, part, within);
        done += part.length;
      }
    }
    return { ...tensor, dtype, readRange };
  });
}
