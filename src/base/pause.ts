import { throwIfAborted } from "./errors.js";
import { yieldIfDue } from "./host/event-loop.js";

/** Between pieces of long work on the calling thread: gives the event loop a turn if one is due, and obeys the signal. */
export async function pause(signal: AbortSignal | undefined): Promise<void> {
  await yieldIfDue();
  throwIfAborted(signal);
}
