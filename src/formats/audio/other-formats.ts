// Says what a sound file is when it is not a WAV file that can be read.
import { GgmlError } from "../../base/errors.js";
import { wrongFormat } from "../messages.js";

const CONVERT = "convert it with `ffmpeg -i FILE out.wav`";

/** By their first bytes as Latin-1. */
const CONTAINERS: readonly (readonly [RegExp, string])[] = [
  [/^\xff[\xe2\xe3\xf2\xf3\xfa\xfb]/, "an MP3 file"],
  [/^\xff[\xf0\xf1\xf8\xf9]/, "an AAC file"],
  [/^\xff[\xf4\xf5\xfc\xfd]/, "an MP2 file"],
  [/^fLaC/, "a FLAC file"],
  [/^OggS.*OpusHead/s, "an Ogg Opus file"],
  [/^OggS/, "an Ogg file"],
  [/^.{4}ftyp/s, "an M4A or MP4 file"],
  [/^FORM.{4}AIF[FC]/s, "an AIFF file"],
  [/^\cZE\xdf\xa3.*webm/s, "a WebM file"],
  [/^\cZE\xdf\xa3/, "a Matroska file"],
  [/^RIFF.{4}AVI /s, "an AVI file"],
  [/^RIFX/, "a big-endian RIFX file"],
  [/^riff\.\x91/, "a Wave64 file"],
  [/^0&\xb2u/, "a WMA file"],
  [/^caff/, "a Core Audio (CAF) file"],
  [/^\.snd/, "a Sun AU file"],
  [/^#!AMR/, "an AMR file"],
  [/^NIST_1A/, "a NIST SPHERE file"],
];

/** By a WAV file's format tag. */
const CODECS: Readonly<Record<number, string | undefined>> = {
  2: "Microsoft ADPCM",
  17: "IMA ADPCM",
  49: "GSM 6.10",
  80: "MP2",
  85: "MP3",
  255: "AAC",
  8192: "AC-3",
};

/** `head` is what follows the file's ID3 tag, if it has one. */
export function notWav(label: string, head: Uint8Array, hasId3: boolean): GgmlError {
  const text = String.fromCharCode(...head);
  const what = CONTAINERS.find(([pattern]) => pattern.test(text))?.[1] ?? (hasId3 ? "an MP3 file" : undefined);
  if (what === undefined) return wrongFormat(label, "a WAV file", head);
  return new GgmlError("FORMAT", `${label} is not a WAV file: it is ${what}; ${CONVERT}`);
}

export function unknownCodec(label: string, tag: number, bits: number): GgmlError {
  const what = CODECS[tag] ? `${CODECS[tag]} audio` : `${bits}-bit audio with the format tag ${tag}`;
  return new GgmlError("UNSUPPORTED", `${label} is a WAV file that holds ${what}, which cannot be read; ${CONVERT}`);
}
