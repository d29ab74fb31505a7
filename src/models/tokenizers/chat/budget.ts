// Resource limits for a chat template, which comes with a model's file and so is untrusted. Its steps and the size of
// its values are bounded in proportion to the input.

/** Jinja's own sandbox has the same limit. */
const MAX_RANGE_LENGTH = 100_000;
const MAX_JSON_OPTION_LENGTH = 16;
/** Costs, in units of visiting one item of a list. */
const STEP_WORK = 4;
const CHARACTER_WORK = 1 / 16;
/** Some templates, such as Gemma 4's, scan all the earlier messages for each one. */
const PAIR_WORK = 64;
const MAX_PAIRED_MESSAGES = 4096;

export class Budget {
  readonly #maxSize: number;
  #workLeft: number;

  /** @param inputSize The characters of the messages and the other variables. */
  constructor(inputSize: number, messageCount: number) {
    const pairs = Math.min(messageCount, MAX_PAIRED_MESSAGES) ** 2 / 2;
    this.#maxSize = 1_000_000 + 8 * inputSize;
    this.#workLeft = 1_000_000 + 200 * inputSize + PAIR_WORK * pairs;
  }

  step(count = 1): void {
    this.#spend(count * STEP_WORK);
  }

  /** Charges for all that a value holds. An item that a list holds many times counts each time, as in tojson. */
  charge<T extends { readonly value: unknown }>(result: T): T {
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
    if (size > this.#maxSize) throw new Error(`it made a value of over ${this.#maxSize} characters`);
  }

  #spend(work: number): void {
    this.#workLeft -= work;
    if (this.#workLeft < 0) throw new Error("it takes too many steps");
  }
}

/** Python's range, of a bounded length. */
export function range(...bounds: number[]): number[] {
  const [start, stop, step = 1] = bounds.length === 1 ? [0, bounds[0]] : bounds;
  if (![start, stop, step].every(Number.isInteger) || step === 0) {
    throw new Error("range takes whole numbers, and a step other than 0");
  }
  const length = Math.max(0, Math.ceil((stop - start) / step));
  if (length > MAX_RANGE_LENGTH) throw new Error(`a range has ${length} items, and ${MAX_RANGE_LENGTH} is the most`);
  return Array.from({ length }, (_, i) => start + i * step);
}

/** An indent or a separator is repeated for every item, within one call of tojson. */
export function checkJsonOption(option: string): string {
  if (option.length <= MAX_JSON_OPTION_LENGTH) return option;
  throw new Error(`tojson's indent and separators can be ${MAX_JSON_OPTION_LENGTH} characters at most`);
}
