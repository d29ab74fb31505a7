import { irfft, rfft, stft } from "ggml-ts";
import { type Case, gradientOf } from "../pytorch-fixture.js";

export const CASES: Record<string, Case> = {
  rfft: (x) => rfft(x),
  "rfft of 6, ortho": (x) => rfft(x, { n: 6, norm: "ortho" }),
  "rfft of axis 0, forward": (x) => rfft(x, { axis: 0, norm: "forward" }),
  irfft: (x) => irfft(x),
  "irfft to 9, ortho": (x) => irfft(x, { n: 9, norm: "ortho" }),
  "irfft of axis -2, forward": (x) => irfft(x, { axis: -2, norm: "forward" }),
  "grad of rfft": gradientOf((x) => rfft(x).sin()),
  stft: (x, window) => stft(x, 8, { window }),
  "stft with a short window": (x, window) =>
    stft(x, 8, { window, hopLength: 3, winLength: 5, padMode: "constant", normalized: true }),
  "stft two-sided": (x) => stft(x, 5, { hopLength: 6, center: false, onesided: false }),
  "stft two-sided, even": (x) => stft(x, 6, { hopLength: 4, center: false, onesided: false }),
};
