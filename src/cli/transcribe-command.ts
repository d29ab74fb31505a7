import type { Command } from "commander";
import { type DeviceFlags, realNumber, withModel } from "./flags.js";
import { interruption } from "./terminal.js";
import type { TranscribeFlags } from "./transcribe.js";
import { withDevice } from "./with-device.js";

export function addTranscribeCommand(program: Command): void {
  withModel(program.command("transcribe"), "a Hugging Face folder, or hf:owner/name")
    .description("print the words spoken in a recording, with a speech model such as wav2vec2")
    .argument("<file>", "a WAV file of any length, rate and number of channels")
    .option("--window <seconds>", "the most that the model hears at once; less saves memory (default: 30)", realNumber)
    .action(async (model: string, file: string, flags: DeviceFlags & TranscribeFlags) => {
      const { transcribe } = await import("./transcribe.js");
      await withDevice(flags, (device) => transcribe(device, model, file, flags, interruption()));
    });
}
