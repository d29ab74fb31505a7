// Declares the subcommands, in the order of --help. Each imports its implementation only when it runs, so that --help
// and small commands start quickly. Static imports of those files must be of types only.
import { createRequire } from "node:module";
import { Argument, Command, Option } from "commander";
import type { Device } from "../index.js";
import type { ModeName } from "../testing/modes.js";
import type { ConvertFlags, MergeFlags, QuantizeFlags } from "./convert.js";
import type { EditFlag } from "./edit.js";
import type { ClassifyFlags, ClassifyTokensFlags, EmbedFlags, RerankFlags } from "./encoders.js";
import type { BenchFlags, PerplexityFlags } from "./evaluate.js";
import type { FinetuneFlags } from "./finetune.js";
import {
  addDeviceFlags,
  addGenerationFlags,
  addLanguageModelFlags,
  addModelFlags,
  byteCount,
  type DeviceFlags,
  inputOnce,
  inputPath,
  jsonObject,
  lowerCase,
  once,
  outputPath,
  positive,
  promptFileOption,
  realNumber,
  repeated,
  threadsOption,
  wholeNumber,
} from "./flags.js";
import type { ChatFlags, RunFlags } from "./generate.js";
import type { SplitFlags } from "./model-files.js";
import { errorLine, interruptSignal, trainingInterruptSignal } from "./terminal.js";
import type { TestOpsFlags } from "./test-ops.js";
import type { TokenizeFlags } from "./tokenize.js";
import type { TrainFlags } from "./train.js";
import type { TranscribeFlags } from "./transcribe.js";

const GGUF_ARGUMENT = "a GGUF file or any of its shards: a path, a URL or hf:owner/name/file";
const TENSOR_FILE_ARGUMENT = `${GGUF_ARGUMENT}; a .safetensors file; or - for standard input`;

const EDIT_HELP = `
A key keeps its type, and a new key gets one from its value. KEY:TYPE=VALUE gives it: u8, i8, u16, i16, u32, i32,
u64, i64, f32, f64, bool or string, each also with []. Arrays are written as JSON. Edits apply in order.

  ggml-ts edit m.gguf m.gguf --set general.name=Mine --set llama.rope.freq_base:f32=500000
  ggml-ts edit m.gguf out.gguf --set-file tokenizer.chat_template=chat.jinja --remove general.url`;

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
  addFinetuneCommand(program);
  addEncoderCommands(program);
  addTrainCommand(program);
  addQuantizeCommand(program);
  addFileCommands(program);
  addConvertCommand(program);
  addTestOpsCommand(program);
  return program;
}

function addDemoCommand(program: Command): void {
  addDeviceFlags(program.command("demo"))
    .description("train a digit classifier, save it as GGUF, quantise it and test it")
    .option("-o, --output <file>", "keep the model in this GGUF file", outputPath)
    .action(async (flags: DeviceFlags & { output?: string }) => {
      const { demo } = await import("./demo.js");
      await withDevice(flags, (device) =>
        demo(device, { output: flags.output, signal: trainingInterruptSignal(flags.output) }),
      );
    });
}

function addLanguageCommands(program: Command): void {
  addGenerationFlags(program.command("run"))
    .description("continue a text with a language model")
    .option("-p, --prompt <text>", "the text to continue", once)
    .addOption(promptFileOption())
    .option("-n, --max-tokens <count>", "stop after this many tokens", wholeNumber, 128)
    .action(async (model: string, flags: DeviceFlags & RunFlags) => {
      const { run } = await import("./generate.js");
      await withDevice(flags, (device) => run(device, model, flags, interruptSignal()));
    });

  addGenerationFlags(program.command("chat"))
    .description("talk with a language model, on a terminal or a line at a time from a pipe")
    .option("--system <text>", "the system message (default: the template's own, if it has one)", once)
    .option("-n, --max-tokens <count>", "end a reply after this many tokens (default: no limit)", positive)
    .option("--template <file>", "a Jinja chat template to use instead of the model's", inputOnce)
    .option("--variables <json>", `more variables for the template, such as '{"enable_thinking":false}'`, jsonObject)
    .addHelpText("after", "\nCtrl-C stops a reply. Ctrl-D ends the chat.")
    .action(async (model: string, flags: DeviceFlags & ChatFlags) => {
      const { chat } = await import("./generate.js");
      await withDevice(flags, (device) => chat(device, model, flags));
    });

  program
    .command("tokenize")
    .description("print a text's token ids as a JSON array")
    .argument("<model>", "a GGUF file, a Hugging Face folder, or hf:owner/name", inputPath)
    .option("-p, --prompt <text>", "the text", once)
    .addOption(promptFileOption())
    .option("--no-special", "neither add special tokens nor recognise them in the text")
    .action(async (model: string, flags: TokenizeFlags) => {
      const { tokenize } = await import("./tokenize.js");
      await tokenize(model, flags, interruptSignal());
    });

  addLanguageModelFlags(program.command("perplexity"))
    .description("measure how well a language model predicts a text, as llama.cpp does")
    .requiredOption("-f, --file <file>", "the text, or - for standard input", inputOnce)
    .option("-c, --context <tokens>", "the length of a chunk (default: 512, or the model's limit if less)", wholeNumber)
    .option("--chunks <count>", "score at most this many chunks (default: all)", wholeNumber)
    .action(async (model: string, flags: DeviceFlags & PerplexityFlags) => {
      const { perplexity } = await import("./evaluate.js");
      await withDevice(flags, (device) => perplexity(device, model, flags, interruptSignal()));
    });

  addLanguageModelFlags(program.command("bench"))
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
      const { bench } = await import("./evaluate.js");
      await withDevice(flags, (device) => bench(device, model, flags, interruptSignal()));
    });
}

