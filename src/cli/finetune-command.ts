import { type Command, Option } from "commander";
import type { FinetuneFlags } from "./finetune.js";
import { type DeviceFlags, positive, realNumber, wholeNumber, withModel } from "./flags.js";
import { interruption } from "./terminal.js";
import { withDevice } from "./with-device.js";

export function addFinetuneCommand(program: Command): void {
  withModel(program.command("finetune"))
    .description("train a LoRA adapter for a language model, which may be quantised")
    .requiredOption("-f, --file <file>", "the data: a text, or JSON Lines of text, prompt and completion, or messages")
    .requiredOption("-o, --output <file>", "the GGUF adapter to write")
    .addOption(new Option("--format <name>", "the data's (default: by its name and start)").choices(["text", "jsonl"]))
    .option("--keep-blank-lines", "learn a text's blank lines too")
    .option("--steps <count>", "how many steps to take (default: one pass over the data)", positive)
    .addOption(new Option("--epochs <count>", "passes over the data").argParser(positive).conflicts("steps"))
    .option("--batch <count>", "sequences in a step (default: 1)", positive)
    .option("-c, --context <tokens>", "the longest sequence (default: 128 for a text, else up to 2048)", positive)
    .option("--lr <rate>", "the peak learning rate (default: 0.0005)", realNumber)
    .option("--rank <count>", "the adapter's rank (default: 8)", positive)
    .option("--alpha <number>", "the adapter is scaled by alpha / rank (default: twice the rank)", realNumber)
    .option("--targets <names>", "the layers to adapt, such as attn_q,attn_v (default: all)", (text) => text.split(","))
    .option("--validation <file>", "data to validate on (default: part of the training data)")
    .addOption(
      new Option("--hold-out <share>", "the share to validate on (default: 0.1, up to 32 sequences)")
        .argParser(realNumber)
        .conflicts("validation"),
    )
    .option("--every <steps>", "validate and save the checkpoint this often", positive, 50)
    .option("--checkpoint <file>", "resume from here, and keep it (default: OUTPUT.checkpoint, removed at the end)")
    .option("--seed <number>", "for the adapter's first values and the order of the data", wholeNumber, 0)
    .action(async (model: string, flags: DeviceFlags & FinetuneFlags) => {
      const { finetune } = await import("./finetune.js");
      await withDevice(flags, (device) => finetune(device, model, flags, interruption()));
    });
}
