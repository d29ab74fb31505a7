// GPT-2's byte-level alphabet, which maps each byte to a printable character: Latin-1's if that is printable, or else
// the next from U+0100.

const utf8 = new TextEncoder();
const ALL_BYTES = Array.from({ length: 256 }, (_, byte) => byte);

const isPrintable = (byte: number): boolean => (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte !== 0xad);
const BYTE_OF = new Map([
  ...ALL_BYTES.filter(isPrintable).map((byte) => [String.fromCharCode(byte), byte] as const),
  ...ALL_BYTES.filter((byte) => !isPrintable(byte)).map((byte, i) => [String.fromCharCode(0x100 + i), byte] as const),
]);
const CHAR_OF = new Map([...BYTE_OF].map(([char, byte]) => [byte, char]));

/** A text's UTF-8, in the byte-level alphabet. */
export function toByteLevel(text: string): string {
  return bytesToByteLevel(utf8.encode(text));
}

export function bytesToByteLevel(bytes: Uint8Array): string {
  let piece = "";
  for (const byte of bytes) piece += CHAR_OF.get(byte);
  return piece;
}

/** The bytes of a byte-level piece. A piece with characters outside the alphabet is plain text. */
export function fromByteLevel(piece: string): Uint8Array {
  const bytes = new Uint8Array(piece.length);
  for (let i = 0; i < piece.length; i++) {
    const byte = BYTE_OF.get(piece[i]);
    if (byte === undefined) return utf8.encode(piece);
    bytes[i] = byte;
  }
  return bytes;
}
