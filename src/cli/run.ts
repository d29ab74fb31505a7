import type { Device } from "../index.js";
import type { GenerationSummary } from "../models/index.js";
import { describeDevice } from "./device-text.js";
import { type GeneratingFlags, generateOptions, printPieces, sessionOptions, shown } from "./generating.js";
import { loadWithProgress } from "./load-model.js";
import { readPrompt } from "./text-file.js";
import { counted } from "./value-text.js";

export interface RunFlags extends GeneratingFlags {
  readonly prompt?: string;
  readonly file?: string;
}

/** Streams the prompt and its continuation to standard output, and then reports the speed on standard error. */
export async function run(device: Device, source: string, flags: RunFlags, signal: AbortSignal): Promise<void> {
  const text = await readPrompt(flags, signal);
  // An editor ends the last line, where the model should go on with it. llama.cpp drops that end too.
  const prompt = flags.prompt ?? text.replace(/\n$/, "");
  const model = await loadWithProgress(device, source, flags, signal);
  const session = model.createSession(sessionOptions(flags));
  const generation = session.generate(prompt, generateOptions(flags, signal));
  process.stdout.write(shown(prompt));
  await printPieces(generation);
  if (signal.aborted) return;
  const { summary } = generation;
  if (summary.reason === "context") console.error(`stopped: the context of ${session.contextLength} tokens is full`);
  console.error(`${describeDevice(device.info)}\n${describeSpeed(summary)}`);
}

function describeSpeed({ prefill, decode }: GenerationSummary): string {
  return Object.entries({ prefill, decode })
    .map(([phase, { tokens, seconds }]) => {
      const speed = tokens > 0 ? `, ${(tokens / seconds).toFixed(1)} tokens/s` : "";
      return `${phase}: ${counted(tokens, "token")}${speed}`;
    })
    .join("\n");
}
