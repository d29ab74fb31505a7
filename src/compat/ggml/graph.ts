// ggml.h: building, copying, searching and printing graphs.
import { checkInteger } from "../../base/checks.js";
import { writeTextSync } from "../../base/host/system.js";
import { GGML_DEFAULT_GRAPH_SIZE, GGML_OP_NONE, GGML_TENSOR_FLAG_PARAM } from "../constants.js";
import { firstItems, itemAt } from "../core/arguments.js";
import { checkContext, type GgmlContext } from "../core/builder.js";
import { checkGraph, GgmlGraph } from "../core/graph.js";
import { logLines } from "../core/log.js";
import { checkTensor, type GgmlTensor } from "../core/tensor.js";
import { ggml_op_desc } from "./system.js";

/** Roughly what C's lists and tables take. Nothing here depends on it. */
export function ggml_graph_overhead_custom(size: number, grads: boolean): number {
  return 128 + size * (grads ? 72 : 40);
}

export function ggml_graph_overhead(): number {
  return ggml_graph_overhead_custom(GGML_DEFAULT_GRAPH_SIZE, false);
}

export function ggml_new_graph(ctx: GgmlContext): GgmlGraph {
  return ggml_new_graph_custom(ctx, GGML_DEFAULT_GRAPH_SIZE, false);
}

export function ggml_new_graph_custom(ctx: GgmlContext, size: number, grads: boolean): GgmlGraph {
  checkInteger(["ggml_new_graph", "size"], size, 0);
  checkContext("ggml_new_graph", ctx).otherBytes += ggml_graph_overhead_custom(size, grads);
  return new GgmlGraph(size);
}

export function ggml_build_forward_expand(cgraph: GgmlGraph, tensor: GgmlTensor): void {
  checkGraph("ggml_build_forward_expand", cgraph).visit(checkTensor("ggml_build_forward_expand", tensor), true);
}

/** Fixes a tensor's position in the execution order. It is computed only if a computed node needs it. */
export function ggml_build_forward_order(cgraph: GgmlGraph, tensor: GgmlTensor): void {
  checkGraph("ggml_build_forward_order", cgraph).visit(checkTensor("ggml_build_forward_order", tensor), false);
}

/** Adds all of the tensors to the graph, but computes only the one at `idx`, which it returns. */
export function ggml_build_forward_select(
  cgraph: GgmlGraph,
  tensors: readonly GgmlTensor[],
  n_tensors: number,
  idx: number,
): GgmlTensor {
  const caller = "ggml_build_forward_select";
  const branches = firstItems(caller, tensors, n_tensors).map((tensor) => checkTensor(caller, tensor));
  const chosen = itemAt(caller, branches, idx);
  for (const branch of branches) checkGraph(caller, cgraph).visit(branch, branch === chosen);
  return chosen;
}

/** Appends one node as it is, without its sources. */
export function ggml_graph_add_node(cgraph: GgmlGraph, tensor: GgmlTensor): void {
  checkGraph("ggml_graph_add_node", cgraph).nodes.push(checkTensor("ggml_graph_add_node", tensor));
}

export function ggml_graph_cpy(src: GgmlGraph, dst: GgmlGraph): void {
  checkGraph("ggml_graph_cpy", dst).assign(checkGraph("ggml_graph_cpy", src));
}

export function ggml_graph_dup(ctx: GgmlContext, cgraph: GgmlGraph, force_grads: boolean): GgmlGraph {
  const copy = ggml_new_graph_custom(ctx, checkGraph("ggml_graph_dup", cgraph).size, force_grads);
  copy.assign(cgraph);
  return copy;
}

export function ggml_graph_clear(cgraph: GgmlGraph): void {
  checkGraph("ggml_graph_clear", cgraph).assign(new GgmlGraph(0));
}

/** The size that was asked for, or the number of nodes if that is more. */
export function ggml_graph_size(cgraph: GgmlGraph): number {
  const { size, nodes } = checkGraph("ggml_graph_size", cgraph);
  return Math.max(size, nodes.length);
}

