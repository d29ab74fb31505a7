// Scaled dot-product attention with grouped-query heads. The forward and the backward pass are one primitive each, which
// backends run as flash attention. Without a kernel, the backward pass recomputes the scores from ordinary ops, a block
// of queries at a time, so nothing holds the whole score matrix.
import { checkInteger, checkNumber } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { elementCount } from "../dtypes/layout.js";
import { broadcastShapes, broadcastsTo, formatShape, type Shape } from "../graph/layout.js";
import { apply, type Node, type Op, type OpCost } from "../graph/node.js";
import { gradientThrough } from "./autograd.js";
import { accumulator, cast } from "./cast.js";
import { checkRank, checkReal } from "./checks.js";
import { add, eq, gt, le, logicalAnd, lt, minimum, mul, remainder, sub, tanh, where } from "./elementwise.js";
import { asIndices, IndexOutOfRange, takeRows } from "./indexing.js";
import { constantOp, iota, table } from "./leaves.js";
import { dot } from "./matmul.js";
import { concat } from "./rearrange.js";
import { cumsum } from "./reduce.js";
import { softmax } from "./softmax.js";
import { slice } from "./strided.js";
import { expand, full, reshape, transpose, unsqueeze } from "./views.js";

export interface AttentionSettings {
  readonly scale?: number;
  readonly causal?: boolean;
  readonly window?: number;
  /** See `AttentionAttrs.ring`. `length` then counts every position so far. */
  readonly ring?: boolean;
  readonly length?: Node | number;
  readonly mask?: Node;
  readonly maskScales?: Node;
  readonly sinks?: Node;
  /** Zero for none. */
  readonly softcap?: number;
}

/** Each operand is `[...batch, heads, positions, size]`. Checks them, and flattens the batch axes for the primitive. */
export function attention(q: Node, k: Node, v: Node, settings: AttentionSettings): Node {
  const batch = checkOperands(q, k, v);
  const [heads, queries, depth] = q.shape.slice(-3);
  const keys = k.shape[k.rank - 2];
  const { length = keys, mask, maskScales, sinks, causal = false, ring = false } = settings;
  const reach = settings.window === undefined ? 0 : checkInteger("window", settings.window, 1);
  const window = ring || reach < (causal ? keys : Math.max(keys, queries)) ? reach : 0;
  const scale = checkNumber("scale", settings.scale ?? 1 / Math.sqrt(depth));
  const softcap = checkNumber("softcap", settings.softcap ?? 0);
  if (!Number.isFinite(softcap)) refuse("ARGUMENT", `softcap must be finite, not ${softcap}; leave it out for none`);
  if (maskScales !== undefined && mask === undefined) refuse("ARGUMENT", "maskScales needs a mask to multiply");
  const flat = (name: string, x: Node, inner: Shape): Node =>
    reshape(broadcastOperand(name, x, [...batch, ...inner]), [elementCount(batch), ...inner]);

  const counted =
    typeof length === "number" ? full([], checkInteger("length", length, 0), "i32") : asIndices("length", length);
  // Only distances matter under a window, so all but the first turn of a ring can be left out.
  const lengths = ring ? minimum(counted, add(remainder(counted, keys), keys)) : counted;
  const inputs = [q, k, v].map((x) => flat("an operand", x, x.shape.slice(-3)));
  inputs.push(flat("length", lengths.size === 1 ? reshape(lengths, []) : lengths, []));
  const given = {
    mask: mask && flat("the mask", additiveMask(mask), [heads, queries, keys]),
    maskScales: maskScales && perHead("maskScales", maskScales, heads),
    sinks: sinks && perHead("sinks", sinks, heads),
  };
  const extras = EXTRAS.filter((name) => given[name] !== undefined);
  inputs.push(...extras.map((name) => given[name] as Node));
  const output = apply(attentionOp, inputs, { scale, causal: Boolean(causal), window, ring, softcap, extras });
  return transpose(reshape(output, [...batch, ...output.shape.slice(1)]), -3, -2);
}

