import * as g from "ggml-ts/compat";
import { graphOf, newTensor } from "./support.js";

export function parameter(...args: Parameters<typeof newTensor>): g.GgmlTensor {
  const tensor = newTensor(...args);
  g.ggml_set_param(tensor);
  return tensor;
}

/** A graph of the earlier results, the loss and its gradients. */
export function backwardOf(ctx: g.GgmlContext, loss: g.GgmlTensor, earlier: g.GgmlTensor[] = []): g.GgmlGraph {
  g.ggml_set_loss(loss);
  const graph = graphOf(ctx, ...earlier, loss);
  g.ggml_build_backward_expand(ctx, graph, null);
  return graph;
}

export function gradientIn(graph: g.GgmlGraph, tensor: g.GgmlTensor): g.GgmlTensor {
  const gradient = g.ggml_graph_get_grad(graph, tensor);
  if (gradient === null) throw new Error(`${tensor} has no gradient`);
  return gradient;
}
