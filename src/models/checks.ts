import { GgmlError } from "../index.js";

export function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

const plain = (_key: string, value: unknown): unknown => (typeof value === "bigint" ? Number(value) : value);

/** A value from a file or a caller, short enough for a message. */
export function show(value: unknown): string {
  const text = typeof value === "string" || typeof value === "object" ? JSON.stringify(value, plain) : String(value);
  return text.length > 80 ? `${text.slice(0, 77)}...` : text;
}

/** Refuses a misspelt option, which would otherwise silently do nothing. */
export function checkOptions<T extends object>(options: T, known: readonly (keyof T & string)[]): T {
  const names = known.join(", ");
  if (!isRecord(options))
    throw new GgmlError("ARGUMENT", `options go in an object, { ${names} }, not ${show(options)}`);
  const unknown = Object.keys(options).find((name) => !known.includes(name as keyof T & string));
  if (unknown === undefined) return options;
  throw new GgmlError("ARGUMENT", `there is no option "${unknown}"; the options are ${names}`);
}

export function checkNumber(name: string, value: number, least: number, most = Number.POSITIVE_INFINITY): number {
  if (Number.isFinite(value) && value >= least && value <= most) return value;
  throw new GgmlError("ARGUMENT", `${name} must be a number ${describeRange(least, most)}, not ${show(value)}`);
}

export function checkInteger(name: string, value: number, least: number, most = Number.POSITIVE_INFINITY): number {
  if (Number.isSafeInteger(value) && value >= least && value <= most) return value;
  throw new GgmlError("ARGUMENT", `${name} must be a whole number ${describeRange(least, most)}, not ${show(value)}`);
}

function describeRange(least: number, most: number): string {
  return Number.isFinite(most) ? `from ${least} to ${most}` : `of ${least} or more`;
}

export function checkChoice<T extends string>(name: string, value: T, choices: readonly T[]): T {
  if (choices.includes(value)) return value;
  throw new GgmlError("ARGUMENT", `${name} must be one of ${choices.join(", ")}, not ${show(value)}`);
}

/** A copy of a caller's token ids. */
export function checkTokens(tokens: ArrayLike<number>, vocabularySize: number): number[] {
  if (!Array.isArray(tokens) && !ArrayBuffer.isView(tokens)) {
    throw new GgmlError("ARGUMENT", `expected an array of token ids, as tokenizer.encode gives, not ${show(tokens)}`);
  }
  return Array.from(tokens as ArrayLike<number>, (token, index) => {
    if (Number.isInteger(token) && token >= 0 && token < vocabularySize) return token;
    const fault = `token ${show(token)}, at index ${index}, is not in the model's vocabulary of ${vocabularySize}`;
    throw new GgmlError("INDEX", fault);
  });
}
