import { messageOf } from "../errors.js";
import { now } from "./event-loop.js";
import type { Unavailable } from "./native.js";
import { requireIfInstalled } from "./packages.js";

export interface Gpu extends GPU {
  /** How to wait for the GPU, where simply awaiting it is wasteful. */
  readonly awaitThrottled?: <T>(pending: Promise<T>) => Promise<T>;
}

const EAGER_MILLISECONDS = 2;
const NAP_MILLISECONDS = 0.5;

let waits = 0;
let turn: NodeJS.Immediate | undefined;

/** Dawn polls at every turn of the event loop, which takes a whole core. Waits that go on share a nap between turns. */
async function patiently<T>(pending: Promise<T>): Promise<T> {
  if (waits++ === 0) {
    const [start, word] = [now(), new Int32Array(new SharedArrayBuffer(4))];
    const nap = (): void => {
      if (now() - start > EAGER_MILLISECONDS) Atomics.wait(word, 0, 0, NAP_MILLISECONDS);
      turn = setImmediate(nap);
    };
    turn = setImmediate(nap);
  }
  try {
    return await pending;
  } finally {
    if (--waits === 0) clearImmediate(turn);
  }
}

/** One for good. Each has threads of its own, and its devices work only while it is held. */
let instance: Gpu | undefined;

/** The runtime's own WebGPU, as in Deno; or else Dawn, from the optional package `webgpu`. */
export async function loadGpu(): Promise<Gpu | Unavailable> {
  const own = globalThis.navigator?.gpu;
  if (own) return own;
  try {
    const dawn = requireIfInstalled<{ create(flags: string[]): GPU }>("webgpu");
    if (!dawn) return { unavailable: 'in Node it needs Dawn: run "npm install webgpu"' };
    instance ??= Object.assign(dawn.create([]), { patiently });
    return instance;
  } catch (error) {
    return { unavailable: messageOf(error) };
  }
}
