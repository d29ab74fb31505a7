// `ggml-ts finetune`: trains a LoRA adapter, with a checkpoint from which the same command resumes.
import { existsSync } from "node:fs";
import { rm } from "node:fs/promises";
import { ProgressLine } from "../base/host/progress-line.js";
import { checkDestinations, FILE_KINDS } from "../formats/destination.js";
import { localPath } from "../formats/locate.js";
import { writeGguf } from "../gguf.js";
import { type Device, GgmlError } from "../index.js";
import { type FinetuneOptions, type FinetuneResult, type TrainingData, finetune as train } from "../models/index.js";
import { loadWithProgress, type ModelFlags } from "./load-model.js";
import { counted, describeDevice } from "./output.js";
import { readTextFile } from "./text-file.js";

export interface FinetuneFlags extends ModelFlags {
  readonly file: string;
  readonly output: string;
  readonly format?: "text" | "jsonl";
  readonly keepBlankLines?: boolean;
  readonly steps?: number;
  readonly epochs?: number;
  readonly batchSize?: number;
  readonly context?: number;
  readonly lr?: number;
  readonly rank?: number;
  readonly alpha?: number;
  readonly targets?: string[];
  readonly validation?: string;
  readonly holdOut?: number;
  readonly validateEvery: number;
  readonly checkpoint?: string;
  readonly seed: number;
}

export async function finetune(
  device: Device,
  source: string,
  flags: FinetuneFlags,
  signal: AbortSignal,
): Promise<void> {
  const output = localPath(flags.output);
  const checkpoint = localPath(flags.checkpoint ?? `${output}.checkpoint`);
  const { steps, epochs, rank, alpha, targets, validateEvery: every, seed } = flags;
  await checkDestinations(
    {
      "--output": { path: output, kind: FILE_KINDS.adapter },
      "--checkpoint": { path: checkpoint, kind: FILE_KINDS.checkpoint },
    },
    { "the model": source, "--file": flags.file, "--validation": flags.validation },
  );
  const data = await readData(flags.file, flags, signal);
  const validation = flags.validation === undefined ? flags.holdOut : await readData(flags.validation, flags, signal);
  const model = await loadWithProgress(device, source, flags, signal);
  console.log(describeDevice(device.info));

  const bar = new ProgressLine();
  const log = (text: string): void => {
    bar.clear();
    console.log(text);
  };
  const started = performance.now();
  let recentLosses: number[] = [];
  const options: FinetuneOptions = {
    ...{ steps, epochs, rank, alpha, targets, seed, validation, signal },
    batchSize: flags.batchSize,
    contextLength: flags.context,
    learningRate: flags.lr,
    validateEvery: every,
    checkpoint: {
      path: checkpoint,
      everySteps: every,
      onResume: ({ step }) => log(`resumed from ${checkpoint} after step ${step}`),
    },
    onValidation: ({ step, loss }) => log(`step ${step}: validation loss ${loss.toFixed(4)}`),
    onStep({ step, steps, loss }) {
      recentLosses.push(loss);
      const mean = (recentLosses.reduce((sum, each) => sum + each) / recentLosses.length).toFixed(4);
      bar.draw("training", step / steps, () => `of ${counted(steps, "step")}  loss ${mean}`);
      if (step % every !== 0 && step !== steps) return;
      log(`step ${step}: training loss ${mean}`);
      recentLosses = [];
    },
  };
  const resumeWithoutBlankLines = (error: unknown): Promise<FinetuneResult> => {
    // Release 0.1.0 dropped blank lines by default, and the same command must still resume its checkpoints.
    const isOtherData = error instanceof GgmlError && error.message.includes("was made with other data");
    if (!isOtherData || flags.keepBlankLines !== undefined) throw error;
    const heldOut = typeof validation === "object" ? withoutBlankLines(validation) : validation;
    return train(model, withoutBlankLines(data), { ...options, validation: heldOut });
  };
  const result = await train(model, data, options)
    .catch(resumeWithoutBlankLines)
    .catch((error) => {
      bar.clear();
      if (error instanceof GgmlError && error.code === "ABORTED" && existsSync(checkpoint)) {
        console.error(`stopped; the same command resumes from ${checkpoint}`);
      }
      throw error;
    });

  await writeGguf(output, result.adapter);
  if (flags.checkpoint === undefined) await rm(checkpoint, { force: true });
  log(`saved the adapter as ${output} (${((performance.now() - started) / 1000).toFixed(1)} s)`);
}

async function readData(
  path: string,
  { format, keepBlankLines }: FinetuneFlags,
  signal: AbortSignal,
): Promise<TrainingData> {
  const text = await readTextFile(path, signal);
  const looksLikeJson = /\.(jsonl|ndjson|json)$/i.test(path) || /^\s*\{\s*"/.test(text);
  if (format === "jsonl" || (format === undefined && looksLikeJson)) return { jsonLines: text };
  return keepBlankLines === false ? withoutBlankLines({ text }) : { text };
}

function withoutBlankLines(data: TrainingData): TrainingData {
  if (!("text" in data)) return data;
  const lines = data.text.split("\n").filter((line) => line.trim() !== "");
  return { text: lines.map((line) => `${line}\n`).join("") };
}
