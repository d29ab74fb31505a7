// Greedy CTC decoding: take each frame's best letter, collapse repeats, and drop the blanks. The alphabet is read from
// the files that transformers' Wav2Vec2CTCTokenizer saves.
import { isRecord, show } from "../../base/values.js";
import { Config, objectIn } from "../../formats/transformers/config.js";
import { GgmlError } from "../../index.js";
import { ADDED_TOKENS, type JsonFiles, SPECIAL_TOKENS, TOKENIZER_CONFIG, VOCABULARY } from "./files.js";
import { roundedTime, type TimedText, type TranscriptSegment } from "./transcript.js";

/** The letters that a CTC model scores, and how they make text. */
export interface Alphabet {
  readonly letters: ReadonlyMap<number, string>;
  /** CTC's blank, which stands for no letter and separates the two of a double letter. */
  readonly blank: string;
  /** Ends a word, and is written as `space`. */
  readonly delimiter: string;
  readonly space: string;
  /** Stands for an id that has no letter. */
  readonly unknown: string;
  readonly lowersCase: boolean;
  /** Whether the space before punctuation and English contractions is dropped. */
  readonly cleansUpSpaces: boolean;
}

export async function readAlphabet(folder: JsonFiles): Promise<Alphabet> {
  if (!(await folder.has(VOCABULARY))) {
    const reason = "one that was only pretrained has no letters; use one that was fine-tuned for CTC";
    throw new GgmlError("NOT_FOUND", `the model lacks ${VOCABULARY}: ${reason}`);
  }
  const [vocabulary, added, settings, specials] = await Promise.all(
    [VOCABULARY, ADDED_TOKENS, TOKENIZER_CONFIG, SPECIAL_TOKENS].map((name) => readObject(folder, name)),
  );
  const config = new Config(TOKENIZER_CONFIG, settings);
  // A token is saved as its text, or as an object with its text under "content".
  const token = (key: string, fallback: string): string => {
    const from = new Config(`${TOKENIZER_CONFIG} or ${SPECIAL_TOKENS}`, { [key]: settings[key] ?? specials[key] });
    return isRecord(settings[key] ?? specials[key]) ? from.section(key).text("content") : from.text(key, fallback);
  };
  const described = config.section("added_tokens_decoder");
  const describedIds = Object.keys(settings.added_tokens_decoder ?? {});
  const letters = new Map([
    ...lettersIn(ADDED_TOKENS, added),
    ...describedIds.map((id) => [Number(id), described.section(id).text("content")] as const),
    ...lettersIn(VOCABULARY, config.has("target_lang") ? vocabulary[config.text("target_lang")] : vocabulary),
  ]);
  const blank = token("pad_token", "<pad>");
  if (![...letters.values()].includes(blank)) {
    throw new GgmlError("FORMAT", `${VOCABULARY} lacks the padding token ${show(blank)}, which is CTC's blank`);
  }
  return {
    letters,
    blank,
    delimiter: token("word_delimiter_token", "|"),
    space: config.text("replace_word_delimiter_char", " "),
    unknown: token("unk_token", "<unk>"),
    lowersCase: config.flag("do_lower_case", false),
    cleansUpSpaces: config.flag("clean_up_tokenization_spaces", false),
  };
}

/** Empty if there is no such file. */
async function readObject(folder: JsonFiles, name: string): Promise<Record<string, unknown>> {
  return objectIn(name, (await folder.has(name)) ? await folder.json(name) : {});
}

function lettersIn(label: string, ids: unknown): [id: number, letter: string][] {
  return Object.entries(objectIn(label, ids)).map(([letter, id]) => {
    if (Number.isSafeInteger(id)) return [id as number, letter];
    throw new GgmlError("FORMAT", `${label} must give each letter an id, but has ${show(id)} for ${show(letter)}`);
  });
}

/** The best letter of each frame in `[frames, letters]`. The first wins a tie. */
export function bestLetters(logits: Float32Array, letters: readonly string[]): string[] {
  return Array.from({ length: logits.length / letters.length }, (_, frame) => {
    const scores = logits.subarray(frame * letters.length, (frame + 1) * letters.length);
    return letters[scores.reduce((best, score, id) => (score > scores[best] ? id : best), 0)];
  });
}

const CLEANED_SPACES = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];

/** A streaming decoder. Its output adds up to the same text however the frames are split. */
export class CtcDecoder {
  readonly #alphabet: Alphabet;
  #previous: string | undefined;
  #hasStarted = false;
  /** The tail of the text, which later frames can still change. */
  #pending = "";

  constructor(alphabet: Alphabet) {
    this.#alphabet = alphabet;
  }

