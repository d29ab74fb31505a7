import { messageOf } from "../../errors.js";
import { workerUrl } from "../worker-url.js";

let ownUrl: Promise<string> | undefined;

/** The worker's text travels inside the library, since no relative URL survives every bundler and development server. */
async function urlOfOwnWorker(): Promise<string> {
  const { workerText } = await import("./worker-text.js");
  return URL.createObjectURL(new Blob([workerText], { type: "text/javascript" }));
}

/**
 * One script serves every kind of worker, and takes the part of the module that `script` names. It begins with
 * `input`. Gives undefined, after `onDeath`, if it cannot be started.
 */
export async function startWorker(
  script: URL,
  input: unknown,
  onDeath: (reason: string) => void,
): Promise<Worker | undefined> {
  let worker: Worker | undefined;
  const die = (reason: string): void => {
    worker?.terminate();
    console.warn(`ggml-ts: a worker failed, and the other threads will do its share: ${reason}`);
    onDeath(reason);
  };
  try {
    if (workerUrl() === undefined) ownUrl ??= urlOfOwnWorker();
    worker = new Worker(workerUrl() ?? (await (ownUrl as Promise<string>)), { name: script.pathname });
    worker.onerror = (event: ErrorEvent): void => {
      event.preventDefault();
      die(event.message || "its script did not load; check worker-src in the Content-Security-Policy, or setWorkerUrl");
    };
    worker.postMessage(input);
    return worker;
  } catch (error) {
    die(messageOf(error));
    return undefined;
  }
}

let received: unknown;

export function workerInput(): unknown {
  return received;
}

/** In a worker: loads the module whose part it has, once its input has come. */
export function playPart(parts: Readonly<Record<string, () => Promise<unknown>>>): void {
  const begin = ({ data }: MessageEvent): void => {
    received = data;
    parts[self.name]().catch(reportError);
  };
  addEventListener("message", begin, { once: true });
}
