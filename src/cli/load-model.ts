import type { Device } from "../index.js";
import { type LanguageModel, loadModel, type WeightType } from "../models/index.js";
import { ProgressBar } from "./progress.js";

export function loadWithProgress(
  device: Device,
  source: string,
  type: WeightType | undefined,
  signal: AbortSignal,
): Promise<LanguageModel> {
  const bar = new ProgressBar();
  return loadModel(device, source, {
    type,
    signal,
    onProgress: ({ file, loaded, total }) => bar.show(file ? `downloading ${file}` : "loading", loaded, total),
  }).finally(() => bar.clear());
}
