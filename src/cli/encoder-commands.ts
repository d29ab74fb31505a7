// Declares the commands that run an embedding or a speech model.
import type { Command } from "commander";
import type { EmbedFlags } from "./embed.js";
import { type DeviceFlags, inputOnce, inputPath, lowerCase, realNumber, repeated, withModel } from "./flags.js";
import { interruption } from "./terminal.js";
import type { TranscribeFlags } from "./transcribe.js";
import { withDevice } from "./with-device.js";

export function addEncoderCommands(program: Command): void {
  withModel(program.command("embed"))
    .description("print a vector for each text, as one JSON array a line")
    .option("-p, --prompt <text>", "a text; it can be given several times", repeated)
    .option(
      "-f, --file <file>",
      "a file with a text on each line that is not blank, or - for standard input",
      inputOnce,
    )
    .option("--pooling <name>", "mean, cls, max or last (default: the model's own, or mean)", lowerCase)
    .option("--normalize", "scale each vector to length 1 (default: as the model says, or yes)")
    .option("--no-normalize", "leave each vector's length as it is")
    .option("--prefix <text>", "goes before every text (default: the model's default prompt, if any)")
    .option("--truncate", "cut a text that is too long, rather than stop")
    .action(async (model: string, flags: DeviceFlags & EmbedFlags) => {
      const { embed } = await import("./embed.js");
      await withDevice(flags, (device) => embed(device, model, flags, interruption()));
    });

  withModel(program.command("transcribe"), "a Hugging Face folder, or hf:owner/name")
    .description("print the words spoken in a recording, with a speech model such as wav2vec2")
    .argument("<file>", "a WAV file of any length, rate and number of channels, or - for standard input", inputPath)
    .option("--window <seconds>", "the most that the model hears at once; less saves memory (default: 30)", realNumber)
    .action(async (model: string, file: string, flags: DeviceFlags & TranscribeFlags) => {
      const { transcribe } = await import("./transcribe.js");
      await withDevice(flags, (device) => transcribe(device, model, file, flags, interruption()));
    });
}
