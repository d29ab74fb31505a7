// The object behind `ggml_cgraph`: nodes and leaves in topological order.
import { GGML_OP_NONE, GGML_TENSOR_FLAG_COMPUTE, GGML_TENSOR_FLAG_PARAM } from "../constants.js";
import { handleCheck } from "./arguments.js";
import type { BackwardPass, GgmlTensor } from "./tensor.js";

/** C's `struct ggml_cgraph`. Its size is never a limit. */
export class GgmlGraph {
  /** @internal In execution order. */
  nodes: GgmlTensor[] = [];
  /** @internal */
  leafs: GgmlTensor[] = [];
  /** @internal */
  visited = new Set<GgmlTensor>();
  /** @internal The last backward pass built on this graph. */
  pass: BackwardPass | undefined;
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

  /** @internal */
  gradientOf(tensor: GgmlTensor): GgmlTensor | null {
    return this.pass?.gradients.get(tensor) ?? this.pass?.seeds.get(tensor) ?? null;
  }

  /**
   * @internal Appends `result` and its missing ancestors in topological order, and with `compute` flags them for
   * execution. The depth-first search keeps its own stack, so that long chains cannot overflow the call stack.
   */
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

  /** @internal Replaces the contents with a copy of another graph's. */
  assign({ nodes, leafs, visited, pass }: GgmlGraph): void {
    Object.assign(this, { nodes: [...nodes], leafs: [...leafs], visited: new Set(visited), pass });
  }

  #append(tensor: GgmlTensor): void {
    const isLeaf = tensor.op === GGML_OP_NONE && !(tensor.flags & GGML_TENSOR_FLAG_PARAM);
    const list = isLeaf ? this.leafs : this.nodes;
    tensor.name ||= `${isLeaf ? "leaf" : "node"}_${list.length}`;
    list.push(tensor);
  }
}

export const checkGraph = handleCheck(GgmlGraph, "graph");
