// Kernels have no 64-bit integers, so indices in i64 are read as pairs of words.
import { mergeAxes } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import type { MapProblem, Stream, Term } from "../kernels/map/problem.js";
import { offsetBy } from "../kernels/task.js";
import { type Located, pointerTo } from "./operands.js";

/** From the two halves of an i64, in streams 0 and 1, to the nearest i32, which is the last term. */
function narrowingTerms(): Term[] {
  const terms: Term[] = [];
  const add = (term: Term): number => terms.push(term) - 1;
  const constant = (value: number): number => add({ kind: "constant", type: "i32", inputs: [], value });
  const test = (name: string, ...inputs: number[]): number => add({ kind: "scalar", type: "bool", name, inputs });
  const where = (...inputs: number[]): number => add({ kind: "scalar", type: "i32", name: "where", inputs });

  const [low, high] = [0, 1].map((stream) => add({ kind: "load", type: "i32", inputs: [], stream }));
  const zero = constant(0);
  const signOfLow = where(test("lt", low, zero), constant(-1), zero);
  const limit = where(test("lt", high, zero), constant(-(2 ** 31)), constant(2 ** 31 - 1));
  where(test("eq", high, signOfLow), low, limit);
  return terms;
}

export function narrowingProblem(node: Node, context: Located): MapProblem {
  const [x] = node.inputs;
  const { shape, strides } =
    node.size === 1
      ? { shape: [1], strides: [[0], [0]] }
      : mergeAxes(node.shape, [x.strides.map((stride) => 2 * stride), node.strides]);
  const streams: Stream[] = [
    { type: "i32", pointer: pointerTo(x, context), strides: strides[0] },
    { type: "i32", pointer: offsetBy(pointerTo(x, context), 4), strides: strides[0] },
    { type: "i32", pointer: pointerTo(node, context), strides: strides[1] },
  ];
  const terms = narrowingTerms();
  const stores = [{ term: terms.length - 1, stream: 2 }];
  return { shape, reduced: shape.map(() => false), streams, terms, stores };
}
