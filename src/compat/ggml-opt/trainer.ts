// The object behind `ggml_opt_context_t`. For each batch it picks the forward, gradient or optimiser-step graph, and
// runs it on the user's scheduler. A period is the `opt_period` batches whose gradients accumulate into one step.

import { checkInteger } from "../../base/checks.js";
import { GgmlError } from "../../base/errors.js";
import {
  GGML_OPT_BUILD_TYPE_FORWARD,
  GGML_OPT_BUILD_TYPE_GRAD,
  GGML_OPT_BUILD_TYPE_OPT,
  GGML_STATUS_SUCCESS,
} from "../constants.js";
import { enumEntry, handleCheck } from "../core/arguments.js";
import { checkCpuBackend } from "../core/backend.js";
import { checkContext, type GgmlContext } from "../core/builder.js";
import { GgmlGraph } from "../core/graph.js";
import { checkScheduler, type GgmlScheduler } from "../core/scheduler.js";
import { checkTensor, type GgmlTensor } from "../core/tensor.js";
import { ggml_nelements } from "../ggml/tensor.js";
import { ggml_backend_tensor_get, ggml_backend_tensor_set } from "../ggml-backend/buffer.js";
import { ggml_get_f32_1d } from "../ggml-cpu/elements.js";
import { type ForwardGraph, type GraphStage, LOSSES, type LossType, TrainingGraphs } from "./model.js";
import { type GgmlOptGetOptimizerParams, type GgmlOptOptimizerParams, OPTIMIZERS, TrainingState } from "./optimizer.js";
import type { BatchResult, GgmlOptResult } from "./result.js";

/** C's `struct ggml_opt_params`. Start from `ggml_opt_default_params`. */
export interface GgmlOptParams {
  backend_sched: GgmlScheduler;
  /** Set this, `inputs` and `outputs` for static graphs. Otherwise call `ggml_opt_prepare_alloc` for each batch. */
  ctx_compute: GgmlContext | null;
  inputs: GgmlTensor | null;
  outputs: GgmlTensor | null;
  loss_type: number;
  /** The last stage that the context may run: `GGML_OPT_BUILD_TYPE_FORWARD`, `_GRAD` or `_OPT`. */
  build_type: number;
  /** Backward passes for each step of the optimiser. */
  opt_period: number;
  get_opt_pars: GgmlOptGetOptimizerParams<never>;
  get_opt_pars_ud: unknown;
  optimizer: number;
}

const LAST_STAGES: Readonly<Record<number, GraphStage>> = {
  [GGML_OPT_BUILD_TYPE_FORWARD]: "forward",
  [GGML_OPT_BUILD_TYPE_GRAD]: "gradients",
  [GGML_OPT_BUILD_TYPE_OPT]: "step",
};

/** C's `ggml_opt_context_t`. */
export class GgmlOptContext {
  /** @internal */
  readonly isStatic: boolean;
  /** @internal */
  readonly optimizerType: number;
  /** @internal */
  readonly state: TrainingState;
  /** @internal Shuffles so far, which seeds the next one. */
  shuffles = 0;
  /** @internal */
  forwardGraph: ForwardGraph | undefined;
  /** @internal */
  graphs: TrainingGraphs | undefined;
  /** @internal */
  isFreed = false;
  readonly #scheduler: GgmlScheduler;
  readonly #loss: LossType;
  readonly #lastStage: GraphStage;
  readonly #period: number;
  /** Scales a mean loss, so that a period's accumulated gradient is that of its overall mean. */
  readonly #divisor: number;
  readonly #optimizerParams: () => GgmlOptOptimizerParams;
  #allocated: GraphStage | undefined;

