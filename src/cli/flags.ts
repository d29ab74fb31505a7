// Parsers for the command's flags, and the groups of flags that several subcommands take.
import { type Command, InvalidArgumentError, Option } from "commander";
import { STANDARD_INPUT } from "../base/host/files.js";
import type { DeviceOptions } from "../index.js";

export type DeviceFlags = Pick<DeviceOptions, "backend" | "threads">;

export function addDeviceFlags(command: Command): Command {
  return command
    .optionsGroup("Device:")
    .option("--backend <name>", "auto, native, wasm, webgpu or reference", lowerCase, "auto")
    .addOption(threadsOption())
    .optionsGroup("Options:");
}

/** Adds the `<model>` argument, the flags for loading it, and the device's flags. */
export function addModelFlags(command: Command): Command {
  return addDeviceFlags(command)
    .argument("<model>", "a GGUF file, a Hugging Face folder, or hf:owner/name", inputPath)
    .option("--type <type>", "convert the weights to f32, f16, bf16, q8_0 or q4_0 (default: as stored)", lowerCase)
    .option("--gpu-layers <count>", "with --backend webgpu, run only the last so many layers there", wholeNumber);
}

export function addLanguageModelFlags(command: Command): Command {
  return addModelFlags(command)
    .option("--lora <file>", "apply this LoRA adapter, a GGUF file", inputOnce)
    .option("--lora-scale <number>", "multiply what the adapter adds (default: 1)", realNumber);
}

/** Adds the flags that `run` and `chat` share. */
export function addGenerationFlags(command: Command): Command {
  return addLanguageModelFlags(command)
    .option("-c, --context <tokens>", "room for all of the text (default: the model's, up to 2048)", wholeNumber)
    .option(
      "--cache-type <type>",
      "f32, f16 or q8_0 for the KV cache (default: f16; f32 for an f32 model or an unquantised GPT-NeoX)",
      lowerCase,
    )
    .option("--stop <text>", "stop before this text; may be repeated", repeated)
    .optionsGroup("Sampling:")
    .option(
      "--repetition-penalty <factor>",
      "over 1, makes tokens that have come less likely (default: the model's, or 1)",
      realNumber,
    )
    .option("--temp <temperature>", "0 always takes the likeliest token (default: the model's, or 0.8)", realNumber)
    .option("--top-k <count>", "sample from this many tokens, or 0 for all (default: the model's, or 40)", wholeNumber)
    .option(
      "--top-p <share>",
      "sample from the likeliest tokens that add up to this (default: the model's, or 0.95)",
      realNumber,
    )
    .option(
      "--min-p <share>",
      "drop tokens under this share of the best one's probability (default: the model's, or 0.05)",
      realNumber,
    )
    .option("--seed <number>", "make sampling repeatable (default: random)", wholeNumber)
    .optionsGroup("Options:");
}

export function threadsOption(): Option {
  return new Option("-t, --threads <count>", "how many threads compute (default: one for each core)").argParser(
    wholeNumber,
  );
}

export function promptFileOption(): Option {
  const description = "take the text from a file, or - for standard input";
  return new Option("-f, --file <file>", description).argParser(inputOnce).conflicts("prompt");
}

export function lowerCase(text: string): string {
  return text.toLowerCase();
}

/** Refuses a repeated flag, since keeping only the last file or text would silently drop the user's input. */
export function once(text: string, previous?: string): string {
  if (previous === undefined) return text;
  throw new InvalidArgumentError("It may be given only once.");
}

/** A file to read, where - is standard input. */
export function inputPath(text: string): string {
  return text === "-" ? STANDARD_INPUT : text;
}

export function inputOnce(text: string, previous?: string): string {
  return inputPath(once(text, previous));
}

/** Refuses streams, since outputs are written atomically. */
export function outputPath(text: string): string {
  if (!/^(-|\/dev\/(std(in|out|err)|fd\/\d+))$/.test(text)) return text;
  throw new InvalidArgumentError("It must name a regular file, not a stream.");
}

export function repeated(text: string, previous: string[] = []): string[] {
  return [...previous, text];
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

export function byteCount(text: string): number {
  const [, number, prefix = "", binary] = /^(\d+(?:\.\d+)?) ?(?:([kmgt])(i)?)?b?$/.exec(text.toLowerCase()) ?? [];
  const bytes = Math.round(Number(number) * (binary ? 1024 : 1000) ** ["", "k", "m", "g", "t"].indexOf(prefix));
  if (Number.isSafeInteger(bytes) && bytes >= 1) return bytes;
  throw new InvalidArgumentError("It must be a size, such as 500M, 2G or 4GiB.");
}

export function jsonObject(text: string): object {
  try {
    if (text.trim().startsWith("{")) return JSON.parse(text);
  } catch {
    // Refused below.
  }
  throw new InvalidArgumentError("It must be a JSON object.");
}
