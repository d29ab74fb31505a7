// Quantises a contiguous array, with the encoder for its format's method.
import type { EncodingMethod } from "../../dtypes/blocks/methods.js";
import { BLOCK_FORMATS } from "../../dtypes/codec.js";
import { bytesFor, LAYOUTS, type QuantizedDType } from "../../dtypes/layout.js";
import { at, type Emitter, type Target } from "../language/emitter.js";
import { times } from "../loops.js";
import { reduceLanes } from "../math.js";
import { type Call, type Kernel, offsetBy, type Pointer, splitRange, taskCount, type Work } from "../task.js";
import { type BlockEncoder, LaneBlocks } from "./blocks.js";
import * as direct from "./direct.js";
import { gridEncoder } from "./grid.js";
import { q4_k } from "./q4_k.js";
import * as search from "./search.js";
import type { Encoding } from "./types.js";

/** Gives the scalar encoder's bytes. The type must be one that `isEncodedType`. */
export function encoderFor(dtype: QuantizedDType): BlockEncoder {
  const method = BLOCK_FORMATS[dtype].method as EncodingMethod;
  switch (method.kind) {
    case "peak":
      return direct.peakEncoder(method);
    case "range":
      return direct.rangeEncoder(method);
    case "sign":
      return direct.signEncoder(method);
    case "ternary":
      return direct.ternaryEncoder(method);
    case "int8":
      return direct.int8Encoder(method);
    case "q8_k":
      return direct.q8_kEncoder;
    case "mxfp4":
      return direct.mxfp4Encoder(method);
    case "nvfp4":
      return direct.nvfp4Encoder(method);
    case "scaleSearch":
      return search.scaleSearchEncoder(method);
    case "affineKQuant":
      return search.affineKQuantEncoder(method);
    case "symmetricKQuant":
      return search.symmetricKQuantEncoder(method);
    case "grid":
      return gridEncoder(method);
  }
}

/** `count` contiguous values, which are whole blocks. */
interface EncodeProblem extends Encoding {
  readonly count: number;
  readonly values: Pointer;
  readonly out: Pointer;
  /** Whether the bytes must be the scalar encoder's. Otherwise q4_k takes a wider search in f32. */
  readonly matchesScalar?: boolean;
}

const NO_FAILURE = 2 ** 31 - 1;

/** The arguments are the values, the output, how many times to encode `width` blocks, and the first block's index. */
function encodeKernel({ from, to }: Encoding, encoder: BlockEncoder, width: number): Kernel {
  const { blockLength, blockBytes } = LAYOUTS[to];
  return {
    key: `encode ${from} ${to} ${width}${encoder === q4_k ? " wider" : ""}`,
    emit(k: Emitter): void {
      const { i32, word } = k;
      const [values, out] = [k.argument(0), k.argument(1)];
      const indices = i32.add(i32.fromWord(k.argument(3)), i32.ofLanes(times(k.target.lanes, (lane) => lane)));
      const firstFailure = i32.of(NO_FAILURE);
      k.repeat(k.argument(2), () => {
        const failed = i32.of(0);
        const blocks = new LaneBlocks(k, to, width, out, failed);
        blocks.load(from, values);
        encoder.emit(k, blocks);
        k.set(firstFailure, i32.min(firstFailure, i32.select(failed, indices, NO_FAILURE)));
        k.set(indices, i32.add(indices, width));
        word.advance(values, bytesFor(from, width * blockLength));
        word.advance(out, width * blockBytes);
      });
      i32.store("i32", at(k.scratch), reduceLanes(k, firstFailure, i32.min));
      const block = word.load(at(k.scratch));
      k.when([block, "ne", NO_FAILURE], () => k.fail(block));
    },
  };
}

/** If a value is not finite or a block's scale overflows, the run fails with that block's index. */
export function encodeWork({ lanes }: Target, problem: EncodeProblem, threads: number): Work {
  const { from, to, count, values, out } = problem;
  const { blockLength, blockBytes } = LAYOUTS[to];
  const encoder = to === "q4_k" && !problem.matchesScalar ? q4_k : encoderFor(to);
  const blocks = count / blockLength;
  const width = Math.min(lanes, blocks);
  const kernel = encodeKernel(problem, encoder, width);
  const call = (first: number, groups: number): Call => ({
    kernel,
    args: [offsetBy(values, bytesFor(from, first * blockLength)), offsetBy(out, first * blockBytes), groups, first],
  });
  const tasks = splitRange(Math.floor(blocks / width), taskCount(count * encoder.cost, threads)).map(
    ({ start, length }) => {
      // Blocks that are left over join some that the last task has done, and so need no kernel of their own.
      const left = blocks - (start + length) * width;
      const tail = left > 0 && left < width ? [call(blocks - width, 1)] : [];
      return { calls: [call(start * width, length), ...tail], cost: length * width * blockLength * encoder.cost };
    },
  );
  return { tasks, scratchBytes: (blockLength + encoder.extraSlots) * lanes * 4 };
}
