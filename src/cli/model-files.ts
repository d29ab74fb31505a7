// Opening and writing files for a command: with a progress bar, and with warnings on standard error.
import { type GgufFile, type GgufWriteOptions, openGguf, openSafetensors, type SafetensorsFile } from "../gguf.js";
import { ProgressBar } from "./progress.js";
import { errorLine } from "./terminal.js";

export function warn(message: string): void {
  process.stderr.write(errorLine(`warning: ${message}`));
}

export async function transferring<T>(
  verb: string,
  signal: AbortSignal,
  work: (options: GgufWriteOptions) => Promise<T>,
): Promise<T> {
  const bar = new ProgressBar();
  try {
    return await work({ signal, onWarning: warn, onProgress: ({ loaded, total }) => bar.show(verb, loaded, total) });
  } finally {
    bar.clear();
  }
}

export async function withGguf(
  source: string,
  signal: AbortSignal,
  use: (file: GgufFile) => Promise<void>,
): Promise<void> {
  const file = await transferring("downloading", signal, (options) => openGguf(source, options));
  await use(file).finally(() => file.close());
}

export async function withTensorFile(
  source: string,
  signal: AbortSignal,
  use: (file: GgufFile | SafetensorsFile) => Promise<void>,
): Promise<void> {
  if (!/\.safetensors(\.index\.json)?(\?|$)/i.test(source)) return withGguf(source, signal, use);
  const file = await transferring("downloading", signal, (options) => openSafetensors(source, options));
  await use(file).finally(() => file.close());
}