function addFinetuneCommand(program: Command): void {
  addModelFlags(program.command("finetune"))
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
      await withDevice(flags, (device) => finetune(device, model, flags, trainingInterruptSignal(flags.output)));
    });
}

function addTextFlags(command: Command, noun = "text"): Command {
  return addModelFlags(command)
    .option("-p, --prompt <text>", `a ${noun}; it can be given several times`, repeated)
    .option(
      "-f, --file <file>",
      `a file with a ${noun} on each line that is not blank, or - for standard input`,
      inputOnce,
    )
    .option("--truncate", "cut a text that is too long, rather than stop");
}

function addEncoderCommands(program: Command): void {
  addTextFlags(program.command("embed"))
    .description("print a vector for each text, as one JSON array a line")
    .option("--pooling <name>", "mean, cls, max or last (default: the model's own, or mean)", lowerCase)
    .option("--normalize", "scale each vector to length 1 (default: as the model says, or yes)")
    .option("--no-normalize", "leave each vector's length as it is")
    .option("--prefix <text>", "goes before every text (default: the model's default prompt, if any)")
    .option("--prompt-name <name>", "use this prompt of the model as the prefix, such as query or document", once)
    .action(async (model: string, flags: DeviceFlags & EmbedFlags) => {
      const { embed } = await import("./encoders.js");
      await withDevice(flags, (device) => embed(device, model, flags, interruptSignal()));
    });

  addTextFlags(program.command("rerank"), "document")
    .description("sort documents by how well they answer a query, and print a JSON object for each")
    .requiredOption("-q, --query <text>", "the query", once)
    .option("--top-k <count>", "print only this many of the best", positive)
    .option("--scoring <name>", "sigmoid, or none for the logits (default: the model's own, or sigmoid)", lowerCase)
    .action(async (model: string, flags: DeviceFlags & RerankFlags) => {
      const { rerank } = await import("./encoders.js");
      await withDevice(flags, (device) => rerank(device, model, flags, interruptSignal()));
    });

  addTextFlags(program.command("classify"))
    .description("print each text's labels with their scores, as one JSON array a line")
    .option("--pair <text>", "a second text to read with each, such as a hypothesis", once)
    .option("--scoring <name>", "softmax, sigmoid, or none for the logits (default: the model's own)", lowerCase)
    .action(async (model: string, flags: DeviceFlags & ClassifyFlags) => {
      const { classify } = await import("./encoders.js");
      await withDevice(flags, (device) => classify(device, model, flags, interruptSignal()));
    });

  addTextFlags(program.command("classify-tokens"))
    .description("print each text's entities, such as names and places, as one JSON array a line")
    .option("--aggregation <name>", "none, simple, first, average or max (default: simple)", lowerCase)
    .option("--stride <tokens>", "read a text that is too long in windows that overlap by this much", wholeNumber)
    .action(async (model: string, flags: DeviceFlags & ClassifyTokensFlags) => {
      const { classifyTokens } = await import("./encoders.js");
      await withDevice(flags, (device) => classifyTokens(device, model, flags, interruptSignal()));
    });

  addModelFlags(program.command("transcribe"))
    .description("print the words spoken in a recording, with a speech model such as Whisper or wav2vec2")
    .argument("<file>", "a WAV, MP3, FLAC or Ogg file of any length and rate, or - for standard input", inputPath)
    .addOption(
      new Option(
        "--format <name>",
        "plain text (the default), subtitles, or JSON with the language and timed segments",
      ).choices(["text", "srt", "vtt", "json"]),
    )
    .addOption(new Option("--json", "the same as --format json").conflicts("format"))
    .option("--words", "time each word, and give it a subtitle of its own")
    .option(
      "--window <seconds>",
      "the most that a CTC model hears at once; less saves memory (default: 30)",
      realNumber,
    )
    .optionsGroup("Whisper:")
    .option("--language <name>", "the spoken language, such as de or German (default: the model's, or detected)")
    .option("--translate", "write English, whatever is spoken")
    .option("-p, --prompt <text>", "text that the speech follows on from, to suggest spellings and style", once)
    .option("--condition-on-previous-text", "let each window follow on from the text so far")
    .option("--temp <list>", "temperatures to try in turn (default: 0,0.2,0.4,0.6,0.8,1)", (list) =>
      list.split(",").map(realNumber),
    )
    .option(
      "--compression-ratio-threshold <ratio>",
      "try again if the text compresses by more (default: 2.4)",
      realNumber,
    )
    .option("--log-prob-threshold <mean>", "try again if the mean log-probability is lower (default: -1)", realNumber)
    .option(
      "--no-speech-threshold <probability>",
      "skip unlikely text if no speech is likelier (default: 0.6)",
      realNumber,
    )
    .option("--seed <number>", "for the sampling at temperatures above 0 (default: 0)", wholeNumber)
    .optionsGroup("Options:")
    .action(async (model: string, file: string, flags: DeviceFlags & TranscribeFlags) => {
      const { transcribe } = await import("./transcribe.js");
      await withDevice(flags, (device) => transcribe(device, model, file, flags, interruptSignal()));
    });
}

