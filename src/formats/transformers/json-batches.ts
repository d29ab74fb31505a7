// Parses a tokenizer.json without holding the event loop. Nearly all of such a file is its model's vocabulary and
// merges, so runs of their members are cut out of the text, to be parsed one batch at a time.
import { yieldIfDue } from "../../base/host/event-loop.js";

const { raw } = String;

// JSON's own grammar, so that whatever is cut out is sure to parse.
const SPACE = raw`[ \n\r\t]*`;
const CHARS = raw`[^"\\\x00-\x1f]*`;
const STRING = raw`"${CHARS}(?:\\(?:["\\/bfnrt]|u[\da-fA-F]{4})${CHARS})*"`;
const NUMBER = raw`-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?`;
const PAIR = raw`\[${SPACE}${STRING}${SPACE},${SPACE}(?:${STRING}|${NUMBER})${SPACE}\]`;

/** A batch takes about a millisecond. */
export const BATCH_LENGTH = 2048;

/** Members with their commas. The last member has none, so it stays in the text. */
const runOf = (member: string): RegExp =>
  new RegExp(raw`(?:${SPACE}(?:${member})${SPACE},(?=${SPACE}["[])){1,${BATCH_LENGTH}}`, "y");
const RUNS = { "{": runOf(`${STRING}${SPACE}:${SPACE}${NUMBER}`), "[": runOf(`${STRING}|${PAIR}`) };

/** An array or an object, of which only the last members have been parsed. */
export class Batches {
  readonly #texts: readonly string[];
  readonly #rest: object;

  constructor(texts: readonly string[], rest: object) {
    this.#texts = texts;
    this.#rest = rest;
  }

  get isArray(): boolean {
    return Array.isArray(this.#rest);
  }

  /** Arrays or objects that together hold all the members. */
  *[Symbol.iterator](): Iterator<unknown> {
    for (const text of this.#texts) yield JSON.parse(this.isArray ? `[${text}]` : `{${text}}`);
    yield this.#rest;
  }

  toJSON(): unknown {
    const batches = [...this] as object[];
    return this.isArray ? batches.flat() : Object.assign(Object.create(null), ...batches);
  }
}

/**
 * As `JSON.parse`, but `model.vocab` and `model.merges` may be `Batches`. Undefined if the text is not valid JSON or
 * repeats one of those keys, which leaves it to an ordinary parser.
 */
export async function parseInBatches(text: string): Promise<unknown> {
  const tokens = /("[^"\\]*(?:\\.[^"\\]*)*"?)|[[\]{}:]/gs;
  const cuts = new Map<string, string[]>();
  /** The key of each container that is open, which is "" in an array. */
  const path: string[] = [];
  let [kept, keptTo, lastString, key] = ["", 0, "", ""];
  try {
    for (let token = tokens.exec(text), count = 1; token; token = tokens.exec(text), count++) {
      if (count % BATCH_LENGTH === 0) await yieldIfDue();
      const [symbol] = token;
      if (token[1] !== undefined) lastString = symbol;
      else if (symbol === ":") {
        key = path.length > 2 ? "" : JSON.parse(lastString);
        lastString = "";
        const isRepeated = path.length === 1 ? key === "model" && cuts.size > 0 : path[1] === "model" && cuts.has(key);
        if (isRepeated) return undefined;
        continue;
      } else if (symbol === "{" || symbol === "[") {
        if (path.push(key) === 3 && path[1] === "model" && (key === "vocab" || key === "merges")) {
          const { texts, end } = await cutRuns(text, tokens.lastIndex, RUNS[symbol]);
          cuts.set(key, texts);
          kept += text.slice(keptTo, tokens.lastIndex);
          tokens.lastIndex = keptTo = end;
        }
      } else path.pop();
      key = "";
    }
    const json = JSON.parse(kept + text.slice(keptTo));
    for (const [name, texts] of cuts) json.model[name] = new Batches(texts, json.model[name]);
    return json;
  } catch {
    return undefined;
  }
}

async function cutRuns(text: string, start: number, run: RegExp): Promise<{ texts: string[]; end: number }> {
  const texts: string[] = [];
  for (let end = start; ; await yieldIfDue()) {
    run.lastIndex = end;
    if (!run.test(text)) return { texts, end };
    texts.push(text.slice(end, run.lastIndex - 1));
    end = run.lastIndex;
  }
}
