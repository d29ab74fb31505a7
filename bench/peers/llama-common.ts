// What the bindings of llama.cpp and of its fork share. It loads neither.
import koffi from "koffi";

/** As an index: the last token, or the end of the cache. */
export const LAST = -1;

/** Padding, for the fields of a struct that we do not set. */
export const words = (count: number): ReturnType<typeof koffi.array> => koffi.array("uint32_t", count);
export const bytes = (count: number): ReturnType<typeof koffi.array> => koffi.array("uint8_t", count);

interface CapturedLog {
  readonly log: { text: string };
  /** Gives the outcome, or throws with the end of the log if it is falsy. */
  check<T>(outcome: T, fault: string): T;
}

export function captureLog(peer: string, setLogger: (callback: unknown, data: null) => void): CapturedLog {
  const log = { text: "" };
  const keep = (_level: number, text: string): void => {
    log.text += text;
  };
  setLogger(koffi.register(keep, koffi.pointer(koffi.proto("void llama_logger(int, const char *, void *)"))), null);
  return {
    log,
    check(outcome, fault) {
      if (!outcome) throw new Error(`${peer} ${fault}; its log ends:\n${log.text.slice(-1000)}`);
      return outcome;
    },
  };
}
