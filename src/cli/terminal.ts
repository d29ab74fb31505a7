// Signals, errors and exit: a failure prints one line, and Ctrl-C or a closed pipe ends the command silently.
import { fstatSync, writeSync } from "node:fs";
import { constants } from "node:os";
import { failureTo } from "../base/host/files.js";

/** How long an interrupted command may take to exit before it is killed. */
const EXIT_GRACE_MILLISECONDS = 2000;

const stopController = new AbortController();
let stoppedBy: NodeJS.Signals | undefined;
let ignoresEpipe = false;

/** Escapes control characters, since text from a file must not send escape sequences to the terminal. */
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
  // Errors caused by the interruption are not reported, but an I/O error is: a checkpoint may have been lost.
  if (stopController.signal.aborted && (error as { code?: unknown })?.code !== "IO") return;
  process.stderr.write(errorLine(error instanceof Error ? error.message : String(error)));
  process.exitCode = 1;
}

/** Stops the command gracefully, with the shell's exit status for the signal. */
export function stopFor(signal: NodeJS.Signals): void {
  stoppedBy = signal;
  process.exitCode = 128 + constants.signals[signal];
  stopController.abort();
}

/** Aborts on Ctrl-C, or once the output cannot be written. A second Ctrl-C ends the process at once. */
export function interruptSignal(): AbortSignal {
  process.once("SIGINT", stopFor);
  return stopController.signal;
}

/**
 * Also aborts on SIGTERM and SIGHUP, so that training can save its checkpoint. If training has a `file` to write, its
 * standard output is only a log, so a closed pipe does not stop it.
 */
export function trainingInterruptSignal(file: string | undefined): AbortSignal {
  ignoresEpipe = file !== undefined;
  process.once("SIGTERM", stopFor).once("SIGHUP", stopFor);
  return interruptSignal();
}

/** A blocked read of a named pipe cannot be cancelled, and would hang even `process.exit`. */
export function forceExitIfStopped(): void {
  if (stoppedBy) setTimeout(() => process.kill(process.pid, stoppedBy), EXIT_GRACE_MILLISECONDS).unref();
}

export function watchOutput(): void {
  if (fstatSync(1).isFile()) process.stdout._write = writeAll;
  let hasFailed = false;
  process.stdout.on("error", (error: NodeJS.ErrnoException) => {
    // A reader such as `head` closes the pipe when it has enough.
    const isClosed = error.code === "EPIPE";
    if (hasFailed || (isClosed && ignoresEpipe)) return;
    hasFailed = true;
    if (!isClosed) reportFailure(failureTo("write the output", error));
    stopController.abort();
  });
  // If standard error is closed there is nowhere to report that, and standard output may still be wanted.
  process.stderr.on("error", () => {});
}

/** Node ignores a short write to a file. Only writing the remainder reveals that the disk is full. */
function writeAll(chunk: Uint8Array, _: string, done: (error?: Error) => void): void {
  try {
    for (let at = 0; at < chunk.length; ) at += writeSync(1, chunk, at);
  } catch (error) {
    done(error as Error);
    return;
  }
  done();
}
