// Declares the commands that run a language model.
import type { Command } from "commander";
import type { BenchFlags } from "./bench.js";
import { type DeviceFlags, positive, realNumber, wholeNumber, withLanguageModel } from "./flags.js";
import type { PerplexityFlags } from "./perplexity.js";
import type { RunFlags } from "./run.js";
import { interruption } from "./terminal.js";
import type { TokenizeFlags } from "./tokenize.js";
import { withDevice } from "./with-device.js";

export function addLanguageCommands(program: Command): void {
  withLanguageModel(program.command("run"))
    .description("continue a text with a language model")
    .requiredOption("-p, --prompt <text>", "the text to continue")
    .option("-n, --max-tokens <count>", "stop after this many tokens", wholeNumber, 128)
    .option("--temp <temperature>", "0 always takes the likeliest token (default: 0.8)", realNumber)
    .option("--top-k <count>", "sample from this many tokens, or 0 for all (default: 40)", wholeNumber)
    .option("--top-p <share>", "sample from the likeliest tokens that add up to this (default: 0.95)", realNumber)
    .option("--min-p <share>", "drop tokens under this share of the best one's probability (default: 0.05)", realNumber)
    .option("--seed <number>", "make sampling repeatable (default: random)", wholeNumber)
    .option(
      "-c, --context <tokens>",
      "room for the prompt and the output (default: the model's, up to 2048)",
      wholeNumber,
    )
    .action(async (model: string, flags: DeviceFlags & RunFlags) => {
      const { run } = await import("./run.js");
      await withDevice(flags, (device) => run(device, model, flags, interruption()));
    });

  program
    .command("tokenize")
    .description("print a text's token ids as a JSON array")
    .argument("<model>", "a GGUF file, a Hugging Face folder, or hf:owner/name")
    .requiredOption("-p, --prompt <text>", "the text")
    .option("--no-special", "neither add special tokens nor recognise them in the text")
    .action(async (model: string, flags: TokenizeFlags) => {
      const { tokenize } = await import("./tokenize.js");
      await tokenize(model, flags, interruption());
    });

  withLanguageModel(program.command("perplexity"))
    .description("measure how well a language model predicts a text, as llama.cpp does")
    .requiredOption("-f, --file <file>", "the text")
    .option("-c, --context <tokens>", "the length of a chunk (default: 512, or the model's limit if less)", wholeNumber)
    .option("--chunks <count>", "score at most this many chunks (default: all)", wholeNumber)
    .action(async (model: string, flags: DeviceFlags & PerplexityFlags) => {
      const { perplexity } = await import("./perplexity.js");
      await withDevice(flags, (device) => perplexity(device, model, flags, interruption()));
    });

  withLanguageModel(program.command("bench"))
    .description("measure how many tokens a second a language model reads and writes")
    .option(
      "-p, --prompt-tokens <count>",
      "tokens to prefill (default: 512, or the model's limit if less)",
      wholeNumber,
    )
    .option("-n, --decode-tokens <count>", "tokens to decode (default: 64, or the model's limit if less)", wholeNumber)
    .option("-r, --repeats <count>", "report the median of this many runs", positive, 3)
    .option("--json", "print { prefill, decode } in tokens a second")
    .action(async (model: string, flags: DeviceFlags & BenchFlags) => {
      const { bench } = await import("./bench.js");
      await withDevice(flags, (device) => bench(device, model, flags, interruption()));
    });
}
