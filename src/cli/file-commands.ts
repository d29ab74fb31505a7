// Declares the commands that look into files and rearrange them. None needs a device.
import { type Command, InvalidArgumentError } from "commander";
import type { EditFlag } from "./edit.js";
import { inputPath, outputPath, positive } from "./flags.js";
import type { SplitFlags } from "./split.js";
import { interruption } from "./terminal.js";

const GGUF = "a GGUF file or any of its shards: a path, a URL or hf:owner/name/file";
const READABLE = `${GGUF}; a .safetensors file; or - for standard input`;

const EDIT_HELP = `
A key keeps its type, and a new key gets one from its value. KEY:TYPE=VALUE gives it: u8, i8, u16, i16, u32, i32,
u64, i64, f32, f64, bool or string, each also with []. Arrays are written as JSON. Edits apply in order.

  ggml-ts edit m.gguf m.gguf --set general.name=Mine --set llama.rope.freq_base:f32=500000
  ggml-ts edit m.gguf out.gguf --set-file tokenizer.chat_template=chat.jinja --remove general.url`;

function byteCount(text: string): number {
  const [, number, prefix = "", binary] = /^(\d+(?:\.\d+)?) ?(?:([kmgt])(i)?)?b?$/.exec(text.toLowerCase()) ?? [];
  const bytes = Math.round(Number(number) * (binary ? 1024 : 1000) ** ["", "k", "m", "g", "t"].indexOf(prefix));
  if (Number.isSafeInteger(bytes) && bytes >= 1) return bytes;
  throw new InvalidArgumentError("It must be a size, such as 500M, 2G or 4GiB.");
}

export function addFileCommands(program: Command): void {
  program
    .command("info")
    .description("list a model file's metadata and tensors")
    .argument("<file>", READABLE, inputPath)
    .option("--json", "print everything, in full, as JSON")
    .action(async (file: string, { json = false }: { json?: boolean }) => {
      const { info } = await import("./info.js");
      await info(file, json, interruption());
    });

  program
    .command("dump")
    .description("print a tensor's decoded values, a row on each line")
    .argument("<file>", READABLE, inputPath)
    .argument("<tensor>", "the tensor's name")
    .option("--json", "print one flat JSON array")
    .action(async (file: string, tensor: string, { json = false }: { json?: boolean }) => {
      const { dump } = await import("./dump.js");
      await dump(file, tensor, json, interruption());
    });

  program
    .command("split")
    .description("split a GGUF file into shards, as llama.cpp does")
    .argument("<in>", GGUF, inputPath)
    .argument("<prefix>", "the shards are named PREFIX-00001-of-0000N.gguf and so on", outputPath)
    .option("--max-tensors <count>", "the most tensors in a shard (default: 128, without --max-size)", positive)
    .option("--max-size <size>", "the largest size of a shard, such as 500M or 2G", byteCount)
    .action(async (input: string, prefix: string, flags: SplitFlags) => {
      const { split } = await import("./split.js");
      await split(input, prefix, flags, interruption());
    });

  program
    .command("merge")
    .description("join the shards of a split GGUF model into one file")
    .argument("<shard>", "any one shard, with the others beside it", inputPath)
    .argument("<out>", "the file to write", outputPath)
    .action(async (shard: string, output: string) => {
      const { rewrite } = await import("./model-files.js");
      await rewrite(shard, output, interruption());
    });

  // One list for all flags, since their order matters.
  const edits: EditFlag[] = [];
  const collect = (verb: EditFlag["verb"]) => (text: string) => edits.push({ verb, text });
  program
    .command("edit")
    .description("set, remove and rename a GGUF file's metadata keys")
    .argument("<in>", GGUF, inputPath)
    .argument("<out>", "the file to write, which may be the same one", outputPath)
    .option("--set <key=value>", "set a key", collect("set"))
    .option("--set-file <key=file>", "set a key to the contents of a text file", collect("set-file"))
    .option("--remove <key>", "remove a key", collect("remove"))
    .option("--rename <old=new>", "rename a key", collect("rename"))
    .option("--from <file>", 'take edits from a text file, one on each line, such as "set key=value"', collect("from"))
    .addHelpText("after", EDIT_HELP)
    .action(async (input: string, output: string) => {
      const { edit } = await import("./edit.js");
      await edit(input, output, edits, interruption());
    });
}
