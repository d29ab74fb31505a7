// Walking streams along the axis that the lanes cover.

import { bytesFor } from "../../dtypes/layout.js";
import {
  type Access,
  type Address,
  at,
  CACHE_LINE,
  type Emitter,
  type Target,
  type Vector,
  type Word,
} from "../language/emitter.js";
import { offsetBy, type Pointer, type Range } from "../task.js";
import type { LaneType, Stream } from "./problem.js";
import { loadValue, storeValue } from "./scalars.js";

const BYTES_AHEAD = 2048;

/** How a stream's elements lie along the lanes. The code depends on this, and not on the stride itself. */
export type Spacing = "adjacent" | "repeated" | "alternate" | "strided";

/** Every other element, as in pooling, is a case of its own only where the target is faster for knowing it. */
export function spacingOf(target: Target, type: LaneType, stride: number): Spacing {
  if (stride === 2 && target.hasMaskedMoves && bytesFor(type, 1) === 4) return "alternate";
  return stride === 1 ? "adjacent" : stride === 0 ? "repeated" : "strided";
}

/** A position in a stream. */
export interface Cursor {
  readonly type: LaneType;
  readonly spacing: Spacing;
  readonly address: Word;
  /** In bytes, where the spacing is strided. */
  readonly stride: Word | undefined;
  /** Every row reads the same short run of it, as of a bias, so it needs no prefetching. */
  readonly isCached?: boolean;
}

/** One vector's worth of elements: the `index`th after the cursors, with this many lanes in use. */
export interface Site {
  readonly index: number;
  readonly lanes: number;
}

/** An axis as so many runs of `unroll` vectors, then single vectors, then a few lanes. */
export interface Extent {
  readonly unroll: number;
  runs(): Word;
  singles(): Word;
  readonly tail: number;
}

export function extentValues(length: number, lanes: number, unroll: number): { runs: number; singles: number } {
  const vectors = Math.floor(length / lanes);
  return { runs: Math.floor(vectors / unroll), singles: vectors % unroll };
}

/** The same position in a register of its own, to move without disturbing the original. */
export function fork(k: Emitter, cursor: Cursor): Cursor {
  return { ...cursor, address: k.word.of(cursor.address) };
}

/** From one lane's element to the next, where that is built into the code. */
function laneBytes({ type, spacing }: Cursor): number {
  return bytesFor(type, spacing === "alternate" ? 2 : 1);
}

function addressOf(k: Emitter, cursor: Cursor, site: Site): Address {
  const { address, stride } = cursor;
  const elements = site.index * k.target.lanes;
  if (stride === undefined) return at(address, elements * laneBytes(cursor));
  return at(elements === 0 ? address : k.word.add(address, k.word.mul(stride, elements)));
}

function accessOf(k: Emitter, cursor: Cursor, { lanes }: Site): Access {
  return { stride: cursor.stride ?? laneBytes(cursor), lanes: lanes === k.target.lanes ? undefined : lanes };
}

export function loadAt(k: Emitter, cursor: Cursor, site: Site): Vector {
  if (cursor.spacing === "repeated") return loadValue(k, cursor.type, at(cursor.address), undefined);
  return loadValue(k, cursor.type, addressOf(k, cursor, site), accessOf(k, cursor, site));
}

export function storeAt(k: Emitter, cursor: Cursor, site: Site, value: Vector): void {
  if (cursor.spacing === "repeated") storeValue(k, cursor.type, at(cursor.address), value, { lanes: 1 });
  else storeValue(k, cursor.type, addressOf(k, cursor, site), value, accessOf(k, cursor, site));
}

/**
 * Emits `visit` for each kind of step along the axis, and moves the cursors. It prefetches some way ahead of them, or
 * else, if given `prefetched`, at those cursors, which move along with the others.
 */
export function walkLanes(
  k: Emitter,
  extent: Extent,
  cursors: Iterable<Cursor>,
  visit: (sites: Site[]) => void,
  prefetched?: readonly Cursor[],
): void {
  const { lanes } = k.target;
  const moving = [...cursors, ...(prefetched ?? [])].filter((cursor) => cursor.spacing !== "repeated");
  const step = (vectors: number): void => {
    visit(Array.from({ length: vectors }, (_, index) => ({ index, lanes })));
    for (const cursor of moving) {
      const { address, stride } = cursor;
      k.word.advance(
        address,
        stride === undefined ? vectors * lanes * laneBytes(cursor) : k.word.mul(stride, vectors * lanes),
      );
    }
  };
  k.repeat(extent.runs(), () => {
    const ahead = prefetched ? 0 : BYTES_AHEAD;
    for (const cursor of prefetched ?? moving.filter(({ isCached }) => !isCached)) {
      const bytes = cursor.stride === undefined && extent.unroll > 1 ? extent.unroll * lanes * laneBytes(cursor) : 0;
      for (let line = 0; line < bytes; line += CACHE_LINE) k.prefetch(at(cursor.address, ahead + line));
    }
    step(extent.unroll);
  });
  if (extent.unroll > 1) k.repeat(extent.singles(), () => step(1));
  if (extent.tail > 0) visit([{ index: 0, lanes: extent.tail }]);
}

/** Where a stream's part of a box starts. */
export function pointerAt({ pointer, strides, type }: Stream, box: readonly Range[]): Pointer {
  return offsetBy(
    pointer,
    bytesFor(
      type,
      box.reduce((offset, { start }, axis) => offset + start * strides[axis], 0),
    ),
  );
}
