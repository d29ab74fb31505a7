// What the run and chat commands share.
import type { GenerateOptions, Generation, SessionOptions } from "../models/index.js";
import type { ModelFlags } from "./load-model.js";
import { printable } from "./terminal.js";

export interface GeneratingFlags extends ModelFlags, Omit<GenerateOptions, "temperature" | "processLogits" | "signal"> {
  readonly temp?: number;
  readonly context?: number;
  readonly cacheType?: SessionOptions["cacheType"];
}

export function sessionOptions({ context, cacheType }: GeneratingFlags): SessionOptions {
  return { contextLength: context, cacheType };
}

export function generateOptions(flags: GeneratingFlags, signal: AbortSignal): GenerateOptions {
  const { maxTokens, stop, repetitionPenalty, temp, topK, topP, minP, seed } = flags;
  return { maxTokens, stop, repetitionPenalty, temperature: temp, topK, topP, minP, seed, signal };
}

/** Streams the text to standard output, and ends the line. */
export async function printPieces(generation: Generation): Promise<void> {
  try {
    for await (const { text } of generation) process.stdout.write(shown(text));
  } finally {
    await new Promise((resolve) => process.stdout.write("\n", resolve));
  }
}

/** A token is text from a file, and could steer a terminal. A pipe gets it exactly. */
export function shown(text: string): string {
  return process.stdout.isTTY ? text.replace(/[^\n\t]+/g, printable) : text;
}
