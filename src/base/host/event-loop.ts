import { performance } from "node:perf_hooks";
import { clearTimeout, setImmediate, setTimeout } from "node:timers";

const TURN_MILLISECONDS = 4;

/** A steady clock, in milliseconds. */
export function now(): number {
  return performance.now();
}

/** Whether this thread may call `Atomics.wait`. */
export function canBlock(): boolean {
  return true;
}

let lastTurn = now();

/** A turn of the event loop, if one is due. Awaiting only microtasks would starve timers and abort signals. */
export function yieldIfDue(): Promise<void> | undefined {
  if (now() - lastTurn < TURN_MILLISECONDS) return undefined;
  return new Promise((resolve) => {
    setImmediate(() => {
      lastTurn = now();
      resolve();
    });
  });
}

/** `Atomics.wait` that leaves the event loop running. */
export async function waitAsync(words: Int32Array, index: number, value: number, milliseconds: number): Promise<void> {
  // The time limit of Atomics.waitAsync would not keep the process alive. A timer does.
  const timer = setTimeout(() => Atomics.notify(words, index), milliseconds);
  await Atomics.waitAsync(words, index, value).value;
  clearTimeout(timer);
}
