import { GgmlError } from "./errors.js";
import { type MessageWorker, startMessageWorker } from "./host/workers.js";

/** A worker that handles requests in order. It keeps the process alive only while a reply is awaited. */
export class MessageThread<Request> {
  readonly #worker: MessageWorker;
  readonly #waiting: (() => void)[] = [];
  #posted = 0;
  #handled = 0;
  #deathReason: string | undefined;

  constructor(script: URL) {
    this.#worker = startMessageWorker(script, (deathReason) => {
      if (deathReason === undefined) this.#handled++;
      else this.#deathReason ??= deathReason;
      for (const resolve of this.#waiting.splice(0)) resolve();
    });
  }

  /** Returns a sequence number to pass to `handled`. A dead worker ignores the request. */
  post(request: Request): number {
    this.#worker.post(request);
    return ++this.#posted;
  }

  /** Rejects if the worker dies first. */
  async handled(request: number): Promise<void> {
    while (this.#handled < request) {
      if (this.#deathReason !== undefined) {
        throw new GgmlError("BACKEND", `a worker thread died in the middle of its work: ${this.#deathReason}`);
      }
      this.#worker.refUntilEvent();
      await new Promise<void>((resolve) => this.#waiting.push(resolve));
    }
  }

  end(): void {
    this.#worker.terminate();
  }
}
