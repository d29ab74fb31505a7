import { GgmlError, messageOf } from "../../errors.js";
import { workerUrl } from "../worker-url.js";
import type * as node from "../workers.js";
import type { PublicPart } from "./stubs.js";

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

/** It matters only to native code. */
export const isTerminable: typeof node.isTerminable = () => false;
export const threadInput: typeof node.threadInput = <Input>() => workerInput() as Input;
export const endThread: typeof node.endThread = () => close();
export const dropLifeChecks: typeof node.dropLifeChecks = () => {};
export const delayingExit: typeof node.delayingExit = (action) => action();

export class MessageThread<Request> implements PublicPart<node.MessageThread<Request>> {
  readonly #worker: Promise<Worker | undefined>;
  readonly #waiting: (() => void)[] = [];
  #posted = 0;
  #handled = 0;
  #death: string | undefined;

  constructor(script: URL) {
    this.#worker = startWorker(script, undefined, (reason) => {
      this.#death = reason;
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
      if (this.#death !== undefined) {
        throw new GgmlError("BACKEND", `a worker thread died in the middle of its work: ${this.#death}`);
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
