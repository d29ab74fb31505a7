// `rfft`, `irfft` and `stft`: their arguments and their gradients. fft.ts computes the transforms. Up to a weight on each
// bin, the two real transforms are each other's VJP.
import { checkChoice, checkInteger } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { denseStrides, formatShape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { accumulator, cast } from "./cast.js";
import { checkAxis, checkRank } from "./checks.js";
import { div, mul } from "./elementwise.js";
import { binMultiplicities, binsOf, inverseRealFft, paddedTo, realFft } from "./fft.js";
import { table } from "./leaves.js";
import { concat, PAD_MODES, type PadMode, pad, padConstant } from "./rearrange.js";
import { asStrided, asStridedGradient, slice } from "./strided.js";
import { flip, full, moveAxis, reshape, transpose, withGradient } from "./views.js";

/** The direction that is divided by the length. With `ortho`, both are divided by its square root. */
export type FftNorm = "backward" | "forward" | "ortho";

/** A transform's twiddle factors are computed while building, and this many take some seconds. */
const MAX_LENGTH = 2 ** 25;

function scaleOf(norm: FftNorm, length: number, direction: "forward" | "backward"): number {
  if (checkChoice("norm", norm, ["backward", "forward", "ortho"]) === "ortho") return 1 / Math.sqrt(length);
  return norm === direction ? 1 / length : 1;
}

/** At most this much of an axis, in f32 or f64. */
const cutTo = (x: Node, axis: number, length: number): Node => cast(slice(x, axis, 0, length), accumulator(x.dtype));

function multiplicitiesFor(spectrum: Node, axis: number, length: number): Node {
  return reshape(binMultiplicities(length, spectrum.dtype), spectrum.shape.slice(axis).fill(1, 1));
}

function forward(x: Node, axis: number, length: number, scale: number): Node {
  return withGradient(realFft(x, axis, length, scale), [x], (g) => {
    const halved = div(g, multiplicitiesFor(g, axis, length));
    // The gradient is laid out as the signal is.
    const along = x.strides[axis] === 1 ? x.rank - 1 : axis;
    const padded = moveAxis(inverse(moveAxis(halved, axis, along), along, length, scale), along, axis);
    return [slice(padded, axis, 0, x.shape[axis])];
  });
}

function inverse(spectrum: Node, axis: number, length: number, scale: number): Node {
  return withGradient(inverseRealFft(spectrum, axis, length, scale), [spectrum], (g) => [
    mul(forward(g, axis, length, scale), multiplicitiesFor(spectrum, axis, length)),
  ]);
}

export function rfft(x: Node, n: number | undefined, along: number, norm: FftNorm): Node {
  const axis = checkAxis(along, x.shape);
  if (n === undefined && x.shape[axis] === 0)
    refuse("SHAPE", `axis ${along} of shape ${formatShape(x.shape)} is empty`);
  const length = checkInteger("n", n ?? x.shape[axis], 1, MAX_LENGTH);
  return forward(cutTo(x, axis, length), axis, length, scaleOf(norm, length, "forward"));
}

/** The axis counts those before the last, which holds the real and imaginary parts. */
export function irfft(spectrum: Node, n: number | undefined, along: number, norm: FftNorm): Node {
  const shape = formatShape(spectrum.shape);
  if (spectrum.rank < 2 || spectrum.shape.at(-1) !== 2) {
    refuse("SHAPE", `needs a spectrum of shape [..., bins, 2], with real and imaginary parts last, not ${shape}`);
  }
  const axis = checkAxis(along, spectrum.shape, spectrum.rank - 1);
  if (n === undefined && spectrum.shape[axis] < 2)
    refuse("SHAPE", `needs n, or at least 2 bins, but the shape is ${shape}`);
  const length = checkInteger("n", n ?? 2 * (spectrum.shape[axis] - 1), 1, MAX_LENGTH);
  const bins = paddedTo(cutTo(spectrum, axis, binsOf(length)), axis, binsOf(length));
  return inverse(bins, axis, length, scaleOf(norm, length, "backward"));
}

export interface StftSettings {
  readonly hopLength?: number;
  readonly winLength?: number;
  readonly window?: Node;
  readonly center: boolean;
  readonly padMode: PadMode;
  readonly normalized: boolean;
  readonly onesided: boolean;
}

/** `[..., samples]` gives `[..., bins, frames, 2]`. */
export function stft(x: Node, nFft: number, settings: StftSettings): Node {
  checkRank("the signal", x, 1);
  checkInteger("nFft", nFft, 1, MAX_LENGTH);
  const { hopLength = Math.floor(nFft / 4), winLength = nFft, window, center, padMode } = settings;
  checkInteger("hopLength", hopLength, 1);
  const dtype = accumulator(x.dtype, window?.dtype ?? "f32");
  const margin = center ? Math.floor(nFft / 2) : 0;
  const signal = pad(cast(x, dtype), [margin, margin], checkChoice("padMode", padMode, PAD_MODES));
  if (signal.shape[signal.rank - 1] < nFft) {
    refuse("SHAPE", `a signal of shape ${formatShape(x.shape)} is shorter than one frame of ${nFft} samples`);
  }
  const frames = framesOf(signal, nFft, hopLength);
  const taper = paddedWindow(window, checkInteger("winLength", winLength, 1, nFft), nFft);
  const windowed = transpose(taper ? mul(frames, taper) : frames);
  const half = forward(windowed, x.rank - 1, nFft, settings.normalized ? 1 / Math.sqrt(nFft) : 1);
  if (settings.onesided) return half;
  const conjugating = table("conjugating", dtype, [2], (part) => 1 - 2 * part);
  return concat([half, mul(flip(slice(half, -3, 1, Math.ceil(nFft / 2)), -3), conjugating)], -3);
}

/** The window, centred in a frame. Undefined if it is all ones. */
function paddedWindow(window: Node | undefined, length: number, nFft: number): Node | undefined {
  if (window === undefined && length === nFft) return undefined;
  if (window !== undefined && (window.rank !== 1 || window.size !== length)) {
    refuse("SHAPE", `the window must have shape [winLength], which is [${length}], not ${formatShape(window.shape)}`);
  }
  const before = Math.floor((nFft - length) / 2);
  return padConstant(window ?? full([length], 1), [[before, nFft - length - before]]);
}

/** A view of `[..., samples]` as `[..., frames, size]`. */
function framesOf(signal: Node, size: number, hop: number): Node {
  const [batch, samples] = [signal.shape.slice(0, -1), signal.shape[signal.rank - 1]];
  const count = 1 + Math.floor((samples - size) / hop);
  const strides = denseStrides(signal.shape).toSpliced(-1, 0, hop);
  const frames = asStrided(signal, { shape: [...batch, count, size], strides, offset: 0 });
  if (hop >= size) return frames;
  // The VJP is an overlap-add. With each frame cut into hops, it takes only one pass for each hop in a frame.
  return withGradient(frames, [signal], (g) => {
    const hops = Math.ceil(size / hop);
    const pieces = reshape(paddedTo(g, g.rank - 1, hops * hop), [...batch, count, hops, hop]);
    const shape = [...batch, Math.max(samples, (count - 1 + hops) * hop)];
    const view = { shape: pieces.shape, strides: denseStrides(shape).toSpliced(-1, 0, hop, hop), offset: 0 };
    return [slice(asStridedGradient(pieces, shape, view), -1, 0, samples)];
  });
}
