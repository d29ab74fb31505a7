import { type ErrorCode, GgmlError } from "../base/errors.js";

let current: string | undefined;

/** Builds nodes in the name of the op that the user called, which is what errors about them should mention. */
export function asOp<T>(name: string | undefined, build: () => T): T {
  const outer = current;
  current = name;
  try {
    return build();
  } finally {
    current = outer;
  }
}

export function currentOrigin(): string | undefined {
  return current;
}

/** Refuses to build a node. */
export function refuse(code: ErrorCode, reason: string): never {
  throw new GgmlError(code, current === undefined ? reason : `${current}: ${reason}`);
}
