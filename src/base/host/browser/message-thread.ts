import { GgmlError } from "../../errors.js";
import type * as node from "../message-thread.js";
import type { PublicPart } from "./forms.js";
import { startWorker } from "./start-worker.js";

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

export const unlessExiting: typeof node.unlessExiting = (milliseconds, callback) => {
  const timer = setTimeout(callback, milliseconds);
  return () => clearTimeout(timer);
};
