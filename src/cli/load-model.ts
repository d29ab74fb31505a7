// Loads a model with a progress bar. Kept out of output.ts so that the file commands never import the models.
import type { Device } from "../index.js";
import { type LanguageModel, type LoadModelOptions, loadModel, type WeightType } from "../models/index.js";
import { ProgressBar } from "./output.js";

export interface ModelFlags {
  readonly type?: WeightType;
  readonly gpuLayers?: number;
  readonly lora?: string;
  readonly loraScale?: number;
}

/** Shows the progress of any download, and then of loading. */
export function withLoadingBar<Model>(
  load: (onProgress: LoadModelOptions["onProgress"]) => Promise<Model>,
): Promise<Model> {
  const bar = new ProgressBar();
  return load(({ file, loaded, total }) => bar.show(file ? `downloading ${file}` : "loading", loaded, total)).finally(
    () => bar.clear(),
  );
}

export function loadWithProgress(
  device: Device,
  source: string,
  { type, gpuLayers, lora, loraScale }: ModelFlags,
  signal: AbortSignal,
): Promise<LanguageModel> {
  return withLoadingBar((onProgress) =>
    loadModel(device, source, { type, gpuLayers, lora, loraScale, signal, onProgress }),
  );
}
