#!/usr/bin/env node
import { CommanderError } from "commander";
import { createProgram } from "./program.js";
import { forceExitIfStopped, reportFailure, watchOutput } from "./terminal.js";

watchOutput();
try {
  await createProgram().parseAsync();
} catch (error) {
  // Commander has already printed its own error.
  if (error instanceof CommanderError) process.exitCode ||= error.exitCode;
  else reportFailure(error);
}
forceExitIfStopped();
