import { broadcastsTo, denseLayout, formatShape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { refuse } from "../graph/origin.js";
import { withGradient } from "./aliases.js";
import { add, div, mul, neg } from "./arithmetic.js";
import { cast, widely } from "./cast.js";
import { checkInteger, checkNumber, checkRank } from "./checks.js";
import { table } from "./leaves.js";
import { cos, sin } from "./math.js";
import { flip, reshape, runLayout, slice, unsqueeze } from "./views.js";
import { writeWindow } from "./windows.js";

export interface Rotation {
  /** Pairs are neighbours, rather than one element from each half of the rotated part. */
  readonly interleaved: boolean;
  /** Where the rotated part starts in each row. */
  readonly start?: number;
  /** Multiplies the rotated part. */
  readonly magnitude?: number;
}

/** Turns each pair of a row by its angle. The angles are `[..., pairs]`, and broadcast against the other axes. */
export function rotatePairs(input: Node, angles: Node, { interleaved, start = 0, magnitude = 1 }: Rotation): Node {
  const pairs = angles.shape[angles.rank - 1];
  const run = { axis: input.rank - 1, start, length: 2 * pairs, step: 1 };
  const partner = interleaved ? -1 : -2;
  // With the angle negated for the first of each pair, both are x * cos + partner * sin.
  const signs = table("pair signs", "f32", interleaved ? [2] : [2, 1], (index) => 2 * index - 1);
  const signed = mul(unsqueeze(angles, partner), signs);
  const [cosines, sines] = [cos(signed), sin(signed)].map((part) => (magnitude === 1 ? part : mul(part, magnitude)));
  const turn = (x: Node, by: Node): Node => add(mul(x, cosines), mul(flip(x, partner), by));

  return widely(input, (x) => {
    const part = slice(x, -1, start, start + run.length);
    const paired = reshape(part, [...x.shape.slice(0, -1), ...(interleaved ? [pairs, 2] : [2, pairs])]);
    const turned = withGradient(turn(paired, sines), [paired, signed], (g, y) => [
      turn(g, neg(sines)),
      mul(g, flip(y, partner)),
    ]);
    const rotated = reshape(turned, part.shape);
    return part === x ? rotated : writeWindow(x, rotated, runLayout(denseLayout(x.shape), run));
  });
}

export interface RopeSettings {
  readonly base: number;
  readonly dimensions: number | undefined;
  readonly interleaved: boolean;
  /** Divides each pair's frequency. */
  readonly frequencyFactors: Node | undefined;
}

/** Rotary position embedding. The positions broadcast against all axes of `x` but the last. */
export function rope(x: Node, positions: Node, settings: RopeSettings): Node {
  checkRank("the input", x, 1);
  const width = x.shape[x.rank - 1];
  const dimensions = checkInteger("dimensions", settings.dimensions ?? width, 0);
  if (dimensions % 2 !== 0 || dimensions > width) {
    refuse(
      "SHAPE",
      `rotates an even number of elements of each row, not ${dimensions} of shape ${formatShape(x.shape)}`,
    );
  }
  const rows = x.shape.slice(0, -1);
  if (positions.rank > rows.length || !broadcastsTo(positions.shape, rows)) {
    const fit = `positions of shape ${formatShape(positions.shape)} must broadcast to ${formatShape(rows)}`;
    refuse(
      "SHAPE",
      `${fit}, the rows of shape ${formatShape(x.shape)}; if heads come after tokens, use positions.unsqueeze(-1)`,
    );
  }
  const base = checkNumber("base", settings.base);
  if (base <= 0) refuse("ARGUMENT", `base must be positive, not ${base}`);
  const pairs = dimensions / 2;
  const { frequencyFactors: factors } = settings;
  if (factors !== undefined && (factors.rank !== 1 || factors.size !== pairs)) {
    refuse("SHAPE", `needs one frequency factor a pair, shape [${pairs}], not ${formatShape(factors.shape)}`);
  }
  const frequencies = table(`rope ${base}`, "f32", [pairs], (pair) => base ** (-pair / pairs));
  const angles = mul(
    unsqueeze(cast(positions, "f32"), -1),
    factors === undefined ? frequencies : div(frequencies, factors),
  );
  return rotatePairs(x, angles, settings);
}
