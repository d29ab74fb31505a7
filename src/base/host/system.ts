import { writeFileSync } from "node:fs";
import { freemem, totalmem } from "node:os";
import { GgmlError, messageOf } from "../errors.js";

/** The machine's memory, in bytes. */
export function systemMemory(): { free: number; total: number } {
  return { free: freemem(), total: totalmem() };
}

/** The processor time that all of this process's threads have used. */
export function processorMicroseconds(): number {
  const { user, system } = process.cpuUsage();
  return user + system;
}

/** What drawing in place needs of an output stream. */
export interface Screen {
  readonly isTTY: boolean;
  readonly columns: number;
  write(text: string): unknown;
}

export function standardErrorScreen(): Screen {
  return process.stderr;
}

export function writeToStandardError(text: string): void {
  process.stderr.write(text);
}

/** For callers that cannot wait for a promise. */
export function writeTextNow(path: string, text: string): void {
  try {
    writeFileSync(path, text);
  } catch (cause) {
    throw new GgmlError("IO", `cannot write ${path}: ${messageOf(cause)}`, { cause });
  }
}