  push(frames: readonly string[]): string {
    const { blank, delimiter, space, cleansUpSpaces } = this.#alphabet;
    let text = this.#pending;
    for (const letter of frames) {
      if (letter !== this.#previous && letter !== blank) text += letter === delimiter ? space : letter;
      this.#previous = letter;
    }
    if (!this.#hasStarted) text = text.trimStart();
    this.#hasStarted ||= text !== "";
    this.#pending = (cleansUpSpaces ? /(\s\S{0,3})+$/ : /\s+$/).exec(text)?.[0] ?? "";
    return finish(this.#alphabet, text.slice(0, text.length - this.#pending.length));
  }

  end(): string {
    return finish(this.#alphabet, this.#pending.trimEnd());
  }
}

function finish({ lowersCase, cleansUpSpaces }: Alphabet, text: string): string {
  const cased = lowersCase ? text.toLowerCase() : text;
  return cleansUpSpaces ? CLEANED_SPACES.reduce((clean, each) => clean.replaceAll(each, each.trim()), cased) : cased;
}

/** A CTC model writes no sentences, so a segment ends at a pause, or where it would be too long for a subtitle. */
const SEGMENT_SECONDS = { pause: 0.5, longest: 7 };
/** A word ends at this long a pause even with no delimiter, which some languages never write. */
const WORD_PAUSE_SECONDS = 1;

/** Times each word from its first letter's first frame to its last letter's last, and groups words into segments. */
export class CtcSegmenter {
  readonly #alphabet: Alphabet;
  readonly #frameSeconds: number;
  readonly #keepsWords: boolean;
  readonly #onSegment: (segment: TranscriptSegment) => void;
  #frame = 0;
  #previous: string | undefined;
  #word: TimedText | undefined;
  #words: TimedText[] = [];

  constructor(
    alphabet: Alphabet,
    frameSeconds: number,
    keepsWords: boolean,
    onSegment: (segment: TranscriptSegment) => void,
  ) {
    this.#alphabet = alphabet;
    this.#frameSeconds = frameSeconds;
    this.#keepsWords = keepsWords;
    this.#onSegment = onSegment;
  }

  push(frames: readonly string[]): void {
    const { blank, delimiter } = this.#alphabet;
    for (const letter of frames) {
      const [start, end] = [this.#frame, ++this.#frame].map((frame) => roundedTime(frame * this.#frameSeconds));
      if (letter === delimiter || (this.#word && start - this.#word.end >= WORD_PAUSE_SECONDS)) this.#endWord();
      if (letter !== delimiter && letter !== blank) {
        const text = (this.#word?.text ?? "") + (letter === this.#previous ? "" : letter);
        this.#word = { text, start: this.#word?.start ?? start, end };
      }
      this.#previous = letter;
    }
  }

  end(): void {
    this.#endWord();
    this.#endSegment();
  }

  #endWord(): void {
    const [word, first, last] = [this.#word, this.#words[0], this.#words.at(-1)];
    if (!word) return;
    const { pause, longest } = SEGMENT_SECONDS;
    if (last && (word.start - last.end >= pause || word.end - first.start > longest)) this.#endSegment();
    this.#words.push({ ...word, text: finish(this.#alphabet, word.text) });
    this.#word = undefined;
  }

  #endSegment(): void {
    const words = this.#words;
    if (words.length === 0) return;
    this.#words = [];
    const text = finish(this.#alphabet, words.map((word) => word.text).join(this.#alphabet.space));
    this.#onSegment({
      text,
      start: words[0].start,
      end: words[words.length - 1].end,
      ...(this.#keepsWords && { words }),
    });
  }
}

/**
 * The frame at which the later of two windows takes over, given the best letters of both for the same frames.
 *
 * Two windows can put one letter a frame or two apart, and a seam between those frames would drop or double it. So the
 * seam goes on a frame where they agree, with the most decoded letters agreeing round it: one frame alone could be the
 * first L of "ALL" in one window, and the second in the other. Ties go to a word's end, and then to the middle.
 */
export function seamBetween(
  earlier: readonly string[],
  later: readonly string[],
  { blank, delimiter }: Pick<Alphabet, "blank" | "delimiter">,
): number {
  const collapse = (frames: string[]): string[] =>
    frames.filter((letter, i) => letter !== blank && letter !== frames[i - 1]);
  const agreement = (part: (frames: readonly string[]) => string[]): number => {
    const [first, second] = [collapse(part(earlier)), collapse(part(later))];
    const difference = first.findIndex((letter, i) => letter !== second[i]);
    return difference < 0 ? first.length : difference;
  };
  const scores = earlier.map((letter, frame) => {
    const nearness = -Math.abs(frame / earlier.length - 0.5);
    if (letter !== later[frame]) return nearness - 1;
    const before = agreement((frames) => frames.slice(0, frame + 1).reverse());
    const after = agreement((frames) => frames.slice(frame));
    return 2 * (before + after) + (letter === delimiter ? 1 : 0) + nearness;
  });
  return scores.reduce((best, score, frame) => (score > scores[best] ? frame : best), 0);
}
