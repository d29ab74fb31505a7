// ggml.h: graphs for people to read.
import { writeTextSync } from "../../base/host/system.js";
import { GGML_OP_NONE, GGML_TENSOR_FLAG_PARAM } from "../constants.js";
import { checkGraph, type GgmlGraph } from "../core/graph.js";
import { logLines } from "../core/log.js";
import type { GgmlTensor } from "../tensor.js";
import { ggml_op_desc } from "./names.js";

function listing(tensors: readonly GgmlTensor[], graph: GgmlGraph): string[] {
  return tensors.map((tensor, index) => {
    const ne = tensor.ne.map((extent) => String(extent).padStart(5)).join(", ");
    const mark = tensor.flags & GGML_TENSOR_FLAG_PARAM ? "x" : graph.gradientOf(tensor) ? "g" : " ";
    return ` - ${String(index).padStart(3)}: [ ${ne}] ${ggml_op_desc(tensor).padStart(16)} ${mark} ${tensor.name}`;
  });
}

/** Writes to the log. An `x` marks a parameter, and a `g` any other tensor that has a gradient. */
export function ggml_graph_print(cgraph: GgmlGraph): void {
  const { nodes, leafs } = checkGraph("ggml_graph_print", cgraph);
  logLines([
    "=== GRAPH ===",
    `n_nodes = ${nodes.length}`,
    ...listing(nodes, cgraph),
    `n_leafs = ${leafs.length}`,
    ...listing(leafs, cgraph),
  ]);
}

function colourOf(tensor: GgmlTensor, gb: GgmlGraph, forward: GgmlGraph): string {
  if (tensor.flags & GGML_TENSOR_FLAG_PARAM) return "yellow";
  if (tensor.op === GGML_OP_NONE) return "pink";
  if (gb.gradientOf(tensor)) return "green";
  return forward.visited.has(tensor) ? "white" : "lightblue";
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
