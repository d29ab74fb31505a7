// Whisper's input features: a log-mel spectrogram, as transformers' WhisperFeatureExtractor computes it. The frames of
// a whole recording lie on one grid, and are computed a window at a time.
import type { Recording } from "../../formats/audio/open.js";
import { arange, stft, type Tensor, tensor, where } from "../../index.js";

export interface MelSettings {
  readonly sampleRate: number;
  readonly melBins: number;
  readonly fftLength: number;
  readonly hopLength: number;
}

/** The top of the filter bank in Hz, whatever the sample rate. */
const MAX_FREQUENCY = 8000;
/** In powers of ten: the least power, and how far below the recording's peak the spectrogram is cut off. */
export const LOG_FLOOR = -10;
const DYNAMIC_RANGE = 8;

/** Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and logarithmic above. */
const [KNEE_HERTZ, KNEE_MELS, LOG_STEP] = [1000, 15, Math.log(6.4) / 27];
const toHertz = (mels: number): number =>
  KNEE_HERTZ * (mels < KNEE_MELS ? mels / KNEE_MELS : Math.exp(LOG_STEP * (mels - KNEE_MELS)));

/** `[melBins, frequencies]`: triangles of equal area, evenly spaced in mels. */
function melFilters({ sampleRate, melBins, fftLength }: MelSettings): Tensor {
  const frequencies = Math.floor(fftLength / 2) + 1;
  const spacing = (KNEE_MELS + Math.log(MAX_FREQUENCY / KNEE_HERTZ) / LOG_STEP) / (melBins + 1);
  const filters = new Float32Array(melBins * frequencies);
  for (let bin = 0; bin < melBins; bin++) {
    const [low, centre, high] = [bin, bin + 1, bin + 2].map((edge) => toHertz(edge * spacing));
    for (let i = 0; i < frequencies; i++) {
      const hertz = (i * Math.floor(sampleRate / 2)) / (frequencies - 1);
      const height = Math.min((hertz - low) / (centre - low), (high - hertz) / (high - centre));
      filters[bin * frequencies + i] = (2 * Math.max(0, height)) / (high - low);
    }
  }
  return tensor(filters).reshape([melBins, frequencies]);
}

/** A window of a recording, for the spectrogram. */
export interface AudioWindow<Samples = Float32Array, Count = number> {
  /** Every sample that a frame of the window covers. */
  readonly samples: Samples;
  /** How many of the frames are the recording's. The features of the rest are 0. */
  readonly frames: Count;
}

/**
 * A window's features, `[melBins, frames]`, and the peak that they are cut off below.
 * @param knownPeak The largest log power in the rest of the recording.
 */
export function logMel(
  settings: MelSettings,
  { samples, frames }: AudioWindow<Tensor, Tensor>,
  knownPeak: Tensor,
): { features: Tensor; peak: Tensor } {
  const { fftLength, hopLength } = settings;
  const hann = Float32Array.from({ length: fftLength }, (_, i) => Math.sin((Math.PI * i) / fftLength) ** 2);
  const [real, imaginary] = stft(samples, fftLength, { hopLength, window: tensor(hann), center: false }).unbind(-1);
  const logPower = melFilters(settings)
    .matmul(real.square().add(imaginary.square()))
    .maximum(10 ** LOG_FLOOR)
    .log10();
  const isAudio = arange(logPower.shape[1]).lt(frames);
  const peak = where(isAudio, logPower, LOG_FLOOR).max().maximum(knownPeak);
  return { features: where(isAudio, logPower.maximum(peak.sub(DYNAMIC_RANGE)).add(4).div(4), 0), peak };
}

/**
 * The window of `windowFrames` that starts at a frame. A recording shorter than a window is first padded with silence,
 * and a frame that reaches past either end then sees a reflection.
 */
export async function readWindow(
  recording: Recording,
  { fftLength, hopLength }: MelSettings,
  firstFrame: number,
  windowFrames: number,
): Promise<AudioWindow> {
  const length = Math.max(recording.length, windowFrames * hopLength);
  const margin = Math.floor(fftLength / 2);
  const start = firstFrame * hopLength - margin;
  const samples = new Float32Array((windowFrames - 1) * hopLength + fftLength);
  const [from, to] = [start, start + samples.length].map((at) => Math.min(Math.max(0, at), recording.length));
  if (from < to) samples.set(await recording.read(from, to), from - start);
  for (let at = start; at < 0; at++) samples[at - start] = samples[-at - start];
  for (let at = length; at < Math.min(length + margin, start + samples.length); at++) {
    samples[at - start] = samples[2 * (length - 1) - at - start];
  }
  return { samples, frames: Math.min(windowFrames, Math.floor(length / hopLength) - firstFrame) };
}
