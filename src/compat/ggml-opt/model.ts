// The graphs that ggml-opt runs: the user's forward graph plus a built-in loss, then with the backward pass, then with
// the optimiser step. Each is built when first needed.
import { GgmlError } from "../../base/errors.js";
import * as C from "../constants.js";
import type { GgmlContext } from "../core/builder.js";
import type { GgmlGraph } from "../core/graph.js";
import type { GgmlTensor } from "../core/tensor.js";
import { ggml_build_backward_expand, ggml_graph_get_grad } from "../ggml/backward.js";
import { ggml_dup_tensor, ggml_init } from "../ggml/context.js";
import { ggml_build_forward_expand, ggml_graph_dup } from "../ggml/graph.js";
import { ggml_nelements, ggml_set_input, ggml_set_loss, ggml_set_name, ggml_set_output } from "../ggml/tensor.js";
import { ggml_scale, ggml_sqr, ggml_sub } from "../ops/elementwise.js";
import { ggml_argmax, ggml_count_equal, ggml_sum } from "../ops/reductions.js";
import { ggml_cross_entropy_loss } from "../ops/training.js";
import { ggml_cast } from "../ops/views.js";
import type { TrainingState } from "./optimizer.js";

export interface ForwardGraph {
  readonly graph: GgmlGraph;
  readonly inputs: GgmlTensor;
  readonly outputs: GgmlTensor;
}

/** Each stage includes the one before it. */
export type GraphStage = "forward" | "gradients" | "step";

export interface LossType {
  /** Whether it averages over datapoints, and so over the batches of a period too. */
  readonly isMean: boolean;
  readonly labels?: "values" | "classes";
  build(ctx: GgmlContext, outputs: GgmlTensor, labels: GgmlTensor): GgmlTensor;
}

/** The tensors that a loss adds. Null where the loss type has no such tensor. */
export interface Objective {
  readonly loss: GgmlTensor;
  readonly labels: GgmlTensor | null;
  readonly pred: GgmlTensor | null;
  readonly ncorrect: GgmlTensor | null;
}

export const LOSSES: Readonly<Record<number, LossType>> = {
  [C.GGML_OPT_LOSS_TYPE_MEAN]: { isMean: true, build: mean },
  [C.GGML_OPT_LOSS_TYPE_SUM]: { isMean: false, build: ggml_sum },
  [C.GGML_OPT_LOSS_TYPE_CROSS_ENTROPY]: { isMean: true, labels: "classes", build: ggml_cross_entropy_loss },
  [C.GGML_OPT_LOSS_TYPE_MEAN_SQUARED_ERROR]: { isMean: true, labels: "values", build: meanSquaredError },
};

export class TrainingGraphs {
  readonly objective: Objective;
  readonly parameters: readonly GgmlTensor[];
  /** A `no_alloc` context, so it needs no freeing. */
  readonly #ctx = ggml_init({ no_alloc: true });
  readonly #state: TrainingState;
  readonly #graphs: Partial<Record<GraphStage, GgmlGraph>> = {};

  /** The caller's graph is left as it is. */
  constructor(
    caller: string,
    { graph, inputs, outputs }: ForwardGraph,
    lossType: LossType,
    divisor: number,
    state: TrainingState,
  ) {
    this.#state = state;
    const forward = ggml_graph_dup(this.#ctx, graph, true);
    ggml_build_forward_expand(forward, outputs);
    const extra = forward.nodes.find(({ flags }) => flags & C.GGML_TENSOR_FLAG_LOSS);
    if (extra) {
      const advice = "add every term into outputs, and use GGML_OPT_LOSS_TYPE_SUM";
      throw new GgmlError("USAGE", `${caller}: ${extra} is flagged as a loss, but loss_type gives the loss; ${advice}`);
    }
    ggml_set_input(inputs);
    ggml_set_output(outputs);
    this.objective = buildObjective(this.#ctx, lossType, outputs, divisor);
    const { loss, ncorrect } = this.objective;
    for (const result of [loss, ncorrect]) if (result) ggml_build_forward_expand(forward, result);
    this.parameters = forward.nodes.filter(({ flags }) => flags & C.GGML_TENSOR_FLAG_PARAM);
    this.#graphs.forward = forward;
  }

  graph(stage: GraphStage): GgmlGraph {
    this.#graphs[stage] ??= stage === "step" ? this.#withStep() : this.#withGradients();
    return this.#graphs[stage];
  }

  accumulator(node: GgmlTensor): GgmlTensor | null {
    if (node === this.objective.loss) return this.#state.seed;
    return node.flags & C.GGML_TENSOR_FLAG_PARAM ? this.#state.accumulator(node) : null;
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
    for (const parameter of new Set([...own, ...state.parametersWithGradients])) {
      const gradient = own.has(parameter) ? ggml_graph_get_grad(gradients, parameter) : state.accumulator(parameter);
      const moments = state.moments(parameter);
      const update = state.optimizer.update(
        this.#ctx,
        parameter,
        gradient as GgmlTensor,
        moments,
        state.hyperparameters,
      );
      ggml_build_forward_expand(graph, update);
    }
    return graph;
  }
}

/** The loss is computed in f32, and divided by `divisor`. */
function buildObjective(ctx: GgmlContext, lossType: LossType, outputs: GgmlTensor, divisor: number): Objective {
  const upcast = (x: GgmlTensor): GgmlTensor => (x.type === C.GGML_TYPE_F32 ? x : ggml_cast(ctx, x, C.GGML_TYPE_F32));
  const labels = lossType.labels ? ggml_dup_tensor(ctx, outputs) : null;
  const unscaled = lossType.build(ctx, upcast(outputs), (labels && upcast(labels)) as GgmlTensor);
  const loss = divisor === 1 ? unscaled : ggml_scale(ctx, unscaled, 1 / divisor);
  const pred = lossType.labels === "classes" ? ggml_argmax(ctx, outputs) : null;
  const ncorrect = pred && labels && ggml_count_equal(ctx, pred, ggml_argmax(ctx, labels));

  const objective = { loss, labels, pred, ncorrect };
  for (const [name, tensor] of Object.entries(objective)) {
    if (tensor !== null) (tensor === labels ? ggml_set_input : ggml_set_output)(ggml_set_name(tensor, name));
  }
  ggml_set_loss(loss);
  return objective;
}

function mean(ctx: GgmlContext, x: GgmlTensor): GgmlTensor {
  return ggml_scale(ctx, ggml_sum(ctx, x), 1 / ggml_nelements(x));
}

function meanSquaredError(ctx: GgmlContext, outputs: GgmlTensor, labels: GgmlTensor): GgmlTensor {
  return mean(ctx, ggml_sqr(ctx, ggml_sub(ctx, outputs, labels)));
}
