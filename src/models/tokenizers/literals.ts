/**
 * Cuts a text at the given tokens, the leftmost first and then the longest, into ids and the text between them.
 * A match that `accepts` turns down stays text.
 */
export function literalSplitter(
  tokens: ReadonlyMap<string, number>,
  accepts?: (token: number, text: string, start: number, end: number) => boolean,
): (text: string) => (string | number)[] {
  if (tokens.size === 0) return (text) => (text ? [text] : []);
  const lengthSets = new Map<string, Set<number>>();
  for (const spelling of tokens.keys()) {
    lengthSets.set(spelling[0], (lengthSets.get(spelling[0]) ?? new Set<number>()).add(spelling.length));
  }
  const lengthsByInitial = new Map([...lengthSets].map(([initial, set]) => [initial, [...set].sort((a, b) => b - a)]));

  return (text: string): (string | number)[] => {
    const parts: (string | number)[] = [];
    let start = 0;
    for (let at = 0; at < text.length; at = Math.max(at + 1, start)) {
      for (const length of lengthsByInitial.get(text[at]) ?? []) {
        const token = tokens.get(text.slice(at, at + length));
        if (token === undefined || at + length > text.length) continue;
        if (accepts && !accepts(token, text, at, at + length)) {
          at += length - 1;
          break;
        }
        if (at > start) parts.push(text.slice(start, at));
        parts.push(token);
        start = at + length;
        break;
      }
    }
    if (start < text.length) parts.push(text.slice(start));
    return parts;
  };
}

/** Tokens that spell out their own opening do not get a second. */
export function withOpening(opening: readonly number[], tokens: number[]): number[] {
  return opening.every((token, i) => tokens[i] === token) ? tokens : [...opening, ...tokens];
}
