import { handleCheck } from "./arguments.js";

/** C's `struct ggml_threadpool`. */
export class GgmlThreadpool {
  /** @internal */
  readonly threads: number;
  /** @internal */
  isFreed = false;

  /** @internal */
  constructor(threads: number) {
    this.threads = threads;
  }
}

export const checkThreadpool = handleCheck(GgmlThreadpool, "thread pool");
