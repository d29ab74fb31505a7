// A caller's forward graph with a loss, and the longer graphs that train it. Each is built when it is first needed.
import { GgmlError } from "../../base/errors.js";
import { GGML_TENSOR_FLAG_LOSS, GGML_TENSOR_FLAG_PARAM } from "../constants.js";
import type { GgmlGraph } from "../core/graph.js";
import { ggml_init } from "../ggml/contexts.js";
import { ggml_build_backward_expand, ggml_graph_get_grad } from "../ggml/gradients.js";
import { ggml_build_forward_expand, ggml_graph_dup } from "../ggml/graphs.js";
import { ggml_set_input, ggml_set_output } from "../ggml/tensors.js";
import type { GgmlTensor } from "../tensor.js";
import { buildObjective, type Loss, type Objective } from "./losses.js";
import type { TrainingState } from "./state.js";

export interface Network {
  readonly graph: GgmlGraph;
  readonly inputs: GgmlTensor;
  readonly outputs: GgmlTensor;
}

/** Each does the work of the one before it, too. */
export type Stage = "forward" | "gradients" | "step";

export class Model {
  readonly objective: Objective;
  readonly parameters: readonly GgmlTensor[];
  /** It owns no memory, so it needs no freeing. */
  readonly #ctx = ggml_init({ no_alloc: true });
  readonly #state: TrainingState;
  readonly #graphs: Partial<Record<Stage, GgmlGraph>> = {};

  /** The caller's graph is left as it is. */
  constructor(caller: string, { graph, inputs, outputs }: Network, kind: Loss, divisor: number, state: TrainingState) {
    this.#state = state;
    const forward = ggml_graph_dup(this.#ctx, graph, true);
    ggml_build_forward_expand(forward, outputs);
    const extra = forward.nodes.find(({ flags }) => flags & GGML_TENSOR_FLAG_LOSS);
    if (extra) {
      const advice = "add every term into outputs, and use GGML_OPT_LOSS_TYPE_SUM";
      throw new GgmlError("USAGE", `${caller}: ${extra} is flagged as a loss, but loss_type gives the loss; ${advice}`);
    }
    ggml_set_input(inputs);
    ggml_set_output(outputs);
    this.objective = buildObjective(this.#ctx, kind, outputs, divisor);
    const { loss, ncorrect } = this.objective;
    for (const result of [loss, ncorrect]) if (result) ggml_build_forward_expand(forward, result);
    this.parameters = forward.nodes.filter(({ flags }) => flags & GGML_TENSOR_FLAG_PARAM);
    this.#graphs.forward = forward;
  }

  graph(stage: Stage): GgmlGraph {
    this.#graphs[stage] ??= stage === "step" ? this.#withStep() : this.#withGradients();
    return this.#graphs[stage];
  }

  accumulator(node: GgmlTensor): GgmlTensor | null {
    if (node === this.objective.loss) return this.#state.seed;
    return node.flags & GGML_TENSOR_FLAG_PARAM ? this.#state.accumulator(node) : null;
  }

  #withGradients(): GgmlGraph {
    const graph = ggml_graph_dup(this.#ctx, this.graph("forward"), true);
    const accumulators = graph.nodes.map((node) => this.accumulator(node));
    ggml_build_backward_expand(this.#ctx, graph, accumulators);
    return graph;
  }

  #withStep(): GgmlGraph {
    const state = this.#state;
    const gradients = this.graph("gradients");
    const graph = ggml_graph_dup(this.#ctx, gradients, true);
    const own = new Set(this.parameters);
    // An earlier graph of this period may have had other parameters.
    for (const parameter of new Set([...own, ...state.reached])) {
      const gradient = own.has(parameter) ? ggml_graph_get_grad(gradients, parameter) : state.accumulator(parameter);
      const moments = state.moments(parameter);
      const update = state.optimizer.update(this.#ctx, parameter, gradient as GgmlTensor, moments, state.settings);
      ggml_build_forward_expand(graph, update);
    }
    return graph;
  }
}
