import { checkInteger, checkNumber } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { elementCount } from "../dtypes/layout.js";
import { broadcastShapes, broadcastsTo, formatShape, type Shape } from "../graph/layout.js";
import type { Op, OpCost } from "../graph/node.js";
import { apply, type Node } from "../graph/node.js";
import { gradientThrough } from "./autograd.js";
import { accumulator, cast } from "./cast.js";
import { checkRank, checkReal } from "./checks.js";
import { add, eq, le, lt, mul, sub, tanh, where } from "./elementwise.js";
import { asIndices, IndexFault } from "./indexing.js";
import { iota, table } from "./leaves.js";
import { dot } from "./matmul.js";
import { concat } from "./rearrange.js";
import { softmax } from "./softmax.js";
import { slice } from "./strided.js";
import { expand, full, reshape, transpose, unsqueeze } from "./views.js";

export interface AttentionSettings {
  readonly scale?: number;
  readonly causal?: boolean;
  readonly length?: Node | number;
  readonly mask?: Node;
  readonly maskScales?: Node;
  readonly sinks?: Node;
  /** Zero for none. */
  readonly softcap?: number;
}

function checkOperand(name: string, x: Node): void {
  checkReal(name, x);
  checkRank(name, x, 3);
}

function checkOperands(q: Node, k: Node, v: Node): Shape {
  checkOperand("the queries", q);
  checkOperand("the keys", k);
  checkOperand("the values", v);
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

function broadcastOperand(name: string, x: Node, shape: Shape): Node {
  if (x.rank > shape.length || !broadcastsTo(x.shape, shape)) {
    refuse("SHAPE", `${name} must broadcast to ${formatShape(shape)}, but has shape ${formatShape(x.shape)}`);
  }
  return expand(x, shape);
}

function additiveMask(mask: Node): Node {
  if (mask.dtype === "bool") return where(mask, 0, Number.NEGATIVE_INFINITY);
  checkReal("a mask that is not bool", mask);
  return mask;
}

function perHead(name: string, x: Node, heads: number): Node {
  checkReal(name, x);
  return broadcastOperand(`${name}, one for each head,`, x, [heads]);
}

/** Scaled dot-product attention over `[...batch, heads, positions, size]`, with grouped heads. */
export function attention(q: Node, k: Node, v: Node, settings: AttentionSettings): Node {
  const batch = checkOperands(q, k, v);
  const [heads, queries, depth] = q.shape.slice(-3);
  const keys = k.shape[k.rank - 2];
  const { length = keys, mask, maskScales, sinks, causal = false } = settings;
  const scale = checkNumber("scale", settings.scale ?? 1 / Math.sqrt(depth));
  const softcap = checkNumber("softcap", settings.softcap ?? 0);
  if (!Number.isFinite(softcap)) refuse("ARGUMENT", `softcap must be finite, not ${softcap}; leave it out for none`);
  if (maskScales !== undefined && mask === undefined) refuse("ARGUMENT", "maskScales needs a mask to multiply");
  const flat = (name: string, x: Node, inner: Shape): Node =>
    reshape(broadcastOperand(name, x, [...batch, ...inner]), [elementCount(batch), ...inner]);

  const lengths =
    typeof length === "number" ? full([], checkInteger("length", length, 0), "i32") : asIndices("length", length);
  const inputs = [q, k, v].map((x) => flat("an operand", x, x.shape.slice(-3)));
  inputs.push(flat("length", lengths.size === 1 ? reshape(lengths, []) : lengths, []));
  const given = {
    mask: mask && flat("the mask", additiveMask(mask), [heads, queries, keys]),
    maskScales: maskScales && perHead("maskScales", maskScales, heads),
    sinks: sinks && perHead("sinks", sinks, heads),
  };
  const extras = EXTRAS.filter((name) => given[name] !== undefined);
  inputs.push(...extras.map((name) => given[name] as Node));
  const mixed = apply(attentionOp, inputs, { scale, causal: Boolean(causal), softcap, extras });
  return transpose(reshape(mixed, [...batch, ...mixed.shape.slice(1)]), -3, -2);
}

/** ALiBi's slope for each head. Heads beyond the largest power of two take the slopes between those of the others. */
export function alibiSlopes(heads: number, maxBias: number): Node {
  const regular = 2 ** Math.floor(Math.log2(checkInteger("heads", heads, 0)));
  return table(`alibi ${checkNumber("maxBias", maxBias)}`, "f32", [heads], (head) => {
    const steps = head < regular ? head + 1 : head - regular + 0.5;
    return 2 ** ((-maxBias * steps) / regular);
  });
}

// The attention primitive: its record, its reference, and the composition that gives its gradient.

export const EXTRAS = ["mask", "maskScales", "sinks"] as const;
type Extra = (typeof EXTRAS)[number];

export interface AttentionAttrs {
  readonly scale: number;
  /** The queries are the last of the live positions, and each sees the keys up to its own. */
  readonly causal: boolean;
  /** Unless this is 0, a scaled product `s` becomes `softcap * tanh(s / softcap)` before the mask is added. */
  readonly softcap: number;
  /** The inputs that follow the four that are always there. */
  readonly extras: readonly Extra[];
}

export function extrasOf<T>(inputs: readonly T[], { extras }: AttentionAttrs): Partial<Record<Extra, T>> {
  return Object.fromEntries(extras.map((name, index) => [name, inputs[4 + index]]));
}

/**
 * Inputs: queries [batch, heads, queries, depth], keys [batch, groups, keys, depth], values [batch, groups, keys,
 * width], live lengths [batch], and the extras: a mask [batch, heads, queries, keys] to add to the scores, its
 * scales [heads], and sinks [heads], each one more logit that has no value.
 * The result is [batch, queries, heads, width], the order that the next projection wants.
 */
export const attentionOp: Op<AttentionAttrs> = {
  name: "attention",
  kind: "opaque",
  infer: ([q, k, v]) => ({
    dtype: accumulator(q.dtype, k.dtype, v.dtype),
    shape: [q.shape[0], q.shape[2], q.shape[1], v.shape[3]],
  }),
  cost: (node, valuesOf) => attentionCost(node.inputs, valuesOf(node.inputs[3]), node.attrs),
  gradient: (g, node) => attentionGradient(g, node.inputs, node.attrs),
  reference(out, inputs, attrs) {
    const [q, k, v, lengths] = inputs;
    const { mask, maskScales, sinks } = extrasOf(inputs, attrs);
    const { scale, causal, softcap } = attrs;
    const capped = (score: number): number => (softcap === 0 ? score : softcap * Math.tanh(score / softcap));
    const [batch, heads, queries, depth] = q.shape;
    const width = v.shape[3];
    for (let item = 0; item < batch; item++) {
      const [length] = lengths.at(item).read();
      if (length < 0 || length > k.shape[2]) throw new IndexFault(length);
      for (let head = 0; head < heads; head++) {
        const group = Math.floor(head / (heads / k.shape[1]));
        const [keys, values] = [k.at(item, group).read(), v.at(item, group).read()];
        const [maskScale] = maskScales?.at(head).read() ?? [1];
        const [sink] = sinks?.at(head).read() ?? [Number.NEGATIVE_INFINITY];
        for (let query = 0; query < queries; query++) {
          const [row, added] = [q.at(item, head, query).read(), mask?.at(item, head, query).read()];
          const visible = Math.max(0, causal ? length - queries + query + 1 : length);
          const scores = new Float64Array(visible).map(
            (_, key) =>
              capped(scale * row.reduce((total, x, i) => total + x * keys[key * depth + i], 0)) +
              maskScale * (added?.[key] ?? 0),
          );
          const largest = scores.reduce((a, b) => Math.max(a, b), Math.max(sink, -Number.MAX_VALUE));
          const weights = scores.map((score) => Math.exp(score - largest));
          const total = weights.reduce((a, b) => a + b, Math.exp(sink - largest));
          const mixed = new Float64Array(width).map((_, i) =>
            total === 0 ? 0 : weights.reduce((sum, weight, key) => sum + weight * values[key * width + i], 0) / total,
          );
          out.at(item, query, head).write(mixed);
        }
      }
    }
  },
};

/** The two products, over the keys that each query sees. */
function attentionCost([q, k, v]: readonly Node[], lengths: Float64Array, { causal }: AttentionAttrs): OpCost {
  const [batch, heads, queries, depth] = q.shape;
  let [pairs, live] = [0, 0];
  for (const length of lengths) {
    const seeing = Math.min(queries, length);
    pairs += causal ? seeing * (length - (seeing - 1) / 2) : queries * length;
    live += length / (batch * k.shape[2] || 1);
  }
  return { flops: 2 * pairs * heads * (depth + v.shape[3]), partialReads: [k, v].map((x) => [x, live]) };
}

/** A hidden key stays out of the product, where it would make the scales' gradient NaN. */
function scaledMask(mask: Node, scales: Node | undefined): Node {
  if (scales === undefined) return mask;
  const isHidden = eq(mask, Number.NEGATIVE_INFINITY);
  return where(isHidden, Number.NEGATIVE_INFINITY, mul(where(isHidden, 0, mask), scales));
}

/** The same value from ordinary ops, whose gradients make the fused op's. */
function unfusedAttention(inputs: readonly Node[], attrs: AttentionAttrs): Node {
  const [q, k, v, lengths] = inputs;
  const { mask, maskScales, sinks } = extrasOf(inputs, attrs);
  const { scale, causal, softcap } = attrs;
  const [batch, heads, queries] = q.shape;
  const [, groups, keys] = k.shape;
  const grouped = (x: Node): Node => reshape(x, [batch, groups, heads / groups, queries, x.shape[3]]);
  const byHead = (x?: Node): Node | undefined => x && reshape(x, [groups, heads / groups, 1, 1]);
  const length = reshape(lengths, [batch, 1, 1, 1, 1]);
  const positions = iota(keys);
  // Rows past the live length may hold anything, NaN included.
  const live = (x: Node): Node =>
    where(lt(unsqueeze(positions, -1), length), unsqueeze(cast(x, accumulator(x.dtype)), 2), 0);
  const products = mul(dot(grouped(q), live(k)), scale / (softcap || 1));
  const capped = softcap === 0 ? products : mul(tanh(products), softcap);
  const scores = mask === undefined ? capped : add(capped, scaledMask(grouped(mask), byHead(maskScales)));
  const lastVisible = causal ? add(sub(length, queries), unsqueeze(iota(queries), -1)) : sub(length, 1);
  const weights = softmax(where(le(positions, lastVisible), scores, Number.NEGATIVE_INFINITY), -1, byHead(sinks));
  return transpose(reshape(dot(weights, transpose(live(v))), [batch, heads, queries, v.shape[3]]), 1, 2);
}

/** The backward pass holds about this many scores at a time, but takes enough queries to fill the product's tiles. */
const SCORES_PER_BLOCK = 2 ** 20;
const MIN_QUERY_BLOCK = 64;

/** Computes the scores again for one run of queries after another, so that the whole matrix never exists. */
function attentionGradient(g: Node, inputs: readonly Node[], attrs: AttentionAttrs): (Node | undefined)[] {
  const [batch, heads, queries] = inputs[0].shape;
  const keys = inputs[1].shape[2];
  const step = MIN_QUERY_BLOCK * Math.ceil(SCORES_PER_BLOCK / Math.max(1, batch * heads * keys * MIN_QUERY_BLOCK));
  const maskAt = attrs.extras.includes("mask") ? 4 + attrs.extras.indexOf("mask") : -1;
  const hasQueryAxis = (input: number): boolean => input === 0 || input === maskAt;
  const parts = inputs.map((): Node[] => []);

  for (let start = 0; start < queries; start += step) {
    const end = Math.min(queries, start + step);
    // Under a causal mask, the queries that follow these have keys of their own, which these do not see.
    const later = attrs.causal ? queries - end : 0;
    const seen = (x: Node, axis: number): Node => slice(x, axis, 0, Math.max(1, keys - later));
    const run = inputs.map((input, i) => (hasQueryAxis(i) ? slice(input, 2, start, end) : input));
    const gradients = gradientThrough(slice(g, 1, start, end), run, ([q, k, v, lengths, ...extras]) => {
      const cropped = extras.map((extra, i) => (4 + i === maskAt ? seen(extra, 3) : extra));
      return unfusedAttention([q, seen(k, 2), seen(v, 2), sub(lengths, later), ...cropped], attrs);
    });
    for (const [i, gradient] of gradients.entries()) {
      if (gradient === undefined) continue;
      if (hasQueryAxis(i) || start === 0) parts[i].push(gradient);
      else parts[i][0] = add(parts[i][0], gradient);
    }
  }
  return parts.map((pieces) => (pieces.length > 1 ? concat(pieces, 2) : pieces.at(0)));
}
