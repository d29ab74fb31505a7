// Greedy CTC decoding: take each frame's best letter, merge repeats, and drop the blanks.
import type { Alphabet } from "./alphabet.js";

/** The best letter of each frame in `[frames, letters]`. The first wins a tie. */
export function bestLetters(logits: Float32Array, letters: readonly string[]): string[] {
  return Array.from({ length: logits.length / letters.length }, (_, frame) => {
    const scores = logits.subarray(frame * letters.length, (frame + 1) * letters.length);
    return letters[scores.reduce((best, score, id) => (score > scores[best] ? id : best), 0)];
  });
}

const UNTIDY = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];

/** Turns frames into text as they come. The pieces add up to the same text wherever the frames are cut. */
export class CtcDecoder {
  readonly #alphabet: Alphabet;
  #previous: string | undefined;
  #hasStarted = false;
  /** The end of the text, which what comes next can still change. */
  #held = "";

  constructor(alphabet: Alphabet) {
    this.#alphabet = alphabet;
  }

  push(frames: readonly string[]): string {
    const { blank, delimiter, space, tidiesSpaces } = this.#alphabet;
    let text = this.#held;
    for (const letter of frames) {
      if (letter !== this.#previous && letter !== blank) text += letter === delimiter ? space : letter;
      this.#previous = letter;
    }
    if (!this.#hasStarted) text = text.trimStart();
    this.#hasStarted ||= text !== "";
    this.#held = (tidiesSpaces ? /(\s\S{0,3})+$/ : /\s+$/).exec(text)?.[0] ?? "";
    return this.#finish(text.slice(0, text.length - this.#held.length));
  }

  end(): string {
    return this.#finish(this.#held.trimEnd());
  }

  #finish(text: string): string {
    const { lowersCase, tidiesSpaces } = this.#alphabet;
    const cased = lowersCase ? text.toLowerCase() : text;
    return tidiesSpaces ? UNTIDY.reduce((tidy, each) => tidy.replaceAll(each, each.trim()), cased) : cased;
  }
}
