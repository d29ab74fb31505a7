// A long text is encoded a piece at a time, so that the work can be aborted or left early, with the ids of the whole.

/** In UTF-16 units. A piece takes a few milliseconds. */
const PIECE_LENGTH = 4096;
/** How much of the text on each side of a cut is taken to decide the tokens there. */
const REACH = 128;

/** The tokens of `encode(text)`, in runs. A stretch with no end of a word in it is never cut. */
export function* encodeInPieces(text: string, encode: (text: string) => number[]): Generator<number[], void> {
  // Within a word or a run of spaces or digits, the tokens can depend on where it began, however long ago.
  const wordEnds = /[\p{L}\p{M}\p{N}](?=[\s\p{P}])/gu;
  // Each piece is encoded after the end of the last, whose tokens are dropped: a text's start may get a space.
  let [start, repeated] = [0, 0];
  for (wordEnds.lastIndex = PIECE_LENGTH; wordEnds.test(text); ) {
    const cut = wordEnds.lastIndex;
    wordEnds.lastIndex = cut + REACH;
    const context = text.slice(cut - REACH, cut);
    if (!/[\s\p{P}]/u.test(context)) continue;
    const [before, across] = [encode(context), encode(text.slice(cut - REACH, cut + REACH))];
    if (before.some((token, i) => token !== across[i])) continue;
    yield encode(text.slice(start, cut)).slice(repeated);
    [start, repeated] = [cut - REACH, before.length];
    wordEnds.lastIndex = cut + PIECE_LENGTH;
  }
  yield encode(text.slice(start)).slice(repeated);
}
