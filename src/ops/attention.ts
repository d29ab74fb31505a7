import { checkInteger, checkNumber } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { elementCount } from "../dtypes/layout.js";
import { broadcastShapes, broadcastsTo, formatShape, type Shape } from "../graph/layout.js";
import { apply, type Node } from "../graph/node.js";
import { attentionOp, EXTRAS } from "./attention-op.js";
import { checkRank, checkReal } from "./checks.js";
import { where } from "./compare.js";
import { table } from "./leaves.js";
import { asIndices } from "./rows.js";
import { expand, full, reshape, transpose } from "./views.js";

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

function fitted(name: string, x: Node, shape: Shape): Node {
  if (x.rank > shape.length || !broadcastsTo(x.shape, shape)) {
    refuse("SHAPE", `${name} must broadcast to ${formatShape(shape)}, but has shape ${formatShape(x.shape)}`);
  }
  return expand(x, shape);
}

function addedMask(mask: Node): Node {
  if (mask.dtype === "bool") return where(mask, 0, Number.NEGATIVE_INFINITY);
  checkReal("a mask that is not bool", mask);
  return mask;
}

function perHead(name: string, x: Node, heads: number): Node {
  checkReal(name, x);
  return fitted(`${name}, one for each head,`, x, [heads]);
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
    reshape(fitted(name, x, [...batch, ...inner]), [elementCount(batch), ...inner]);

  const lengths =
    typeof length === "number" ? full([], checkInteger("length", length, 0), "i32") : asIndices("length", length);
  const inputs = [q, k, v].map((x) => flat("an operand", x, x.shape.slice(-3)));
  inputs.push(flat("length", lengths.size === 1 ? reshape(lengths, []) : lengths, []));
  const given = {
    mask: mask && flat("the mask", addedMask(mask), [heads, queries, keys]),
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
