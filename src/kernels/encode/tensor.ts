// Quantises a contiguous array. Apart from blocks.ts, so that the CPU backend does not load the q4_k encoder.
import { bytesFor, LAYOUTS } from "../../dtypes/layout.js";
import type { Emitter, Target } from "../language/emitter.js";
import { type Call, type Kernel, offsetBy, type Pointer, splitRange, taskCount, type Work } from "../task.js";
import { type BlockEncoder, forEachFailedLane, LaneBlocks, q4_0, q8_0 } from "./blocks.js";
import { q4_k } from "./q4_k.js";
import type { EncodedType, Encoding } from "./types.js";

const ENCODERS: Readonly<Record<EncodedType, BlockEncoder>> = { q8_0, q4_0, q4_k };

/** `count` contiguous values, which are whole blocks. */
interface EncodeProblem extends Encoding {
  readonly count: number;
  readonly values: Pointer;
  readonly out: Pointer;
}

/** The kernel's arguments are the values, the output, and how many times to encode `width` blocks. */
function encodeKernel({ from, to }: Encoding, width: number): Kernel {
  const { blockLength, blockBytes } = LAYOUTS[to];
  return {
    key: `encode ${from} ${to} ${width}`,
    emit(k: Emitter): void {
      const { i32, word } = k;
      const [values, out, failed] = [k.argument(0), k.argument(1), i32.of(0)];
      const blocks = new LaneBlocks(k, to, width, out, failed);
      k.repeat(k.argument(2), () => {
        blocks.load(from, values);
        ENCODERS[to].emit(k, blocks);
        word.advance(values, bytesFor(from, width * blockLength));
        word.advance(out, width * blockBytes);
      });
      forEachFailedLane(k, failed, width, (mask) => k.fail(mask));
    },
  };
}

/** The run fails, without giving an index, if a value is not finite or a block's scale overflows. */
export function encodeWork({ lanes }: Target, problem: EncodeProblem, threads: number): Work {
  const { from, to, count, values, out } = problem;
  const { blockLength, blockBytes } = LAYOUTS[to];
  const { cost, extraSlots } = ENCODERS[to];
  const call = (first: number, width: number, times: number): Call[] => {
    const args = [offsetBy(values, bytesFor(from, first * blockLength)), offsetBy(out, first * blockBytes), times];
    return width * times > 0 ? [{ kernel: encodeKernel(problem, width), args }] : [];
  };
  const tasks = splitRange(count / blockLength, taskCount(count * cost, threads), lanes).map(({ start, length }) => {
    const tail = length % lanes;
    return {
      calls: [...call(start, lanes, (length - tail) / lanes), ...call(start + length - tail, tail, 1)],
      cost: length * blockLength * cost,
    };
  });
  return { tasks, scratchBytes: (blockLength + extraSlots) * lanes * 4 };
}
