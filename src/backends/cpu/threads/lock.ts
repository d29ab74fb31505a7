import { abortError } from "../../../base/errors.js";

/** Taken in the order of asking. */
export class Lock {
  #held = false;
  readonly #waiting = new Set<() => void>();

  tryAcquire(): boolean {
    if (this.#held) return false;
    this.#held = true;
    return true;
  }

  /** Waits for a lock that is held. */
  queue(signal: AbortSignal | undefined): Promise<void> {
    return new Promise((resolve, reject) => {
      const leave = (): void => {
        this.#waiting.delete(admit);
        reject(abortError(signal as AbortSignal));
      };
      const admit = (): void => {
        signal?.removeEventListener("abort", leave);
        resolve();
      };
      signal?.addEventListener("abort", leave, { once: true });
      this.#waiting.add(admit);
    });
  }

  release(): void {
    this.#held = this.#waiting.size > 0;
    if (!this.#held) return;
    const [admit] = this.#waiting;
    this.#waiting.delete(admit);
    admit();
  }
}
