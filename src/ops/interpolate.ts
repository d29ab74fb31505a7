// Resizing with PyTorch's arguments and checks.
import { checkChoice } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { formatShape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { widely } from "./cast.js";
import { checkRank, checkReal } from "./checks.js";
import {
  antialiasedTaps,
  areaTaps,
  centres,
  cubic,
  filterTaps,
  nearestTaps,
  resample,
  type Taps,
  TRIANGLE,
} from "./resample.js";
import { checkSpatialRank, forEachAxis, type PerAxis, perAxis } from "./sliding.js";

const MODES = ["nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area"] as const;
type Mode = (typeof MODES)[number];

/** The modes that apply a filter, and how many spatial axes each is for. */
const FILTERED_AXES: Partial<Record<Mode, number>> = { linear: 1, bilinear: 2, trilinear: 3, bicubic: 2 };

export interface InterpolateSettings {
  readonly size?: PerAxis;
  readonly scaleFactor?: PerAxis;
  readonly mode?: Mode;
  readonly alignCorners?: boolean;
  readonly antialias?: boolean;
}

function spatialExtents(x: Node, axes: number): number[] {
  const extents = x.shape.slice(-axes);
  if (extents.includes(0)) refuse("SHAPE", `cannot resize an empty axis of shape ${formatShape(x.shape)}`);
  return extents;
}

function tapsFor(extent: number, size: number, factor: number | undefined, settings: InterpolateSettings): Taps {
  const { mode = "nearest", alignCorners = false, antialias = false } = settings;
  if (mode === "area" || (size === extent && mode !== "nearest-exact")) return areaTaps(extent, size);
  const free = factor === undefined ? extent / size : 1 / factor;
  if (mode === "nearest" || mode === "nearest-exact") {
    // Which element is nearest depends on PyTorch's rounding to f32.
    return nearestTaps(extent, size, (i) => Math.fround((mode === "nearest" ? i : i + 0.5) * Math.fround(free)));
  }
  const step = !alignCorners ? free : size > 1 ? (extent - 1) / (size - 1) : 0;
  const filter = mode === "bicubic" ? cubic(antialias ? -0.5 : -0.75) : TRIANGLE;
  return antialias
    ? antialiasedTaps(extent, centres(size, step, false), filter, step)
    : filterTaps(extent, centres(size, step, alignCorners), filter);
}

export function interpolate(x: Node, settings: InterpolateSettings): Node {
  const { size, scaleFactor, mode = "nearest" } = settings;
  checkRank("the input", x, 3);
  const axes = x.rank - 2;
  const wanted = FILTERED_AXES[checkChoice("mode", mode, MODES)];
  if (wanted !== undefined && wanted !== axes)
    refuse("SHAPE", `mode "${mode}" needs an input of ${wanted + 2} axes, not shape ${formatShape(x.shape)}`);
  if (wanted === undefined && (settings.alignCorners || settings.antialias))
    refuse("ARGUMENT", `alignCorners and antialias apply to the linear and cubic modes, not to "${mode}"`);
  if ((size === undefined) === (scaleFactor === undefined)) refuse("ARGUMENT", "needs either size or scaleFactor");

  const extents = spatialExtents(x, axes);
  const factors = scaleFactor === undefined ? [] : forEachAxis("scaleFactor", scaleFactor, axes);
  const sizes =
    size === undefined
      ? perAxis(
          "the size that scaleFactor gives",
          extents.map((extent, axis) => Math.floor(extent * factors[axis])),
          axes,
          1,
        )
      : perAxis("size", size, axes, 1);
  const taps = extents.map((extent, axis) => tapsFor(extent, sizes[axis], factors.at(axis), settings));
  if (mode === "nearest" || mode === "nearest-exact") return resample(x, taps);
  checkReal("the input", x);
  return widely(x, (wide) => resample(wide, taps));
}

export function adaptiveAveragePool(axes: number, x: Node, size: PerAxis): Node {
  checkReal("the input", x);
  checkSpatialRank(x, axes);
  const sizes = perAxis("the output size", size, axes, 1);
  const taps = spatialExtents(x, axes).map((extent, axis) => areaTaps(extent, sizes[axis]));
  return widely(x, (wide) => resample(wide, taps));
}
