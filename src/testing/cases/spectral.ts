// Op cases for Fourier transforms.
import { irfft, rfft, stft } from "../../api/spectral.js";
import { calling, callingEach, cases, f32, type OpCase, timed } from "../case.js";

export const SPECTRAL_CASES: readonly OpCase[] = [
  ...cases("rfft", [
    ...callingEach(rfft, [f32(9, 20)]),
    calling(rfft, [f32(2, 67)]),
    timed(calling(rfft, [f32(512, 1024)])),
  ]),
  ...cases("irfft", [...callingEach(irfft, [f32(9, 11, 2)]), calling(irfft, [f32(3, 8, 2)], { n: 15 })]),
  ...cases("stft", [calling(stft, [f32(2, 50)], 12, { hopLength: 5 })]),
];
