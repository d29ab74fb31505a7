#!/usr/bin/env node
// Declares the commands. Each imports its own file only when it runs, so that --help and small commands start quickly.
import { createRequire } from "node:module";
import { Argument, Command, Option } from "commander";
import type { Device } from "../index.js";
import type { ModeName } from "../testing/modes.js";
import type { BenchFlags } from "./bench.js";
import type { ConvertFlags } from "./convert.js";
import { addFileCommands } from "./file-commands.js";
import { computing, type DeviceFlags, lowerCase, positive, realNumber, threadsOption, wholeNumber } from "./flags.js";
import type { PerplexityFlags } from "./perplexity.js";
import type { QuantizeFlags } from "./quantize.js";
import type { RunFlags } from "./run.js";
import { errorLine, interruption, reportFailure, watchOutput } from "./terminal.js";
import type { TestOpsFlags } from "./test-ops.js";
import type { TokenizeFlags } from "./tokenize.js";
import type { TrainFlags } from "./train.js";

const { version, description } = createRequire(import.meta.url)("../../package.json");

async function withDevice({ backend, threads }: DeviceFlags, work: (device: Device) => Promise<void>): Promise<void> {
  const { openDevice } = await import("../index.js");
  const device = await openDevice({ backend, threads });
  try {
    await work(device);
  } finally {
    await device.dispose();
  }
}

const modelArgument = (): Argument => new Argument("<model>", "a GGUF file, a Hugging Face folder, or hf:owner/name");
const weightTypeOption = (): Option =>
  new Option("--type <type>", "convert the weights to f32, f16, bf16, q8_0 or q4_0 (default: as stored)").argParser(
    lowerCase,
  );

const program = new Command("ggml-ts")
  .description(description)
  .version(version)
  .configureOutput({ outputError: (message, write) => write(errorLine(message.replace(/^error: /, ""))) });

computing(program.command("demo"))
  .description("train a digit classifier, save it as GGUF, quantise it and test it")
  .option("-o, --output <file>", "keep the model in this GGUF file")
  .action(async (flags: DeviceFlags & { output?: string }) => {
    const { demo } = await import("./demo.js");
    await withDevice(flags, (device) => demo(device, { output: flags.output }));
  });

computing(program.command("run"))
  .description("continue a text with a language model")
  .addArgument(modelArgument())
  .requiredOption("-p, --prompt <text>", "the text to continue")
  .option("-n, --max-tokens <count>", "stop after this many tokens", wholeNumber, 128)
  .addOption(weightTypeOption())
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

computing(program.command("perplexity"))
  .description("measure how well a language model predicts a text, as llama.cpp does")
  .addArgument(modelArgument())
  .requiredOption("-f, --file <file>", "the text")
  .option("-c, --context <tokens>", "the length of a chunk (default: 512, or the model's limit if less)", wholeNumber)
  .option("--chunks <count>", "score at most this many chunks (default: all)", wholeNumber)
  .addOption(weightTypeOption())
  .action(async (model: string, flags: DeviceFlags & PerplexityFlags) => {
    const { perplexity } = await import("./perplexity.js");
    await withDevice(flags, (device) => perplexity(device, model, flags, interruption()));
  });

computing(program.command("bench"))
  .description("measure how many tokens a second a language model reads and writes")
  .addArgument(modelArgument())
  .option("-p, --prompt-tokens <count>", "tokens to prefill (default: 512, or the model's limit if less)", wholeNumber)
  .option("-n, --decode-tokens <count>", "tokens to decode (default: 64, or the model's limit if less)", wholeNumber)
  .option("-r, --repeats <count>", "report the median of this many runs", positive, 3)
  .addOption(weightTypeOption())
  .option("--json", "print { prefill, decode } in tokens a second")
  .action(async (model: string, flags: DeviceFlags & BenchFlags) => {
    const { bench } = await import("./bench.js");
    await withDevice(flags, (device) => bench(device, model, flags, interruption()));
  });

computing(program.command("train"))
  .description("train an image classifier on IDX files, such as MNIST's, and test it")
  .argument("<data-dir>", "a folder with train-images, train-labels, t10k-images and t10k-labels, raw or gzipped")
  .addOption(new Option("--model <name>", "the network").choices(["mlp", "cnn"]).default("mlp"))
  .option("--epochs <count>", "passes over the training images (default: 10 for mlp, 6 for cnn)", wholeNumber)
  .option("-o, --output <file>", "save the trained weights in this GGUF file")
  .option("--plot <file>", "draw the learning curves in this SVG file")
  .option("--checkpoint <file>", "save progress here after each epoch and on Ctrl-C; if it exists, resume from it")
  .option("--seed <number>", "for the first weights, the validation split, shuffling and dropout", wholeNumber, 0)
  .action(async (folder: string, flags: DeviceFlags & TrainFlags) => {
    const { train } = await import("./train.js");
    await withDevice(flags, (device) => train(device, folder, flags, interruption()));
  });

program
  .command("quantize")
  .description("make a GGUF model smaller, and report each tensor's size and error")
  .argument("<in>", "a GGUF file, best in f32, f16 or bf16")
  .argument("<out>", "the file to write, which may be the same one")
  .argument("<type>", "a type such as q8_0, q4_0 or f16, or a mix such as q4_k_m, q5_k_s or iq3_m")
  .option("--imatrix <file>", "an importance matrix from llama-imatrix, which the smallest types need")
  .option("--pure", "give every weight the same type")
  .addOption(threadsOption())
  .action(async (input: string, output: string, type: string, flags: QuantizeFlags) => {
    const { quantize } = await import("./quantize.js");
    await quantize(input, output, type, flags, interruption());
  });

addFileCommands(program);

program
  .command("convert")
  .description("convert a Hugging Face model in safetensors to GGUF")
  .argument("<source>", "a Hugging Face folder, hf:owner/name, or a safetensors file or index")
  .argument("<out>", "the GGUF file to write")
  .option("--type <type>", "f32, f16, bf16, or a quantised type such as q8_0 (default: f16, or bf16 if stored so)")
  .action(async (source: string, output: string, flags: ConvertFlags) => {
    const { convert } = await import("./convert.js");
    await convert(source, output, flags, interruption());
  });

program
  .command("test-ops")
  .description("check each op's kernels or gradients, time the kernels, or list which ops have them")
  .addArgument(new Argument("[mode]", "what to do").choices(["test", "grad", "perf", "support"]).default("test"))
  .option("-o, --ops <names>", "only these ops, by our names or ggml's, with commas between", (text) => text.split(","))
  .option("-b, --backend <name>", "auto, native, wasm or reference (default: native and wasm)", lowerCase)
  .addOption(threadsOption())
  .option("--seed <number>", "for the inputs' values", wholeNumber, 0)
  .action(async (mode: ModeName, flags: TestOpsFlags) => {
    const { testOps } = await import("./test-ops.js");
    await testOps(mode, flags, interruption());
  });

watchOutput();
await program.parseAsync().catch(reportFailure);
