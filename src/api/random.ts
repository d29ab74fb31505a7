// Random numbers. Each function draws with the key in a state variable and advances that by `assign`, so it works only
// inside a compiled function.
import { checkInteger } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { describeValue } from "../base/values.js";
import { broadcastsTo, formatShape } from "../graph/layout.js";
import { asOp, type Node } from "../graph/node.js";
import { checkReal, checkShape } from "../ops/checks.js";
import { mul, where } from "../ops/elementwise.js";
import * as random from "../ops/random.js";
import { Device, Variable } from "./device.js";
import { build, buildStrict, nodeOf, Tensor } from "./tensor.js";
import { isTracing } from "./trace.js";

/** 2^64 over the golden ratio. Its multiples lie far apart, so the key sequences of different seeds do not overlap. */
const SEED_SPACING = 0x9e3779b97f4a7c15n;

/**
 * The state that `rand`, `randn`, `bernoulli` and `dropout` draw from: two i32 words, to be saved like any variable.
 * A seed gives the same bits on every backend and thread count.
 */
export function randomState(device: Device, seed: number): Variable {
  return asOp("randomState", () => {
    if (!(device instanceof Device)) refuse("ARGUMENT", `takes a device and a seed, not ${describeValue(device)}`);
    const key = BigInt(checkInteger("the seed", seed, 0)) * SEED_SPACING;
    const state = device.variable(Int32Array.from([key, key >> 32n], (word) => Number(BigInt.asIntN(32, word))));
    state.isRandomState = true;
    return state;
  });
}

function takeKey(state: Variable): Node {
  if (!(state instanceof Variable && state.dtype === "i32" && `${state.shape}` === "2")) {
    const given = state instanceof Tensor ? state : describeValue(state);
    refuse("ARGUMENT", `the state must be a Variable from randomState(device, seed), not ${given}`);
  }
  if (!isTracing()) {
    refuse("USAGE", "advances its state, so it works only inside a function given to device.compile; run that to draw");
  }
  const key = state.node;
  state.assign(new Tensor(random.nextKey(key)));
  return key;
}

function checkProbability(p: number): number {
  if (typeof p === "number" && p >= 0 && p <= 1) return p;
  refuse("ARGUMENT", `the probability must be from 0 to 1, not ${describeValue(p)}`);
}

/** Uniform f32 values from 0 up to, but not including, 1. Each call and each run gives new ones. */
export function rand(state: Variable, shape: readonly number[]): Tensor<"f32">;
export function rand(state: Variable, shape: readonly number[], ...surplus: unknown[]): Tensor {
  return buildStrict("rand", surplus, "scale or convert the result", () =>
    random.uniform(takeKey(state), checkShape(shape)),
  );
}

/** Normal f32 values, with mean 0 and variance 1. */
export function randn(state: Variable, shape: readonly number[]): Tensor<"f32">;
export function randn(state: Variable, shape: readonly number[], ...surplus: unknown[]): Tensor {
  return buildStrict("randn", surplus, "scale or convert the result", () =>
    random.normal(takeKey(state), checkShape(shape)),
  );
}

/** Bool values that are true with probability `p`: a number, or a tensor that broadcasts to the shape. */
export function bernoulli(state: Variable, shape: readonly number[], p: Tensor | number): Tensor<"bool"> {
  return build("bernoulli", () => {
    checkShape(shape);
    if (p instanceof Tensor && (p.shape.length > shape.length || !broadcastsTo(p.shape, shape))) {
      refuse("SHAPE", `probabilities of shape ${formatShape(p.shape)} do not broadcast to ${formatShape(shape)}`);
    }
    const probability = p instanceof Tensor ? p.node : checkProbability(p);
    return random.bernoulli(takeKey(state), shape, probability);
  });
}

/** Zeroes each element with probability `p`, and scales the others by `1 / (1 - p)`. Leave it out when not training. */
export function dropout(x: Tensor, p: number, state: Variable): Tensor {
  return build("dropout", () => {
    const input = nodeOf(x, "the input");
    checkReal("the input", input);
    const scale = checkProbability(p) < 1 ? 1 / (1 - p) : 0;
    const key = takeKey(state);
    return p === 0 ? input : where(random.bernoulli(key, input.shape, p), 0, mul(input, scale));
  });
}
