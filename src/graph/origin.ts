import { type ErrorCode, GgmlError } from "../base/errors.js";

/** One call of a public op, or the backward pass of one. The ops that it calls in turn are part of it. */
export interface Call {
  readonly name: string;
  readonly isGradient: boolean;
}

let current: string | undefined;
let call: Call | undefined;

/** Builds nodes in the name of the op that the user called, which is what errors about them should mention. */
export function asOp<T>(name: string | undefined, build: () => T): T {
  return within(name, name === undefined ? undefined : (call ?? { name, isGradient: false }), build);
}

/** Builds nodes for the backward pass of a call. A backward pass inside a gradient rule is part of that rule. */
export function asGradient<T>(name: string, gradient: Call, build: () => T): T {
  return within(name, call?.isGradient ? call : gradient, build);
}

function within<T>(name: string | undefined, inner: Call | undefined, build: () => T): T {
  const outerName = current;
  const outerCall = call;
  current = name;
  call = inner;
  try {
    return build();
  } finally {
    current = outerName;
    call = outerCall;
  }
}

export function currentOrigin(): string | undefined {
  return current;
}

export function currentCall(): Call | undefined {
  return call;
}

/** Refuses to build a node. */
export function refuse(code: ErrorCode, reason: string): never {
  throw new GgmlError(code, current === undefined ? reason : `${current}: ${reason}`);
}
