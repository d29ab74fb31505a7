import { GgmlError } from "../errors.js";

let chosen: string | undefined;

/**
 * In a browser, starts later workers from this copy of `ggml-ts/worker.js`, for pages whose Content-Security-Policy
 * forbids `blob:` workers. It must be on the page's origin. In Node it has no effect.
 * @example setWorkerUrl("/assets/ggml-worker.js");
 */
export function setWorkerUrl(url: string | URL): void {
  if (!(url instanceof URL) && (typeof url !== "string" || url === "")) {
    throw new GgmlError("ARGUMENT", "setWorkerUrl takes the URL of a copy of ggml-ts/worker.js, as a string or a URL");
  }
  chosen = String(url);
}

export function workerUrl(): string | undefined {
  return chosen;
}
