// Web Workers. One script serves every kind of worker, and loads the module that the worker's name selects.
import { GgmlError, messageOf } from "../../errors.js";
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

export class MessageThread<Request> implements PublicPart<node.MessageThread<Request>> {
  readonly #worker: Promise<Worker | undefined>;
  readonly #waiting: (() => void)[] = [];
  #posted = 0;
  #handled = 0;
  #deathReason: string | undefined;

  constructor(script: URL) {
    this.#worker = startWorker(script, undefined, (reason) => {
      this.#deathReason = reason;
      this.#wake();
    });
    this.#onceStarted((worker) => {
      worker.onmessage = (): void => {
        this.#handled++;
        this.#wake();
      };
    });
  }

  post(request: Request): number {
    this.#onceStarted((worker) => worker.postMessage(request));
    return ++this.#posted;
  }

  async handled(request: number): Promise<void> {
    while (this.#handled < request) {
      if (this.#deathReason !== undefined) {
        throw new GgmlError("BACKEND", `a worker thread died in the middle of its work: ${this.#deathReason}`);
      }
      await new Promise<void>((resolve) => this.#waiting.push(resolve));
    }
  }

  end(): void {
    this.#onceStarted((worker) => worker.terminate());
  }

  #onceStarted(use: (worker: Worker) => void): void {
    void this.#worker.then((worker) => worker && use(worker));
  }

  #wake(): void {
    for (const resolve of this.#waiting.splice(0)) resolve();
  }
}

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
