import type { FloatElement } from "../language/emitter.js";
import type { Pointer, Strided } from "../task.js";

/** The quantised types that keys and values may have. */
export const BLOCK_TYPES = ["q8_0", "q4_0"] as const;
export type BlockType = (typeof BLOCK_TYPES)[number];
export type CacheType = FloatElement | BlockType;

export function isBlockType(type: CacheType): type is BlockType {
  return BLOCK_TYPES.some((each) => each === type);
}

/** Strides may be negative or zero, but the last is 1. */
export interface Operand<Type extends CacheType = FloatElement> extends Strided {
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
  /** `[batch, groups, keys, depth]`. */
  readonly k: Operand<CacheType>;
  /** `[batch, groups, keys, width]`. */
  readonly v: Operand<CacheType>;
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