export function ggml_graph_n_nodes(cgraph: GgmlGraph): number {
  return checkGraph("ggml_graph_n_nodes", cgraph).nodes.length;
}

export function ggml_graph_nodes(cgraph: GgmlGraph): readonly GgmlTensor[] {
  return checkGraph("ggml_graph_nodes", cgraph).nodes;
}

/** A negative index counts from the end. */
export function ggml_graph_node(cgraph: GgmlGraph, i: number): GgmlTensor {
  const { nodes } = checkGraph("ggml_graph_node", cgraph);
  return itemAt("ggml_graph_node", nodes, i < 0 && i >= -nodes.length ? nodes.length + i : i);
}

export function ggml_graph_get_tensor(cgraph: GgmlGraph, name: string): GgmlTensor | null {
  const { leafs, nodes } = checkGraph("ggml_graph_get_tensor", cgraph);
  const isNamed = (tensor: GgmlTensor): boolean => tensor.name === name;
  return leafs.find(isNamed) ?? nodes.find(isNamed) ?? null;
}

/** Writes to the log. An `x` marks a parameter, and a `g` any other tensor that has a gradient. */
export function ggml_graph_print(cgraph: GgmlGraph): void {
  const { nodes, leafs } = checkGraph("ggml_graph_print", cgraph);
  logLines([...describeTensors("n_nodes", nodes, cgraph), ...describeTensors("n_leafs", leafs, cgraph)]);
}

/**
 * Writes `gb` for Graphviz. Parameters are yellow, other leaves pink, other nodes with gradients green, and nodes that
 * are not in `cgraph` blue. A dashed edge leads from a tensor to its gradient.
 */
export function ggml_graph_dump_dot(gb: GgmlGraph, cgraph: GgmlGraph | null, filename: string): void {
  const { nodes, leafs } = checkGraph("ggml_graph_dump_dot", gb);
  const forward = checkGraph("ggml_graph_dump_dot", cgraph ?? gb);
  const tensors = [...new Set([...leafs, ...nodes])];
  const ids = new Map<GgmlTensor | null, string>(tensors.map((tensor, index) => [tensor, `t${index}`]));
  const statements = tensors.flatMap((tensor) => {
    const op = tensor.op === GGML_OP_NONE ? "" : ggml_op_desc(tensor);
    const label = [tensor.name, op, `${tensor.dtype} [${tensor.ne.join(", ")}]`].filter(Boolean).join("\n");
    const edges = tensor.src.flatMap((source, slot) =>
      ids.has(source) ? `${ids.get(source)} -> ${ids.get(tensor)} [label="src ${slot}"];` : [],
    );
    const gradient = ids.get(gb.gradientOf(tensor));
    if (gradient) edges.push(`${ids.get(tensor)} -> ${gradient} [label="grad", style=dashed];`);
    return [
      `${ids.get(tensor)} [label=${JSON.stringify(label)}, fillcolor=${colourOf(tensor, gb, forward)}];`,
      ...edges,
    ];
  });
  writeTextSync(filename, `digraph G {\n  ${["node [shape=box, style=filled];", ...statements].join("\n  ")}\n}\n`);
}

function describeTensors(heading: string, tensors: readonly GgmlTensor[], graph: GgmlGraph): string[] {
  const rows = tensors.map((tensor, index) => {
    const mark = tensor.flags & GGML_TENSOR_FLAG_PARAM ? "x" : graph.gradientOf(tensor) ? "g" : " ";
    const type = `${tensor.dtype} ne[${tensor.ne}]`;
    return `${`${index}`.padStart(5)}  ${type.padEnd(28)}${ggml_op_desc(tensor).padStart(16)} ${mark} ${tensor.name}`;
  });
  return [`${heading} = ${tensors.length}`, ...rows];
}

function colourOf(tensor: GgmlTensor, gb: GgmlGraph, forward: GgmlGraph): string {
  if (tensor.flags & GGML_TENSOR_FLAG_PARAM) return "yellow";
  if (tensor.op === GGML_OP_NONE) return "pink";
  if (gb.gradientOf(tensor)) return "green";
  return forward.visited.has(tensor) ? "white" : "lightblue";
}
