import { broadcastsTo, formatShape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { refuse } from "../graph/origin.js";
import { withGradient } from "./aliases.js";
import { add, mul, square, sub } from "./arithmetic.js";
import { widely } from "./cast.js";
import { checkNumber, checkRank } from "./checks.js";
import { rsqrt } from "./math.js";
import { mean } from "./reduce.js";

export interface Affine {
  readonly weight?: Node;
  readonly bias?: Node;
}

const rowMean = (x: Node): Node => mean(x, -1, true);

/** Scales each row to a root mean square of 1, after centring it if asked. */
export function standardize(x: Node, eps: number, centre: boolean): Node {
  const centred = centre ? sub(x, rowMean(x)) : x;
  const scale = rsqrt(add(rowMean(square(centred)), checkNumber("eps", eps)));
  return withGradient(mul(centred, scale), [x], (g, y) => {
    const across = sub(g, mul(y, rowMean(mul(g, y))));
    return [mul(centre ? sub(across, rowMean(g)) : across, scale)];
  });
}

export function applyAffine(x: Node, { weight, bias }: Affine): Node {
  for (const [name, factor] of Object.entries({ weight, bias })) {
    if (factor !== undefined && (factor.rank > x.rank || !broadcastsTo(factor.shape, x.shape))) {
      refuse(
        "SHAPE",
        `a ${name} of shape ${formatShape(factor.shape)} does not fit an input of shape ${formatShape(x.shape)}`,
      );
    }
  }
  const scaled = weight === undefined ? x : mul(x, weight);
  return bias === undefined ? scaled : add(scaled, bias);
}

/** Layer norm if it centres, and otherwise RMS norm. */
export function normalize(input: Node, eps: number, centre: boolean, affine: Affine): Node {
  checkRank("the input", input, 1);
  return widely(input, (x) => applyAffine(standardize(x, eps, centre), affine));
}
