import { elementCount } from "../dtypes/layout.js";
import { broadcastShapes, broadcastsTo, formatShape, type Shape } from "../graph/layout.js";
import { apply, type Node, type Op } from "../graph/node.js";
import { refuse } from "../graph/origin.js";
import { add, mul, sub } from "./arithmetic.js";
import { gradientThrough } from "./backward.js";
import { cast, checkDecodable } from "./cast.js";
import { checkInteger, checkNumber, checkRank, checkReal } from "./checks.js";
import { le, lt, where } from "./compare.js";
import { IndexFault } from "./faults.js";
import { iota } from "./leaves.js";
import { dot } from "./matmul.js";
import { accumulator } from "./promotion.js";
import { asIndices } from "./rows.js";
import { softmax } from "./softmax.js";
import { expand, full, reshape, transpose, unsqueeze } from "./views.js";

export interface AttentionAttrs {
  readonly scale: number;
  /** The queries are the last of the live positions, and each sees the keys up to its own. */
  readonly causal: boolean;
}

/**
 * Inputs: queries [batch, heads, queries, depth], keys [batch, groups, keys, depth], values [batch, groups, keys,
 * width], live lengths [batch], and perhaps a mask [batch, heads, queries, keys] to add to the scores.
 * The result is [batch, queries, heads, width], the order that the next projection wants.
 */
export const attentionOp: Op<AttentionAttrs> = {
  name: "attention",
  kind: "opaque",
  infer: ([q, k, v]) => ({
    dtype: accumulator(q.dtype, k.dtype, v.dtype),
    shape: [q.shape[0], q.shape[2], q.shape[1], v.shape[3]],
  }),
  gradient: (g, node) => gradientThrough(g, node.inputs, (inputs) => attentionByParts(inputs, node.attrs)),
  reference(out, [q, k, v, lengths, mask], { scale, causal }) {
    const [batch, heads, queries, depth] = q.shape;
    const width = v.shape[3];
    for (let item = 0; item < batch; item++) {
      const [length] = lengths.at(item).read();
      if (length < 0 || length > k.shape[2]) throw new IndexFault(length);
      for (let head = 0; head < heads; head++) {
        const group = Math.floor(head / (heads / k.shape[1]));
        const [keys, values] = [k.at(item, group).read(), v.at(item, group).read()];
        for (let query = 0; query < queries; query++) {
          const [row, added] = [q.at(item, head, query).read(), mask?.at(item, head, query).read()];
          const visible = Math.max(0, causal ? length - queries + query + 1 : length);
          const scores = new Float64Array(visible).map(
            (_, key) => scale * row.reduce((total, x, i) => total + x * keys[key * depth + i], 0) + (added?.[key] ?? 0),
          );
          const largest = scores.reduce((a, b) => Math.max(a, b), -Number.MAX_VALUE);
          const weights = scores.map((score) => Math.exp(score - largest));
          const total = weights.reduce((a, b) => a + b, 0);
          const mixed = new Float64Array(width).map((_, i) =>
            total === 0 ? 0 : weights.reduce((sum, weight, key) => sum + weight * values[key * width + i], 0) / total,
          );
          out.at(item, query, head).write(mixed);
        }
      }
    }
  },
};

/** The same value from ordinary ops, whose gradients make the fused op's. */
function attentionByParts([q, k, v, lengths, mask]: readonly Node[], { scale, causal }: AttentionAttrs): Node {
  const [batch, heads, queries] = q.shape;
  const [, groups, keys] = k.shape;
  const grouped = (x: Node): Node => reshape(x, [batch, groups, heads / groups, queries, x.shape[3]]);
  const length = reshape(lengths, [batch, 1, 1, 1, 1]);
  const positions = iota(keys);
  // Rows past the live length may hold anything, NaN included.
  const live = (x: Node): Node =>
    where(lt(unsqueeze(positions, -1), length), unsqueeze(cast(x, accumulator(x.dtype)), 2), 0);
  const products = mul(dot(grouped(q), live(k)), scale);
  const scores = mask === undefined ? products : add(products, grouped(mask));
  const lastVisible = causal ? add(sub(length, queries), unsqueeze(iota(queries), -1)) : sub(length, 1);
  const weights = softmax(where(le(positions, lastVisible), scores, Number.NEGATIVE_INFINITY), -1);
  return transpose(reshape(dot(weights, transpose(live(v))), [batch, heads, queries, v.shape[3]]), 1, 2);
}

export interface AttentionSettings {
  readonly scale?: number;
  readonly causal?: boolean;
  readonly length?: Node | number;
  readonly mask?: Node;
}

function checkOperands(q: Node, k: Node, v: Node): Shape {
  for (const [name, x] of Object.entries({ "the queries": q, "the keys": k, "the values": v })) {
    checkReal(name, x);
    checkDecodable(x.dtype);
    checkRank(name, x, 3);
  }
  const fail = (rule: string): never => {
    const shapes = `queries ${formatShape(q.shape)}, keys ${formatShape(k.shape)} and values ${formatShape(v.shape)}`;
    refuse("SHAPE", `${shapes} do not fit: ${rule}. Each is [...batch, heads, positions, size]`);
  };
  const [[heads, , depth], [groups, keys, keyDepth], [valueGroups, values]] = [q, k, v].map((x) => x.shape.slice(-3));
  if (depth !== keyDepth || depth === 0) fail("queries and keys need the same size, above 0");
  if (groups !== valueGroups || keys !== values) fail("keys and values need the same heads and positions");
  if (heads % groups !== 0) fail("the queries' heads must be a multiple of the keys'");
  return broadcastShapes([q, k, v].map((x) => x.shape.slice(0, -3))) ?? fail("their batch axes do not broadcast");
}

function fitted(name: string, x: Node, shape: Shape): Node {
  if (x.rank > shape.length || !broadcastsTo(x.shape, shape)) {
    refuse("SHAPE", `${name} must broadcast to ${formatShape(shape)}, but has shape ${formatShape(x.shape)}`);
  }
  return expand(x, shape);
}

/** Scaled dot-product attention over `[...batch, heads, positions, size]`, with grouped heads. */
export function attention(q: Node, k: Node, v: Node, settings: AttentionSettings): Node {
  const batch = checkOperands(q, k, v);
  const [heads, queries, depth] = q.shape.slice(-3);
  const keys = k.shape[k.rank - 2];
  const { length = keys, mask, causal = false } = settings;
  const scale = checkNumber("scale", settings.scale ?? 1 / Math.sqrt(depth));
  const flat = (name: string, x: Node, inner: Shape): Node =>
    reshape(fitted(name, x, [...batch, ...inner]), [elementCount(batch), ...inner]);

  const lengths =
    typeof length === "number" ? full([], checkInteger("length", length, 0), "i32") : asIndices("length", length);
  const inputs = [q, k, v].map((x) => flat("an operand", x, x.shape.slice(-3)));
  inputs.push(flat("length", lengths.size === 1 ? reshape(lengths, []) : lengths, []));
  if (mask !== undefined) {
    if (mask.dtype !== "bool") checkReal("a mask that is not bool", mask);
    const added = mask.dtype === "bool" ? where(mask, 0, Number.NEGATIVE_INFINITY) : mask;
    inputs.push(flat("the mask", added, [heads, queries, keys]));
  }
  const mixed = apply(attentionOp, inputs, { scale, causal: Boolean(causal) });
  return transpose(reshape(mixed, [...batch, ...mixed.shape.slice(1)]), -3, -2);
}
