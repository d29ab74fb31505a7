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
 * the cut goes where both are at the same point of the text: at the end of a word, else on a letter, else on a blank.
 */
export function seamBetween(
  earlier: readonly string[],
  later: readonly string[],
  { blank, delimiter }: Pick<Alphabet, "blank" | "delimiter">,
): number {
  const merits = earlier.map((letter, frame) => {
    const agreement = letter !== later[frame] ? 0 : letter === blank ? 1 : letter === delimiter ? 3 : 2;
    return agreement * earlier.length - Math.abs(frame - earlier.length / 2);
  });
  return merits.reduce((best, merit, frame) => (merit > merits[best] ? frame : best), 0);
}
