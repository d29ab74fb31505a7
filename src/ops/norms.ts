// RMS, layer, batch and group norm, and L2 normalisation, as compositions that the planner fuses.
import { checkInteger, checkNumber } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { elementCount } from "../dtypes/layout.js";
import { broadcastsTo, formatShape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { withUpcast } from "./cast.js";
import { checkAxis, checkRank } from "./checks.js";
import { add, div, eq, maximum, mul, rsqrt, sqrt, square, sub, where } from "./elementwise.js";
import { centred, centredWithMeanSquare, mean, meanResiduals, sum } from "./reduce.js";
import { reshape, withGradient } from "./views.js";

export interface Affine {
  readonly weight?: Node;
  readonly bias?: Node;
}

/** Layer norm if `subtractMean`, and otherwise RMS norm. */
export function normalize(input: Node, eps: number, subtractMean: boolean, affine: Affine): Node {
  checkRank("the input", input, 1);
  return withUpcast(input, (x) => applyAffine(standardize(x, eps, subtractMean), affine));
}

/** Standardises each channel of `[batch, channels, ...]` with the given statistics. */
export function batchNorm(input: Node, channelMean: Node, variance: Node, eps: number, { weight, bias }: Affine): Node {
  checkRank("the input", input, 2);
  const byChannel = (name: string, term: Node): Node =>
    reshape(checkPerChannel(name, term, input.shape[1]), input.shape.slice(1).fill(1, 1));
  const scale = rsqrt(add(byChannel("variance", variance), checkNumber("eps", eps)));
  return withUpcast(input, (x) =>
    applyAffine(sub(x, byChannel("mean", channelMean)), {
      weight: weight ? mul(scale, byChannel("weight", weight)) : scale,
      bias: bias && byChannel("bias", bias),
    }),
  );
}

/** Standardises each group of neighbouring channels of `[batch, channels, ...]`. The affine terms are per channel. */
export function groupNorm(input: Node, groups: number, eps: number, affine: Affine): Node {
  checkRank("the input", input, 2);
  const [batch, channels, ...rest] = input.shape;
  if (channels % checkInteger("groups", groups, 1) !== 0) {
    refuse("SHAPE", `the ${channels} channels of shape ${formatShape(input.shape)} do not make ${groups} equal groups`);
  }
  const shape = [batch, groups, channels / groups, elementCount(rest)];
  const byChannel = (name: keyof Affine): Node | undefined =>
    affine[name] && reshape(checkPerChannel(name, affine[name], channels), [groups, channels / groups, 1]);
  const terms = { weight: byChannel("weight"), bias: byChannel("bias") };
  return withUpcast(input, (x) => reshape(normalizeGroups(reshape(x, shape), checkNumber("eps", eps), terms), x.shape));
}

/** A larger group would be read from memory once for each of its statistics. */
const MAX_CACHED_GROUP = 65_536;

/** Of `[batch, groups, channels, positions]`. The VJP is in closed form, from two sums for each channel. */
function normalizeGroups(x: Node, eps: number, { weight, bias }: Affine): Node {
  const count = x.shape[2] * x.shape[3];
  const [centredX, variance] = count > MAX_CACHED_GROUP ? centredByChannel(x) : centredWithMeanSquare(x, [2, 3]);
  const scale = rsqrt(add(variance, eps));
  const standard = mul(centredX, scale);
  const weighted = (each: Node): Node => (weight ? mul(each, weight) : each);
  const groupMean = (sums: Node): Node => div(sum(weighted(sums), 2, true), count);
  const terms = [weight, bias].filter((term) => term !== undefined);
  return withGradient(applyAffine(standard, { weight, bias }), [x, ...terms], (g) => {
    const [products, sums] = [mul(g, standard), g].map((each) => sum(each, 3, true));
    const projected = sub(sub(weighted(g), groupMean(sums)), mul(standard, groupMean(products)));
    return [mul(projected, scale), ...(weight ? [sum(products, 0)] : []), ...(bias ? [sum(sums, 0)] : [])];
  });
}

/** As `centredWithMeanSquare` over the last two axes, by combining each channel's statistics. */
function centredByChannel(x: Node): [Node, Node] {
  const { estimate, residuals, correction } = meanResiduals(x, 3);
  const meanSquare = mean(square(sub(residuals, correction)), 3, true);
  const origin = mean(estimate, 2, true);
  const offsets = add(sub(estimate, origin), correction);
  const offset = mean(offsets, 2, true);
  return [sub(sub(x, origin), offset), mean(add(meanSquare, square(sub(offsets, offset))), 2, true)];
}

/** Divides by the L2 norm along an axis, or by `eps` where that is larger. */
export function l2Normalize(input: Node, along: number, eps: number): Node {
  const axis = checkAxis(along, input.shape);
  return withUpcast(input, (x) => {
    const squares = sum(square(x), axis, true);
    // The derivative of sqrt is infinite at zero, which would make a zero vector's gradient NaN.
    const isZero = eq(squares, 0);
    const length = where(isZero, 0, sqrt(where(isZero, 1, squares)));
    return mul(x, div(1, maximum(length, checkNumber("eps", eps))));
  });
}

const rowMean = (x: Node): Node => mean(x, -1, true);

/** Scales each row to a root mean square of 1, after subtracting its mean if asked. The VJP is in closed form. */
function standardize(x: Node, eps: number, subtractMean: boolean): Node {
  const [row, meanSquare] = subtractMean ? centredWithMeanSquare(x, -1) : [x, rowMean(square(x))];
  const scale = rsqrt(add(meanSquare, checkNumber("eps", eps)));
  return withGradient(mul(row, scale), [x], (g, y) => {
    const upstream = subtractMean ? centred(g, -1) : g;
    return [mul(sub(upstream, mul(y, rowMean(mul(upstream, y)))), scale)];
  });
}

function checkBroadcasts(name: string, term: Node | undefined, x: Node): void {
  if (term === undefined || (term.rank <= x.rank && broadcastsTo(term.shape, x.shape))) return;
  const given = `a ${name} of shape ${formatShape(term.shape)}`;
  refuse("SHAPE", `${given} does not fit an input of shape ${formatShape(x.shape)}`);
}

function applyAffine(x: Node, { weight, bias }: Affine): Node {
  checkBroadcasts("weight", weight, x);
  checkBroadcasts("bias", bias, x);
  const scaled = weight === undefined ? x : mul(x, weight);
  return bias === undefined ? scaled : add(scaled, bias);
}

function checkPerChannel(name: string, term: Node, channels: number): Node {
  if (term.rank === 1 && term.size === channels) return term;
  return refuse("SHAPE", `needs a ${name} for each channel, shape [${channels}], not ${formatShape(term.shape)}`);
}
