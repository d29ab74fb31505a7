import { messageOf } from "../errors.js";
import { now } from "./event-loop.js";
import type { Unavailable } from "./native.js";

export interface Gpu extends GPU {
  /** How to wait for the GPU, where simply awaiting it is wasteful. */
  readonly patiently?: <T>(pending: Promise<T>) => Promise<T>;
}

const EAGER_MILLISECONDS = 2;
const NAP_MILLISECONDS = 0.5;

/** Dawn polls at every turn of the event loop, which takes a whole core. A wait that goes on naps between turns. */
async function patiently<T>(pending: Promise<T>): Promise<T> {
  const [start, word] = [now(), new Int32Array(new SharedArrayBuffer(4))];
  const nap = (): void => {
    if (now() - start > EAGER_MILLISECONDS) Atomics.wait(word, 0, 0, NAP_MILLISECONDS);
    turn = setImmediate(nap);
  };
  let turn = setImmediate(nap);
  try {
    return await pending;
  } finally {
    clearImmediate(turn);
  }
}

/** The runtime's own WebGPU, as in Deno; or else Dawn, from the optional package `webgpu`. */
export async function loadGpu(): Promise<Gpu | Unavailable> {
  const own = globalThis.navigator?.gpu;
  if (own) return own;
  try {
    // Bundlers must not follow this: the package is seldom there.
    const name = "webgpu";
    const dawn: { create(flags: string[]): GPU } = await import(/* @vite-ignore */ /* webpackIgnore: true */ name);
    return Object.assign(dawn.create([]), { patiently });
  } catch (error) {
    const isMissing = (error as { code?: string }).code === "ERR_MODULE_NOT_FOUND";
    return { unavailable: isMissing ? 'in Node it needs Dawn: run "npm install webgpu"' : messageOf(error) };
  }
}
