// Cursors into a map's operands, and the vectorised inner loop that advances them along the last axis.
import { bytesFor, type PlainDType } from "../../dtypes/layout.js";
import { type Access, type Address, at, type Emitter, type Target, type Word } from "../language/emitter.js";
import { offsetBy, type Pointer, type Range } from "../task.js";
import { loadAny, storeAny } from "./elementwise64.js";
import type { AnyVector, Interleaved } from "./interleave.js";
import type { MapOperand } from "./problem.js";

const PREFETCH_BYTES = 2048;

/** An operand's stride along the lanes. The code depends on this, and not on the stride itself. */
type AccessPattern = "contiguous" | "broadcast" | "stride2" | "strided";

/** A stride of 2, as in pooling, is a special case only on targets that gain from it. */
export function accessPattern(target: Target, { dtype, strides }: MapOperand, axis = -1): AccessPattern {
  const stride = strides.at(axis);
  if (stride === 2 && target.hasMaskedMoves && bytesFor(dtype, 1) === 4) return "stride2";
  return stride === 1 ? "contiguous" : stride === 0 ? "broadcast" : "strided";
}

/** A position in an operand. */
export interface Cursor {
  readonly dtype: PlainDType;
  readonly pattern: AccessPattern;
  readonly address: Word;
  /** In bytes. Set only if the pattern is "strided". */
  readonly stride: Word | undefined;
  /** Every row reads the same short run, as with a bias, so it needs no prefetching. */
  readonly isCached?: boolean;
  readonly isStored?: boolean;
}

/** One vector of an unrolled iteration: the `index`th after the cursors, with this many live lanes. */
export interface VectorSlot {
  readonly index: number;
  readonly lanes: number;
}

/** `trips` iterations of `unroll` vectors, then `remainder` single vectors, then a partial vector of `tail` lanes. */
export interface InnerLoop {
  readonly unroll: number;
  trips(): Word;
  remainder(): Word;
  readonly tail: number;
}

export function tripCounts(length: number, lanes: number, unroll: number): { trips: number; remainder: number } {
  const vectors = Math.floor(length / lanes);
  return { trips: Math.floor(vectors / unroll), remainder: vectors % unroll };
}

/** Copies a cursor to a new register, so that it can advance separately. */
export function fork(k: Emitter, cursor: Cursor): Cursor {
  return { ...cursor, address: k.word.of(cursor.address) };
}

/** The bytes between lanes, where the stride is a constant in the code. */
function laneBytes({ dtype, pattern }: Cursor): number {
  return bytesFor(dtype, pattern === "stride2" ? 2 : 1);
}

function addressOf(k: Emitter, cursor: Cursor, slot: VectorSlot): Address {
  const { address, stride } = cursor;
  const elements = slot.index * k.target.lanes;
  if (stride === undefined) return at(address, elements * laneBytes(cursor));
  return at(elements === 0 ? address : k.word.add(address, k.word.mul(stride, elements)));
}

function accessOf(k: Emitter, cursor: Cursor, { lanes }: VectorSlot): Access {
  return { stride: cursor.stride ?? laneBytes(cursor), lanes: lanes === k.target.lanes ? undefined : lanes };
}

export function loadAt(k: Interleaved, cursor: Cursor, slot: VectorSlot): AnyVector {
  if (cursor.pattern === "broadcast") return loadAny(k, cursor.dtype, at(cursor.address), undefined);
  return loadAny(k, cursor.dtype, addressOf(k, cursor, slot), accessOf(k, cursor, slot));
}

export function storeAt(k: Interleaved, cursor: Cursor, slot: VectorSlot, value: AnyVector): void {
  if (cursor.pattern === "broadcast") storeAny(k, cursor.dtype, at(cursor.address), value, { lanes: 1 });
  else storeAny(k, cursor.dtype, addressOf(k, cursor, slot), value, accessOf(k, cursor, slot));
}

/**
 * Emits `visit` for the unrolled loop, the remainder loop and the tail, and advances the cursors. It prefetches ahead
 * of them, or else at the `prefetched` cursors, which advance along with the others.
 */
export function emitInnerLoop(
  k: Emitter,
  loop: InnerLoop,
  cursors: Iterable<Cursor>,
  visit: (slots: VectorSlot[]) => void,
  prefetched?: readonly Cursor[],
): void {
  const { lanes } = k.target;
  const moving = [...cursors, ...(prefetched ?? [])].filter((cursor) => cursor.pattern !== "broadcast");
  const step = (vectors: number): void => {
    visit(Array.from({ length: vectors }, (_, index) => ({ index, lanes })));
    for (const cursor of moving) {
      const { address, stride } = cursor;
      const elements = vectors * lanes;
      k.word.advance(address, stride === undefined ? elements * laneBytes(cursor) : k.word.mul(stride, elements));
    }
  };
  k.repeat(loop.trips(), () => {
    const ahead = prefetched ? 0 : PREFETCH_BYTES;
    for (const cursor of prefetched ?? moving.filter(({ isCached }) => !isCached)) {
      const bytes = cursor.stride === undefined && loop.unroll > 1 ? loop.unroll * lanes * laneBytes(cursor) : 0;
      (cursor.isStored ? k.prefetchForWrite : k.prefetch)(at(cursor.address, ahead), bytes);
    }
    step(loop.unroll);
  });
  if (loop.unroll > 1) k.repeat(loop.remainder(), () => step(1));
  if (loop.tail > 0) visit([{ index: 0, lanes: loop.tail }]);
}

/** The address of a box's first element in an operand. */
export function pointerAt({ pointer, strides, dtype }: MapOperand, box: readonly Range[]): Pointer {
  const index = box.reduce((offset, { start }, axis) => offset + start * strides[axis], 0);
  return offsetBy(pointer, bytesFor(dtype, index));
}
