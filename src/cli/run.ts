import type { Device } from "../index.js";
import type { GenerationSummary } from "../models/index.js";
import { describeDevice } from "./device-text.js";
import { loadWithProgress, type ModelFlags } from "./load-model.js";
import { printable } from "./terminal.js";
import { counted } from "./value-text.js";

export interface RunFlags extends ModelFlags {
  readonly prompt: string;
  readonly maxTokens: number;
  readonly temp?: number;
  readonly topK?: number;
  readonly topP?: number;
  readonly minP?: number;
  readonly seed?: number;
  readonly context?: number;
}

/** Streams the prompt and its continuation to standard output, and then reports the speed on standard error. */
export async function run(device: Device, source: string, flags: RunFlags, signal: AbortSignal): Promise<void> {
  const { prompt, maxTokens, temp: temperature, topK, topP, minP, seed, context: contextLength } = flags;
  const model = await loadWithProgress(device, source, flags, signal);
  const session = model.createSession({ contextLength });
  const generation = session.generate(prompt, { maxTokens, temperature, topK, topP, minP, seed, signal });
  process.stdout.write(prompt);
  try {
    for await (const { text } of generation) process.stdout.write(shown(text));
  } finally {
    await new Promise((resolve) => process.stdout.write("\n", resolve));
  }
  if (signal.aborted) return;
  const { summary } = generation;
  if (summary.reason === "context") console.error(`stopped: the context of ${session.contextLength} tokens is full`);
  console.error(`${describeDevice(device.info)}\n${describeSpeed(summary)}`);
}

/** A token is text from a file, and could steer a terminal. A pipe gets it exactly. */
function shown(text: string): string {
  return process.stdout.isTTY ? text.replace(/[^\n\t]+/g, printable) : text;
}

function describeSpeed({ prefill, decode }: GenerationSummary): string {
  return Object.entries({ prefill, decode })
    .map(([phase, { tokens, seconds }]) => {
      const speed = tokens > 0 ? `, ${(tokens / seconds).toFixed(1)} tokens/s` : "";
      return `${phase}: ${counted(tokens, "token")}${speed}`;
    })
    .join("\n");
}
