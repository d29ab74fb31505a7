/**
 * Lowers vector loads, stores and broadcasts of every element type. A partial or strided access touches no other byte:
 * it is a masked move where the target has those, and otherwise a sequence of inserts or extracts.
 */
import { type Access, type Address, ELEMENT_BYTES, type WordLike } from "./emitter.js";
import { type Builder, checkInteger, type Memory, type NarrowElement, type Register, SEGMENT_BYTES } from "./ir.js";

/** An element that the machine itself can widen and pack. */
type StoredElement = NarrowElement | "i32";

/** In this order, each transfer is aligned to its size, and one of 8 bytes or more starts a segment. */
const TRANSFER_BYTES = [16, 8, 4, 2, 1] as const;

/** Bytes that one instruction moves between memory and their `position` among a register's packed elements. */
interface PartialMove {
  readonly bytes: (typeof TRANSFER_BYTES)[number];
  readonly position: number;
  readonly memory: Memory;
}

export function loadElements(b: Builder, element: StoredElement, address: Address, access: Access = {}): Register {
  if (isWhole(b, element, access)) {
    return b.vector(element === "i32" ? "move" : `widen.${element}`, [b.address(address)]);
  }
  const mask = maskOf(b, element, access);
  if (mask !== undefined && access.stride === 2 * sizeOf(element)) return loadStride2(b, address, mask);
  const packed =
    mask === undefined
      ? loadByTransfers(b, element, address, access)
      : b.vector(`loadMasked.${sizeOf(element)}`, [b.address(address)], mask);
  return element === "i32" ? packed : b.vector(`widen.${element}`, [packed]);
}

function loadByTransfers(b: Builder, element: StoredElement, address: Address, access: Access): Register {
  const segments: Register[] = [];
  for (const { bytes, position, memory } of transfers(b, element, address, access)) {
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
  const mask = maskOf(b, element, access);
  if (mask !== undefined) {
    if (access.stride === 2 * sizeOf(element)) storeStride2(b, address, value, mask);
    else b.emit(`storeMasked.${sizeOf(element)}`, undefined, [b.address(address), packed], mask);
    return;
  }
  const segments = [packed];
  for (const { bytes, position, memory } of transfers(b, element, address, access)) {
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

export function loadElements64(b: Builder, address: Address, access: Access = {}): Register {
  const { lanes = b.lanes / 2, stride = 8 } = access;
  if (stride === 8) return loadElements(b, "i32", address, { lanes: 2 * lanes });
  const segments: Register[] = [];
  for (const { position, memory } of stridedTransfers(b, 8, address, lanes, stride)) {
    const [index, element] = [Math.floor(position / SEGMENT_BYTES), b.vector("loadLow.8", [memory])];
    segments[index] = segments[index] ? b.vector("zip.low", [segments[index], element], 2) : element;
  }
  return segments.reduce((whole, segment, index) => b.vector("segment.insert", [whole, segment], index));
}

export function storeElements64(b: Builder, address: Address, value: Register, access: Access = {}): void {
  const { lanes = b.lanes / 2, stride = 8 } = access;
  if (stride === 8) {
    storeElements(b, "i32", address, value, { lanes: 2 * lanes });
    return;
  }
  let segment = value;
  for (const { position, memory } of stridedTransfers(b, 8, address, lanes, stride)) {
    if (position % SEGMENT_BYTES !== 0) segment = b.vector("swapLanes", [segment], 2);
    else if (position > 0) segment = b.vector("segment.extract", [value], position / SEGMENT_BYTES);
    b.emit("extract.8", undefined, [memory, segment]);
  }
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

/** A bit for each element in memory that is touched, if a masked move is best. A single element needs no mask. */
function maskOf(b: Builder, element: StoredElement, access: Access): number | undefined {
  const size = sizeOf(element);
  const { lanes = b.lanes, stride = size } = access;
  if (!b.hasMaskedMoves || checkInteger("a lane count", lanes, 1, b.lanes) === 1) return undefined;
  if (stride === size) return 2 ** lanes - 1;
  return size === 4 && stride === 8 ? (4 ** lanes - 1) / 3 : undefined;
}

/** Elements at a stride of two span up to two vectors. Gives the address and the mask of each. */
function halvesOf(b: Builder, { base, offset }: Address, mask: number): [Address, number][] {
  const masks = [mask % 2 ** b.lanes, Math.floor(mask / 2 ** b.lanes)].filter((bits) => bits !== 0);
  return masks.map((bits, half) => [{ base, offset: offset + 4 * b.lanes * half }, bits]);
}

function permute(b: Builder, source: (lane: number) => number, first: Register, second = first): Register {
  const indices = b.vector("move", [b.constant(Array.from({ length: b.lanes }, (_, lane) => source(lane)))]);
  return b.vector("permute", [indices, first, second]);
}

function loadStride2(b: Builder, address: Address, mask: number): Register {
  const [first, second] = halvesOf(b, address, mask).map(([half, bits]) =>
    b.vector("loadMasked.4", [b.address(half)], bits),
  );
  // Lane 1 was masked off, so it supplies a zero for the lanes that have no element.
  return permute(b, (lane) => (second || 2 * lane < b.lanes ? 2 * lane : 1), first, second);
}

function storeStride2(b: Builder, address: Address, value: Register, mask: number): void {
  for (const [index, [half, bits]] of halvesOf(b, address, mask).entries()) {
    const spread = permute(b, (lane) => (index * b.lanes + lane) >> 1, value);
    b.emit("storeMasked.4", undefined, [b.address(half), spread], bits);
  }
}

function* transfers(b: Builder, element: StoredElement, address: Address, access: Access): Generator<PartialMove> {
  const size = sizeOf(element);
  const { lanes = b.lanes, stride = size } = access;
  if (stride !== size) return yield* stridedTransfers(b, size, address, lanes, stride);
  const [base, end] = [b.register(address.base), checkInteger("a lane count", lanes, 1, b.lanes) * size];
  let position = 0;
  for (const bytes of TRANSFER_BYTES) {
    for (; position + bytes <= end; position += bytes) {
      yield { bytes, position, memory: b.memory(base, address.offset + position) };
    }
  }
}

/** Yields lazily, so that the pointer of each lane is computed just before its use. */
function* stridedTransfers(
  b: Builder,
  bytes: PartialMove["bytes"],
  address: Address,
  lanes: number,
  stride: WordLike,
): Generator<PartialMove> {
  checkInteger("a lane count", lanes, 1, bytes === 8 ? b.lanes / 2 : b.lanes);
  let base = b.register(address.base);
  for (let lane = 0; lane < lanes; lane++) {
    if (typeof stride !== "number" && lane > 0) base = b.word("word.add", [base, b.register(stride)]);
    const offset = address.offset + (typeof stride === "number" ? lane * stride : 0);
    yield { bytes, position: lane * bytes, memory: b.memory(base, offset) };
  }
}
