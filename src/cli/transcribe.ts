// `ggml-ts transcribe`: streams a recording's transcript to standard output, or prints its subtitles or its timings.
import { ProgressLine } from "../base/host/progress-line.js";
import { drainIfPipe } from "../formats/locate.js";
import { type Device, GgmlError } from "../index.js";
import {
  formatSubtitles,
  loadSpeechModel,
  openRecording,
  type SubtitleFormat,
  type TranscribeOptions,
  type Transcript,
} from "../models/index.js";
import { type ModelFlags, withLoadingBar } from "./load-model.js";
import { escaped, print } from "./output.js";
import { printable } from "./terminal.js";

type PassedOn =
  | "language"
  | "prompt"
  | "conditionOnPreviousText"
  | "compressionRatioThreshold"
  | "logProbThreshold"
  | "noSpeechThreshold"
  | "seed";

export interface TranscribeFlags extends ModelFlags, Pick<TranscribeOptions, PassedOn> {
  readonly window?: number;
  readonly format?: "text" | "json" | SubtitleFormat;
  readonly json?: boolean;
  readonly words?: boolean;
  readonly translate?: boolean;
  readonly temp?: readonly number[];
}

export async function transcribe(
  device: Device,
  source: string,
  file: string,
  flags: TranscribeFlags,
  signal: AbortSignal,
): Promise<void> {
  const { type, gpuLayers, words, format = flags.json ? "json" : "text" } = flags;
  if (words && format === "text") throw new GgmlError("ARGUMENT", "--words needs --format srt, vtt or json");
  const audio = await drainIfPipe(file, signal);
  // Report an unreadable recording before downloading a model.
  await (await openRecording(audio, { signal })).close();
  const model = await withLoadingBar((onProgress) =>
    loadSpeechModel(device, source, { type, gpuLayers, signal, onProgress }),
  );
  const line = new ProgressLine();
  let hasText = false;
  const onText = (text: string): void => {
    if (process.stdout.isTTY) line.clear();
    hasText = true;
    process.stdout.write(printable(text));
  };
  const onProgress: TranscribeOptions["onProgress"] = ({ seconds, totalSeconds }) => {
    // On a terminal the transcript itself shows progress, and a bar would overwrite its last line.
    if (hasText && process.stdout.isTTY) return;
    line.draw("transcribing", seconds / totalSeconds || 0, () => `of ${totalSeconds.toFixed(0)} s  transcribing`);
  };
  const options = { ...optionsOf(flags), signal, onProgress };
  let ending = "\n";
  try {
    if (format === "text") await model.transcribe(audio, { ...options, onText });
    else
      ending = formatted(await model.transcribe(audio, { ...options, timestamps: words ? "word" : "segment" }), format);
  } catch (error) {
    if (hasText) process.stdout.write("\n");
    throw error;
  } finally {
    line.clear();
  }
  await print(ending);
}

function optionsOf(flags: TranscribeFlags): TranscribeOptions {
  const { language, prompt, conditionOnPreviousText, seed } = flags;
  const { compressionRatioThreshold, logProbThreshold, noSpeechThreshold } = flags;
  return {
    windowSeconds: flags.window,
    task: flags.translate ? "translate" : undefined,
    temperature: flags.temp,
    ...{ language, prompt, conditionOnPreviousText, seed },
    ...{ compressionRatioThreshold, logProbThreshold, noSpeechThreshold },
  };
}

function formatted(transcript: Transcript, format: "json" | SubtitleFormat): string {
  if (format === "json") return `${escaped(JSON.stringify(transcript))}\n`;
  const cues = transcript.segments.flatMap((segment) => segment.words ?? segment);
  return formatSubtitles(cues, format);
}
