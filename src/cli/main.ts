#!/usr/bin/env node
import { CommanderError } from "commander";
import { createProgram } from "./program.js";
import { leaveIfStopped, reportFailure, watchOutput } from "./terminal.js";

watchOutput();
try {
  await createProgram().parseAsync();
} catch (error) {
  // Commander has printed its own.
  if (error instanceof CommanderError) process.exitCode ||= error.exitCode;
  else reportFailure(error);
}
leaveIfStopped();
