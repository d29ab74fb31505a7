// The one device that the page computes on, and the work that is under way on it.
import { type BackendName, type Device, openDevice } from "ggml-ts";

/** A device, for as long as it is the chosen one. */
export class Workbench {
  readonly device: Device;
  readonly #closing = new AbortController();
  readonly #running = new Set<Promise<unknown>>();

  private constructor(device: Device) {
    this.device = device;
  }

  static async open(backend: BackendName): Promise<Workbench> {
    return new Workbench(await openDevice({ backend }));
  }

  /** Runs work with a signal that aborts when `stop` does, or when the workbench closes. */
  async run<Result>(work: (signal: AbortSignal) => Promise<Result>, stop?: AbortSignal): Promise<Result> {
    const running = work(AbortSignal.any([this.#closing.signal, ...(stop ? [stop] : [])]));
    this.#running.add(running);
    return running.finally(() => this.#running.delete(running));
  }

  /** Stops all work, and then frees whatever is on the device. */
  async close(): Promise<void> {
    this.#closing.abort();
    await Promise.allSettled(this.#running);
    await this.device.dispose();
  }
}

/** A part of the page that computes. It gets undefined while there is no device. */
export interface Panel {
  use(workbench: Workbench | undefined): void;
}
