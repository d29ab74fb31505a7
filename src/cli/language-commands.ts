// Declares the commands that run or fine-tune a language model.

import { type Command, InvalidArgumentError, Option } from "commander";
import type { BenchFlags } from "./bench.js";
import type { ChatFlags } from "./chat.js";
import type { FinetuneFlags } from "./finetune.js";
import {
  type DeviceFlags,
  inputOnce,
  inputPath,
  lowerCase,
  once,
  outputPath,
  positive,
  realNumber,
  repeated,
  wholeNumber,
  withLanguageModel,
  withModel,
} from "./flags.js";
import type { PerplexityFlags } from "./perplexity.js";
import type { RunFlags } from "./run.js";
import { interruption, trainingInterruption } from "./terminal.js";
import type { TokenizeFlags } from "./tokenize.js";
import { withDevice } from "./with-device.js";

function jsonObject(text: string): object {
  try {
    if (text.trim().startsWith("{")) return JSON.parse(text);
  } catch {
    // Refused below.
  }
  throw new InvalidArgumentError("It must be a JSON object.");
}

function promptFile(): Option {
  const description = "take the text from a file, or - for standard input";
  return new Option("-f, --file <file>", description).argParser(inputOnce).conflicts("prompt");
}

function generating(command: Command): Command {
  return withLanguageModel(command)
    .option("-c, --context <tokens>", "room for all of the text (default: the model's, up to 2048)", wholeNumber)
    .option(
      "--cache-type <type>",
      "f32, f16 or q8_0 for the KV cache (default: f16, or f32 if the model is)",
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

export function addLanguageCommands(program: Command): void {
  generating(program.command("run"))
    .description("continue a text with a language model")
    .option("-p, --prompt <text>", "the text to continue", once)
    .addOption(promptFile())
    .option("-n, --max-tokens <count>", "stop after this many tokens", wholeNumber, 128)
    .action(async (model: string, flags: DeviceFlags & RunFlags) => {
      const { run } = await import("./run.js");
      await withDevice(flags, (device) => run(device, model, flags, interruption()));
    });

  generating(program.command("chat"))
    .description("talk with a language model, on a terminal or a line at a time from a pipe")
    .option("--system <text>", "the system message (default: the template's own, if it has one)", once)
    .option("-n, --max-tokens <count>", "end a reply after this many tokens (default: no limit)", positive)
    .option("--template <file>", "a Jinja chat template to use instead of the model's", inputOnce)
    .option("--variables <json>", `more variables for the template, such as '{"enable_thinking":false}'`, jsonObject)
    .addHelpText("after", "\nCtrl-C stops a reply. Ctrl-D ends the chat.")
    .action(async (model: string, flags: DeviceFlags & ChatFlags) => {
      const { chat } = await import("./chat.js");
      await withDevice(flags, (device) => chat(device, model, flags));
    });

  program
    .command("tokenize")
    .description("print a text's token ids as a JSON array")
    .argument("<model>", "a GGUF file, a Hugging Face folder, or hf:owner/name", inputPath)
    .option("-p, --prompt <text>", "the text", once)
    .addOption(promptFile())
    .option("--no-special", "neither add special tokens nor recognise them in the text")
    .action(async (model: string, flags: TokenizeFlags) => {
      const { tokenize } = await import("./tokenize.js");
      await tokenize(model, flags, interruption());
    });

  withLanguageModel(program.command("perplexity"))
    .description("measure how well a language model predicts a text, as llama.cpp does")
    .requiredOption("-f, --file <file>", "the text, or - for standard input", inputOnce)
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

  addFinetuneCommand(program);
}

function addFinetuneCommand(program: Command): void {
  withModel(program.command("finetune"))
    .description("train a LoRA adapter for a language model, which may be quantised")
    .requiredOption(
      "-f, --file <file>",
      "the data: a text, or JSON Lines of text, prompt and completion, or messages; - is standard input",
      inputOnce,
    )
    .requiredOption("-o, --output <file>", "the GGUF adapter to write", outputPath)
    .addOption(new Option("--format <name>", "the data's (default: by its name and start)").choices(["text", "jsonl"]))
    .option("--keep-blank-lines", "learn a text's blank lines too, which is the default")
    .option("--no-keep-blank-lines", "leave them out")
    .option("--steps <count>", "how many steps to take (default: one pass over the data)", positive)
    .addOption(new Option("--epochs <count>", "passes over the data").argParser(positive).conflicts("steps"))
    .option("--batch-size <count>", "sequences in a step (default: 1)", positive)
    .option("-c, --context <tokens>", "the longest sequence (default: 128 for a text, else up to 2048)", positive)
    .option("--lr <rate>", "the peak learning rate (default: 0.0005)", realNumber)
    .option("--rank <count>", "the adapter's rank (default: 8)", positive)
    .option("--alpha <number>", "the adapter is scaled by alpha / rank (default: twice the rank)", realNumber)
    .option("--targets <names>", "the layers to adapt, such as attn_q,attn_v (default: all)", (text) => text.split(","))
    .option("--validation <file>", "data to validate on (default: part of the training data)", inputOnce)
    .addOption(
      new Option("--hold-out <share>", "the share to validate on (default: 0.1, up to 32 sequences)")
        .argParser(realNumber)
        .conflicts("validation"),
    )
    .option("--validate-every <steps>", "validate and save the checkpoint this often", positive, 50)
    .option(
      "--checkpoint <file>",
      "resume from here, and keep it (default: OUTPUT.checkpoint, removed at the end)",
      outputPath,
    )
    .option("--seed <number>", "for the adapter's first values and the order of the data", wholeNumber, 0)
    .action(async (model: string, flags: DeviceFlags & FinetuneFlags) => {
      const { finetune } = await import("./finetune.js");
      await withDevice(flags, (device) => finetune(device, model, flags, trainingInterruption(flags.output)));
    });
}
