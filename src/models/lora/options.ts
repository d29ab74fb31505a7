// The options and results of `finetune`, and their checks.
import {
  type Checked,
  checkCallback,
  checkFinite,
  checkInteger,
  checkOptions,
  refuseArgument,
} from "../../base/checks.js";
import { show } from "../../base/values.js";
import { GgmlError } from "../../index.js";
import type { GgufContents } from "../../tensor-files.js";
import type { TrainingData } from "./examples.js";

export interface FinetuneStep {
  /** Counts from 1. */
  readonly step: number;
  readonly steps: number;
  /** The mean negative log-probability of the step's learnt tokens, before the step. */
  readonly loss: number;
  readonly learningRate: number;
}

export interface Validation {
  /** How many steps had been taken. At 0, the loss is the model's own. */
  readonly step: number;
  /** The mean negative log-probability of the held-out data's learnt tokens. */
  readonly loss: number;
}

export interface FinetuneCheckpointOptions {
  /** It is written at the end and on an abort. If it exists, the run resumes from it. */
  readonly path: string | URL;
  /** Also writes it after every so many steps. The default is 50. */
  readonly everySteps?: number | null;
  /** Called once it has been loaded, with the number of steps that it had taken. */
  readonly onResume?: ((info: { readonly step: number }) => void) | null;
}

export interface FinetuneOptions {
  /** The default is one pass over the data, or `epochs` of them. */
  readonly steps?: number | null;
  readonly epochs?: number | null;
  /** Sequences in a step. Their gradients are accumulated one at a time, so this costs no memory. The default is 1. */
  readonly batchSize?: number | null;
  /** The most tokens in a sequence. The default is 128 for a text, and the model's limit up to 2048 for examples. */
  readonly contextLength?: number | null;
  /** The peak of a cosine schedule, after a warm-up of a tenth of the steps, or 100 at most. The default is 0.0005. */
  readonly learningRate?: number | null;
  /** The default is 8. */
  readonly rank?: number | null;
  /** The factors' product is scaled by `alpha / rank`. The default is twice the rank. */
  readonly alpha?: number | null;
  /** The linear layers to adapt, by the ends of their names in GGUF, such as `"attn_q"`. The default is all but experts and routers. */
  readonly targets?: readonly string[] | null;
  /** Validation data, or the fraction to hold out. The default is a tenth, up to 32 examples or chunks of a text. */
  readonly validation?: TrainingData | number | null;
  /** Steps between validations, besides those at the start and the end. The default is 50. */
  readonly validateEvery?: number | null;
  readonly checkpoint?: FinetuneCheckpointOptions | null;
  /** For the initial factors and the order of the data. The default is 0. */
  readonly seed?: number | null;
  /** Saves the checkpoint, and rejects the call with the code ABORTED. */
  readonly signal?: AbortSignal | null;
  readonly onStep?: ((report: FinetuneStep) => void) | null;
  readonly onValidation?: ((report: Validation) => void) | null;
}

export interface FinetuneResult {
  /** In llama.cpp's format, for `writeGguf` or `ggufBytes`. `loadModel` takes the file or the bytes as `lora`. */
  readonly adapter: GgufContents;
  readonly steps: number;
  /** From before the first step to after the last. It is empty if nothing was held out. */
  readonly validations: readonly Validation[];
}

const COUNTS = ["steps", "epochs", "batchSize", "rank", "validateEvery"] as const;
const CALLBACKS = ["onStep", "onValidation"] as const;
const OTHERS = [
  "contextLength",
  "learningRate",
  "alpha",
  "targets",
  "validation",
  "checkpoint",
  "seed",
  "signal",
] as const;
/** Far above what is useful, and low enough that a typo does not take all the memory. */
const MAX_RANK = 1024;
/** More would take months. */
const MAX_SEQUENCES = 10_000_000;

/** @internal */
export function checkFinetuneOptions(given: FinetuneOptions, maxContextLength: number): Checked<FinetuneOptions> {
  const options = checkOptions(given, [...COUNTS, ...OTHERS, ...CALLBACKS]);
  const { steps, epochs, contextLength, learningRate, alpha, targets, validation, checkpoint, seed } = options;
  for (const name of COUNTS) checkInteger(name, options[name] ?? 1, 1, name === "rank" ? MAX_RANK : undefined);
  for (const name of CALLBACKS) checkCallback(name, options[name]);
  if (steps !== undefined && epochs !== undefined) throw new GgmlError("ARGUMENT", "give steps or epochs, not both");
  checkSequenceCount(steps ?? 1, options.batchSize ?? 1);
  checkInteger("the context length", contextLength ?? 2, 2, maxContextLength);
  checkInteger("seed", seed ?? 0, 0);
  for (const [name, value = 1] of Object.entries({ learningRate, alpha })) {
    if (!(Number.isFinite(value) && value > 0)) refuseArgument(name, "a number above 0", value);
  }
  if (targets !== undefined && !(Array.isArray(targets) && targets.length > 0)) {
    refuseArgument("targets", 'a list of names, such as ["attn_q", "attn_v"]', targets);
  }
  if (typeof validation !== "object") checkFinite("the validation share", validation ?? 0, 0, 0.9);
  if (checkpoint !== undefined)
    checkCallback("onResume", checkOptions(checkpoint, ["path", "everySteps", "onResume"]).onResume);
  return options;
}

/** @internal */
export function checkSequenceCount(steps: number, batchSize: number): void {
  checkInteger("the number of steps times the batch size", steps * batchSize, 1, MAX_SEQUENCES);
}

/** @internal */
export function targetLayers<Shape>(
  all: ReadonlyMap<string, Shape>,
  targets: readonly string[] | undefined,
): [string, Shape][] {
  if (all.size === 0) throw new GgmlError("UNSUPPORTED", "the model declares no layer with stored.linear to adapt");
  const matches = (layer: string, target: string): boolean => `.${layer}`.endsWith(`.${target}`);
  for (const target of targets ?? []) {
    if ([...all.keys()].some((layer) => matches(layer, target))) continue;
    const kinds = new Set([...all.keys()].map((layer) => layer.slice(layer.lastIndexOf(".") + 1)));
    throw new GgmlError("ARGUMENT", `the model has no layer ${show(target)}; the targets are ${[...kinds].join(", ")}`);
  }
  return [...all].filter(([layer]) => targets?.some((target) => matches(layer, target)) ?? true);
}
