// Finds an implementation of WebGPU outside a browser.
import { messageOf } from "../errors.js";
import { now } from "./event-loop.js";
import type { Unavailable } from "./native.js";
import { requireIfInstalled } from "./packages.js";

export interface Gpu extends GPU {
  /** Awaits a GPU operation, in an implementation where a plain `await` would busy-poll. */
  readonly awaitThrottled?: <T>(pending: Promise<T>) => Promise<T>;
}

const BUSY_POLL_MILLISECONDS = 2;
const SLEEP_MILLISECONDS = 0.5;

let waits = 0;
let immediate: NodeJS.Immediate | undefined;

/** Dawn polls on every turn of the event loop, which takes a whole core. So long waits sleep between turns. */
async function awaitThrottled<T>(pending: Promise<T>): Promise<T> {
  if (waits++ === 0) {
    const [start, word] = [now(), new Int32Array(new SharedArrayBuffer(4))];
    const throttle = (): void => {
      if (now() - start > BUSY_POLL_MILLISECONDS) Atomics.wait(word, 0, 0, SLEEP_MILLISECONDS);
      immediate = setImmediate(throttle);
    };
    immediate = setImmediate(throttle);
  }
  try {
    return await pending;
  } finally {
    if (--waits === 0) clearImmediate(immediate);
  }
}

/** Kept for the life of the process: each instance has its own threads, and its devices work only while it is held. */
let instance: Gpu | undefined;

/** The runtime's own WebGPU, as in Deno; or else Dawn, from the optional package `webgpu`. */
export async function loadGpu(): Promise<Gpu | Unavailable> {
  const own = globalThis.navigator?.gpu;
  if (own) return own;
  try {
    const dawn = requireIfInstalled<{ create(flags: string[]): GPU }>("webgpu");
    if (!dawn) return { unavailable: 'in Node it needs Dawn: run "npm install webgpu"' };
    instance ??= Object.assign(dawn.create([]), { awaitThrottled });
    return instance;
  } catch (error) {
    return { unavailable: messageOf(error) };
  }
}
