// Draws a graph in Graphviz's DOT language, with one box for each call of a public op and not for each primitive.
import { mapTree } from "../base/values.js";
import { formatType } from "../graph/layout.js";
import { asOp, type Node, type OpCall, reachable } from "../graph/node.js";
import { inputOp, stateOp } from "../ops/leaves.js";
import { nameOp } from "../ops/views.js";
import { Variable, Weights } from "./device.js";
import { nodeOf } from "./tensor.js";

/** The nodes that one call made. */
interface DotBox {
  readonly id: string;
  readonly title: string;
  readonly role: keyof typeof STYLES;
  readonly sources: Set<DotBox>;
  /** The nodes that are used outside the box. */
  readonly results: Set<Node>;
}

const STYLES = {
  data: 'style="filled,rounded", fillcolor="#dbeafe"',
  op: 'style=filled, fillcolor="#f3f4f6"',
  gradient: 'style=filled, fillcolor="#ffedd5", color="#c2410c"',
} as const;

/** Graphviz reads entities and backslashes in a label, and cannot draw control characters. */
function escaped(text: string): string {
  return text
    .replaceAll("&", "&amp;")
    .replace(/\p{Cc}/gu, (control) => JSON.stringify(control).slice(1, -1))
    .replace(/["\\]/g, "\\$&");
}

/** The identity, title and role of the box that a node belongs to. */
function classify(node: Node): [key: OpCall | Node, title: string, role: DotBox["role"]] {
  if (node.is(inputOp)) return [node, "input", "data"];
  if (node.is(stateOp)) {
    const name = Variable.of(node)?.name;
    return [node, name === undefined ? "variable" : `variable "${name}"`, "data"];
  }
  const { call } = node;
  if (call === undefined) return [node, node.userOp, "op"];
  // `grad` itself makes the first node of the backward pass and the last ones, so one box for all would form a cycle.
  if (call.name === "grad") return [node.storage, "grad", "gradient"];
  if (call.isGradient) return [call, call.name, "gradient"];
  return [call, node.is(nameOp) && node.attrs !== undefined ? `named "${node.attrs}"` : call.name, "op"];
}

/** Each tensor's node, with its paths in the tree. */
function rootsOf(tensors: unknown): Map<Node, string[]> {
  const roots = new Map<Node, string[]>();
  const tree = mapTree(tensors, (leaf) => (leaf instanceof Weights ? Object.fromEntries(leaf) : leaf));
  mapTree(tree, (leaf, path) => {
    const node = nodeOf(leaf, path === "" ? "the argument" : `"${path}"`);
    roots.set(node, [...(roots.get(node) ?? []), ...(path === "" ? [] : [path])]);
  });
  return roots;
}

function boxesFor(roots: readonly Node[]): DotBox[] {
  const boxes = new Map<OpCall | Node, DotBox>();
  const boxOf = (node: Node): DotBox => {
    const [key, title, role] = classify(node);
    const box = boxes.get(key) ?? { id: `n${boxes.size}`, title, role, sources: new Set(), results: new Set() };
    boxes.set(key, box);
    return box;
  };
  for (const node of reachable(roots, (each) => each.inputs)) {
    const box = boxOf(node);
    for (const input of node.inputs) {
      const source = boxOf(input);
      if (source === box) continue;
      box.sources.add(source);
      // A VJP may read an op's intermediate values, which are not its results.
      if (box.role !== "gradient" || source.role !== "op") source.results.add(input);
    }
  }
  for (const root of roots) boxOf(root).results.add(root);
  return [...boxes.values()];
}

/**
 * The graph of a tensor, or of several nested in objects and arrays, in Graphviz's DOT language. Each op that was
 * called is one box, with the dtype and shape of its result. Gradients are in a frame of their own, and dashed arrows
 * bring them the values that they need.
 */
export function toDot(tensors: unknown): string {
  const roots = asOp("toDot", () => rootsOf(tensors));
  const boxes = boxesFor([...roots.keys()]);
  const describe = (node: Node): string => [...(roots.get(node) ?? []), formatType(node)].join(": ");
  const declare = ({ id, title, role, results }: DotBox): string =>
    `${id} [label="${[title, ...[...results].map(describe)].map(escaped).join("\\n")}", ${STYLES[role]}];`;
  const arrow = (from: DotBox, to: DotBox): string =>
    `${from.id} -> ${to.id}${to.role === "gradient" && from.role !== "gradient" ? " [style=dashed, color=gray60]" : ""};`;

  const gradients = boxes.filter(({ role }) => role === "gradient").map((box) => `  ${declare(box)}`);
  const lines = [
    'node [shape=box, fontname="Helvetica"];',
    ...boxes.filter(({ role }) => role !== "gradient").map(declare),
    ...(gradients.length === 0
      ? []
      : ["subgraph cluster_gradients {", '  label="gradients"; fontname="Helvetica";', ...gradients, "}"]),
    ...boxes.flatMap((box) => [...box.sources].map((source) => arrow(source, box))),
  ];
  return `digraph {\n${lines.map((line) => `  ${line}\n`).join("")}}\n`;
}
