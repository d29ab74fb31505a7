/** What went wrong, in a form that programs can rely on. The message is for people, and may change. */
export type ErrorCode =
  | "SHAPE"
  | "DTYPE"
  | "ARGUMENT"
  | "INDEX"
  | "GRADIENT"
  | "NOT_FINITE"
  | "USAGE"
  | "DISPOSED"
  | "ABORTED"
  | "OUT_OF_MEMORY"
  | "UNSUPPORTED"
  | "BACKEND"
  | "NOT_FOUND"
  | "FORMAT"
  | "IO"
  | "NETWORK";

/** The one error class that ggml-ts throws. */
export class GgmlError extends Error {
  override readonly name = "GgmlError";
  readonly code: ErrorCode;

  constructor(code: ErrorCode, message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
  }
}

export function abortError(signal: AbortSignal): GgmlError {
  return new GgmlError("ABORTED", "the operation was aborted", { cause: signal.reason });
}

export function throwIfAborted(signal: AbortSignal | undefined): void {
  if (signal?.aborted) throw abortError(signal);
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

let owner: string | undefined;

/** Runs synchronous code on behalf of the public function `name`, so that `refuse` names that function. */
export function withOwner<T>(name: string | undefined, body: () => T): T {
  const outer = owner;
  owner = name;
  try {
    return body();
  } finally {
    owner = outer;
  }
}

export function currentOwner(): string | undefined {
  return owner;
}

/** Throws an error whose message starts with the name of the function that the user called, where that is known. */
export function refuse(code: ErrorCode, reason: string, name = owner): never {
  throw new GgmlError(code, name === undefined ? reason : `${name}: ${reason}`);
}
