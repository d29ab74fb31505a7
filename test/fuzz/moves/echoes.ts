// Near repeats. The planner merges equal nodes, shares work among like steps, and caches plans by their structure, so
// what is almost the same must not be taken for the same.
import { Tensor } from "ggml-ts";
import { namesIn, type Statement } from "../case.js";
import { DeadEnd, type Sketch } from "../sketch.js";
import { fresh, type Move } from "./operands.js";

/** With one number, flag or operand changed. */
function varied(s: Sketch, code: string): string {
  const { dice } = s;
  const words = [...code.matchAll(/\b([xt]\d+(?!\.(assign|setRows))|true|false|\d+(\.\d+)?)\b/g)];
  if (words.length === 0) return code;
  const { 0: word, index } = dice.pick(words);
  const value = s.lookUp(word);
  let other = word;
  if (value instanceof Tensor) {
    // State must stay a variable. Building would not refuse another leaf, since every stand-in is one.
    const mayBeState = value.dtype === "i32" || code.includes("layerOn");
    const kind = mayBeState && s.variables("variable").includes(value) ? "variable" : undefined;
    other = s.nameOf(fresh(s, value.shape, { dtype: value.dtype, kind, fill: "positive" }));
  } else if (word === "true" || word === "false") other = `${word === "false"}`;
  else if (value === undefined) other = `${Math.abs(Number(word) + dice.pick([-1, 1]))}`;
  return code.slice(0, index) + other + code.slice(index + word.length);
}

/** Writes statements again, each on the new results of those before it. At most one is changed. Gives the new names. */
export function echo(s: Sketch, statements: readonly Statement[]): Map<string, string> {
  const renamed = new Map<string, string>();
  const changed = s.dice.int(0, statements.length);
  for (const [i, { name, code }] of statements.entries()) {
    const same = namesIn(code).reduce(
      (text, each) => text.replace(new RegExp(`\\b${each}\\b`), renamed.get(each) ?? each),
      code,
    );
    s.add(i === changed ? varied(s, same) : same);
    renamed.set(name, s.statements[s.statements.length - 1].name);
  }
  return renamed;
}

export const repetition: Move = (s) => {
  if (s.statements.length === 0) throw new DeadEnd();
  echo(s, s.statements.slice(-s.dice.int(1, 6)));
};
