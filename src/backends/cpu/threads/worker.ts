// A worker of the thread pool. It joins each job that is published in the control block, spinning and then sleeping
// while there is no work, until it retires. It receives no messages after its start.
import { nativeHostIfLoaded } from "../../../base/host/native.js";
import { delayingExit, drainLivenessChecks, endThread, threadInput } from "../../../base/host/workers.js";
import { Linker } from "../engines/linker.js";
import {
  asleepWord,
  HANDSHAKE,
  type JobDescriptor,
  jobVersion,
  readJob,
  retiredWord,
  UNLOADED,
  type WorkerInput,
} from "./control-block.js";
import { Dispatcher } from "./dispatcher.js";

/**
 * A worker makes too little garbage to trigger a collection, so it would keep unloaded WebAssembly modules by the
 * thousand. Each takes memory mappings, and a process that runs out of those aborts. So a worker retires after this
 * many kernels have been unloaded, and the pool replaces it.
 */
const MAX_UNLOADED = 512;

const { control, memory, thread, handshake } = threadInput<WorkerInput>();
const linker = new Linker(memory);
let hasNative = false;

function joinJob(job: JobDescriptor, version: number): Dispatcher {
  if (job.trampoline !== 0 && !hasNative) {
    // Exiting terminates the workers, and koffi aborts the process if that happens while it is loading.
    const link = (): void => void linker.invoker(job.trampoline);
    if (handshake) withHandshake(handshake, link);
    else delayingExit(link);
    nativeHostIfLoaded()?.unthrottleThread?.();
    hasNative = true;
  }
  return new Dispatcher(control, thread, linker, job, version);
}

/** Runs a short action while the pool's owner cannot be terminated: see `HANDSHAKE`. */
function withHandshake(words: Int32Array, action: () => void): void {
  const turn = Atomics.add(words, HANDSHAKE.requested, 1) + 1;
  for (let woken = 0; woken < turn; woken = Atomics.load(words, HANDSHAKE.woken)) {
    Atomics.wait(words, HANDSHAKE.woken, woken);
  }
  // Native code cannot notify, so the owner wakes this thread just before its native call, and grants from inside it.
  while (Atomics.load(words, HANDSHAKE.granted) < turn);
  try {
    action();
  } finally {
    Atomics.add(words, HANDSHAKE.finished, 1);
  }
}

function sleep(version: number, dispatcher?: Dispatcher): void {
  drainLivenessChecks();
  const word = asleepWord(thread);
  Atomics.store(control, word, 1);
  if (jobVersion(control) === version && !dispatcher?.hasWork()) Atomics.wait(control, word, 1);
  Atomics.store(control, word, 0);
}

/** Returns when a newer job has been published. */
function runJob(version: number): void {
  const job = readJob(control, version);
  if (!job) return;
  const dispatcher = thread < job.threads ? joinJob(job, version) : undefined;
  // The version is checked before each step, since item numbers may have wrapped around during a long sleep.
  while (jobVersion(control) === version) {
    if (!dispatcher?.step() && !dispatcher?.shouldSpin()) sleep(version, dispatcher);
  }
}

const unloadedBefore = Atomics.load(control, UNLOADED);
while ((Atomics.load(control, UNLOADED) - unloadedBefore) >>> 0 < MAX_UNLOADED) runJob(jobVersion(control));
Atomics.store(control, retiredWord(thread), 1);
endThread();
