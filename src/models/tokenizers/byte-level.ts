// Byte-level BPE spells each byte as a visible character: Latin-1's own where it has one, or the next from U+0100 on.
const isVisible = (byte: number): boolean => (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte !== 0xad);

const ALL_BYTES = Array.from({ length: 256 }, (_, byte) => byte);
const BYTE_OF = new Map([
  ...ALL_BYTES.filter(isVisible).map((byte) => [String.fromCharCode(byte), byte] as const),
  ...ALL_BYTES.filter((byte) => !isVisible(byte)).map((byte, i) => [String.fromCharCode(0x100 + i), byte] as const),
]);
const CHAR_OF = new Map([...BYTE_OF].map(([char, byte]) => [byte, char]));
const utf8 = new TextEncoder();

/** The bytes that a token of a byte-level vocabulary stands for. */
export function byteLevelBytes(spelling: string): Uint8Array {
  const bytes = [...spelling].map((char) => BYTE_OF.get(char));
  return bytes.includes(undefined) ? utf8.encode(spelling) : Uint8Array.from(bytes as number[]);
}

/** The reverse of `byteLevelBytes`, for a text's UTF-8. */
export function byteLevelSpelling(text: string): string {
  let spelling = "";
  for (const byte of utf8.encode(text)) spelling += CHAR_OF.get(byte);
  return spelling;
}
