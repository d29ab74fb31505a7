// A vocabulary's pieces and BPE merges, as hash tables in typed arrays. A `Map` would need a string for each of some
// hundred thousand tokens and merges, which would take most of the time of loading a small model.
import { yieldIfDue } from "../../base/host/event-loop.js";

/** A leading U+FEFF is part of a piece, so it is kept. */
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

/** Random, so that no file can be made to fill one run of slots. No result depends on it. */
const HASH_SEED = (Math.random() * 2 ** 30) | 0;
/** 2^32 divided by the golden ratio. */
const HASH_MULTIPLIER = 0x9e3779b1 | 0;

/**
 * GGUF's strings go through each step this many at a time. The steps are separate loops, each of which the JIT compiles
 * quickly and once; a call for each string would be compiled anew, inlined, at each level.
 */
const SLICE_LENGTH = 512;

const SPACE = 0x20;
const { imul } = Math;

/** The items of a GGUF array of strings, each a u64 length and UTF-8. The lengths have been validated. */
export interface GgufStrings {
  readonly items: Uint8Array;
  readonly count: number;
}

/** Pieces in the order in which they were added, with their ids. A repeated piece hides the earlier one. */
export class PieceTable {
  /** How many pieces have been added. */
  length = 0;
  /** In UTF-16 units. */
  longest = 0;
  /** How many pieces are hidden by a later one. */
  hidden = 0;
  /** Empty where each id is its piece's index. */
  readonly #ids: number[] = [];
  /** The pieces that have been asked for, by index. */
  readonly #strings = new Map<number, string>();
  /** The pieces in UTF-16, back to back. A text that is being looked up is copied after them. */
  #units: Uint16Array;
  /** Where each piece starts, and then where the last ends. */
  #starts: Int32Array;
  /** Open addressing, at most half full. A slot holds a piece's index plus 1, or 0. */
  #slots: Int32Array;

  /** The table grows as needed, but is faster to fill if it has room from the start. */
  constructor(pieces = 1024, units = 8 * pieces) {
    const capacity = 2 ** Math.ceil(Math.log2(pieces + 1));
    this.#units = new Uint16Array(units);
    this.#starts = new Int32Array(capacity + 1);
    this.#slots = new Int32Array(2 * capacity);
  }

