// A template comes with a model's file, so what it may spend is bounded, in proportion to the messages.

/** Jinja's own sandbox has the same limit. */
const LONGEST_RANGE = 100_000;
const LONGEST_JSON_OPTION = 16;
/** In the units of work, of which visiting an item of a list is one. */
const STEP_WORK = 4;
const CHARACTER_WORK = 1 / 16;
/** Some templates, such as Gemma 4's, scan all the earlier messages for each one. */
const PAIR_WORK = 64;
const MOST_PAIRED_MESSAGES = 4096;

export class Budget {
  readonly #largest: number;
  #work: number;

  /** @param inputSize The characters of the messages and the other variables. */
  constructor(inputSize: number, messageCount: number) {
    const pairs = Math.min(messageCount, MOST_PAIRED_MESSAGES) ** 2 / 2;
    this.#largest = 1_000_000 + 8 * inputSize;
    this.#work = 1_000_000 + 200 * inputSize + PAIR_WORK * pairs;
  }

  step(count = 1): void {
    this.#spend(count * STEP_WORK);
  }

  /** Pays for all that a value holds. A list that holds another many times over counts it each time, as tojson would. */
  weigh<T extends { readonly value: unknown }>(result: T): T {
    let size = 0;
    const visit = (value: unknown, depth: number): void => {
      const length = typeof value === "string" ? value.length : 0;
      size += 1 + depth + length;
      this.checkSize(size);
      this.#spend(1 + length * CHARACTER_WORK);
      if (Array.isArray(value)) for (const item of value) visit(item.value, depth + 1);
      else if (value instanceof Map) {
        for (const [key, item] of value) {
          size += typeof key === "string" ? key.length : 1;
          visit(item.value, depth + 1);
        }
      }
    };
    visit(result.value, 0);
    return result;
  }

  checkSize(size: number): void {
    if (size > this.#largest) throw new Error(`it made a value of over ${this.#largest} characters`);
  }

  #spend(work: number): void {
    this.#work -= work;
    if (this.#work < 0) throw new Error("it takes too many steps");
  }
}

/** Python's range, of a bounded length. */
export function range(...bounds: number[]): number[] {
  const [start, stop, step = 1] = bounds.length === 1 ? [0, bounds[0]] : bounds;
  if (![start, stop, step].every(Number.isInteger) || step === 0) {
    throw new Error("range takes whole numbers, and a step other than 0");
  }
  const length = Math.max(0, Math.ceil((stop - start) / step));
  if (length > LONGEST_RANGE) throw new Error(`a range has ${length} items, and ${LONGEST_RANGE} is the most`);
  return Array.from({ length }, (_, i) => start + i * step);
}

/** An indent or a separator is repeated for every item, within one call of tojson. */
export function checkJsonOption(option: string): string {
  if (option.length <= LONGEST_JSON_OPTION) return option;
  throw new Error(`tojson's indent and separators can be ${LONGEST_JSON_OPTION} characters at most`);
}
