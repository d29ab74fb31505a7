import {
  isMainThread,
  MessageChannel,
  type MessagePort,
  parentPort,
  receiveMessageOnPort,
  Worker,
  type WorkerOptions,
  workerData,
} from "node:worker_threads";
import { GgmlError, messageOf } from "../errors.js";
import { lookupPlaces, setLookupPlaces } from "./packages.js";

/** The URL of a worker's module. The build puts the worker's text in its place, so that no bundler can lose the file. */
export type WorkerScript = URL | string;

export function newWorker(script: WorkerScript, options: WorkerOptions = {}): Worker {
  // The parent's flags may load hooks, or be invalid for a worker, as --input-type is.
  return new Worker(script, { ...options, eval: typeof script === "string", execArgv: [] });
}

interface Envelope<Input> {
  readonly input: Input;
  readonly lifeline: MessagePort;
  readonly exitGate: Int32Array;
  readonly places: readonly string[];
}

/** The exit gate's words: whether the parent is exiting, and how many workers have asked it to wait. */
const EXITING = 0;
const HOLDERS = 1;
const LONGEST_EXIT_DELAY_MILLISECONDS = 2000;

let exitGate: Int32Array | undefined;

function createExitGate(): Int32Array {
  const gate = new Int32Array(new SharedArrayBuffer(2 * Int32Array.BYTES_PER_ELEMENT));
  process.once("exit", () => {
    Atomics.store(gate, EXITING, 1);
    const deadline = process.uptime() * 1000 + LONGEST_EXIT_DELAY_MILLISECONDS;
    while (Atomics.load(gate, HOLDERS) > 0 && process.uptime() * 1000 < deadline) Atomics.wait(gate, EXITING, 1, 1);
  });
  return gate;
}

/** Whether this thread is itself a worker, which can be ended without notice, and its own workers with it. */
export function isTerminable(): boolean {
  return !isMainThread;
}

/** A worker that talks through shared memory alone, and never keeps the process alive. */
export class Thread<Input> {
  /** What it threw, if that is how it ended. */
  error: string | undefined;
  /** Whether it is known to have ended. Only the event loop and `checkAlive` can learn that. */
  ended = false;
  readonly #lifeline: MessagePort;

  constructor(script: URL, input: Input) {
    const { port1, port2 } = new MessageChannel();
    exitGate ??= createExitGate();
    const envelope: Envelope<Input> = { input, lifeline: port2, exitGate, places: lookupPlaces() };
    this.#lifeline = port1;
    try {
      const worker = newWorker(script, { workerData: envelope, transferList: [port2] });
      worker.on("error", (error) => {
        this.error = messageOf(error);
      });
      worker.on("exit", () => {
        this.ended = true;
      });
      worker.unref();
    } catch (error) {
      this.error = messageOf(error);
      this.ended = true;
      port1.close();
    }
  }

  /** Works without the event loop: posting to a port gives false once its other end has gone. */
  checkAlive(): boolean {
    const delivered: unknown = this.ended ? false : this.#lifeline.postMessage(undefined);
    this.ended = delivered === false;
    return !this.ended;
  }
}

/** In a worker, before all else: what its `Thread` was given. */
export function threadInput<Input>(): Input {
  const { input, places } = workerData as Envelope<Input>;
  setLookupPlaces(places);
  return input;
}

/** In a worker: lets it end once its script has. */
export function endThread(): void {
  (workerData as Envelope<unknown>).lifeline.close();
}

/** In a worker that never returns to its event loop: drops the messages that `checkAlive` has left. */
export function dropLifeChecks(): void {
  while (receiveMessageOnPort((workerData as Envelope<unknown>).lifeline));
}

/** In a worker: makes the parent's exit wait for a short action. If the parent is exiting already, never returns. */
export function delayingExit(action: () => void): void {
  const gate = (workerData as Envelope<unknown>).exitGate;
  Atomics.add(gate, HOLDERS, 1);
  try {
    if (Atomics.load(gate, EXITING) === 0) action();
  } finally {
    Atomics.sub(gate, HOLDERS, 1);
  }
  Atomics.wait(gate, EXITING, 1);
}

/** A worker that handles requests in order. It keeps the process alive only while an answer is awaited. */
export class MessageThread<Request> {
  readonly #worker: Worker | undefined;
  readonly #waiting = new Set<() => void>();
  #posted = 0;
  #handled = 0;
  #death: string | undefined;

  constructor(script: URL) {
    try {
      this.#worker = newWorker(script);
    } catch (error) {
      this.#death = messageOf(error);
      return;
    }
    this.#worker.on("message", () => {
      this.#handled++;
      this.#wake();
    });
    this.#worker.on("error", (error) => this.#die(messageOf(error)));
    this.#worker.on("exit", (code) => this.#die(`it exited with code ${code}`));
    this.#worker.unref();
  }

  /** Gives a number to pass to `handled`. A thread that has died ignores the request. */
  post(request: Request): number {
    this.#worker?.postMessage(request);
    return ++this.#posted;
  }

  /** Rejects if the thread dies first. */
  async handled(request: number): Promise<void> {
    while (this.#handled < request) {
      if (this.#death !== undefined) {
        throw new GgmlError("BACKEND", `a worker thread died in the middle of its work: ${this.#death}`);
      }
      this.#worker?.ref();
      await new Promise<void>((resolve) => this.#waiting.add(resolve));
    }
  }

  end(): void {
    void this.#worker?.terminate();
  }

  #die(reason: string): void {
    this.#death ??= reason;
    this.#wake();
  }

  #wake(): void {
    this.#worker?.unref();
    for (const resolve of this.#waiting) resolve();
    this.#waiting.clear();
  }
}

/** In a worker: handles the requests of its `MessageThread`. */
export function handleRequests<Request>(handle: (request: Request) => void): void {
  parentPort?.on("message", (request: Request) => {
    handle(request);
    parentPort?.postMessage(undefined);
  });
}

/** Calls back after a delay, unless the process has nothing else to do. Gives a function that cancels the call. */
export function setUnrefTimeout(milliseconds: number, callback: () => void): () => void {
  const timer = setTimeout(callback, milliseconds).unref();
  return () => clearTimeout(timer);
}
