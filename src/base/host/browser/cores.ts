import type * as node from "../cores.js";

export const whyOneThread: typeof node.whyOneThread = () => {
  if (!globalThis.crossOriginIsolated) {
    const headers = '"Cross-Origin-Opener-Policy: same-origin" and "Cross-Origin-Embedder-Policy: require-corp"';
    return `the page is not cross-origin isolated, so one thread is used; for more, serve it with ${headers}`;
  }
  return typeof Worker === "undefined" ? "workers cannot be started from here, so one thread is used" : undefined;
};

export const defaultThreadCount: typeof node.defaultThreadCount = () =>
  whyOneThread() ? 1 : navigator.hardwareConcurrency || 1;
