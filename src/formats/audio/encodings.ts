// The ways in which a WAV file stores one sample.

/** Gives the sample at a byte offset, with full scale at -1 and 1. */
export type Decoder = (view: DataView, at: number) => number;

const [PCM, FLOAT, A_LAW, MU_LAW] = [1, 3, 6, 7];

/** G.711's codes are tiny floats: a sign, three bits of exponent and four of fraction, with some bits inverted. */
function aLaw(view: DataView, at: number): number {
  const code = view.getUint8(at) ^ 0x55;
  const exponent = (code >> 4) & 7;
  const fraction = 2 * (code & 15) + 1;
  const size = exponent === 0 ? fraction : (32 + fraction) << (exponent - 1);
  return (code & 128 ? size : -size) / 2 ** 12;
}

function muLaw(view: DataView, at: number): number {
  const code = view.getUint8(at) ^ 0xff;
  const size = ((2 * (code & 15) + 33) << ((code >> 4) & 7)) - 33;
  return (code & 128 ? -size : size) / 2 ** 13;
}

/** By format tag, and then by the bytes in a sample. One with fewer bits, such as 12 or 20, fills the highest. */
export const DECODERS: Readonly<Record<number, Readonly<Record<number, Decoder | undefined>> | undefined>> = {
  [PCM]: {
    1: (view: DataView, at: number): number => (view.getUint8(at) - 128) / 2 ** 7,
    2: (view: DataView, at: number): number => view.getInt16(at, true) / 2 ** 15,
    3: (view: DataView, at: number): number => ((view.getInt16(at + 1, true) << 8) | view.getUint8(at)) / 2 ** 23,
    4: (view: DataView, at: number): number => view.getInt32(at, true) / 2 ** 31,
  },
  [FLOAT]: {
    4: (view: DataView, at: number): number => view.getFloat32(at, true),
    8: (view: DataView, at: number): number => view.getFloat64(at, true),
  },
  [A_LAW]: { 1: aLaw },
  [MU_LAW]: { 1: muLaw },
};
