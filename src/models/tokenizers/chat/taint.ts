// Keeps a template's control tokens apart from a message's text, by taint tracking: each character of each string
// is marked as the template's own or not. Text without marks is not, so a string operation that forgets them is safe.
import { literalSplitter } from "../vocabulary.js";

export interface Text {
  readonly value: string;
  /** OWN or FOREIGN for each code unit. */
  readonly marks?: string | undefined;
}

const [OWN, FOREIGN] = ["+", "-"];
const RUNS = /\++|-+/g;
/** Some templates build a token round the role, as in `'<|' + role + '|>'`. Only these roles may complete one. */
const ROLES = /^(system|developer|user|assistant|tool|function|ipython|observation)$/i;

const marksOf = ({ value, marks }: Text): string => marks ?? FOREIGN.repeat(value.length);

export function own(value: string): Text {
  return { value, marks: OWN.repeat(value.length) };
}

export function concat(pieces: readonly (Text | string)[], separator: Text | string = ""): Text {
  let [value, marks] = ["", ""];
  const add = (piece: Text | string): void => {
    value += typeof piece === "string" ? piece : piece.value;
    marks += typeof piece === "string" ? FOREIGN.repeat(piece.length) : marksOf(piece);
  };
  for (const [i, piece] of pieces.entries()) {
    if (i > 0 && separator !== "") add(separator);
    add(piece);
  }
  return { value, marks };
}

export function cut({ value, marks }: Text, start: number, end?: number): Text {
  return { value: value.slice(start, end), marks: marks?.slice(start, end) };
}

export function repeat({ value, marks }: Text, count: number): Text {
  return { value: value.repeat(Math.max(0, count)), marks: marks?.repeat(Math.max(0, count)) };
}

/** As `replace` with a global pattern. What lies between the matches keeps its marks. */
export function substitute(
  text: Text,
  pattern: RegExp,
  replacement: (match: RegExpExecArray) => Text | string,
  limit = Number.POSITIVE_INFINITY,
): Text {
  const pieces: (Text | string)[] = [];
  let start = 0;
  for (const match of text.value.matchAll(pattern)) {
    if (pieces.length >= 2 * limit) break;
    pieces.push(cut(text, start, match.index), replacement(match));
    start = match.index + match[0].length;
  }
  return concat([...pieces, cut(text, start)]);
}

/** For a change of case, which may lengthen a character, but never shortens one. */
export function recase(text: Text, change: (value: string) => string): Text {
  const value = change(text.value);
  if (text.marks === undefined || value.length === text.value.length) return { value, marks: text.marks };
  const changed = [...text.marks.matchAll(RUNS)].map(({ 0: run, index }) => {
    const piece = change(text.value.slice(index, index + run.length));
    return run[0] === OWN ? own(piece) : piece;
  });
  return concat(changed);
}

/** Gives a function that cuts what a template wrote into its own control tokens and the text between them. */
export function controlSplitter(controls: ReadonlyMap<string, number>): (output: Text) => (string | number)[] {
  const split = literalSplitter(controls);
  const lengths = new Map([...controls].map(([spelling, token]) => [token, spelling.length]));
  return (output: Text): (string | number)[] => {
    const [{ value }, marks] = [output, marksOf(output)];
    const withRoles = marks.replace(RUNS, (run, at: number) =>
      ROLES.test(value.slice(at, at + run.length)) ? OWN.repeat(run.length) : run,
    );
    const parts: (string | number)[] = [];
    let written = 0;
    for (const { 0: run, index } of withRoles.matchAll(/\++/g)) {
      let end = index;
      for (const part of split(value.slice(index, index + run.length))) {
        const start = end;
        end += typeof part === "string" ? part.length : (lengths.get(part) as number);
        if (typeof part === "string" || marks[start] !== OWN || marks[end - 1] !== OWN) continue;
        parts.push(value.slice(written, start), part);
        written = end;
      }
    }
    return [...parts, value.slice(written)].filter((part) => part !== "");
  };
}
