// How a command ends when things go wrong: one line for a failure, and silence for Ctrl-C or a closed pipe.
import { fstatSync, writeSync } from "node:fs";
import { constants } from "node:os";
import { failureTo } from "../base/host/files.js";

/** How long a command that has stopped may take to leave. */
const LINGER_MILLISECONDS = 2000;

const stopping = new AbortController();
let stoppedBy: NodeJS.Signals | undefined;
let outlivesReader = false;

/** Text can come from a file, so control characters are not passed on to the terminal. */
export function printable(text: string): string {
  return text.replace(/\p{Cc}/gu, (char) => `\\x${char.charCodeAt(0).toString(16).padStart(2, "0")}`);
}

export function errorLine(message: string): string {
  return `ggml-ts: ${printable(message.trim().replace(/\s*\n\s*/g, " "))}\n`;
}

export function warn(message: string): void {
  process.stderr.write(errorLine(`warning: ${message}`));
}

export function reportFailure(error: unknown): void {
  // What follows from stopping is no news, but a checkpoint that could not be saved is.
  if (stopping.signal.aborted && (error as { code?: unknown })?.code !== "IO") return;
  process.stderr.write(errorLine(error instanceof Error ? error.message : String(error)));
  process.exitCode = 1;
}

/** Stops the command in good order, with the exit status that a shell gives for the signal. */
export function stopFor(signal: NodeJS.Signals): void {
  stoppedBy = signal;
  process.exitCode = 128 + constants.signals[signal];
  stopping.abort();
}

/** Aborts on Ctrl-C, or once the output cannot be written. A second Ctrl-C ends the process at once. */
export function interruption(): AbortSignal {
  process.once("SIGINT", stopFor);
  return stopping.signal;
}

/**
 * The same for training, which also saves its checkpoint when it is terminated. If it has a file to write, what it
 * prints is only a log, so it goes on when the reader of that leaves.
 */
export function trainingInterruption(file: string | undefined): AbortSignal {
  outlivesReader = file !== undefined;
  process.once("SIGTERM", stopFor).once("SIGHUP", stopFor);
  return interruption();
}

/** A read of a named pipe cannot be cancelled, and would keep even `process.exit` waiting. */
export function leaveIfStopped(): void {
  if (stoppedBy) setTimeout(() => process.kill(process.pid, stoppedBy), LINGER_MILLISECONDS).unref();
}

export function watchOutput(): void {
  if (fstatSync(1).isFile()) process.stdout._write = writeAll;
  let hasFailed = false;
  process.stdout.on("error", (error: NodeJS.ErrnoException) => {
    // A reader such as `head` closes the pipe when it has enough.
    const isClosed = error.code === "EPIPE";
    if (hasFailed || (isClosed && outlivesReader)) return;
    hasFailed = true;
    if (!isClosed) reportFailure(failureTo("write the output", error));
    stopping.abort();
  });
  // With standard error gone there is nowhere to complain, and the output may still be wanted.
  process.stderr.on("error", () => {});
}

/** Node takes a short write to a file for a whole one. Only a write of the rest tells that the disk is full. */
function writeAll(chunk: Uint8Array, _: string, done: (error?: Error) => void): void {
  try {
    for (let at = 0; at < chunk.length; ) at += writeSync(1, chunk, at);
  } catch (error) {
    done(error as Error);
    return;
  }
  done();
}
