// The small kernels that fill and empty scratch memory.
import { at, CACHE_LINE } from "../language/emitter.js";
import { type MemoryRef, nestCall } from "../loops.js";
import type { Call } from "../task.js";

/** Strides count elements. */
export interface Placed {
  readonly place: MemoryRef;
  readonly strides: readonly number[];
}

const CHANNELS_AHEAD = 2;

/** Copies channels of f32 between an image and scratch memory. Elements must be adjacent along the last axis of `to`. */
export function copyBox(lanes: number, extents: readonly number[], from: Placed, to: Placed): Call {
  const last = extents.length - 1;
  const width = Math.min(lanes, extents[last]);
  const step = 4 * from.strides[last];
  const builtInStep = step === 4 || step === 8 ? step : undefined;
  // The last vector of a row overlaps the one before it, so that only short rows need partial ones.
  const final = extents[last] - width;
  // Each channel of an image gives only a short run of bytes, which the processor does not fetch ahead by itself.
  const stages = typeof to.place === "number";
  const ahead = CHANNELS_AHEAD * 4 * (stages ? from : to).strides[0];
  return nestCall({
    key: `conv copy ${width} by ${builtInStep ?? "any"}`,
    pointers: [from.place, to.place],
    loops: extents
      .slice(0, last)
      .map((count, axis) => ({ count, steps: [4 * from.strides[axis], 4 * to.strides[axis]] }))
      .filter(({ count }) => count > 1),
    values: { vectors: Math.ceil(final / lanes), step, finalFrom: final * step, finalTo: final * 4, ahead },
    body(k, [source, target], value) {
      const stride = builtInStep ?? value("step");
      const move = (reading = source, writing = target): void => {
        if (k.target.tuning.aggressivePrefetch) k.prefetch(at(k.word.add(stages ? reading : writing, value("ahead"))));
        k.f32.store("f32", at(writing), k.f32.load("f32", at(reading), { lanes: width, stride }), { lanes: width });
      };
      if (width < lanes) return move();
      const [reading, writing] = [k.word.of(source), k.word.of(target)];
      const vectorStep = typeof stride === "number" ? stride * lanes : k.word.mul(stride, lanes);
      k.repeat(value("vectors"), () => {
        move(reading, writing);
        k.word.advance(reading, vectorStep);
        k.word.advance(writing, 4 * lanes);
      });
      move(k.word.add(source, value("finalFrom")), k.word.add(target, value("finalTo")));
    },
  });
}

/** Sets every bit of some 32-bit elements, which must be adjacent along the last axis. */
export function markBox(lanes: number, extents: readonly number[], { place, strides }: Placed): Call {
  const last = extents.length - 1;
  const width = Math.min(lanes, extents[last]);
  const final = extents[last] - width;
  return nestCall({
    key: `conv mark ${width}`,
    pointers: [place],
    loops: extents.slice(0, last).map((count, axis) => ({ count, steps: [4 * strides[axis]] })),
    values: { vectors: Math.ceil(final / lanes), final: 4 * final },
    body(k, [row], value) {
      const [marks, cursor] = [k.i32.of(-1), k.word.of(row)];
      k.repeat(value("vectors"), () => {
        k.i32.store("i32", at(cursor), marks);
        k.word.advance(cursor, 4 * lanes);
      });
      k.i32.store("i32", at(k.word.add(row, value("final"))), marks, { lanes: width });
    },
  });
}

/** Zeroes whole cache lines of scratch memory. */
export function clear(start: number, bytes: number): Call {
  return nestCall({
    key: "conv clear",
    pointers: [start],
    loops: [{ count: bytes / CACHE_LINE, steps: [CACHE_LINE] }],
    values: {},
    body(k, [line]) {
      const zeros = k.f32.of(0);
      for (let offset = 0; offset < CACHE_LINE; offset += 4 * k.target.lanes)
        k.f32.store("f32", at(line, offset), zeros);
    },
  });
}

/** Starts scratch memory with the 32-bit offset of every tap of every channel, given those of the first channel. */
export function writeTapTable(taps: readonly number[], channels: number, channelStep: number): Call {
  return {
    args: [channels, channelStep, taps.length, ...taps],
    kernel: {
      key: "conv taps",
      emit(k) {
        const [entry, channel] = [k.word.of(k.scratch), k.word.of(0)];
        const [first, second] = [k.argumentAddress(3), k.argumentAddress(4)];
        k.repeat(k.argument(0), () => {
          const tap = k.word.add(first.base, first.offset);
          k.repeat(k.argument(2), () => {
            k.word.store(at(entry), k.word.add(k.word.load(at(tap)), channel));
            k.word.advance(entry, 4);
            k.word.advance(tap, second.offset - first.offset);
          });
          k.word.advance(channel, k.argument(1));
        });
      },
    },
  };
}
