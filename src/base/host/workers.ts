// Worker threads, of two kinds, each with the functions that its worker calls. A `Thread` communicates only through
// shared memory, and serves the thread pool. A `MessageWorker` handles posted requests, and serves the quantiser.
import type { MessagePort, WorkerOptions } from "node:worker_threads";
import {
  isMainThread,
  MessageChannel,
  parentPort,
  receiveMessageOnPort,
  Worker,
  workerData,
} from "node:worker_threads";
import { messageOf } from "../errors.js";
import { resolvePaths, setResolvePaths } from "./packages.js";

/** The URL of a worker's module. The build substitutes the worker's source, so that no bundler can lose the file. */
type WorkerScript = URL | string;

function newWorker(script: WorkerScript, options: WorkerOptions = {}): Worker {
  // The parent's flags may load hooks, or be invalid for a worker, as --input-type is.
  return new Worker(script, { ...options, eval: typeof script === "string", execArgv: [] });
}

interface WorkerData<Input> {
  readonly input: Input;
  readonly livenessPort: MessagePort;
  readonly exitLatch: Int32Array;
  readonly paths: readonly string[];
}

/** The exit latch's words: whether the parent is exiting, and how many workers are delaying that. */
const EXITING = 0;
const HOLDERS = 1;
const MAX_EXIT_DELAY_MILLISECONDS = 2000;

let exitLatch: Int32Array | undefined;

function createExitLatch(): Int32Array {
  const latch = new Int32Array(new SharedArrayBuffer(2 * Int32Array.BYTES_PER_ELEMENT));
  process.once("exit", () => {
    Atomics.store(latch, EXITING, 1);
    const deadline = process.uptime() * 1000 + MAX_EXIT_DELAY_MILLISECONDS;
    while (Atomics.load(latch, HOLDERS) > 0 && process.uptime() * 1000 < deadline) Atomics.wait(latch, EXITING, 1, 1);
  });
  return latch;
}

/** Whether this thread is itself a worker, which can be terminated without warning, along with its own workers. */
export function isTerminable(): boolean {
  return !isMainThread;
}

/** A worker that never keeps the process alive. */
export class Thread<Input> {
  /** The message of the error that ended the worker, if any. */
  error: string | undefined;
  /** Whether the worker is known to have ended. Only the event loop and `checkAlive` update this. */
  ended = false;
  readonly #livenessPort: MessagePort;

  constructor(script: URL, input: Input) {
    const { port1, port2 } = new MessageChannel();
    exitLatch ??= createExitLatch();
    const data: WorkerData<Input> = { input, livenessPort: port2, exitLatch, paths: resolvePaths() };
    this.#livenessPort = port1;
    try {
      const worker = newWorker(script, { workerData: data, transferList: [port2] });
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

  /** Works without the event loop: posting to a port returns false once its other end has closed. */
  checkAlive(): boolean {
    const delivered: unknown = this.ended ? false : this.#livenessPort.postMessage(undefined);
    this.ended = delivered === false;
    return !this.ended;
  }
}

/** Returns the input of this worker. Call it first, since it also sets up the resolution of packages. */
export function threadInput<Input>(): Input {
  const { input, paths } = workerData as WorkerData<Input>;
  setResolvePaths(paths);
  return input;
}

/** Lets this worker end when its script does. */
export function endThread(): void {
  (workerData as WorkerData<unknown>).livenessPort.close();
}

/** Drops the messages that `checkAlive` has posted, since this worker never returns to its event loop. */
export function drainLivenessChecks(): void {
  while (receiveMessageOnPort((workerData as WorkerData<unknown>).livenessPort));
}

/** Makes the parent's exit wait for a short action. Never returns if the parent is already exiting. */
export function delayingExit(action: () => void): void {
  const latch = (workerData as WorkerData<unknown>).exitLatch;
  Atomics.add(latch, HOLDERS, 1);
  try {
    if (Atomics.load(latch, EXITING) === 0) action();
  } finally {
    Atomics.sub(latch, HOLDERS, 1);
  }
  Atomics.wait(latch, EXITING, 1);
}

/** The host's part of a `MessageThread`. */
export interface MessageWorker {
  post(request: unknown): void;
  /** Keeps the process alive until the next event. */
  refUntilEvent(): void;
  terminate(): void;
}

/** Calls `onEvent` for each reply, and with a reason when the worker dies. */
export function startMessageWorker(script: URL, onEvent: (deathReason?: string) => void): MessageWorker {
  let worker: Worker | undefined;
  const notify = (deathReason?: string): void => {
    worker?.unref();
    onEvent(deathReason);
  };
  try {
    worker = newWorker(script);
    worker.on("message", () => notify());
    worker.on("error", (error) => notify(messageOf(error)));
    worker.on("exit", (code) => notify(`it exited with code ${code}`));
    worker.unref();
  } catch (error) {
    notify(messageOf(error));
  }
  return {
    post: (request) => worker?.postMessage(request),
    refUntilEvent: () => worker?.ref(),
    terminate: () => void worker?.terminate(),
  };
}

export function handleRequests<Request>(handle: (request: Request) => void): void {
  parentPort?.on("message", (request: Request) => {
    handle(request);
    parentPort?.postMessage(undefined);
  });
}

/** A timer that does not keep the process alive. Returns a function that cancels it. */
export function setUnrefTimeout(milliseconds: number, callback: () => void): () => void {
  const timer = setTimeout(callback, milliseconds).unref();
  return () => clearTimeout(timer);
}
