// Parses a tokenizer's JSON in little memory, and without holding the event loop. Nearly all of such a file is its
// vocabulary and merges, so runs of their members stay as bytes, to be parsed one batch at a time. As one string, Gemma's
// 33 MB would take twice that, and its objects ten times.
import { yieldIfDue } from "../../base/host/event-loop.js";

/** A batch takes about a millisecond. */
export const BATCH_LENGTH = 2048;

const [QUOTE, BACKSLASH, COMMA, COLON] = Array.from('"\\,:', (char) => char.charCodeAt(0));
/** With bit 5 cleared, a brace is a square bracket. */
const [OPEN, CLOSE, BRACKET_MASK] = [0x5b, 0x5d, ~0x20];

const decoder = new TextDecoder("utf-8", { fatal: true });

/** The text is not plain JSON in UTF-8, or repeats a key that is batched. */
class Unbatchable extends Error {}

function parse(...parts: (Uint8Array | string)[]): unknown {
  try {
    return JSON.parse(parts.map((part) => (typeof part === "string" ? part : decoder.decode(part))).join(""));
  } catch {
    throw new Unbatchable();
  }
}

/** An array or an object whose members are still to be parsed. */
export class Batches {
  readonly isArray: boolean;
  readonly #runs: readonly Uint8Array[];

  constructor(isArray: boolean, runs: readonly Uint8Array[]) {
    this.isArray = isArray;
    this.#runs = runs;
  }

  /** Arrays or objects that together hold all the members. */
  *[Symbol.iterator](): Iterator<unknown> {
    for (const run of this.#runs) yield this.isArray ? parse("[", run, "]") : parse("{", run, "}");
  }

  toJSON(): unknown {
    const batches = [...this] as object[];
    return this.isArray ? batches.flat() : Object.assign(Object.create(null), ...batches);
  }
}

/**
 * Gives `read` a file's content, in which `vocab` and `merges` are `Batches`: at the top, or within `model`. Where that
 * cannot be done, it gives `read` the result of `parseWhole`, which knows other dialects and says what is damaged.
 */
export async function readInBatches<T>(
  bytes: Uint8Array,
  parseWhole: () => unknown,
  read: (json: unknown) => Promise<T>,
): Promise<T> {
  try {
    return await read(await parseOutline(bytes));
  } catch (error) {
    if (error instanceof Unbatchable) return read(await parseWhole());
    throw error;
  }
}

async function parseOutline(bytes: Uint8Array): Promise<unknown> {
  const kept: Uint8Array[] = [];
  const cuts: { isInModel: boolean; key: string; batches: Batches }[] = [];
  /** The key of each container that is open, which is "" in an array. */
  const path: string[] = [];
  let [keptTo, stringStart, stringEnd, key] = [0, 0, 0, ""];
  const isBatched = (): boolean => /^(vocab|merges)$/.test(key) && (path.length === 1 || path.join() === ",model");
  for (let at = 0, count = 1; at < bytes.length; at++) {
    const byte = bytes[at];
    if (byte === QUOTE) {
      [stringStart, stringEnd] = [at, closingQuote(bytes, at)];
      at = stringEnd;
      if (count++ % BATCH_LENGTH === 0) await yieldIfDue();
    } else if (byte === COLON) {
      key = path.length > 2 ? "" : String(parse(bytes.subarray(stringStart, stringEnd + 1)));
      const isRepeated = isBatched() ? cuts.some((cut) => cut.key === key) : path.length === 1 && key === "model";
      if (isRepeated && cuts.length > 0) throw new Unbatchable();
    } else if ((byte & BRACKET_MASK) === OPEN) {
      if (isBatched()) {
        const runs: Uint8Array[] = [];
        kept.push(bytes.subarray(keptTo, at + 1));
        for (keptTo = at; runs.length === 0 || bytes[keptTo] === COMMA; await yieldIfDue()) {
          const start = keptTo + 1;
          keptTo = endOfRun(bytes, start);
          runs.push(bytes.subarray(start, keptTo));
        }
        cuts.push({ isInModel: path.length === 2, key, batches: new Batches(byte === OPEN, runs) });
        at = keptTo - 1;
      }
      path.push(key);
      key = "";
    } else if ((byte & BRACKET_MASK) === CLOSE) {
      path.pop();
      key = "";
    }
  }
  const json = parse(...kept, bytes.subarray(keptTo)) as Record<string, Record<string, unknown>>;
  if (typeof json !== "object") throw new Unbatchable();
  for (const cut of cuts) (cut.isInModel ? json.model : (json as Record<string, unknown>))[cut.key] = cut.batches;
  return json;
}

function closingQuote(bytes: Uint8Array, opening: number): number {
  let at = opening + 1;
  while (at < bytes.length && bytes[at] !== QUOTE) at += bytes[at] === BACKSLASH ? 2 : 1;
  return at;
}

/** The position of the comma after a batch of members, or of their container's end. */
function endOfRun(bytes: Uint8Array, start: number): number {
  let [depth, members] = [0, 0];
  for (let at = start; at < bytes.length; at++) {
    const byte = bytes[at];
    if (byte <= 0x20) continue;
    if (byte === QUOTE) at = closingQuote(bytes, at);
    else if ((byte & BRACKET_MASK) === OPEN) depth++;
    else if ((byte & BRACKET_MASK) === CLOSE && depth-- === 0) return at;
    else if (byte === COMMA && depth === 0 && ++members === BATCH_LENGTH) return at;
  }
  return bytes.length;
}
