import { messageOf } from "../errors.js";
import type { Unavailable } from "./native.js";

/** The runtime's own WebGPU, as in Deno; or else Dawn, from the optional package `webgpu`. */
export async function loadGpu(): Promise<GPU | Unavailable> {
  const own = globalThis.navigator?.gpu;
  if (own) return own;
  try {
    // Bundlers must not follow this: the package is seldom there.
    const name = "webgpu";
    const dawn: { create(flags: string[]): GPU } = await import(/* @vite-ignore */ /* webpackIgnore: true */ name);
    return dawn.create([]);
  } catch (error) {
    const isMissing = (error as { code?: string }).code === "ERR_MODULE_NOT_FOUND";
    return { unavailable: isMissing ? 'in Node it needs Dawn: run "npm install webgpu"' : messageOf(error) };
  }
}
