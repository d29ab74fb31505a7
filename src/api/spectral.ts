// Fourier transforms, as in torch.fft. There is no complex dtype: as after `torch.view_as_real`, a spectrum has a last
// axis of 2, for the real and imaginary parts.
import { checkFlag, checkOptions } from "../base/checks.js";
import * as spectral from "../ops/spectral.js";
import { build, nodeOf, optionalNodeOf, type Tensor } from "./tensor.js";

export interface FftOptions {
  /** The signal's length. The input is cut, or padded with zeros, to fit it. */
  readonly n?: number;
  /** The axis to transform: by default the last. A spectrum's last axis of 2 does not count. */
  readonly axis?: number;
  /** Which direction is divided by `n`: by default `"backward"`, which is `irfft`. `"ortho"` divides both by its root. */
  readonly norm?: "backward" | "forward" | "ortho";
}

/** The spectrum of a real signal of any length: `[..., n]` gives `[..., floor(n / 2) + 1, 2]`, in f32 (or f64). */
export function rfft(signal: Tensor, options: FftOptions = {}): Tensor {
  return build("rfft", () => {
    const { n, axis = -1, norm = "backward" } = checkOptions(options, ["n", "axis", "norm"]);
    return spectral.rfft(nodeOf(signal, "the signal"), n, axis, norm);
  });
}

/** The inverse of `rfft`: `[..., bins, 2]` gives `[..., n]`. `n` defaults to `2 * (bins - 1)`, so give it if it is odd. */
export function irfft(spectrum: Tensor, options: FftOptions = {}): Tensor {
  return build("irfft", () => {
    const { n, axis = -1, norm = "backward" } = checkOptions(options, ["n", "axis", "norm"]);
    return spectral.irfft(nodeOf(spectrum, "the spectrum"), n, axis, norm);
  });
}

export interface StftOptions {
  /** The samples from one frame to the next. The default is `floor(nFft / 4)`. */
  readonly hopLength?: number;
  /** The window's length, at most `nFft`, which is the default. A shorter window is centred in its frame. */
  readonly winLength?: number;
  /** `[winLength]`: multiplies each frame. The default is all ones. */
  readonly window?: Tensor;
  /** Pads the signal by half a frame at each end, so that frame `t` is centred on `t * hopLength`. True by default. */
  readonly center?: boolean;
  /** How `center` pads. The default is `"reflect"`. */
  readonly padMode?: "constant" | "reflect" | "replicate" | "circular";
  /** Divides by the square root of `nFft`. */
  readonly normalized?: boolean;
  /** True, the default, gives the first `floor(nFft / 2) + 1` bins, and false all `nFft`. */
  readonly onesided?: boolean;
}

/** The short-time Fourier transform, over frames of `nFft` samples: `[..., samples]` gives `[..., bins, frames, 2]`. */
export function stft(signal: Tensor, nFft: number, options: StftOptions = {}): Tensor {
  return build("stft", () => {
    const known = ["hopLength", "winLength", "window", "center", "padMode", "normalized", "onesided"] as const;
    const checked = checkOptions(options, known);
    const { window, center = true, padMode = "reflect", normalized = false, onesided = true, ...lengths } = checked;
    return spectral.stft(nodeOf(signal, "the signal"), nFft, {
      ...lengths,
      window: optionalNodeOf(window, "window"),
      center: checkFlag("center", center),
      padMode,
      normalized: checkFlag("normalized", normalized),
      onesided: checkFlag("onesided", onesided),
    });
  });
}
