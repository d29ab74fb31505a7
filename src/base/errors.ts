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
