import type * as node from "../event-loop.js";

const TIME_SLICE_MILLISECONDS = 4;

export const now: typeof node.now = () => performance.now();

/** A page's main thread may not wait. */
export const canBlock: typeof node.canBlock = () => "DedicatedWorkerGlobalScope" in globalThis;

const waiting: (() => void)[] = [];
let channel: MessageChannel | undefined;
let lastYield = now();

/** A message arrives at once, whereas a timer is clamped to 4 ms, or to a second in a hidden tab. */
function nextTask(): Promise<void> {
  if (!channel) {
    channel = new MessageChannel();
    channel.port1.onmessage = (): void => {
      lastYield = now();
      waiting.shift()?.();
    };
  }
  channel.port2.postMessage(undefined);
  return new Promise((resolve) => waiting.push(resolve));
}

export const yieldIfDue: typeof node.yieldIfDue = () =>
  now() - lastYield < TIME_SLICE_MILLISECONDS ? undefined : nextTask();

export const waitAsync: typeof node.waitAsync = async (words, index, value, milliseconds) => {
  if (typeof Atomics.waitAsync === "function") {
    await Atomics.waitAsync(words, index, value, milliseconds).value;
    return;
  }
  const deadline = now() + milliseconds;
  while (Atomics.load(words, index) === value && now() < deadline) await nextTask();
};
