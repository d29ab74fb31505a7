/** Loads and stores of every element type. Partial and strided ones touch nothing else: they are masked, or go piece by piece. */
import { type Builder, checkInteger } from "./builder.js";
import { type Access, type Address, ELEMENT_BYTES } from "./emitter.js";
import { type Memory, type NarrowElement, type Register, SEGMENT_BYTES } from "./program.js";

/** An element that the machine itself can widen and pack. */
export type StoredElement = NarrowElement | "i32";

/** Taken in this order, each piece is aligned to its size, and one of 8 bytes or more starts a segment. */
const PIECE_BYTES = [16, 8, 4, 2, 1] as const;

/** Bytes that one instruction moves between memory and their `position` among a register's packed elements. */
interface Piece {
  readonly bytes: (typeof PIECE_BYTES)[number];
  readonly position: number;
  readonly memory: Memory;
}

export function loadElements(b: Builder, element: StoredElement, address: Address, access: Access = {}): Register {
  if (isWhole(b, element, access)) {
    return b.vector(element === "i32" ? "move" : `widen.${element}`, [b.address(address)]);
  }
  const count = maskedCount(b, element, access);
  const packed = count
    ? b.vector(`loadFirst.${sizeOf(element)}`, [b.address(address)], count)
    : loadPieces(b, element, address, access);
  return element === "i32" ? packed : b.vector(`widen.${element}`, [packed]);
}

function loadPieces(b: Builder, element: StoredElement, address: Address, access: Access): Register {
  const segments: Register[] = [];
  for (const { bytes, position, memory } of pieces(b, element, address, access)) {
    const index = Math.floor(position / SEGMENT_BYTES);
    const within = (position % SEGMENT_BYTES) / bytes;
    segments[index] =
      bytes === 16 || bytes === 8 || (bytes === 4 && within === 0)
        ? b.vector(`loadLow.${bytes}`, [memory])
        : b.vector(`insert.${bytes}`, [segments[index] ?? b.constant(0), memory], within);
  }
  return segments.reduce((whole, segment, index) => b.vector("segment.insert", [whole, segment], index));
}

export function storeElements(
  b: Builder,
  element: StoredElement,
  address: Address,
  value: Register,
  access: Access = {},
): void {
  if (element === "i32" && isWhole(b, element, access)) {
    b.emit("store", undefined, [b.address(address), value]);
    return;
  }
  const packed = pack(b, element, value);
  const count = maskedCount(b, element, access);
  if (count) {
    b.emit(`storeFirst.${sizeOf(element)}`, undefined, [b.address(address), packed], count);
    return;
  }
  const segments = [packed];
  for (const { bytes, position, memory } of pieces(b, element, address, access)) {
    const index = Math.floor(position / SEGMENT_BYTES);
    segments[index] ??= b.vector("segment.extract", [packed], index);
    b.emit(`extract.${bytes}`, undefined, [memory, segments[index]], (position % SEGMENT_BYTES) / bytes);
  }
}

export function broadcastElement(b: Builder, element: StoredElement, address: Address): Register {
  const bytes = sizeOf(element);
  const repeated = b.vector(`splat.${bytes}`, [b.address(address)]);
  if (element === "i32") return repeated;
  if (element === "f16") return b.vector("widen.f16", [repeated]);
  const signed = element === "i16" || element === "i8";
  return b.vector(signed ? "i32.shiftRightSigned" : "i32.shiftRight", [repeated], 32 - 8 * bytes);
}

function pack(b: Builder, element: StoredElement, value: Register): Register {
  const bytes = sizeOf(element);
  if (bytes === 4) return value;
  return b.vector(element === "f16" ? "pack.f16" : `pack.${bytes}`, [value]);
}

function sizeOf(element: StoredElement): 1 | 2 | 4 {
  return ELEMENT_BYTES[element] as 1 | 2 | 4;
}

function isWhole(b: Builder, element: StoredElement, { lanes = b.lanes, stride = sizeOf(element) }: Access): boolean {
  return lanes === b.lanes && stride === sizeOf(element);
}

/** How many elements one masked move takes, where that is the way. A single element is one piece. */
function maskedCount(b: Builder, element: StoredElement, access: Access): number | undefined {
  const { lanes = b.lanes, stride = sizeOf(element) } = access;
  if (!b.machine.hasMasks || stride !== sizeOf(element) || lanes === 1) return undefined;
  return checkInteger("a lane count", lanes, 1, b.lanes);
}

/** Yields lazily, so that the pointer of each strided lane is computed just before its use. */
function* pieces(b: Builder, element: StoredElement, address: Address, access: Access): Generator<Piece> {
  const size = sizeOf(element);
  const { stride = size } = access;
  const lanes = checkInteger("a lane count", access.lanes ?? b.lanes, 1, b.lanes);
  let base = b.register(address.base);
  if (stride === size) {
    let position = 0;
    for (const bytes of PIECE_BYTES) {
      for (; position + bytes <= lanes * size; position += bytes) {
        yield { bytes, position, memory: b.memory(base, address.offset + position) };
      }
    }
    return;
  }
  for (let lane = 0; lane < lanes; lane++) {
    if (typeof stride !== "number" && lane > 0) base = b.word("word.add", [base, b.register(stride)]);
    const offset = address.offset + (typeof stride === "number" ? lane * stride : 0);
    yield { bytes: size, position: lane * size, memory: b.memory(base, offset) };
  }
}
