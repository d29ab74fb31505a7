// Nodes without inputs: run-time inputs, literals, variables' state, constants and uninitialised memory.
import { LruCache } from "../base/lru.js";
import { newArray } from "../dtypes/arrays.js";
import { encode } from "../dtypes/codec.js";
import { bytesFor, type DType, elementCount } from "../dtypes/layout.js";
import type { Shape } from "../graph/layout.js";
import { apply, type Node, type Op } from "../graph/node.js";

export interface Signature {
  readonly dtype: DType;
  readonly shape: Shape;
}

function leafOp<Attrs extends Signature>(name: string): Op<Attrs> {
  return { name, kind: "leaf", infer: (_, { dtype, shape }) => ({ dtype, shape }) };
}

/** Host data that each run supplies. */
export const inputOp: Op<Signature> = leafOp("input");

export interface LiteralAttrs extends Signature {
  readonly bytes: Uint8Array;
  /** Literals with the same identity have the same bytes, so CSE can merge them. */
  readonly identity?: string;
}

/** Host data that is part of the graph. */
export const literalOp: Op<LiteralAttrs> = leafOp("literal");

export interface StateAttrs extends Signature {
  /** The object that owns the memory in a higher layer, such as a Variable. */
  readonly owner: object;
  /** No graph writes to a frozen leaf, so a backend may pack it. */
  readonly frozen: boolean;
}

/** The contents of a variable, or of other memory outside the graph, when a run starts. */
export const stateOp: Op<StateAttrs> = leafOp("variable");

export const constantOp: Op<{ readonly value: number; readonly dtype: DType }> = {
  name: "constant",
  kind: "map",
  infer: (_, { dtype }) => ({ dtype, shape: [] }),
  reference: (out, _, { value }) => out.write(Float64Array.of(value)),
};

/** Uninitialised memory, for updates that will overwrite all of it. */
export const emptyOp: Op<Signature> = {
  name: "empty",
  kind: "opaque",
  distinct: true,
  infer: (_, { dtype, shape }) => ({ dtype, shape }),
  reference: () => {},
};

export function constant(value: number, dtype: DType = "f32"): Node {
  return apply(constantOp, [], { value, dtype });
}

export function empty(dtype: DType, shape: Shape): Node {
  return apply(emptyOp, [], { dtype, shape });
}

/** Every layer of a network asks for the same few tables. */
const recentTables = new LruCache<Uint8Array>(8);
const MAX_CACHED_TABLE = 1024;

/** A small literal computed on the host, such as positions or frequencies. `identity` must determine its entries. */
export function table(identity: string, dtype: DType, shape: Shape, entry: (index: number) => number): Node {
  const key = `${identity} ${dtype} ${shape}`;
  const length = elementCount(shape);
  const compute = (): Uint8Array => {
    const values = newArray(Float64Array, length);
    for (let index = 0; index < length; index++) values[index] = entry(index);
    const bytes = newArray(Uint8Array, bytesFor(dtype, length));
    encode(dtype, values, bytes);
    return bytes;
  };
  const bytes = length <= MAX_CACHED_TABLE ? recentTables.getOrCreate(key, compute) : compute();
  return apply(literalOp, [], { dtype, shape, bytes, identity: key });
}

/** 0, 1, ... count - 1. */
export function iota(count: number): Node {
  return table("iota", "i32", [count], (index) => index);
}
