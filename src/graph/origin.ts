import { withOwner } from "../base/errors.js";

/** One call of a public op, or the backward pass of one. The ops that it calls in turn are part of it. */
export interface Call {
  readonly name: string;
  readonly isGradient: boolean;
}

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
  const outerCall = call;
  call = inner;
  try {
    return withOwner(name, build);
  } finally {
    call = outerCall;
  }
}

export function currentCall(): Call | undefined {
  return call;
}