function checkOperands(q: Node, k: Node, v: Node): Shape {
  checkOperand("the queries", q);
  checkOperand("the keys", k);
  checkOperand("the values", v);
  const fail = (rule: string): never => {
    const shapes = `queries ${formatShape(q.shape)}, keys ${formatShape(k.shape)} and values ${formatShape(v.shape)}`;
    refuse("SHAPE", `${shapes} do not fit: ${rule}. Each is [...batch, heads, positions, size]`);
  };
  const [[heads, , depth], [kvHeads, keys, keyDepth], [valueHeads, values]] = [q, k, v].map((x) => x.shape.slice(-3));
  if (depth !== keyDepth || depth === 0) fail("queries and keys need the same size, above 0");
  if (kvHeads !== valueHeads || keys !== values) fail("keys and values need the same heads and positions");
  if (heads % kvHeads !== 0) fail("the queries' heads must be a multiple of the keys'");
  return broadcastShapes([q, k, v].map((x) => x.shape.slice(0, -3))) ?? fail("their batch axes do not broadcast");
}

function checkOperand(name: string, x: Node): void {
  checkReal(name, x);
  checkRank(name, x, 3);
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

/** ALiBi's slope for each head. Heads beyond the largest power of two take slopes halfway between the others. */
export function alibiSlopes(heads: number, maxBias: number): Node {
  const powerOfTwo = 2 ** Math.floor(Math.log2(checkInteger("heads", heads, 0)));
  return table(`alibi ${checkNumber("maxBias", maxBias)}`, "f32", [heads], (head) => {
    const steps = head < powerOfTwo ? head + 1 : head - powerOfTwo + 0.5;
    return 2 ** ((-maxBias * steps) / powerOfTwo);
  });
}

const EXTRAS = ["mask", "maskScales", "sinks"] as const;
type Extra = (typeof EXTRAS)[number];

export interface AttentionAttrs {
  readonly scale: number;
  /** The queries are the last of the `length` valid positions, and each attends to the keys up to its own. */
  readonly causal: boolean;
  /** Unless this is 0, a query attends only to keys less than this far away. Without `causal`, query `i` is at key `i`. */
  readonly window: number;
  /**
   * The keys and values are a ring: position `p` is in row `p % keys`, and a length may reach twice the keys. They are
   * a multiple of `RING_GRAIN`, and hold every query's causal window. There is no mask, no f64 and no gradient.
   */
  readonly ring: boolean;
  /** Unless this is 0, a score `s` becomes `softcap * tanh(s / softcap)` before the mask is added. */
  readonly softcap: number;
  /** The optional inputs that are present, in order, after the four required ones. */
  readonly extras: readonly Extra[];
}

/** A block of keys never straddles the end of a ring. */
export const RING_GRAIN = 64;

/** The positions that a query attends to. The range may be empty or inverted. */
function visibleRange({ causal, window }: AttentionAttrs, query: number, queries: number, length: number): number[] {
  const position = causal ? length - queries + query : query;
  const end = causal ? position + 1 : Math.min(length, window ? position + window : length);
  return [window ? Math.max(0, position - window + 1) : 0, end];
}

export function extrasOf<T>(inputs: readonly T[], { extras }: AttentionAttrs): Partial<Record<Extra, T>> {
  return Object.fromEntries(extras.map((name, index) => [name, inputs[4 + index]]));
}

/**
 * Inputs: queries [batch, heads, queries, depth], keys [batch, kvHeads, keys, depth], values [batch, kvHeads, keys,
 * width] and valid KV lengths [batch]. The optional ones are an additive mask [batch, heads, queries, keys], its scales
 * [heads], and attention sinks [heads], which are logits that count only in the softmax's denominator.
 * The result is [batch, queries, heads, width], the order that the output projection reads.
 */
export const attentionOp: Op<AttentionAttrs> = {
  name: "attention",
  kind: "opaque",
  infer: ([q, k, v]) => ({
    dtype: accumulator(q.dtype, k.dtype, v.dtype),
    shape: [q.shape[0], q.shape[2], q.shape[1], v.shape[3]],
  }),
  cost: (node, valuesOf) => attentionCost(node.inputs, valuesOf(node.inputs[3]), node.attrs),
  gradient: attentionGradient,
  reference(out, inputs, attrs) {
    const [q, k, v, lengths] = inputs;
    const { mask, maskScales, sinks } = extrasOf(inputs, attrs);
    const { scale, ring, softcap } = attrs;
    const rows = k.shape[2];
    const capped = (score: number): number => (softcap === 0 ? score : softcap * Math.tanh(score / softcap));
    const [batch, heads, queries, depth] = q.shape;
    const width = v.shape[3];
    for (let item = 0; item < batch; item++) {
      const [length] = lengths.at(item).read();
      if (length < 0 || length > (ring ? 2 * rows : rows)) throw new IndexOutOfRange(length);
      for (let head = 0; head < heads; head++) {
        const kvHead = Math.floor(head / (heads / k.shape[1]));
        const [keys, values] = [k.at(item, kvHead).read(), v.at(item, kvHead).read()];
        const [maskScale] = maskScales?.at(head).read() ?? [1];
        const [sink] = sinks?.at(head).read() ?? [Number.NEGATIVE_INFINITY];
        for (let query = 0; query < queries; query++) {
          const [row, maskRow] = [q.at(item, head, query).read(), mask?.at(item, head, query).read()];
          const [start, end] = visibleRange(attrs, query, queries, length);
          const rowOf = (index: number): number => (start + index) % rows;
          const scores = new Float64Array(Math.max(0, end - start)).map((_, index) => {
            const key = rowOf(index);
            const score = scale * row.reduce((total, x, i) => total + x * keys[key * depth + i], 0);
            return capped(score) + maskScale * (maskRow?.[key] ?? 0);
          });
          const rowMax = scores.reduce((a, b) => Math.max(a, b), Math.max(sink, -Number.MAX_VALUE));
          const weights = scores.map((score) => Math.exp(score - rowMax));
          const total = weights.reduce((a, b) => a + b, Math.exp(sink - rowMax));
          const output = new Float64Array(width).map((_, i) =>
            total === 0
              ? 0
              : weights.reduce((sum, weight, index) => sum + weight * values[rowOf(index) * width + i], 0) / total,
          );
          out.at(item, query, head).write(output);
        }
      }
    }
  },
};

/** Counts the two matmuls, QK^T and PV, over the keys that each query attends to. */
export function attentionCost([q, k, v]: readonly Node[], lengths: Float64Array, attrs: AttentionAttrs): OpCost {
  const [batch, heads, queries, depth] = q.shape;
  let [pairs, valid] = [0, 0];
  for (const length of lengths) {
    let [first, last] = [length, 0];
    for (let query = 0; query < queries; query++) {
      const [start, end] = visibleRange(attrs, query, queries, length);
      pairs += Math.max(0, end - start);
      [first, last] = [Math.min(first, start), Math.max(last, end)];
    }
    valid += Math.max(0, last - first) / (batch * k.shape[2] || 1);
  }
  return { flops: 2 * pairs * heads * (depth + v.shape[3]), partialReads: [k, v].map((x) => [x, valid]) };
}

/** A fused kernel's lanes run along the queries, so for this few the composition is faster, and as small. */
const FEW_QUERIES = 8;

function attentionGradient(
  g: Node,
  node: Node<AttentionAttrs>,
  needed: (input: Node) => boolean,
): (Node | undefined)[] {
  const { attrs } = node;
  if (attrs.ring) refuse("UNSUPPORTED", "attention over a ring of keys has no gradient");
  const [q, k, , lengths] = node.inputs;
  const positions = iota(Math.max(q.shape[2], k.shape[2] + 1));
  const inputs = node.inputs.with(3, checkedLengths(lengths, k.shape[2], positions));
  const { mask, maskScales } = extrasOf(inputs, attrs);
  if (q.shape[2] <= FEW_QUERIES || [mask, maskScales].some((x) => x && needed(x)))
    return composedGradients(g, inputs, positions, attrs);

  const packed = apply(attentionGradientOp, [...inputs, g, positions], attrs);
  let end = 0;
  return inputs.map((input, i) => {
    if (!isPacked(i, attrs)) return undefined;
    end += input.size;
    return reshape(slice(packed, 0, end - input.size, end), input.shape);
  });
}

/** Gathering from 0..keys is the bounds check. A backward pass needs it too, since the forward pass need not run. */
function checkedLengths(lengths: Node, keys: number, counting: Node): Node {
  const { storage } = lengths;
  if (storage.is(constantOp) && storage.attrs.value >= 0 && storage.attrs.value <= keys) return lengths;
  return reshape(takeRows(unsqueeze(slice(counting, 0, 0, keys + 1), -1), lengths), lengths.shape);
}

const isPacked = (input: number, { extras }: AttentionAttrs): boolean => input < 3 || extras[input - 4] === "sinks";

/**
 * Takes attention's inputs, its result's gradient, and 0, 1, 2... for the queries' and the keys' positions. Gives the
 * gradients of the queries, the keys, the values and any sinks, flattened and joined.
 */
export const attentionGradientOp: Op<AttentionAttrs> = {
  name: "attentionGradient",
  kind: "opaque",
  infer: (inputs, attrs) => ({
    dtype: inputs[inputs.length - 2].dtype,
    shape: [inputs.reduce((size, input, i) => size + (isPacked(i, attrs) ? input.size : 0), 0)],
  }),
  gradient: (g, { inputs, attrs }) => gradientThrough(g, inputs, (aliases) => packedGradients(aliases, attrs)),
  decompose: packedGradients,
};

function packedGradients(inputs: readonly Node[], attrs: AttentionAttrs): Node {
  const [g, positions] = inputs.slice(-2);
  const flattened = composedGradients(g, inputs.slice(0, -2), positions, attrs).flatMap((gradient, i) =>
    isPacked(i, attrs) ? [reshape(gradient ?? full(inputs[i].shape, 0), [inputs[i].size])] : [],
  );
  return concat(flattened, 0, g.dtype);
}

/** A composition holds about this many scores at a time, but takes enough queries to fill the GEMM's tiles. */
const SCORES_PER_BLOCK = 2 ** 20;
const MIN_QUERY_BLOCK = 64;

/** A range of queries, and attention's inputs for them. */
interface QueryBlock {
  readonly start: number;
  readonly end: number;
  readonly inputs: readonly Node[];
  attend(inputs: readonly Node[]): Node;
}

const hasQueryAxis = (input: number, { extras }: AttentionAttrs): boolean =>
  input === 0 || extras[input - 4] === "mask";

function queryBlocks(inputs: readonly Node[], positions: Node, attrs: AttentionAttrs): QueryBlock[] {
  const [batch, heads, queries] = inputs[0].shape;
  const keys = inputs[1].shape[2];
  const blockSize = MIN_QUERY_BLOCK * Math.ceil(SCORES_PER_BLOCK / Math.max(1, batch * heads * keys * MIN_QUERY_BLOCK));
  const { storage: lengthsGiven } = inputs[3];
  const hasAllKeys = lengthsGiven.is(constantOp) && lengthsGiven.attrs.value === keys;
  return Array.from({ length: Math.ceil(queries / blockSize) }, (_, index) => {
    const [start, end] = [index * blockSize, Math.min(queries, (index + 1) * blockSize)];
    // Under a causal mask, this block never attends to the keys of later queries, so those are cut off.
    const later = attrs.causal ? queries - end : 0;
    const visibleKeys = (x: Node, axis: number): Node => slice(x, axis, 0, Math.max(1, keys - later));
    return {
      start,
      end,
      inputs: inputs.map((input, i) => (hasQueryAxis(i, attrs) ? slice(input, 2, start, end) : input)),
      attend([q, k, v, lengths, ...extras]) {
        const cropped = extras.map((extra, i) => (attrs.extras[i] === "mask" ? visibleKeys(extra, 3) : extra));
        const visible = [q, visibleKeys(k, 2), visibleKeys(v, 2), sub(lengths, later), ...cropped];
        return unfusedAttention(visible, positions, attrs, start, hasAllKeys && later < keys);
      },
    };
  });
}

/** The forward pass from ordinary ops, for f64, which has no flash attention. */
export function composedAttention({ dtype, shape, inputs, attrs }: Node<AttentionAttrs>): Node {
  const [queries, keys] = [shape[1], inputs[1].shape[2]];
  // Not `iota`, since lowering cannot add a literal to the graph.
  const counting = sub(cumsum(full([Math.max(queries, keys + 1)], 1, "i32"), 0), 1);
  const operands = inputs.map((x, i) => (i < 3 ? cast(x, dtype) : i === 3 ? checkedLengths(x, keys, counting) : x));
  // With no keys, every length is zero, and so is the result.
  if (keys === 0) return expand(cast(reshape(operands[3], [-1, 1, 1, 1]), dtype), shape);
  const blocks = queryBlocks(operands, counting, attrs).map((block) => block.attend(block.inputs));
  return blocks.length === 1 ? blocks[0] : concat(blocks, 1);
}

/** Recomputes the scores for one block of queries at a time. */
function composedGradients(
  g: Node,
  inputs: readonly Node[],
  positions: Node,
  attrs: AttentionAttrs,
): (Node | undefined)[] {
  const parts = inputs.map((): Node[] => []);
  for (const { start, end, inputs: block, attend } of queryBlocks(inputs, positions, attrs)) {
    const gradients = gradientThrough(slice(g, 1, start, end), block, attend);
    for (const [i, gradient] of gradients.entries()) {
      if (gradient === undefined) continue;
      if (hasQueryAxis(i, attrs) || start === 0) parts[i].push(gradient);
      else parts[i][0] = add(parts[i][0], gradient);
    }
  }
  return parts.map((blocks) => (blocks.length > 1 ? concat(blocks, 2) : blocks.at(0)));
}

/**
 * Attention from ordinary ops, which is differentiated to give the primitive's VJP. With `hasAllKeys`, every key is
 * known to be valid. `counting` has 0, 1, 2... for at least every query and key, and this block's queries start at `first`.
 */
function unfusedAttention(
  inputs: readonly Node[],
  counting: Node,
  attrs: AttentionAttrs,
  first: number,
  hasAllKeys: boolean,
): Node {
  const [q, k, v, lengths] = inputs;
  const { mask, maskScales, sinks } = extrasOf(inputs, attrs);
  const { scale, causal, window, softcap } = attrs;
  const [batch, heads, queries] = q.shape;
  const [, kvHeads, keys] = k.shape;
  const grouped = (x: Node): Node => reshape(x, [batch, kvHeads, heads / kvHeads, queries, x.shape[3]]);
  const byHead = (x?: Node): Node | undefined => x && reshape(x, [kvHeads, heads / kvHeads, 1, 1]);
  const length = reshape(lengths, [batch, 1, 1, 1, 1]);
  const positions = slice(counting, 0, 0, keys);
  // KV rows past the valid length may hold anything, NaN included.
  const valid = (x: Node): Node => {
    const rows = unsqueeze(cast(x, accumulator(x.dtype)), 2);
    return hasAllKeys ? rows : where(lt(unsqueeze(positions, -1), length), rows, 0);
  };
  const logits = mul(dot(grouped(q), valid(k)), scale / (softcap || 1));
  const capped = softcap === 0 ? logits : mul(tanh(logits), softcap);
  const scores = mask === undefined ? capped : add(capped, scaledMask(grouped(mask), byHead(maskScales)));
  const indices = unsqueeze(slice(counting, 0, first, first + queries), -1);
  const own = causal ? add(sub(length, first + queries), indices) : indices;
  const limit = causal || !window ? length : minimum(length, add(own, window));
  const isBefore = causal ? le(positions, own) : lt(positions, limit);
  const isVisible = window ? logicalAnd(isBefore, gt(positions, sub(own, window))) : isBefore;
  const weights = softmax(where(isVisible, scores, Number.NEGATIVE_INFINITY), -1, byHead(sinks));
  return transpose(reshape(dot(weights, transpose(valid(v))), [batch, heads, queries, v.shape[3]]), 1, 2);
}

/** A masked entry stays out of the multiplication, where its -Infinity would make the scales' gradient NaN. */
function scaledMask(mask: Node, scales: Node | undefined): Node {
  if (scales === undefined) return mask;
  const isMasked = eq(mask, Number.NEGATIVE_INFINITY);
  return where(isMasked, Number.NEGATIVE_INFINITY, mul(where(isMasked, 0, mask), scales));
}
