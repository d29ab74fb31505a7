import { type Command, InvalidArgumentError, Option } from "commander";
import { STANDARD_INPUT } from "../base/host/pipes.js";
import type { DeviceOptions } from "../index.js";

export type DeviceFlags = Pick<DeviceOptions, "backend" | "threads">;

export function threadsOption(): Option {
  return new Option("-t, --threads <count>", "how many threads compute (default: one for each core)").argParser(
    wholeNumber,
  );
}

/** Adds the flags that every command that computes takes. */
export function computing(command: Command): Command {
  return command
    .optionsGroup("Device:")
    .option("--backend <name>", "auto, native, wasm, webgpu or reference", lowerCase, "auto")
    .addOption(threadsOption())
    .optionsGroup("Options:");
}

/** Adds the argument and the flags of a command that loads a model. */
export function withModel(command: Command, sources = "a GGUF file, a Hugging Face folder, or hf:owner/name"): Command {
  return computing(command)
    .argument("<model>", sources, inputPath)
    .option("--type <type>", "convert the weights to f32, f16, bf16, q8_0 or q4_0 (default: as stored)", lowerCase)
    .option("--gpu-layers <count>", "with --backend webgpu, run only the last so many layers there", wholeNumber);
}

export function withLanguageModel(command: Command): Command {
  return withModel(command)
    .option("--lora <file>", "apply this LoRA adapter, a GGUF file", inputOnce)
    .option("--lora-scale <number>", "multiply what the adapter adds (default: 1)", realNumber);
}

export function lowerCase(text: string): string {
  return text.toLowerCase();
}

/** For a file or a text, where keeping only the last of several would drop the user's input without a sign. */
export function once(text: string, earlier?: string): string {
  if (earlier === undefined) return text;
  throw new InvalidArgumentError("It may be given only once.");
}

/** A file to read, where - is standard input. */
export function inputPath(text: string): string {
  return text === "-" ? STANDARD_INPUT : text;
}

export function inputOnce(text: string, earlier?: string): string {
  return inputPath(once(text, earlier));
}

/** A file appears whole or not at all, which a stream cannot. */
export function outputPath(text: string): string {
  if (!/^(-|\/dev\/(std(in|out|err)|fd\/\d+))$/.test(text)) return text;
  throw new InvalidArgumentError("It must name a regular file, not a stream.");
}

export function repeated(text: string, earlier: string[] = []): string[] {
  return [...earlier, text];
}

export function wholeNumber(text: string): number {
  if (/^\d+$/.test(text) && Number.isSafeInteger(Number(text))) return Number(text);
  throw new InvalidArgumentError("It must be a whole number, 0 or more.");
}

export function positive(text: string): number {
  if (/^0+$/.test(text)) throw new InvalidArgumentError("It must be 1 or more.");
  return wholeNumber(text);
}

export function realNumber(text: string): number {
  if (text.trim() !== "" && Number.isFinite(Number(text))) return Number(text);
  throw new InvalidArgumentError("It must be a number, such as 0.5.");
}
