import { throwIfAborted } from "./errors.js";
import { yieldIfDue } from "./host/event-loop.js";

/** Call between parts of long work on the calling thread: yields to the event loop if due, and checks for an abort. */
export async function pause(signal: AbortSignal | undefined): Promise<void> {
  await yieldIfDue();
  throwIfAborted(signal);
}
