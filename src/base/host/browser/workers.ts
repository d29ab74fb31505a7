// Web Workers. One script serves every kind of worker, and loads the module that the worker's name selects.
import { messageOf } from "../../errors.js";
import { workerUrl } from "../worker-url.js";
import type * as node from "../workers.js";
import type { PublicPart } from "./stubs.js";

let ownUrl: Promise<string> | undefined;

/** The worker's source is embedded in the library, since no relative URL survives every bundler and dev server. */
async function urlOfOwnWorker(): Promise<string> {
  const { workerText } = await import("./worker-text.js");
  return URL.createObjectURL(new Blob([workerText], { type: "text/javascript" }));
}

/** Starts the module that `script` names, and posts it `input`. On failure, calls `onDeath` and returns undefined. */
async function startWorker(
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

/** The worker script's entry point: loads this worker's module once its input has arrived. */
export function runWorkerModule(modules: Readonly<Record<string, () => Promise<unknown>>>): void {
  const begin = ({ data }: MessageEvent): void => {
    received = data;
    modules[self.name]().catch(reportError);
  };
  addEventListener("message", begin, { once: true });
}

export class Thread<Input> implements PublicPart<node.Thread<Input>> {
  error: string | undefined;
  ended = false;

  constructor(script: URL, input: Input) {
    void startWorker(script, input, (reason) => {
      this.error = reason;
      this.ended = true;
    });
  }

  checkAlive(): boolean {
    return !this.ended;
  }
}

/** Termination matters only to native code. */
export const isTerminable: typeof node.isTerminable = () => false;
export const threadInput: typeof node.threadInput = <Input>() => received as Input;
export const endThread: typeof node.endThread = () => close();
export const drainLivenessChecks: typeof node.drainLivenessChecks = () => {};
export const delayingExit: typeof node.delayingExit = (action) => action();

export const startMessageWorker: typeof node.startMessageWorker = (script, onEvent) => {
  const started = startWorker(script, undefined, onEvent);
  void started.then((worker) => worker?.addEventListener("message", () => onEvent()));
  return {
    post: (request) => void started.then((worker) => worker?.postMessage(request)),
    refUntilEvent: () => {},
    terminate: () => void started.then((worker) => worker?.terminate()),
  };
};

export const handleRequests: typeof node.handleRequests = (handle) => {
  addEventListener("message", ({ data }) => {
    handle(data);
    postMessage(undefined);
  });
};

export const setUnrefTimeout: typeof node.setUnrefTimeout = (milliseconds, callback) => {
  const timer = setTimeout(callback, milliseconds);
  return () => clearTimeout(timer);
};
