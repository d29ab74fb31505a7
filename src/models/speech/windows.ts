// A long recording is heard in overlapping windows, since attention and the norms need all of a window at once.
import type { Alphabet } from "./alphabet.js";

/** In frames from the recording's start. */
export interface Window {
  readonly start: number;
  readonly end: number;
  /** The frames among which the next window takes over. The last window has none, at its end. */
  readonly handover: { readonly start: number; readonly end: number };
}

/** Windows overlap by at least one of this many parts of the longest, and are a whole number of parts long. */
const PARTS = 6;

/**
 * The fewest windows of at most `longest` frames that cover a recording. They are equally long and evenly spread, so
 * that one plan serves them all, none is padded, and none is short of context.
 */
export function* windowsOver(frames: number, longest: number): Generator<Window> {
  const overlap = Math.floor(longest / PARTS);
  const count = frames <= longest ? Math.min(frames, 1) : Math.ceil((frames - overlap) / (longest - overlap));
  const part = Math.ceil(longest / PARTS);
  const length = Math.min(frames, longest, part * Math.ceil((overlap + (frames - overlap) / count) / part));
  const startOf = (index: number): number => Math.round((index * (frames - length)) / Math.max(1, count - 1));
  for (let index = 0; index < count; index++) {
    const [start, end] = [startOf(index), startOf(index) + length];
    const isLast = index === count - 1;
    // Frames near a window's edge lack context, so only the middle of an overlap is used.
    const middle = isLast ? end : Math.floor((startOf(index + 1) + end) / 2);
    const reach = isLast ? 0 : Math.floor(overlap / 4);
    yield { start, end, handover: { start: middle - reach, end: middle + reach } };
  }
}

/**
 * Where the later of two windows takes over, given the best letters of both for the same frames.
 *
 * Two windows can put one letter a frame or two apart, and a cut between those frames would lose it or double it. So
 * the cut goes on a frame where they agree, with the most letters around it that they spell alike: one frame alone
 * could be the first L of "ALL" in one window, and the second in the other. Ties go to a word's end, then the middle.
 */
export function seamBetween(
  earlier: readonly string[],
  later: readonly string[],
  { blank, delimiter }: Pick<Alphabet, "blank" | "delimiter">,
): number {
  const spell = (frames: string[]): string[] =>
    frames.filter((letter, i) => letter !== blank && letter !== frames[i - 1]);
  const spellAlike = (part: (frames: readonly string[]) => string[]): number => {
    const [first, second] = [spell(part(earlier)), spell(part(later))];
    const difference = first.findIndex((letter, i) => letter !== second[i]);
    return difference < 0 ? first.length : difference;
  };
  const merits = earlier.map((letter, frame) => {
    const nearness = -Math.abs(frame / earlier.length - 0.5);
    if (letter !== later[frame]) return nearness - 1;
    const before = spellAlike((frames) => frames.slice(0, frame + 1).reverse());
    const after = spellAlike((frames) => frames.slice(frame));
    return 2 * (before + after) + (letter === delimiter ? 1 : 0) + nearness;
  });
  return merits.reduce((best, merit, frame) => (merit > merits[best] ? frame : best), 0);
}
