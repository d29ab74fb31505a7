// Runs each node's reference on intervals, in the graph as it was built: nothing is lowered, merged, fused or shared.
import { isQuantized } from "../../../src/dtypes/layout.js";
import { isBlockAligned } from "../../../src/graph/layout.js";
import type { Node } from "../../../src/graph/node.js";
import { enclosingLoop, nextNodeId, reachable, storageNodes } from "../../../src/graph/node.js";
import { attentionOp } from "../../../src/ops/attention.js";
import { literalOp } from "../../../src/ops/leaves.js";
import { poolGradientOp } from "../../../src/ops/pooling.js";
import type { CumsumAttrs } from "../../../src/ops/reduce.js";
import { attrsOf, carriesOf, endOp, isLoopNode, itemOp, stackedOp } from "../../../src/ops/scan.js";
import { select } from "../../../src/ops/strided.js";
import { substituteOp } from "../../../src/ops/triangular.js";
import { attention } from "./attention.js";
import { computed, converted } from "./conversion.js";
import { elementwise } from "./elementwise.js";
import { fft } from "./fft.js";
import {
  type Bounds,
  decoded,
  evaluate,
  exactly,
  type Failures,
  isExact,
  monotone,
  orFlushed,
  seenAs,
  settled,
  unknown,
} from "./interval.js";
import { inAnyOrder } from "./pooling.js";
import { product } from "./product.js";
import { recurrence, substitution } from "./recurrences.js";
import { contracted, products, sums } from "./sums.js";

/** For the ops that take indices: which operand they are, and the largest that is in range. */
const INDICES: Readonly<Record<string, [operand: number, largest: (inputs: readonly Node[], node: Node) => number]>> = {
  ...Object.fromEntries(["getRows", "setRows", "addRows"].map((name) => [name, [1, ([x]) => x.shape[x.rank - 2] - 1]])),
  attention: [3, ([, keys]) => keys.shape[2]],
  expertDot: [2, ([, experts]) => experts.shape[0] - 1],
  expertWeightGradient: [2, (_, { shape }) => shape[0] - 1],
};

/** Whether the node's indices, if it has any, are known and in range. */
function checkIndices(node: Node, operands: readonly Bounds[], failures: Failures): boolean {
  if (!(node.op.name in INDICES)) return true;
  const [operand, largestOf] = INDICES[node.op.name];
  const [{ low, high }, largest] = [operands[operand], largestOf(node.inputs, node)];
  const mayStray = low.some((least, i) => least < 0 || high[i] > largest);
  if (mayStray) failures.possible.add("INDEX");
  if (low.some((least, i) => least > largest || high[i] < 0)) failures.certain.add("INDEX");
  return low === high && !mayStray;
}

/** An operand's values, once they are stored in the node's dtype. */
function asStored(node: Node, index: number, operands: readonly Bounds[], failures: Failures): Bounds {
  const input = node.inputs[index];
  const isSame = input.dtype === node.dtype && isBlockAligned(input, input.dtype);
  return isSame ? operands[index] : converted(node.dtype, operands[index], failures);
}

function boundsOf(node: Node, operands: readonly Bounds[], failures: Failures): Bounds {
  const [first] = node.inputs;
  const last = operands.length - 1;
  const result = (bounds: Bounds): Bounds => computed(node.dtype, bounds, failures);
  if (!checkIndices(node, operands, failures)) {
    if (isQuantized(node.dtype)) asStored(node, last, operands, failures);
    return unknown(node.size);
  }
  if (node.is(attentionOp)) return result(attention(node, operands));
  if (node.is(substituteOp)) return result(substitution(node, operands));
  switch (node.op.name) {
    case "empty":
      return unknown(node.size);
    case "copy":
      return asStored(node, 0, operands, failures);
    case "asStridedScatter":
    case "setRows":
      return settled(monotone(node, operands.with(last, asStored(node, last, operands, failures))));
    case "getRows":
    case "narrowIndices":
    case "max":
    case "min":
      return settled(extremesOrMoves(node, operands));
    case "sum":
      return result(sums(node, operands, first.size / node.size));
    case "prod":
      return result(product(node, operands[0]));
    case "fft":
      return result(fft(node, operands));
    case "cumsum":
      return result(sums(node, operands, first.shape[(node.attrs as CumsumAttrs).axis]));
    case "addRows":
      return result(sums(node, operands, node.inputs[1].shape.at(-1) as number, 1));
    case "recurrence":
    case "recurrenceGradient":
      return result(recurrence(node, operands));
    case "dot":
    case "expertDot":
    case "expertWeightGradient":
    case "conv":
    case "convWeightGradient":
      return result(products(node, operands));
  }
  if (node.op.kind === "map") return result(elementwise(node, operands));
  // Sorting is exact, and custom ops run the same code on every backend.
  const lows = operands.map(({ low }) => low);
  return operands.every(isExact) ? result(exactly(evaluate(node, lows))) : unknown(node.size);
}

