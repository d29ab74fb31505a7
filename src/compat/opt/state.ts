// What training keeps from one graph to the next. It is filed by parameter, so graphs may differ in any way.
import { ggml_backend_buffer_free } from "../backend/buffers.js";
import { GGML_TYPE_F32 } from "../constants.js";
import { denseTensor } from "../context.js";
import { bufferFor, type GgmlBuffer } from "../core/buffer.js";
import type { GgmlBufferType } from "../core/device.js";
import { ggml_set_f32 } from "../cpu/elements.js";
import { ggml_set_name, ggml_set_zero } from "../ggml/tensors.js";
import type { GgmlTensor } from "../tensor.js";
import type { Optimizer } from "./optimizers.js";

interface ParameterState {
  readonly accumulator: GgmlTensor | null;
  readonly moments: GgmlTensor[];
}

export class TrainingState {
  readonly optimizer: Optimizer;
  /** Steps that the optimiser has taken. */
  steps = 0;
  /** Backward passes so far in this period. */
  passes = 0;
  /** The parameters that those passes reached. */
  readonly reached = new Set<GgmlTensor>();
  readonly #bufferType: GgmlBufferType;
  readonly #accumulates: boolean;
  readonly #buffers: GgmlBuffer[] = [];
  readonly #parameters = new Map<GgmlTensor, ParameterState>();
  #seed: GgmlTensor | undefined;
  #settings: GgmlTensor | undefined;

  constructor(bufferType: GgmlBufferType, optimizer: Optimizer, accumulates: boolean) {
    this.#bufferType = bufferType;
    this.optimizer = optimizer;
    this.#accumulates = accumulates;
  }

  /** The gradient of the loss. */
  get seed(): GgmlTensor {
    this.#seed ??= ggml_set_f32(this.#zeros("gradient of the loss", [1]), 1);
    return this.#seed;
  }

  get settings(): GgmlTensor {
    this.#settings ??= this.#zeros(`${this.optimizer.name} settings`, [this.optimizer.settingCount]);
    return this.#settings;
  }

  /** Gives tensors memory that lasts until `free`. */
  keep(tensors: readonly GgmlTensor[]): void {
    this.#buffers.push(bufferFor(this.#bufferType, tensors));
  }

  accumulator(parameter: GgmlTensor): GgmlTensor | null {
    return this.#of(parameter).accumulator;
  }

  moments(parameter: GgmlTensor): GgmlTensor[] {
    const { moments } = this.#of(parameter);
    while (moments.length < this.optimizer.momentCount) {
      moments.push(this.#zeros(`moment ${moments.length + 1} of ${parameter.name}`, parameter.ne));
    }
    return moments;
  }

  clearGradients(): void {
    for (const { accumulator } of this.#parameters.values()) if (accumulator) ggml_set_zero(accumulator);
    this.reached.clear();
    this.passes = 0;
  }

  clearOptimizer(): void {
    for (const { moments } of this.#parameters.values()) for (const moment of moments) ggml_set_zero(moment);
    this.steps = 0;
  }

  free(): void {
    for (const buffer of this.#buffers) ggml_backend_buffer_free(buffer);
  }

  #of(parameter: GgmlTensor): ParameterState {
    if (!this.#parameters.has(parameter)) {
      const accumulator = this.#accumulates ? this.#zeros(`gradient of ${parameter.name}`, parameter.ne) : null;
      this.#parameters.set(parameter, { accumulator, moments: [] });
    }
    return this.#parameters.get(parameter) as ParameterState;
  }

  #zeros(name: string, ne: readonly number[]): GgmlTensor {
    const tensor = ggml_set_name(denseTensor(GGML_TYPE_F32, ne), name);
    this.keep([tensor]);
    return tensor;
  }
}