  /** A piece's id is its index. */
  static async fromGguf({ items, count }: GgufStrings): Promise<PieceTable> {
    const table = new PieceTable(count, items.length - 7 * count);
    table.length = count;
    for (let first = 0, at = 0; first < count; first += SLICE_LENGTH) {
      const end = Math.min(count, first + SLICE_LENGTH);
      at = decodeStrings(items, at, table.#units, table.#starts, first, end);
      table.#insert(first, end);
      await yieldIfDue();
    }
    return table;
  }

  add(piece: string, id: number): void {
    const start = this.#starts[this.length];
    this.#starts[++this.length] = copyText(piece, this.#reserve(start + piece.length), start);
    this.#ids.push(id);
    if (2 * this.length < this.#slots.length) this.#insert(this.length - 1, this.length);
    else this.#grow();
  }

  /** A piece's id. */
  get(piece: string): number | undefined {
    const index = this.indexOf(piece, "");
    return index < 0 ? undefined : this.idAt(index);
  }

  has(piece: string): boolean {
    return this.indexOf(piece, "") >= 0;
  }

  /** The index of the piece `left + right`, or -1. */
  indexOf(left: string, right: string): number {
    const length = left.length + right.length;
    if (length > this.longest) return -1;
    const start = this.#starts[this.length];
    const units = this.#reserve(start + length);
    const slots = this.#slots;
    copyText(right, units, copyText(left, units, start));
    return slots[slotOf(units, this.#starts, slots, slots.length - 1, units, start, length)] - 1;
  }

  /**
   * Adds GGUF's merges, each two parts with a space between, to `merges`. Returns the rank of the last that makes no
   * piece, or -1.
   */
  async rankGgufMerges({ items, count }: GgufStrings, merges: MergeTable): Promise<number> {
    const [units, starts] = [new Uint16Array(items.length), new Int32Array(SLICE_LENGTH + 1)];
    let invalid = -1;
    for (let first = 0, at = 0; first < count; first += SLICE_LENGTH) {
      const length = Math.min(count - first, SLICE_LENGTH);
      at = decodeStrings(items, at, units, starts, 0, length);
      invalid = Math.max(invalid, this.#rank(units, starts, length, first, merges));
      await yieldIfDue();
    }
    return invalid;
  }

  idAt(index: number): number {
    return this.#ids.length === 0 ? index : this.#ids[index];
  }

  pieceAt(index: number): string {
    let piece = this.#strings.get(index);
    if (piece !== undefined) return piece;
    piece = "";
    for (const unit of this.#units.subarray(this.#starts[index], this.#starts[index + 1]))
      piece += String.fromCharCode(unit);
    this.#strings.set(index, piece);
    return piece;
  }

  /** Ids by piece. */
  toMap(): Map<string, number> {
    return new Map(Array.from({ length: this.length }, (_, index) => [this.pieceAt(index), this.idAt(index)]));
  }

  /** The length of the longest piece that starts with each UTF-16 unit. */
  longestByInitial(): Int32Array {
    const longest = new Int32Array(2 ** 16);
    const [units, starts] = [this.#units, this.#starts];
    for (let index = 0; index < this.length; index++) {
      const length = starts[index + 1] - starts[index];
      if (length > 0 && length > longest[units[starts[index]]]) longest[units[starts[index]]] = length;
    }
    return longest;
  }

  /** The other units that come just before `mark`, which is one UTF-16 unit, in some piece. */
  unitsBefore(mark: string): Set<number> {
    const [units, starts, unit] = [this.#units, this.#starts, mark.charCodeAt(0)];
    const found = new Set<number>();
    for (let index = 0; index < this.length; index++) {
      for (let at = starts[index] + 1; at < starts[index + 1]; at++) {
        if (units[at] === unit && units[at - 1] !== unit) found.add(units[at - 1]);
      }
    }
    return found;
  }

  #insert(first: number, end: number): void {
    const units = this.#units;
    const starts = this.#starts;
    const slots = this.#slots;
    const mask = slots.length - 1;
    for (let index = first; index < end; index++) {
      const start = starts[index];
      const length = starts[index + 1] - start;
      const slot = slotOf(units, starts, slots, mask, units, start, length);
      this.hidden += slots[slot] === 0 ? 0 : 1;
      this.longest = Math.max(this.longest, length);
      slots[slot] = index + 1;
    }
  }

  #grow(): void {
    const starts = new Int32Array(2 * this.length + 1);
    starts.set(this.#starts);
    this.#starts = starts;
    this.#slots = new Int32Array(4 * this.length);
    this.hidden = 0;
    this.#insert(0, this.length);
  }

  #rank(text: Uint16Array, textStarts: Int32Array, count: number, firstRank: number, merges: MergeTable): number {
    const units = this.#units;
    const starts = this.#starts;
    const slots = this.#slots;
    const mask = slots.length - 1;
    let invalid = -1;
    for (let i = 0; i < count; i++) {
      const start = textStarts[i];
      const end = textStarts[i + 1];
      // The left part moves up by one, over the space.
      let gap = start + 1;
      for (let unit = text[start]; gap < end; gap++) {
        const next = text[gap];
        text[gap] = unit;
        if (next === SPACE) break;
        unit = next;
      }
      const entry = gap < end ? slots[slotOf(units, starts, slots, mask, text, start + 1, end - start - 1)] : 0;
      if (entry === 0) invalid = firstRank + i;
      else merges.add(entry - 1, gap - start, firstRank + i);
    }
    return invalid;
  }

  #reserve(length: number): Uint16Array {
    if (length <= this.#units.length) return this.#units;
    const units = new Uint16Array(Math.max(length, 2 * this.#units.length));
    units.set(this.#units);
    this.#units = units;
    return units;
  }
}

/**
 * The slot that holds the piece equal to a part of `text`, or else the empty one where it belongs. The table's arrays
 * come as arguments, since reading fields is slow until the JIT has compiled this.
 */
function slotOf(
  units: Uint16Array,
  starts: Int32Array,
  slots: Int32Array,
  mask: number,
  text: Uint16Array,
  start: number,
  length: number,
): number {
  const end = start + length;
  let hash = HASH_SEED;
  for (let at = start; at < end; at++) hash = imul(hash ^ (hash >>> 15) ^ text[at], HASH_MULTIPLIER);
  for (let slot = (hash ^ (hash >>> 15)) & mask; ; slot = (slot + 1) & mask) {
    const entry = slots[slot];
    if (entry === 0) return slot;
    let other = starts[entry - 1];
    if (starts[entry] - other !== length) continue;
    let at = start;
    while (at < end && text[at] === units[other++]) at++;
    if (at === end) return slot;
  }
}

/** Returns where the copy ends. */
function copyText(text: string, units: Uint16Array, to: number): number {
  for (let i = 0; i < text.length; i++) units[to + i] = text.charCodeAt(i);
  return to + text.length;
}

/**
 * Decodes strings from `position` on to UTF-16, string i from `starts[i]` to `starts[i + 1]`, and returns the position
 * after them. A `TextDecoder` call costs far more than a piece, so it gets only those beyond the BMP, and invalid ones.
 */
function decodeStrings(
  bytes: Uint8Array,
  position: number,
  units: Uint16Array,
  starts: Int32Array,
  first: number,
  last: number,
): number {
  let at = position;
  let out = starts[first];
  for (let i = first; i < last; i++) {
    const start = at + 8;
    const end = start + (bytes[at] | (bytes[at + 1] << 8) | (bytes[at + 2] << 16) | (bytes[at + 3] << 24));
    for (at = start; at < end; ) {
      let unit = bytes[at++];
      if (unit >= 0x80) {
        const isLong = unit >= 0xe0;
        let isValid = unit >= 0xc0 && unit < 0xf0;
        unit &= 0x1f;
        for (const next = at + (isLong ? 2 : 1); at < next; at++) {
          isValid &&= at < end && bytes[at] >> 6 === 2;
          unit = (unit << 6) | (bytes[at] & 0x3f);
        }
        // Overlong forms and surrogates are invalid too.
        if (!isValid || unit < (isLong ? 0x800 : 0x80) || unit >> 11 === 0x1b) {
          out = copyText(decoder.decode(bytes.subarray(start, end)), units, starts[i]);
          break;
        }
      }
      units[out++] = unit;
    }
    at = end;
    starts[i + 1] = out;
  }
  return at;
}

/** The ranks of BPE merges. A merge is known by the piece that it makes, and by the length of its left part. */
export class MergeTable {
  readonly #keepsFirst: boolean;
  /** Each piece has a linked list of its merges, newest first. A link is a merge's position in `#merges`, or 0. */
  readonly #heads: Int32Array;
  /** Triples: the left part's length, the rank, and the next link. */
  #merges: Int32Array;
  #end = 3;

  /** @param keeps Which rank a repeated merge keeps. */
  constructor(pieces: PieceTable, keeps: "first" | "last", capacity = pieces.length) {
    this.#merges = new Int32Array(3 * (capacity + 1));
    this.#heads = new Int32Array(pieces.length);
    this.#keepsFirst = keeps === "first";
  }

  add(index: number, split: number, rank: number): void {
    const known = this.#find(index, split);
    if (known !== 0) {
      if (!this.#keepsFirst) this.#merges[known + 1] = rank;
      return;
    }
    const at = this.#end;
    if (at === this.#merges.length) {
      const grown = new Int32Array(2 * at);
      grown.set(this.#merges);
      this.#merges = grown;
    }
    this.#merges[at] = split;
    this.#merges[at + 1] = rank;
    this.#merges[at + 2] = this.#heads[index];
    this.#heads[index] = at;
    this.#end = at + 3;
  }

  /** @param index As `PieceTable.indexOf` gives it. */
  rankOf(index: number, split: number): number | undefined {
    const at = index < 0 ? 0 : this.#find(index, split);
    return at === 0 ? undefined : this.#merges[at + 1];
  }

  #find(index: number, split: number): number {
    let at = this.#heads[index];
    while (at !== 0 && this.#merges[at] !== split) at = this.#merges[at + 2];
    return at;
  }
}
