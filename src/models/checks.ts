import { describeValue, show } from "../base/values.js";
import { GgmlError } from "../index.js";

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