  /** @internal */
  constructor(caller: string, params: GgmlOptParams) {
    this.#scheduler = checkScheduler(caller, params?.backend_sched) as GgmlScheduler;
    for (const backend of this.#scheduler.backends) checkCpuBackend(caller, backend);
    this.#loss = enumEntry(LOSSES, params.loss_type, "GGML_OPT_LOSS_TYPE", caller);
    this.#lastStage = enumEntry(LAST_STAGES, params.build_type, "GGML_OPT_BUILD_TYPE", caller);
    this.#period = checkInteger([caller, "opt_period"], params.opt_period, 1);
    this.#divisor = this.#loss.isMean ? this.#period : 1;
    const { get_opt_pars, get_opt_pars_ud, optimizer } = params;
    if (this.#lastStage === "step" && typeof get_opt_pars !== "function") {
      const advice = "ggml_opt_get_default_optimizer_params is one";
      throw new GgmlError("ARGUMENT", `${caller}: get_opt_pars must be a function; ${advice}`);
    }
    this.#optimizerParams = () => get_opt_pars(get_opt_pars_ud as never);
    this.optimizerType = optimizer;
    this.forwardGraph = staticForwardGraph(caller, params);
    this.isStatic = this.forwardGraph !== undefined;

    const stepsEveryBatch = this.isStatic && this.#lastStage === "step" && this.#period === 1;
    this.state = new TrainingState(
      this.#scheduler.bufferTypes[0],
      enumEntry(OPTIMIZERS, optimizer, "GGML_OPT_OPTIMIZER_TYPE", caller),
      this.#lastStage !== "forward" && !stepsEveryBatch,
    );
    if (this.isStatic)
      this.state.keep(Object.values(this.#build(caller).objective).filter((tensor) => tensor !== null));
  }

  /** @internal */
  allocate(caller: string, backward: boolean): void {
    this.#allocated = undefined;
    if (backward && this.#lastStage === "forward") {
      throw new GgmlError("USAGE", `${caller}: a context of GGML_OPT_BUILD_TYPE_FORWARD has no backward pass`);
    }
    const graphs = this.isStatic ? (this.graphs as TrainingGraphs) : this.#build(caller);
    const { state } = this;
    let stage: GraphStage = backward ? "gradients" : "forward";
    if (backward && this.#lastStage === "step") {
      // Cleared only now, so that the last period's gradients stayed readable.
      if (state.passes === 0) state.clearGradients();
      if (state.passes === this.#period - 1) stage = "step";
    }
    checkScheduler(caller, this.#scheduler).ensureAllocated(caller, graphs.graph(stage));
    this.#allocated = stage;
  }

  /** @internal */
  evaluate(caller: string, result: GgmlOptResult | null): void {
    const { state, graphs } = this;
    const stage = this.#allocated;
    if (stage === undefined || graphs === undefined) {
      throw new GgmlError("USAGE", `${caller}: call ggml_opt_alloc before each ggml_opt_eval`);
    }
    result?.checkKind(caller, this.#loss.isMean);
    if (stage === "step") {
      const hyperparameters = Float32Array.from(
        state.optimizer.hyperparameters(caller, this.#optimizerParams(), state.steps + 1),
      );
      ggml_backend_tensor_set(state.hyperparameters, hyperparameters, 0, hyperparameters.byteLength);
    }
    this.#allocated = undefined;
    if (checkScheduler(caller, this.#scheduler).compute(caller, graphs.graph(stage)) !== GGML_STATUS_SUCCESS) {
      throw new GgmlError("ABORTED", `${caller}: the abort callback stopped the graph, perhaps partway through a step`);
    }
    if (stage === "gradients") {
      state.passes++;
      for (const parameter of graphs.parameters) state.parametersWithGradients.add(parameter);
    } else if (stage === "step") {
      state.passes = 0;
      state.steps++;
    }
    result?.add(this.#readResult(graphs));
  }

  /** @internal */
  reset(optimizer: boolean): void {
    this.state.clearGradients();
    if (optimizer) this.state.clearOptimizer();
    // The period restarts, so an allocated step is no longer due.
    if (this.#allocated === "step" && this.#period > 1) this.#allocated = "gradients";
  }

  #build(caller: string): TrainingGraphs {
    if (this.forwardGraph === undefined) {
      throw new GgmlError("USAGE", `${caller}: the graphs are dynamic, so call ggml_opt_prepare_alloc first`);
    }
    this.graphs = new TrainingGraphs(caller, this.forwardGraph, this.#loss, this.#divisor, this.state);
    return this.graphs;
  }

  #readResult({ objective: { loss, pred, ncorrect } }: TrainingGraphs): BatchResult {
    const batch = { isMean: this.#loss.isMean, loss: ggml_get_f32_1d(loss, 0) * this.#divisor };
    if (!pred || !ncorrect) return { ...batch, size: (this.forwardGraph as ForwardGraph).outputs.ne[1] };
    const predictions = new Int32Array(ggml_nelements(pred));
    ggml_backend_tensor_get(pred, predictions, 0, predictions.byteLength);
    return { ...batch, size: predictions.length, predictions, correct: ggml_get_f32_1d(ncorrect, 0) };
  }
}

export const checkOptContext = handleCheck(GgmlOptContext, "training context");

function staticForwardGraph(caller: string, { ctx_compute, inputs, outputs }: GgmlOptParams): ForwardGraph | undefined {
  if (!ctx_compute && !inputs && !outputs) return undefined;
  if (!ctx_compute || !inputs || !outputs) {
    const rule = "set all of ctx_compute, inputs and outputs for static graphs, or none of them for dynamic ones";
    throw new GgmlError("ARGUMENT", `${caller}: ${rule}`);
  }
  checkContext(caller, ctx_compute);
  checkTensor(caller, inputs).allocated(caller);
  return { graph: new GgmlGraph(0), inputs, outputs: checkTensor(caller, outputs) };
}
