// Parses SentencePiece's tokenizer.model, which is a protobuf message. Only BPE models are supported.
import { GgmlError } from "../../base/errors.js";
import { damaged, type FileInfo, wrongFormat } from "../messages.js";

/** SentencePiece's piece types, whose numbers GGUF also uses. */
export const TOKEN_TYPES = { normal: 1, unknown: 2, control: 3, userDefined: 4, unused: 5, byte: 6 } as const;

interface ScoredPiece {
  readonly text: string;
  readonly type: number;
  readonly score: number;
}

export interface SentencePieceModel {
  /** In the order of their ids. */
  readonly pieces: readonly ScoredPiece[];
  readonly addsDummyPrefix: boolean;
  readonly removesExtraSpaces: boolean;
  readonly charsmap: Uint8Array;
}

// Field numbers, from sentencepiece_model.proto.
const MODEL = { piece: 1, trainer: 2, normalizer: 3 };
const PIECE = { text: 1, score: 2, type: 3 };
const TRAINER = { algorithm: 3 };
const NORMALIZER = { charsmap: 2, addsDummyPrefix: 3, removesExtraSpaces: 4 };
const BPE = 2;
const WIRE_TYPES = { varint: 0, fixed64: 1, lengthDelimited: 2, fixed32: 5 };
/** A leading U+FEFF is part of a piece, so it is kept. */
const UTF8 = new TextDecoder("utf-8", { ignoreBOM: true });

type ProtobufField = readonly [number: number, value: number | Uint8Array];

export function parseSentencePiece(bytes: Uint8Array, file: FileInfo): SentencePieceModel {
  if (bytes[0] !== MODEL.piece * 8 + WIRE_TYPES.lengthDelimited)
    throw wrongFormat(file.label, "a SentencePiece model", bytes);
  const pieces: ScoredPiece[] = [];
  let algorithm: unknown;
  let normalizer = new Map<number, ProtobufField[1]>();
  for (const [number, value] of fieldsOf(bytes, file)) {
    if (typeof value === "number") continue;
    if (number === MODEL.piece) pieces.push(parsePiece(pieces.length, value, file));
    if (number === MODEL.trainer) algorithm = new Map(fieldsOf(value, file)).get(TRAINER.algorithm);
    if (number === MODEL.normalizer) normalizer = new Map(fieldsOf(value, file));
  }
  if (algorithm !== BPE) {
    const fix = "save the tokenizer with transformers, which writes a tokenizer.json";
    throw new GgmlError("UNSUPPORTED", `${file.label} is cut short, or is not a BPE model; ${fix}`);
  }
  const charsmap = normalizer.get(NORMALIZER.charsmap);
  return {
    pieces,
    addsDummyPrefix: normalizer.get(NORMALIZER.addsDummyPrefix) !== 0,
    removesExtraSpaces: normalizer.get(NORMALIZER.removesExtraSpaces) !== 0,
    charsmap: typeof charsmap === "object" ? charsmap : new Uint8Array(),
  };
}

function parsePiece(id: number, bytes: Uint8Array, file: FileInfo): ScoredPiece {
  const fields = new Map(fieldsOf(bytes, file));
  const text = fields.get(PIECE.text);
  const score = fields.get(PIECE.score) ?? new Uint8Array(4);
  const type = fields.get(PIECE.type) ?? TOKEN_TYPES.normal;
  const isType = typeof type === "number" && type >= TOKEN_TYPES.normal && type <= TOKEN_TYPES.byte;
  if (typeof text !== "object" || typeof score !== "object" || score.length !== 4 || !isType) {
    throw damaged(file, `piece ${id} is not a text with a score and a type`);
  }
  return { text: UTF8.decode(text), type, score: new DataView(score.buffer, score.byteOffset).getFloat32(0, true) };
}

function* fieldsOf(bytes: Uint8Array, file: FileInfo): Generator<ProtobufField> {
  let position = 0;
  function take(length: number): Uint8Array {
    if (length > bytes.length - position) throw damaged(file, "a field runs past the end; download or copy it again");
    position += length;
    return bytes.subarray(position - length, position);
  }
  function varint(): number {
    let value = 0;
    for (let digit = 0; digit < 10; digit++) {
      const [byte] = take(1);
      value += (byte % 128) * 128 ** digit;
      if (byte < 128) return value;
    }
    throw damaged(file, "a number is longer than 10 bytes");
  }
  while (position < bytes.length) {
    const tag = varint();
    const [number, wire] = [Math.floor(tag / 8), tag % 8];
    if (wire === WIRE_TYPES.varint) yield [number, varint()];
    else if (wire === WIRE_TYPES.lengthDelimited) yield [number, take(varint())];
    else if (wire === WIRE_TYPES.fixed32) yield [number, take(4)];
    else if (wire === WIRE_TYPES.fixed64) yield [number, take(8)];
    else throw damaged(file, `a field has the unknown wire type ${wire}`);
  }
}
