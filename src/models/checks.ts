import { describeValue, show } from "../base/values.js";
import { GgmlError } from "../index.js";

export { type Checked, checkOptions } from "../base/options.js";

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

export function checkCallback(name: string, callback: unknown): void {
  if (callback === undefined || typeof callback === "function") return;
  throw new GgmlError("ARGUMENT", `${name} must be a function, not ${show(callback)}`);
}

/** JavaScript drops an argument too many, and with it whatever a port meant by it. */
export function checkNoMore(signature: string, extra: readonly unknown[]): void {
  const stray = extra.find((each) => each !== undefined && each !== null);
  if (stray === undefined) return;
  throw new GgmlError("ARGUMENT", `${signature} takes no further argument, but was given ${show(stray)}`);
}

/** A copy of a caller's token ids. */
export function checkTokens(tokens: ArrayLike<number>, vocabularySize: number): number[] {
  if (!Array.isArray(tokens) && !ArrayBuffer.isView(tokens)) {
    throw new GgmlError("ARGUMENT", `expected an array of token ids, as tokenizer.encode gives, not ${show(tokens)}`);
  }
  if (describeValue(tokens) === "a Buffer") {
    throw new GgmlError("ARGUMENT", 'a Buffer holds bytes, not token ids; read a text with the encoding "utf8"');
  }
  const copy = new Array<number>((tokens as ArrayLike<number>).length ?? 0);
  for (let index = 0; index < copy.length; index++) {
    const token = (tokens as ArrayLike<number>)[index];
    if (!(Number.isInteger(token) && token >= 0 && token < vocabularySize)) refuseToken(token, index, vocabularySize);
    copy[index] = token;
  }
  return copy;
}

function refuseToken(token: unknown, index: number, vocabularySize: number): never {
  if (typeof token === "string" || typeof token === "object") {
    const advice = "a prompt is one string, and messages go to a chat or to tokenizer.encodeChat";
    throw new GgmlError("ARGUMENT", `expected token ids, but item ${index} is ${show(token)}; ${advice}`);
  }
  const fault = `token ${show(token)}, at index ${index}, is not in the model's vocabulary of ${vocabularySize}`;
  throw new GgmlError("INDEX", fault);
}