/** An unknown element may be NaN, which would win, so the maximum of it and Infinity is unknown too. */
function extremesOrMoves(node: Node, operands: readonly Bounds[]): Bounds {
  const result = monotone(node, operands);
  if (isExact(result) || node.op.kind !== "reduce") return result;
  const winner = node.op.name === "max" ? 1 : -1;
  const [{ low, high }] = operands;
  const tainted = evaluate(node, [low.map((x, i) => (high[i] - x === Number.POSITIVE_INFINITY ? winner : 0))]);
  const all = unknown(1);
  return {
    low: result.low.map((x, i) => (tainted[i] ? all.low[0] : x)),
    high: result.high.map((x, i) => (tainted[i] ? all.high[0] : x)),
  };
}

/** The bounds of each value, given those of the variables. `flushes` allows for a backend that zeroes subnormals. */
export function boundsOfGraph(
  values: readonly Node[],
  state: ReadonlyMap<Node, Bounds>,
  failures: Failures,
  flushes: boolean,
): Bounds[] {
  const known = new Map<Node, Bounds>();
  const read = (node: Node): Bounds => {
    if (node.size === 0) return exactly(new Float64Array());
    const bounds = known.get(node.storage) as Bounds;
    return node.isWhole ? bounds : seenAs(node, bounds);
  };
  const operandsOf = ({ op, inputs }: Node): Bounds[] => {
    const [terms] = inputs;
    if (op.name !== "sum" || terms.size === 0 || terms.storage.op.name !== "mul") return inputs.map(read);
    const { storage } = terms;
    return [seenAs(terms, contracted(storage, storage.inputs.map(read), read(storage)))];
  };
  // What only an empty value needs is never computed, and so cannot fail.
  const storages = (nodes: readonly Node[]): Node[] => nodes.filter(({ size }) => size > 0).map((x) => x.storage);
  // A result's storage is computed all the same, however little of it the result shows.
  const roots = storages(values.map(({ storage }) => storage));
  const nodes = reachable(roots, ({ inputs }) => storages(inputs));
  /** A fused kernel may round as any backend of the op's parts may. */
  const boundsOfParts = (node: Node): Bounds | undefined => {
    const { op, inputs, attrs } = node;
    const firstId = nextNodeId();
    const value = op.decompose?.(inputs, attrs);
    for (const part of value ? storageNodes([value], firstId) : []) if (part.size > 0) bound(part);
    if (value && node.is(poolGradientOp)) return inAnyOrder(node, read(inputs[0]), read(value));
    return value && read(value);
  };
  const bound = (node: Node): void => {
    const given = node.is(literalOp) ? exactly(decoded(node.dtype, node.attrs.bytes)) : state.get(node);
    const bounds = given ?? boundsOfParts(node) ?? boundsOf(node, operandsOf(node), failures);
    known.set(node, flushes ? orFlushed(bounds) : bounds);
  };
  const runBlock = (loop: Node | undefined): void => {
    for (const node of nodes) {
      if (node.is(endOp) && enclosingLoop(node.inputs[0]) === loop) runLoop(node);
      if (node.loop !== loop || isLoopNode(node)) continue;
      bound(node);
    }
  };
  const runLoop = (end: Node): void => {
    const [head] = end.inputs;
    const { length, reverse } = attrsOf(head);
    const carries = carriesOf(end);
    const results = nodes.filter((node) => node.op.loopRole === "result" && node.inputs[0] === end);
    const stacks = results.filter((result) => result.is(stackedOp));
    for (const stack of stacks) known.set(stack, unknown(stack.size));
    for (const { carry } of carries) known.set(carry, read(carry.inputs[1]));
    for (let step = 0; step < length; step++) {
      const index = reverse ? length - 1 - step : step;
      for (const item of nodes.filter((node) => node.is(itemOp) && node.loop === head))
        known.set(item, read(select(item.inputs[1], 0, index)));
      runBlock(head);
      for (const stack of stacks) {
        const [all, { low, high }] = [known.get(stack) as Bounds, read(stack.inputs[1])];
        all.low.set(low, index * low.length);
        all.high.set(high, index * high.length);
      }
      const next = carries.map((each) => read(each.next));
      for (const [i, { carry }] of carries.entries()) known.set(carry, next[i]);
    }
    for (const result of results)
      known.set(result, stacks.includes(result) ? settled(known.get(result) as Bounds) : read(result.inputs[1]));
  };
  runBlock(undefined);
  return values.map(read);
}
