// Keeps a template's control tokens apart from a message's text. While the template runs, its own stand as marks:
// long random numbers that no message can hold, and that trimming, changing case and tojson leave as they are.
import { literalSplitter } from "../literals.js";

/** Some templates build a token round the role, as in `'<|' + role + '|>'`. Only these roles may complete one. */
const ROLES = /^(system|developer|user|assistant|tool|function|ipython|observation)?$/i;
const INDEX_DIGITS = 7;

export class Marks {
  readonly #controls: ReadonlyMap<string, number>;
  readonly #split: (text: string) => (string | number)[];
  readonly #spellings: ReadonlyMap<number, string>;
  /** The punctuation that control tokens start and end with, such as `<|` and `|>`. */
  readonly #heads = new Set<string>();
  readonly #tails = new Set<string>();
  readonly #secret = crypto.getRandomValues(new BigUint64Array(2)).join("");
  readonly #pattern = new RegExp(`${this.#secret}(\\d{${INDEX_DIGITS}})`, "g");
  readonly #texts: string[] = [];
  readonly #indices = new Map<string, number>();

  constructor(controls: ReadonlyMap<string, number>) {
    this.#controls = controls;
    this.#split = literalSplitter(controls);
    this.#spellings = new Map([...controls].map(([spelling, token]) => [token, spelling]));
    for (const spelling of controls.keys()) {
      if (!/^[<[].{1,62}[>\]]$/s.test(spelling)) continue;
      for (let cut = 1; cut < spelling.length; cut++) {
        this.#heads.add(spelling.slice(0, cut));
        this.#tails.add(spelling.slice(cut));
      }
    }
  }

  /** The template's own text, with marks for its control tokens, and for parts of one at either end. */
  hide(text: string): string {
    const hidePart = (part: string | number): string =>
      typeof part === "number" ? this.#mark(this.#spellings.get(part) as string) : this.#hideEnds(part);
    return this.#split(text).map(hidePart).join("");
  }

  reveal(text: string): string {
    return text.replace(this.#pattern, (_, index: string) => this.#texts[Number(index)] ?? "");
  }

  /** Cuts what a template wrote into its control tokens and the text between them. */
  parts(output: string): (string | number)[] {
    const pieces = output.split(this.#pattern).map((piece, i) => (i % 2 ? (this.#texts[Number(piece)] ?? "") : piece));
    const parts: (string | number)[] = [];
    let text = pieces[0];
    for (let i = 1; i < pieces.length; i += 2) {
      let token = this.#controls.get(pieces[i]);
      if (token === undefined && i + 2 < pieces.length && ROLES.test(pieces[i + 1])) {
        token = this.#controls.get(pieces[i] + pieces[i + 1] + pieces[i + 2]);
        if (token !== undefined) i += 2;
      }
      if (token !== undefined) parts.push(text, token);
      text = (token === undefined ? text + pieces[i] : "") + pieces[i + 1];
    }
    return [...parts, text].filter((part) => part !== "");
  }

  #hideEnds(text: string): string {
    const lengths = Array.from({ length: Math.min(text.length, 63) }, (_, i) => i + 1);
    const start = lengths.findLast((length) => this.#tails.has(text.slice(0, length))) ?? 0;
    const end = text.length - (lengths.findLast((length) => this.#heads.has(text.slice(start).slice(-length))) ?? 0);
    return this.#mark(text.slice(0, start)) + text.slice(start, end) + this.#mark(text.slice(Math.max(start, end)));
  }

  #mark(text: string): string {
    if (text === "") return "";
    if (!this.#indices.has(text)) this.#indices.set(text, this.#texts.push(text) - 1);
    return this.#secret + String(this.#indices.get(text)).padStart(INDEX_DIGITS, "0");
  }
}
