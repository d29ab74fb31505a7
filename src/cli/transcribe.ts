// `ggml-ts transcribe`: streams a recording's transcript to standard output.
import { ProgressLine } from "../base/host/progress-line.js";
import { drainIfPipe } from "../formats/locate.js";
import type { Device } from "../index.js";
import { loadSpeechModel, openRecording } from "../models/index.js";
import { type ModelFlags, withLoadingBar } from "./load-model.js";
import { printable } from "./terminal.js";

export interface TranscribeFlags extends ModelFlags {
  readonly window?: number;
}

export async function transcribe(
  device: Device,
  source: string,
  file: string,
  { type, gpuLayers, window }: TranscribeFlags,
  signal: AbortSignal,
): Promise<void> {
  const audio = await drainIfPipe(file, signal);
  // Report an unreadable recording before downloading a model.
  await (await openRecording(audio, { signal })).close();
  const model = await withLoadingBar((onProgress) =>
    loadSpeechModel(device, source, { type, gpuLayers, signal, onProgress }),
  );
  const line = new ProgressLine();
  let hasText = false;
  try {
    await model.transcribe(audio, {
      windowSeconds: window,
      signal,
      onText: (text: string): void => {
        if (process.stdout.isTTY) line.clear();
        hasText = true;
        process.stdout.write(printable(text));
      },
      onProgress: ({ seconds, totalSeconds }): void => {
        // On a terminal the transcript itself shows progress, and a bar would overwrite its last line.
        if (hasText && process.stdout.isTTY) return;
        line.draw("transcribing", seconds / totalSeconds || 0, () => `of ${totalSeconds.toFixed(0)} s  transcribing`);
      },
    });
  } catch (error) {
    if (hasText) process.stdout.write("\n");
    throw error;
  } finally {
    line.clear();
  }
  process.stdout.write("\n");
}
