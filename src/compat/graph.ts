import { describeValue } from "../api/tree.js";
import { GgmlError } from "../base/errors.js";
import {
  GGML_DEFAULT_GRAPH_SIZE,
  GGML_OP_NONE,
  GGML_TENSOR_FLAG_COMPUTE,
  GGML_TENSOR_FLAG_PARAM,
} from "./constants.js";
import { checkContext, type GgmlContext } from "./context.js";
import { checkTensor, type GgmlTensor } from "./tensor.js";

/** C's `struct ggml_cgraph`. Its size is never a limit. */
export class GgmlGraph {
  /** @internal In the order in which they are computed. */
  nodes: GgmlTensor[] = [];
  /** @internal */
  leafs: GgmlTensor[] = [];
  /** @internal */
  visited = new Set<GgmlTensor>();
  /** @internal */
  readonly size: number;

  /** @internal */
  constructor(size: number) {
    this.size = size;
  }

  /** @internal */
  get toCompute(): GgmlTensor[] {
    return this.nodes.filter((node) => node.flags & GGML_TENSOR_FLAG_COMPUTE);
  }

  /** @internal Appends what the tensor needs and the graph lacks, sources first, and flags it if it is to be computed. */
  visit(result: GgmlTensor, compute: boolean): void {
    const flag = compute ? GGML_TENSOR_FLAG_COMPUTE : 0;
    const stack: { tensor: GgmlTensor; next: number; isNew: boolean }[] = [];
    const enter = (tensor: GgmlTensor): void => {
      const isNew = !this.visited.has(tensor);
      const gainsFlag = tensor.op !== GGML_OP_NONE && (tensor.flags & flag) !== flag;
      if (gainsFlag) tensor.flags |= flag;
      this.visited.add(tensor);
      if (isNew || gainsFlag) stack.push({ tensor, next: 0, isNew });
    };
    enter(result);
    for (let top = stack.at(-1); top !== undefined; top = stack.at(-1)) {
      const source = top.tensor.src[top.next++];
      if (source) enter(source);
      if (source !== undefined) continue;
      stack.pop();
      if (top.isNew) this.#append(top.tensor);
    }
  }

  #append(tensor: GgmlTensor): void {
    const isLeaf = tensor.op === GGML_OP_NONE && !(tensor.flags & GGML_TENSOR_FLAG_PARAM);
    const list = isLeaf ? this.leafs : this.nodes;
    tensor.name ||= `${isLeaf ? "leaf" : "node"}_${list.length}`;
    list.push(tensor);
  }
}

export function checkGraph(caller: string, graph: unknown): GgmlGraph {
  if (graph instanceof GgmlGraph) return graph;
  throw new GgmlError("ARGUMENT", `${caller}: expected a graph from ggml_new_graph, but got ${describeValue(graph)}`);
}

export function ggml_new_graph(ctx: GgmlContext): GgmlGraph {
  return ggml_new_graph_custom(ctx, GGML_DEFAULT_GRAPH_SIZE, false);
}

/** Any graph can hold gradients, whatever `grads` says. */
export function ggml_new_graph_custom(ctx: GgmlContext, size: number, _grads: boolean): GgmlGraph {
  checkContext("ggml_new_graph", ctx);
  return new GgmlGraph(size);
}

export function ggml_build_forward_expand(cgraph: GgmlGraph, tensor: GgmlTensor): void {
  checkGraph("ggml_build_forward_expand", cgraph).visit(checkTensor("ggml_build_forward_expand", tensor), true);
}
