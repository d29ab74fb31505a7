import type { Command } from "commander";

export function addFinetuneCommand(_program: Command): void {}
