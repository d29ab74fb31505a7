import type { Device } from "../index.js";
import { type LanguageModel, type LoadModelOptions, loadModel, type WeightType } from "../models/index.js";
import { ProgressBar } from "./progress.js";

export interface ModelFlags {
  readonly type?: WeightType;
  readonly gpuLayers?: number;
  readonly lora?: string;
  readonly loraScale?: number;
}

/** Shows a download's progress, and then the loading's. */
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
