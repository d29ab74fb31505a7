// The steps of tokenizing that change a text, each in two forms: on a plain string, which is fast, and on one that
// tracks where its characters came from. Alignments are those of the Rust `tokenizers` library.

/** A text, and for each of its UTF-16 units the index of the character of the original text that it came from. */
export interface AlignedText {
  readonly text: string;
  readonly origins: readonly number[];
}

/** `startsText` is true for the part that begins where the whole text does. */
export interface Rewrite {
  apply(text: string, startsText: boolean): string;
  align(text: AlignedText, startsText: boolean): AlignedText;
}

export const EACH_CHARACTER = /./gsu;

export function alignedToItself(text: string): AlignedText {
  const origins: number[] = [];
  for (const char of text) {
    const start = origins.length;
    while (origins.length < start + char.length) origins.push(start);
  }
  return { text, origins };
}

export function sliceAligned({ text, origins }: AlignedText, start: number, end?: number): AlignedText {
  return { text: text.slice(start, end), origins: origins.slice(start, end) };
}

export function sequence(steps: readonly (Rewrite | false)[]): Rewrite {
  const kept = steps.filter((step) => step !== false);
  return {
    apply: (text, startsText) => kept.reduce((result, step) => step.apply(result, startsText), text),
    align: (text, startsText) => kept.reduce((result, step) => step.align(result, startsText), text),
  };
}

/** Puts `content` in place of each match. It comes from the match's last character. */
export function replacing(pattern: RegExp, content: string): Rewrite {
  const literal = content.replaceAll("$", "$$$$");
  return {
    apply: (text) => text.replace(pattern, literal),
    align: (text) =>
      alignMatches(text, pattern, (_, start, end) => ({
        text: content,
        origins: new Array<number>(content.length).fill(text.origins[Math.max(0, start - 1, end - 1)] ?? 0),
      })),
  };
}

/**
 * Maps each match. The characters of the result come from the match's in turn, and any more from its last. A shorter
 * result has absorbed characters into its first, as composition does.
 * @param apply The same for a whole text, where that is faster than a call for each match.
 */
export function mapping(
  pattern: RegExp,
  map: (match: string) => string,
  apply = (text: string): string => text.replace(pattern, map),
): Rewrite {
  const align = ({ origins }: AlignedText, match: string, start: number): AlignedText => {
    const text = map(match);
    const sources: number[] = [];
    let at = start;
    for (const char of match) {
      sources.push(origins[at]);
      at += char.length;
    }
    const chars = [...text];
    const absorbed = Math.max(0, sources.length - chars.length);
    const sourceOf = (i: number): number => sources[i === 0 ? 0 : Math.min(i + absorbed, sources.length - 1)];
    return { text, origins: chars.flatMap((char, i) => (char.length > 1 ? [sourceOf(i), sourceOf(i)] : sourceOf(i))) };
  };
  return { apply, align: (text) => alignMatches(text, pattern, (match, start) => align(text, match, start)) };
}

/** Puts `prefix` before a text that is not empty. It comes from the first character. */
export function prepending(prefix: string, isWanted?: (text: string, startsText: boolean) => boolean): Rewrite {
  const apply = (text: string, startsText: boolean): string =>
    text && (isWanted?.(text, startsText) ?? true) ? prefix + text : text;
  return {
    apply,
    align({ text, origins }: AlignedText, startsText: boolean): AlignedText {
      const result = apply(text, startsText);
      return { text: result, origins: new Array<number>(result.length - text.length).fill(origins[0]).concat(origins) };
    },
  };
}

/** Removes characters from one end, with a function that does so. */
export function trimming(side: "start" | "end", trim: (text: string) => string): Rewrite {
  return {
    apply: trim,
    align(aligned: AlignedText): AlignedText {
      const { length } = trim(aligned.text);
      return side === "end" ? sliceAligned(aligned, 0, length) : sliceAligned(aligned, aligned.text.length - length);
    },
  };
}

export function alignMatches(
  source: AlignedText,
  pattern: RegExp,
  replace: (match: string, start: number, end: number) => AlignedText,
): AlignedText {
  let text = "";
  const origins: number[] = [];
  const append = (part: AlignedText): void => {
    text += part.text;
    for (const origin of part.origins) origins.push(origin);
  };
  let end = 0;
  for (const { 0: match, index } of source.text.matchAll(pattern)) {
    if (index > end) append(sliceAligned(source, end, index));
    end = index + match.length;
    append(replace(match, index, end));
  }
  append(sliceAligned(source, end));
  return { text, origins };
}
