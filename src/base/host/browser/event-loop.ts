import type * as node from "../event-loop.js";

const TURN_MILLISECONDS = 4;

export const now: typeof node.now = () => performance.now();

/** A page's main thread may not wait. */
export const canBlock: typeof node.canBlock = () => "DedicatedWorkerGlobalScope" in globalThis;

const waiting: (() => void)[] = [];
let channel: MessageChannel | undefined;
let lastTurn = now();

/** A message comes at once, where a timer would take 4 ms, or a second in a hidden tab. */
function nextTurn(): Promise<void> {
  if (!channel) {
    channel = new MessageChannel();
    channel.port1.onmessage = (): void => {
      lastTurn = now();
      waiting.shift()?.();
    };
  }
  channel.port2.postMessage(undefined);
  return new Promise((resolve) => waiting.push(resolve));
}

export const yieldIfDue: typeof node.yieldIfDue = () => (now() - lastTurn < TURN_MILLISECONDS ? undefined : nextTurn());

export const waitAsync: typeof node.waitAsync = async (words, index, value, milliseconds) => {
  if (typeof Atomics.waitAsync === "function") {
    await Atomics.waitAsync(words, index, value, milliseconds).value;
    return;
  }
  const deadline = now() + milliseconds;
  while (Atomics.load(words, index) === value && now() < deadline) await nextTurn();
};
