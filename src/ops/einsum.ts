// Einstein summation. The equation gives each axis a label. Diagonals and broadcast axes become views, and the operands
// are then contracted in pairs, each pair by one matmul.
import { refuseArgument } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { elementCount } from "../dtypes/layout.js";
import { denseStrides, formatShape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { accumulator, cast } from "./cast.js";
import { isReal } from "./checks.js";
import { mul } from "./elementwise.js";
import { dot } from "./matmul.js";
import { sum } from "./reduce.js";
import { asStrided } from "./strided.js";
import { permute, reshape, squeeze, unsqueeze } from "./views.js";

/** A letter, or for an axis under the ellipsis, its position from the ellipsis's end: -1 is the last. */
type Label = string | number;
type Labels = readonly Label[];
type Sizes = ReadonlyMap<Label, number>;

/** An operand or an intermediate result, with a distinct label on each axis. */
interface LabelledNode {
  readonly node: Node;
  readonly labels: Labels;
}

const ELLIPSIS = "...";
/** Up to this many operands, every contraction order is tried. */
const MAX_SEARCHED = 5;

/** `torch.einsum`. With any floating-point operand the result is f32 or f64, as a matmul's is. */
export function einsum(equation: string, operands: readonly Node[]): Node {
  const { inputs, output } = parseEquation(equation, operands);
  const sizes = labelSizes(inputs, operands);
  const dtypes = operands.map(({ dtype }) => dtype);
  const dtype = dtypes.some(isReal) ? accumulator(...dtypes) : undefined;
  const distinct = operands.map((x, i) =>
    withDistinctLabels(dtype && !isReal(x.dtype) ? cast(x, dtype) : x, inputs[i]),
  );
  const broadcast = distinct.map(withoutUnitAxes);
  const kept = output.filter((label) => sizes.get(label) !== 1);
  let terms = broadcast.map((term, i) => summedTo(term, labelsOf(broadcast.toSpliced(i, 1)).concat([kept]).flat()));

  for (const { pair, labels } of contractionOrder(labelsOf(terms), kept, sizes).contractions) {
    const result = contract(terms[pair[0]], terms[pair[1]], labels, kept, sizes);
    terms = [...terms.filter((_, i) => !pair.includes(i)), result];
  }
  const result = reshape(inOrder(terms[0], kept), shapeOf(output, sizes));
  return dtype ? cast(result, dtype) : result;
}

const labelsOf = (terms: readonly LabelledNode[]): Labels[] => terms.map(({ labels }) => labels);
const shapeOf = (labels: Labels, sizes: Sizes): number[] => labels.map((label) => sizes.get(label) as number);
const countOf = (labels: Labels, sizes: Sizes): number => elementCount(shapeOf(labels, sizes));
const union = (a: Labels, b: Labels): Label[] => [...new Set([...a, ...b])];

// Parsing

/** The letters of one operand or of the output, with any ellipsis among them. */
function subscriptsOf(text: string, equation: string): string[] {
  const subscripts: string[] = text.match(/\.\.\.|\S/gu) ?? [];
  const bad = subscripts.find((subscript) => subscript !== ELLIPSIS && !/^[a-zA-Z]$/.test(subscript));
  if (bad !== undefined) {
    refuse("ARGUMENT", `"${bad}" in "${equation}" is no subscript: use a letter for each axis, and "..." for several`);
  }
  if (subscripts.indexOf(ELLIPSIS) !== subscripts.lastIndexOf(ELLIPSIS)) {
    refuse("ARGUMENT", `"${text.trim()}" in "${equation}" has more than one ellipsis`);
  }
  return subscripts;
}

function withEllipsisExpanded(subscripts: readonly string[], rank: number): Label[] {
  const covered = Array.from({ length: rank }, (_, i) => i - rank);
  return subscripts.flatMap((subscript): Label[] => (subscript === ELLIPSIS ? covered : [subscript]));
}

function parseEquation(equation: string, operands: readonly Node[]): { inputs: Labels[]; output: Labels } {
  if (typeof equation !== "string") refuseArgument("the equation", 'a string, such as "ij,jk->ik"', equation);
  const [left, right, ...surplus] = equation.split("->");
  if (surplus.length > 0) refuse("ARGUMENT", `"${equation}" has more than one "->"`);
  const terms = left.split(",").map((text) => subscriptsOf(text, equation));
  if (terms.length !== operands.length) {
    refuse(
      "ARGUMENT",
      `the number of operands is ${terms.length} in "${equation}", but ${operands.length} in the call`,
    );
  }
  const ellipsisRanks = terms.map((subscripts, i) => {
    const hasEllipsis = subscripts.includes(ELLIPSIS);
    const named = subscripts.length - Number(hasEllipsis);
    const { rank, shape } = operands[i];
    if (hasEllipsis ? rank >= named : rank === named) return rank - named;
    const needs = `"${subscripts.join("")}" needs rank ${named}${hasEllipsis ? " or more" : ""}`;
    return refuse("SHAPE", `${needs}, but operand ${i} has shape ${formatShape(shape)}`);
  });

  const letters = terms.flat().filter((subscript) => subscript !== ELLIPSIS);
  const occursOnce = (letter: string): boolean => letters.indexOf(letter) === letters.lastIndexOf(letter);
  const output = right === undefined ? [ELLIPSIS, ...letters.filter(occursOnce).sort()] : subscriptsOf(right, equation);
  for (const [i, subscript] of output.entries()) {
    if (output.indexOf(subscript) < i) refuse("ARGUMENT", `the output of "${equation}" has "${subscript}" twice`);
    if (subscript !== ELLIPSIS && !letters.includes(subscript)) {
      refuse("ARGUMENT", `the output of "${equation}" has "${subscript}", which no operand has`);
    }
  }
  return {
    inputs: terms.map((subscripts, i) => withEllipsisExpanded(subscripts, ellipsisRanks[i])),
    output: withEllipsisExpanded(output, Math.max(...ellipsisRanks)),
  };
}

/** Size 1 broadcasts between operands, but not within one. */
function labelSizes(inputs: readonly Labels[], operands: readonly Node[]): Sizes {
  const sizes = new Map<Label, number>();
  const sources = new Map<Label, number>();
  const describe = (i: number): string => `operand ${i}, of shape ${formatShape(operands[i].shape)}`;
  for (const [i, labels] of inputs.entries()) {
    const { shape } = operands[i];
    for (const [axis, label] of labels.entries()) {
      const name = typeof label === "string" ? `"${label}"` : `axis ${label} of "..."`;
      const [size, known = 1] = [shape[axis], sizes.get(label)];
      if (size !== shape[labels.indexOf(label)]) {
        refuse("SHAPE", `${name} is repeated on axes of different sizes in ${describe(i)}`);
      }
      if (known === 1) {
        sizes.set(label, size);
        sources.set(label, i);
      } else if (size !== 1 && size !== known) {
        const first = `${name} has size ${known} in ${describe(sources.get(label) as number)}`;
        refuse("SHAPE", `${first}, but ${size} in ${describe(i)}`);
      }
    }
  }
  return sizes;
}

// One operand

/** A repeated label takes a diagonal. */
function withDistinctLabels(x: Node, given: Labels): LabelledNode {
  const labels = union(given, []);
  if (labels.length === given.length) return { node: x, labels };
  const dense = denseStrides(x.shape);
  const shape = labels.map((label) => x.shape[given.indexOf(label)]);
  const strides = labels.map((label) => dense.reduce((total, step, i) => total + (given[i] === label ? step : 0), 0));
  return { node: asStrided(x, { shape, strides, offset: 0 }), labels };
}

/** An operand is constant along a label that it lacks, which is all that broadcasting means. */
function withoutUnitAxes({ node, labels }: LabelledNode): LabelledNode {
  return { node: squeeze(node), labels: labels.filter((_, axis) => node.shape[axis] !== 1) };
}

/** Sums over the labels that are not needed. */
function summedTo(term: LabelledNode, needed: Labels): LabelledNode {
  const { node, labels } = term;
  const axes = [...labels.keys()].filter((axis) => !needed.includes(labels[axis]));
  if (axes.length === 0) return term;
  return { node: sum(widened(node), axes), labels: labels.filter((label) => needed.includes(label)) };
}

const widened = (x: Node): Node => (isReal(x.dtype) ? cast(x, accumulator(x.dtype)) : x);

/** The node with its axes in this order. Labels that it lacks are skipped. */
function inOrder({ node, labels }: LabelledNode, order: Labels): Node {
  const axes = order.map((label) => labels.indexOf(label)).filter((axis) => axis >= 0);
  return permute(node, axes);
}

/** Outermost first. Axes that are merged in this order need no copy, if any order does. */
function inMemoryOrder({ node, labels }: LabelledNode): Label[] {
  const strideOf = (label: Label): number => Math.abs(node.strides[labels.indexOf(label)]);
  return labels.toSorted((a, b) => strideOf(b) - strideOf(a));
}

// Pairs

/** Replaces two terms by one with these labels, at the end of the list. */
interface Contraction {
  readonly pair: readonly [number, number];
  readonly labels: Labels;
  /** In multiply-adds. */
  readonly cost: number;
  /** How many more elements the result has than the pair. */
  readonly growth: number;
}

function candidateContractions(terms: readonly Labels[], output: Labels, sizes: Sizes): Contraction[] {
  const uses = new Map<Label, number>();
  for (const label of [...terms.flat(), ...output]) uses.set(label, (uses.get(label) ?? 0) + 1);
  return terms.flatMap((b, second) =>
    terms.slice(0, second).map((a, first): Contraction => {
      const all = union(a, b);
      const labels = all.filter((label) => uses.get(label) !== Number(a.includes(label)) + Number(b.includes(label)));
      const growth = countOf(labels, sizes) - countOf(a, sizes) - countOf(b, sizes);
      return { pair: [first, second], labels, cost: countOf(all, sizes), growth };
    }),
  );
}

/** The order with the fewest multiply-adds. While there are many terms, it is greedy, and shrinks them the most. */
function contractionOrder(
  terms: readonly Labels[],
  output: Labels,
  sizes: Sizes,
): { contractions: Contraction[]; cost: number } {
  if (terms.length === 1) return { contractions: [], cost: 0 };
  const candidates = candidateContractions(terms, output, sizes).sort((a, b) => a.growth - b.growth || a.cost - b.cost);
  const orders = (terms.length > MAX_SEARCHED ? candidates.slice(0, 1) : candidates).map((first) => {
    const remaining = [...terms.filter((_, i) => !first.pair.includes(i)), first.labels];
    const rest = contractionOrder(remaining, output, sizes);
    return { contractions: [first, ...rest.contractions], cost: first.cost + rest.cost };
  });
  return orders.reduce((best, order) => (order.cost < best.cost ? order : best));
}

/** Multiplies two terms, and sums over the labels that are not kept. `output` guides the result's layout. */
function contract(first: LabelledNode, second: LabelledNode, kept: Labels, output: Labels, sizes: Sizes): LabelledNode {
  const innermost = output.findLast((label) => first.labels.includes(label) !== second.labels.includes(label));
  const [a, b] = innermost !== undefined && first.labels.includes(innermost) ? [second, first] : [first, second];
  const [larger, smaller] = a.node.size >= b.node.size ? [a, b] : [b, a];
  const order = union(inMemoryOrder(larger), inMemoryOrder(smaller));
  const summed = order.filter((label) => !kept.includes(label));
  const batch = order.filter((label) => kept.includes(label) && a.labels.includes(label) && b.labels.includes(label));
  const rows = inMemoryOrder(a).filter((label) => !b.labels.includes(label));
  const columns = inMemoryOrder(b).filter((label) => !a.labels.includes(label));

  const isMatmul = summed.length > 0 && rows.length + columns.length > 0;
  if (!isMatmul) {
    // The product and its sum fuse into one kernel.
    const labels = summed.length > 0 ? order : union(output, order).filter((label) => order.includes(label));
    const factorOf = (term: LabelledNode): Node => {
      const shape = labels.map((label) => (term.labels.includes(label) ? (sizes.get(label) as number) : 1));
      return widened(reshape(inOrder(term, labels), shape));
    };
    return summedTo({ node: mul(factorOf(a), factorOf(b)), labels }, kept);
  }
  const matrixOf = (term: LabelledNode, free: Labels): Node => {
    const shape = [...shapeOf(batch, sizes), countOf(free, sizes), countOf(summed, sizes)];
    return reshape(inOrder(term, [...batch, ...free, ...summed]), shape);
  };
  const labels = [...batch, ...rows, ...columns];
  const product = (isReal(a.node.dtype) ? dot : integerDot)(matrixOf(a, rows), matrixOf(b, columns));
  return { node: reshape(product, shapeOf(labels, sizes)), labels };
}

/** Integers have no matmul kernel, so this is a fused product and sum. */
const integerDot = (a: Node, b: Node): Node => sum(mul(unsqueeze(a, -2), unsqueeze(b, -3)), -1);
