import type { Command } from "commander";

export function addTranscribeCommand(_program: Command): void {}
