// Cooperative scheduling for work on the calling thread.
import { performance } from "node:perf_hooks";
import { clearTimeout, setImmediate, setTimeout } from "node:timers";

const TIME_SLICE_MILLISECONDS = 4;
const LONG_HOLD_MILLISECONDS = 16;

/** A monotonic clock, in milliseconds. */
export function now(): number {
  return performance.now();
}

/** Whether this thread may call `Atomics.wait`. */
export function canBlock(): boolean {
  return true;
}

let lastYield = now();

/** Yields to the event loop if the time slice is used up. Awaiting only microtasks would starve timers and aborts. */
export function yieldIfDue(): Promise<void> | undefined {
  const elapsed = now() - lastYield;
  if (elapsed < TIME_SLICE_MILLISECONDS) return undefined;
  return new Promise((resolve) => {
    const resume = (): void => {
      lastYield = now();
      resolve();
    };
    // After an I/O callback, one immediate would run before any timer, and so join two long holds.
    setImmediate(elapsed < LONG_HOLD_MILLISECONDS ? resume : () => setImmediate(resume));
  });
}

/** `Atomics.wait` that leaves the event loop running. */
export async function waitAsync(words: Int32Array, index: number, value: number, milliseconds: number): Promise<void> {
  // The timeout of Atomics.waitAsync would not keep the process alive, but a timer does.
  const timer = setTimeout(() => Atomics.notify(words, index), milliseconds);
  await Atomics.waitAsync(words, index, value).value;
  clearTimeout(timer);
}
