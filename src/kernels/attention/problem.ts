import type { DType } from "../../dtypes/layout.js";
import type { FloatElement } from "../language/emitter.js";
import type { Pointer, Strided } from "../task.js";

/** Strides may be negative or zero, but the last is 1. */
export interface Operand<Type extends DType = FloatElement> extends Strided {
  readonly dtype: Type;
}

/** Only `keys` may be zero. A row that sees no key, or only scores of -Infinity, gives zeros. */
export interface AttentionProblem {
  readonly batch: number;
  readonly heads: number;
  /** Consecutive heads share their keys and values, in this many groups. */
  readonly groups: number;
  readonly queries: number;
  /** The capacity. Keys and values past an item's length are never read. */
  readonly keys: number;
  readonly depth: number;
  readonly width: number;
  readonly scale: number;
  /** The queries are the last of the live positions, and each sees the keys up to its own. */
  readonly causal: boolean;
  /** Unless this is 0, a score is `softcap * tanh(scale * q.k / softcap)` before the mask is added. */
  readonly softcap: number;
  /** f32 `[batch, heads, queries, depth]`. */
  readonly q: Operand;
  /** `[batch, groups, keys, depth]`. Keys and values may also be of any quantised type, in whole blocks. */
  readonly k: Operand<DType>;
  /** `[batch, groups, keys, width]`. */
  readonly v: Operand<DType>;
  /** i32 `[batch]`. A length outside `0..keys` fails the run, with that length as the detail. */
  readonly lengths: Strided;
  /** `[batch, heads, queries, keys]`, added to the scores. */
  readonly mask?: Operand;
  /** f32 `[heads]`: what multiplies each head's mask. */
  readonly maskScales?: Strided;
  /** f32 `[heads]`: one more logit in each row's softmax, which has no value. */
  readonly sinks?: Strided;
  /** Dense f32 `[batch, queries, heads, width]`. */
  readonly out: Pointer;
}
