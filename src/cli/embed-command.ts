import type { Command } from "commander";
import type { EmbedFlags } from "./embed.js";
import { type DeviceFlags, lowerCase, withModel } from "./flags.js";
import { interruption } from "./terminal.js";
import { withDevice } from "./with-device.js";

const collect = (text: string, earlier: string[] = []): string[] => [...earlier, text];

export function addEmbedCommand(program: Command): void {
  withModel(program.command("embed"))
    .description("print a vector for each text, as one JSON array a line")
    .option("-p, --prompt <text>", "a text; it can be given several times", collect)
    .option("-f, --file <file>", "a file with a text on each line that is not blank")
    .option("--pooling <name>", "mean, cls, max or last (default: the model's own, or mean)", lowerCase)
    .option("--normalize", "scale each vector to length 1 (default: as the model says, or yes)")
    .option("--no-normalize", "leave each vector's length as it is")
    .option("--truncate", "cut a text that is too long, rather than stop")
    .action(async (model: string, flags: DeviceFlags & EmbedFlags) => {
      const { embed } = await import("./embed.js");
      await withDevice(flags, (device) => embed(device, model, flags, interruption()));
    });
}
