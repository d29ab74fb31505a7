// Recognises MP3, FLAC and Ogg by their content. `openRecording` loads this only for a file that is not WAV.
import type { ByteSource } from "../io/byte-source.js";
import { SNIFF_BYTES, truncated, wrongFormat } from "../messages.js";
import { openFlac } from "./flac.js";
import { isMp3, openMp3 } from "./mp3.js";
import { openOgg } from "./ogg.js";
import { BufferedReader, startsWith, trackOfPackets } from "./packets.js";
import { CONVERT_HINT, type Track } from "./track.js";

/** Checks the whole file's framing, which is quick, and leaves the decoding to the reads. */
export async function openCompressed(source: ByteSource, signal: AbortSignal | undefined): Promise<Track> {
  const reader = new BufferedReader(source, signal);
  const start = await reader.skipId3(0);
  if (start > source.size) throw truncated(source, "its ID3 tag", start);
  const magic = await reader.at(start, 4);
  if (startsWith(magic, "fLaC")) return trackOfPackets(source, await openFlac(reader, start), signal);
  if (startsWith(magic, "OggS")) return trackOfPackets(source, await openOgg(reader, start), signal);
  if (await isMp3(reader)) return trackOfPackets(source, await openMp3(reader), signal);
  const head = await reader.at(0, SNIFF_BYTES);
  throw wrongFormat(
    source.label,
    "a WAV, MP3, FLAC or Ogg file",
    head,
    `it has none of their headers; ${CONVERT_HINT}`,
  );
}
