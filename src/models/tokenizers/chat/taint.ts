// Taint tracking, so that a message cannot inject control tokens. Each code unit of each string is marked as trusted
// (written by the template itself) or tainted. Text without marks is tainted, so an operation that drops them is safe.
import { type Segment, tokenFinder } from "../vocabulary.js";

export interface MarkedText {
  readonly value: string;
  /** TRUSTED or TAINTED for each code unit. */
  readonly marks?: string | undefined;
}

const [TRUSTED, TAINTED] = ["+", "-"];
const RUNS = /\++|-+/g;
/** Some templates build a token round the role, as in `'<|' + role + '|>'`. Only these roles may complete one. */
const ROLES = /^(system|developer|user|assistant|tool|function|ipython|observation)$/i;

const marksOf = ({ value, marks }: MarkedText): string => marks ?? TAINTED.repeat(value.length);

export function trusted(value: string): MarkedText {
  return { value, marks: TRUSTED.repeat(value.length) };
}

export function concat(parts: readonly (MarkedText | string)[], separator: MarkedText | string = ""): MarkedText {
  let [value, marks] = ["", ""];
  const add = (part: MarkedText | string): void => {
    value += typeof part === "string" ? part : part.value;
    marks += typeof part === "string" ? TAINTED.repeat(part.length) : marksOf(part);
  };
  for (const [i, part] of parts.entries()) {
    if (i > 0 && separator !== "") add(separator);
    add(part);
  }
  return { value, marks };
}

export function substring({ value, marks }: MarkedText, start: number, end?: number): MarkedText {
  return { value: value.slice(start, end), marks: marks?.slice(start, end) };
}

export function repeat({ value, marks }: MarkedText, count: number): MarkedText {
  return { value: value.repeat(Math.max(0, count)), marks: marks?.repeat(Math.max(0, count)) };
}

/** As `replace` with a global pattern. What lies between the matches keeps its marks. */
export function substitute(
  text: MarkedText,
  pattern: RegExp,
  replacement: (match: RegExpExecArray) => MarkedText | string,
  limit = Number.POSITIVE_INFINITY,
): MarkedText {
  const parts: (MarkedText | string)[] = [];
  let start = 0;
  for (const match of text.value.matchAll(pattern)) {
    if (parts.length >= 2 * limit) break;
    parts.push(substring(text, start, match.index), replacement(match));
    start = match.index + match[0].length;
  }
  return concat([...parts, substring(text, start)]);
}

/** For a change of case, which may lengthen a character, but never shortens one. */
export function mapCase(text: MarkedText, change: (value: string) => string): MarkedText {
  const value = change(text.value);
  if (text.marks === undefined || value.length === text.value.length) return { value, marks: text.marks };
  const changed = [...text.marks.matchAll(RUNS)].map(({ 0: run, index }) => {
    const part = change(text.value.slice(index, index + run.length));
    return run[0] === TRUSTED ? trusted(part) : part;
  });
  return concat(changed);
}

/** Gives a function that splits a template's output into its trusted control tokens and the text between them. */
export function controlSplitter(controls: ReadonlyMap<string, number>): (output: MarkedText) => Segment[] {
  const find = tokenFinder(controls);
  return (output: MarkedText): Segment[] => {
    const [{ value }, marks] = [output, marksOf(output)];
    const withRoles = marks.replace(RUNS, (run, at: number) =>
      ROLES.test(value.slice(at, at + run.length)) ? TRUSTED.repeat(run.length) : run,
    );
    const parts: Segment[] = [];
    let written = 0;
    for (const { 0: run, index } of withRoles.matchAll(/\++/g)) {
      for (const match of find(value.slice(index, index + run.length))) {
        const [start, end] = [index + match.start, index + match.end];
        if (marks[start] !== TRUSTED || marks[end - 1] !== TRUSTED) continue;
        parts.push(value.slice(written, start), match.token);
        written = end;
      }
    }
    return [...parts, value.slice(written)].filter((part) => part !== "");
  };
}
