// Failures, in plain words.
import { type ErrorCode, GgmlError } from "ggml-ts";

const ADVICE: Partial<Record<ErrorCode, string>> = {
  OUT_OF_MEMORY: "There is not enough memory; try a smaller file.",
  BACKEND: "Choose the other backend, or reload the page.",
};

export function wasStopped(error: unknown): boolean {
  return error instanceof GgmlError && error.code === "ABORTED";
}

/** Shows what failed and why. Work that was stopped on purpose has not failed. */
export function showError(place: HTMLElement, whatFailed: string, error: unknown): void {
  if (wasStopped(error)) return;
  const cause = error instanceof Error ? error.message : String(error);
  const advice = error instanceof GgmlError ? ADVICE[error.code] : undefined;
  place.textContent = `${whatFailed}: ${cause.replace(/\.$/, "")}. ${advice ?? ""}`.trim();
}
