// Lets one kernel compute in f32 or in f64, by giving both the same interface.
import type { DType } from "../dtypes/layout.js";
import type { Access, Address, Doubles, Emitter, FloatElement, Floats, LaneOps, Target } from "./language/emitter.js";

export type RealElement = FloatElement | "f64";
export type Reals = Floats | Doubles;

/** The type in which elements of some dtype are computed: f64 for f64, and f32 for any other. */
export interface Precision {
  readonly dtype: "f32" | "f64";
  readonly bytes: number;
  readonly lanes: number;
}

export interface RealOps extends Omit<LaneOps<Reals, RealElement>, "compare" | "select"> {
  mulAdd(a: Reals, b: Reals, c: Reals): Reals;
  transpose(rows: readonly Reals[]): Reals[];
}

export function precisionOf({ lanes }: Target, dtype: DType): Precision {
  return dtype === "f64" ? { dtype, bytes: 8, lanes: lanes / 2 } : { dtype: "f32", bytes: 4, lanes };
}

export function realOps(k: Emitter, dtype: DType): RealOps {
  return (dtype === "f64" ? k.f64 : k.f32) as RealOps;
}

/** A horizontal sum, which leaves the result in every lane. */
export function sumLanes(k: Emitter, vector: Reals): Reals {
  const dtype = vector.kind === "doubles" ? "f64" : "f32";
  const { add, swapLanes } = realOps(k, dtype);
  let folded = vector;
  for (let distance = precisionOf(k.target, dtype).lanes / 2; distance >= 1; distance /= 2) {
    folded = add(folded, swapLanes(folded, distance));
  }
  return folded;
}

/** `vector`, with one lane taken from `source`. */
export function withLane({ target, f32, i32 }: Emitter, vector: Reals, lane: number, source: Reals): Reals {
  const words = vector.kind === "doubles" ? 2 : 1;
  const mask = i32.ofLanes(
    Array.from({ length: target.lanes }, (_, word) => (Math.floor(word / words) === lane ? -1 : 0)),
  );
  return { ...f32.select(mask, { ...source, kind: "floats" }, { ...vector, kind: "floats" }), kind: vector.kind };
}

export interface Mover {
  load(address: Address, access: Access): Reals;
  store(address: Address, value: Reals, access?: Access): void;
}

/** Moves elements of this size bit for bit, one to a lane. */
export function bitMover({ f32, i32, f64 }: Emitter, bytes: number): Mover {
  if (bytes === 8) {
    return {
      load: (address, access) => f64.load("f64", address, access),
      store: (address, value, access) => f64.store("f64", address, value as Doubles, access),
    };
  }
  const element = bytes === 1 ? "u8" : bytes === 2 ? "u16" : "i32";
  return {
    load: (address, access) => f32.fromBits(i32.load(element, address, access)),
    store: (address, value, access) => i32.store(element, address, i32.bitsOf(value as Floats), access),
  };
}
