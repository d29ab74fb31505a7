// Reads what transformers' Wav2Vec2CTCTokenizer saves.

import { isRecord, show } from "../../base/values.js";
import { Config } from "../../formats/transformers/config.js";
import type { ModelFolder } from "../../gguf.js";
import { GgmlError } from "../../index.js";

/** The letters that a CTC model scores, and how they make text. */
export interface Alphabet {
  readonly letters: ReadonlyMap<number, string>;
  /** Stands for no letter, and parts a letter from a second one like it. */
  readonly blank: string;
  /** Ends a word, and is written as `space`. */
  readonly delimiter: string;
  readonly space: string;
  /** Stands for an id that has no letter. */
  readonly unknown: string;
  readonly lowersCase: boolean;
  /** Whether the space before punctuation and English contractions is dropped. */
  readonly tidiesSpaces: boolean;
}

const VOCABULARY = "vocab.json";
const ADDED = "added_tokens.json";
const SETTINGS = "tokenizer_config.json";
const SPECIALS = "special_tokens_map.json";

export async function readAlphabet(folder: ModelFolder): Promise<Alphabet> {
  if (!(await folder.has(VOCABULARY))) {
    const reason = "one that was only pretrained has no letters; use one that was fine-tuned for CTC";
    throw new GgmlError("NOT_FOUND", `the model lacks ${VOCABULARY}: ${reason}`);
  }
  const [vocabulary, added, settings, specials] = await Promise.all(
    [VOCABULARY, ADDED, SETTINGS, SPECIALS].map((name) => readObject(folder, name)),
  );
  const config = new Config(SETTINGS, settings);
  // A token is saved as its text, or as an object with its text under "content".
  const token = (key: string, fallback: string): string => {
    const from = new Config(`${SETTINGS} or ${SPECIALS}`, { [key]: settings[key] ?? specials[key] });
    return isRecord(settings[key] ?? specials[key]) ? from.section(key).text("content") : from.text(key, fallback);
  };
  const described = config.section("added_tokens_decoder");
  const describedIds = Object.keys(settings.added_tokens_decoder ?? {});
  const letters = new Map([
    ...lettersIn(ADDED, added),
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
    tidiesSpaces: config.flag("clean_up_tokenization_spaces", false),
  };
}

/** Empty if there is no such file. */
async function readObject(folder: ModelFolder, name: string): Promise<Record<string, unknown>> {
  return asObject(name, (await folder.has(name)) ? await folder.json(name) : {});
}

function asObject(label: string, value: unknown): Record<string, unknown> {
  if (isRecord(value)) return value;
  throw new GgmlError("FORMAT", `${label} must be a JSON object, not ${show(value)}`);
}

function lettersIn(label: string, ids: unknown): [id: number, letter: string][] {
  return Object.entries(asObject(label, ids)).map(([letter, id]) => {
    if (Number.isSafeInteger(id)) return [id as number, letter];
    throw new GgmlError("FORMAT", `${label} must give each letter an id, but has ${show(id)} for ${show(letter)}`);
  });
}

// Greedy CTC decoding: take each frame's best letter, merge repeats, and drop the blanks.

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
