import type * as node from "../system.js";
import { cannotWrite } from "./stubs.js";

const WASM_LIMIT = 2 ** 32;

/** A page cannot query the machine's memory, so this is what it can address. */
export const systemMemory: typeof node.systemMemory = () => ({ free: WASM_LIMIT, total: WASM_LIMIT });

/** A page cannot query its CPU time, so this is wall time. */
export const processorMicroseconds: typeof node.processorMicroseconds = () => Math.round(1000 * performance.now());

/** A page has no terminal to draw on. */
export const standardErrorScreen: typeof node.standardErrorScreen = () => ({ isTTY: false, columns: 0, write() {} });

let unfinishedLine = "";

/** The console takes whole lines. A carriage return starts its line again, as on a terminal. */
export const writeToStandardError: typeof node.writeToStandardError = (text) => {
  const lines = (unfinishedLine + text).split("\n").map((line) => line.replace(/^.*\r(?=.)/s, ""));
  unfinishedLine = lines.pop() ?? "";
  for (const line of lines) console.info(line);
};

export const writeTextSync: typeof node.writeTextSync = cannotWrite;

export const singleThreadReason: typeof node.singleThreadReason = () => {
  if (!globalThis.crossOriginIsolated) {
    const headers = '"Cross-Origin-Opener-Policy: same-origin" and "Cross-Origin-Embedder-Policy: require-corp"';
    return `the page is not cross-origin isolated, so one thread is used; for more, serve it with ${headers}`;
  }
  return typeof Worker === "undefined" ? "workers cannot be started from here, so one thread is used" : undefined;
};

export const defaultThreadCount: typeof node.defaultThreadCount = () =>
  singleThreadReason() ? 1 : navigator.hardwareConcurrency || 1;
