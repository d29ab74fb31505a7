// Transposing copies between a convolution's tensors and scratch memory, a square of vectors at a time.
import { at, type Floats } from "../language/emitter.js";
import { type MemoryRef, nestCall, offsetRef, tilesAndTail, times } from "../loops.js";
import type { Call } from "../task.js";

/** Contiguous rows of f32, `step` bytes apart. */
interface Rows {
  readonly count: number;
  readonly step: number;
}

interface Transposition {
  readonly from: MemoryRef;
  readonly to: MemoryRef;
  /** Outer loops, with their steps for `from` and `to`. */
  readonly loops: readonly { count: number; steps: readonly number[] }[];
  readonly sources: Rows;
  readonly destinations: Rows;
}

/** Up to this many rows on either side move by strided accesses, which beat a whole transpose in registers. */
const MAX_STRIDED_ROWS = 2;

/** Element `j` of source row `i` becomes element `i` of destination row `j`. */
export function transposeCalls(lanes: number, { from, to, loops, sources, destinations }: Transposition): Call[] {
  return tilesAndTail(sources.count, lanes).flatMap((down) =>
    tilesAndTail(destinations.count, lanes).map((across) =>
      nestCall({
        key: `conv transpose ${down.size}x${across.size}`,
        pointers: [
          offsetRef(from, down.start * sources.step + 4 * across.start),
          offsetRef(to, across.start * destinations.step + 4 * down.start),
        ],
        loops: [
          ...loops,
          { count: down.count, steps: [down.size * sources.step, 4 * down.size] },
          { count: across.count, steps: [4 * across.size, across.size * destinations.step] },
        ].filter(({ count }) => count > 1),
        values: { fromStep: sources.step, toStep: destinations.step },
        body(k, [source, destination], value) {
          const { f32, word } = k;
          const [fromStep, toStep] = [value("fromStep"), value("toStep")];
          const [input, output] = [word.of(source), word.of(destination)];
          const loadRow = (): Floats => {
            const row = f32.load("f32", at(input), { lanes: across.size });
            word.advance(input, fromStep);
            return row;
          };
          const storeRow = (row: Floats): void => {
            f32.store("f32", at(output), row, { lanes: down.size });
            word.advance(output, toStep);
          };
          if (across.size <= MAX_STRIDED_ROWS) {
            times(across.size, (j) =>
              storeRow(f32.load("f32", at(source, 4 * j), { lanes: down.size, stride: fromStep })),
            );
          } else if (down.size <= MAX_STRIDED_ROWS) {
            times(down.size, (i) =>
              f32.store("f32", at(destination, 4 * i), loadRow(), { lanes: across.size, stride: toStep }),
            );
          } else {
            const rows = times(down.size, loadRow);
            f32
              .transpose(times(lanes, (i) => rows[i] ?? rows[0]))
              .slice(0, across.size)
              .forEach(storeRow);
          }
        },
      }),
    ),
  );
}