function addTrainCommand(program: Command): void {
  addDeviceFlags(program.command("train"))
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
        train(device, folder, flags, trainingInterruptSignal(output ?? plot ?? checkpoint)),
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
      const { quantize } = await import("./convert.js");
      await quantize(input, output, type, flags, interruptSignal());
    });
}

function addFileCommands(program: Command): void {
  program
    .command("info")
    .description("list a model file's metadata and tensors")
    .argument("<file>", TENSOR_FILE_ARGUMENT, inputPath)
    .option("--json", "print everything, in full, as JSON")
    .action(async (file: string, { json = false }: { json?: boolean }) => {
      const { info } = await import("./inspect.js");
      await info(file, json, interruptSignal());
    });

  program
    .command("dump")
    .description("print a tensor's decoded values, a row on each line")
    .argument("<file>", TENSOR_FILE_ARGUMENT, inputPath)
    .argument("<tensor>", "the tensor's name")
    .option("--json", "print one flat JSON array")
    .action(async (file: string, tensor: string, { json = false }: { json?: boolean }) => {
      const { dump } = await import("./inspect.js");
      await dump(file, tensor, json, interruptSignal());
    });

  program
    .command("split")
    .description("split a GGUF file into shards, as llama.cpp does")
    .argument("<in>", GGUF_ARGUMENT, inputPath)
    .argument("<prefix>", "the shards are named PREFIX-00001-of-0000N.gguf and so on", outputPath)
    .option("--max-tensors <count>", "the most tensors in a shard (default: 128, without --max-size)", positive)
    .option("--max-size <size>", "the largest size of a shard, such as 500M or 2G", byteCount)
    .action(async (input: string, prefix: string, flags: SplitFlags) => {
      const { split } = await import("./model-files.js");
      await split(input, prefix, flags, interruptSignal());
    });

  program
    .command("merge")
    .description("join the shards of a split GGUF model into one file")
    .argument("<shard>", "any one shard, with the others beside it", inputPath)
    .argument("<out>", "the file to write", outputPath)
    .action(async (shard: string, output: string) => {
      const { rewrite } = await import("./model-files.js");
      await rewrite(shard, output, interruptSignal());
    });

  // The flags share one list, since edits apply in order.
  const edits: EditFlag[] = [];
  const collect = (verb: EditFlag["verb"]) => (text: string) => edits.push({ verb, text });
  program
    .command("edit")
    .description("set, remove and rename a GGUF file's metadata keys")
    .argument("<in>", GGUF_ARGUMENT, inputPath)
    .argument("<out>", "the file to write, which may be the same one", outputPath)
    .option("--set <key=value>", "set a key", collect("set"))
    .option("--set-file <key=file>", "set a key to the contents of a text file", collect("set-file"))
    .option("--remove <key>", "remove a key", collect("remove"))
    .option("--rename <old=new>", "rename a key", collect("rename"))
    .option("--from <file>", 'take edits from a text file, one on each line, such as "set key=value"', collect("from"))
    .addHelpText("after", EDIT_HELP)
    .action(async (input: string, output: string) => {
      const { edit } = await import("./edit.js");
      await edit(input, output, edits, interruptSignal());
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
      await convert(source, output, flags, interruptSignal());
    });

  program
    .command("merge-adapter")
    .description("write a GGUF model with a LoRA adapter added to its weights")
    .argument("<model>", "a GGUF file, best in f32, f16 or bf16; a Hugging Face folder; or hf:owner/name", inputPath)
    .argument("<adapter>", "a LoRA adapter in GGUF", inputPath)
    .argument("<out>", "the GGUF file to write", outputPath)
    .option("--lora-scale <number>", "multiply what the adapter adds (default: 1)", realNumber)
    .action(async (model: string, adapter: string, output: string, flags: MergeFlags) => {
      const { merge } = await import("./convert.js");
      await merge([model, adapter, output], flags, interruptSignal());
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
      await testOps(mode, flags, interruptSignal());
    });
}

async function withDevice({ backend, threads }: DeviceFlags, work: (device: Device) => Promise<void>): Promise<void> {
  const { openDevice } = await import("../index.js");
  const device = await openDevice({ backend, threads });
  try {
    await work(device);
  } finally {
    await device.dispose();
  }
}
