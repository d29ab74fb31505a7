// Declares the commands. Each imports its own file only when it runs, so that --help and small commands start quickly.
import { createRequire } from "node:module";
import { Argument, Command, Option } from "commander";
import type { ModeName } from "../testing/modes.js";
import type { ConvertFlags } from "./convert.js";
import { addEncoderCommands } from "./encoder-commands.js";
import { addFileCommands } from "./file-commands.js";
import {
  computing,
  type DeviceFlags,
  inputOnce,
  inputPath,
  lowerCase,
  outputPath,
  threadsOption,
  wholeNumber,
} from "./flags.js";
import { addLanguageCommands } from "./language-commands.js";
import type { QuantizeFlags } from "./quantize.js";
import { errorLine, interruption, trainingInterruption } from "./terminal.js";
import type { TestOpsFlags } from "./test-ops.js";
import type { TrainFlags } from "./train.js";
import { withDevice } from "./with-device.js";

export function createProgram(): Command {
  const { version, description } = createRequire(import.meta.url)("../../package.json");
  const program = new Command("ggml-ts")
    .description(description)
    .version(version)
    // Exiting at once after the help would hide a failure to write it.
    .exitOverride()
    .configureOutput({ outputError: (message, write) => write(errorLine(message.replace(/^error: /, ""))) });
  addDemoCommand(program);
  addLanguageCommands(program);
  addEncoderCommands(program);
  addTrainCommand(program);
  addQuantizeCommand(program);
  addFileCommands(program);
  addConvertCommand(program);
  addTestOpsCommand(program);
  return program;
}

function addDemoCommand(program: Command): void {
  computing(program.command("demo"))
    .description("train a digit classifier, save it as GGUF, quantise it and test it")
    .option("-o, --output <file>", "keep the model in this GGUF file", outputPath)
    .action(async (flags: DeviceFlags & { output?: string }) => {
      const { demo } = await import("./demo.js");
      await withDevice(flags, (device) =>
        demo(device, { output: flags.output, signal: trainingInterruption(flags.output) }),
      );
    });
}

function addTrainCommand(program: Command): void {
  computing(program.command("train"))
    .description("train an image classifier on IDX files, such as MNIST's, and test it")
    .argument("<data-dir>", "a folder with train-images, train-labels, t10k-images and t10k-labels, raw or gzipped")
    .addOption(new Option("--model <name>", "the network").choices(["mlp", "cnn"]).default("mlp"))
    .option("--epochs <count>", "passes over the training images (default: 10 for mlp, 6 for cnn)", wholeNumber)
    .option("-o, --output <file>", "save the trained weights in this GGUF file", outputPath)
    .option("--plot <file>", "draw the learning curves in this SVG file", outputPath)
    .option(
      "--checkpoint <file>",
      "save progress here after each epoch and on Ctrl-C; if it exists, resume from it",
      outputPath,
    )
    .option("--seed <number>", "for the first weights, the validation split, shuffling and dropout", wholeNumber, 0)
    .action(async (folder: string, flags: DeviceFlags & TrainFlags) => {
      const { train } = await import("./train.js");
      const { output, plot, checkpoint } = flags;
      await withDevice(flags, (device) =>
        train(device, folder, flags, trainingInterruption(output ?? plot ?? checkpoint)),
      );
    });
}

function addQuantizeCommand(program: Command): void {
  program
    .command("quantize")
    .description("make a GGUF model smaller, and report each tensor's size and error")
    .argument("<in>", "a GGUF file, best in f32, f16 or bf16", inputPath)
    .argument("<out>", "the file to write", outputPath)
    .argument("<type>", "a type such as q8_0, q4_0 or f16, or a mix such as q4_k_m, q5_k_s or iq3_m")
    .option("--imatrix <file>", "an importance matrix from llama-imatrix, which the smallest types need", inputOnce)
    .option("--pure", "give every weight the same type")
    .addOption(threadsOption())
    .action(async (input: string, output: string, type: string, flags: QuantizeFlags) => {
      const { quantize } = await import("./quantize.js");
      await quantize(input, output, type, flags, interruption());
    });
}

function addConvertCommand(program: Command): void {
  program
    .command("convert")
    .description("convert a Hugging Face model in safetensors to GGUF")
    .argument("<source>", "a Hugging Face folder, hf:owner/name, or a safetensors file or index", inputPath)
    .argument("<out>", "the GGUF file to write", outputPath)
    .option("--type <type>", "f32, f16, bf16, or a quantised type such as q8_0 (default: f16, or bf16 if stored so)")
    .action(async (source: string, output: string, flags: ConvertFlags) => {
      const { convert } = await import("./convert.js");
      await convert(source, output, flags, interruption());
    });
}

function addTestOpsCommand(program: Command): void {
  program
    .command("test-ops")
    .description("check each op's kernels or gradients, time the kernels, or list which ops have them")
    .addArgument(new Argument("[mode]", "what to do").choices(["test", "grad", "perf", "support"]).default("test"))
    .option("-o, --ops <names>", "only these ops, by our names or ggml's, with commas between", (text) =>
      text.split(","),
    )
    .option("-b, --backend <name>", "auto, native, wasm, webgpu or reference (default: native and wasm)", lowerCase)
    .addOption(threadsOption())
    .option("--seed <number>", "for the inputs' values", wholeNumber, 0)
    .action(async (mode: ModeName, flags: TestOpsFlags) => {
      const { testOps } = await import("./test-ops.js");
      await testOps(mode, flags, interruption());
    });
}
