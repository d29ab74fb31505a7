// The optional packages that decode compressed audio, behind one interface. They get only packets that our own parsers
// have framed and checked.
import { GgmlError, messageOf } from "../../base/errors.js";
import { requireIfInstalled } from "../../base/host/packages.js";
import { describe } from "../messages.js";

/** By codec: the package, and the class that it exports. */
const PACKAGES = {
  MP3: ["mpg123-decoder", "MPEGDecoder"],
  FLAC: ["@wasm-audio-decoders/flac", "FLACDecoder"],
  Vorbis: ["@wasm-audio-decoders/ogg-vorbis", "OggVorbisDecoder"],
  Opus: ["opus-decoder", "OpusDecoder"],
} as const;

export type Codec = keyof typeof PACKAGES;

export interface DecodedAudio {
  readonly channelData: readonly Float32Array[];
  readonly samplesDecoded: number;
  readonly errors: readonly { readonly message: string }[];
}

/** What we use of the packages' classes. Vorbis's has only `decodeOggPages`, and the others only `decodeFrames`. */
export interface PackageDecoder {
  readonly ready: Promise<unknown>;
  decodeFrames(frames: readonly Uint8Array[]): DecodedAudio | Promise<DecodedAudio>;
  decodeOggPages(pages: readonly object[]): Promise<DecodedAudio>;
}

export type DecoderClass = new (options?: object) => PackageDecoder;

const registered = new Map<Codec, DecoderClass>();

/**
 * Supplies a decoder package where ggml-ts cannot look for it, as in a browser or a bundle.
 * @example registerAudioDecoder(await import("mpg123-decoder"));
 */
export function registerAudioDecoder(module: object): void {
  const codecs = (Object.keys(PACKAGES) as Codec[]).filter((codec) => classIn(module, codec));
  if (codecs.length === 0) {
    const names = Object.values(PACKAGES).map(([name]) => name);
    throw new GgmlError("ARGUMENT", `expected the module of ${names.join(", or ")}, but got ${describe(module)}`);
  }
  for (const codec of codecs) registered.set(codec, classIn(module, codec) as DecoderClass);
}

function classIn(module: unknown, codec: Codec): DecoderClass | undefined {
  const exported = (module as Record<string, unknown> | undefined)?.[PACKAGES[codec][1]];
  return typeof exported === "function" ? (exported as DecoderClass) : undefined;
}

export function decoderClass(codec: Codec, label: string): DecoderClass {
  const [name] = PACKAGES[codec];
  const problem = `${label} is ${codec} audio, which needs the optional package ${name}`;
  let found = registered.get(codec);
  try {
    found ??= classIn(requireIfInstalled(name), codec);
  } catch (cause) {
    throw new GgmlError("UNSUPPORTED", `${problem}, and that failed to load: ${messageOf(cause)}`, { cause });
  }
  if (found) return found;
  const bundled = `in a browser or a bundle, also call registerAudioDecoder(await import("${name}"))`;
  throw new GgmlError("UNSUPPORTED", `${problem}: run "npm install ${name}"; ${bundled}`);
}
