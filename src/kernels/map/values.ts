// How each dtype lives in a vector: floats as f32, integers as i32, and booleans as masks.
import type { DType } from "../../dtypes/layout.js";
import type { Access, Address, Arithmetic, Emitter, Floats, Ints, Vector } from "../language/emitter.js";

const LANE_TYPES = ["f32", "f16", "bf16", "i32", "i16", "i8", "bool"] as const;
export type LaneType = (typeof LANE_TYPES)[number];

export function isLaneType(dtype: DType): dtype is LaneType {
  return (LANE_TYPES as readonly DType[]).includes(dtype);
}

export function isFloatLane(type: LaneType): type is "f32" | "f16" | "bf16" {
  return type === "f32" || type === "f16" || type === "bf16";
}

/** Without an access, one element goes to every lane. */
export function loadValue(k: Emitter, type: LaneType, address: Address, access: Access | undefined): Vector {
  if (isFloatLane(type)) return access ? k.f32.load(type, address, access) : k.f32.broadcast(type, address);
  const element = type === "bool" ? "u8" : type;
  const value = access ? k.i32.load(element, address, access) : k.i32.broadcast(element, address);
  return type === "bool" ? k.i32.compare(value, "gt", 0) : value;
}

export function storeValue(k: Emitter, type: LaneType, address: Address, value: Vector, access: Access): void {
  if (isFloatLane(type)) k.f32.store(type, address, value as Floats, access);
  else if (type === "bool") k.i32.store("u8", address, k.i32.and(value as Ints, 1), access);
  else k.i32.store(type, address, value as Ints, access);
}

/** Changes the kind of vector. Rounding to a narrow type is left to the store, or to `narrowed`. */
export function converted(k: Arithmetic, value: Vector, from: LaneType, to: LaneType): Vector {
  if (from === to) return value;
  if (value.kind === "floats") {
    if (isFloatLane(to)) return value;
    if (to === "bool") return k.f32.compare(value, "ne", 0);
    return k.i32.and(k.i32.fromFloats(k.f32.round(value, "zero")), k.f32.compare(value, "eq", value));
  }
  if (to === "bool") return k.i32.compare(value, "ne", 0);
  const integer = from === "bool" ? k.i32.and(value, 1) : value;
  return isFloatLane(to) ? k.f32.fromInts(integer) : integer;
}

/** What storing the value and loading it again would give, so that fusing never changes a result. */
export function narrowed(k: Arithmetic, value: Vector, type: LaneType): Vector {
  if (type === "f16" || type === "bf16") return k.f32.narrow(value as Floats, type);
  if (type !== "i8" && type !== "i16") return value;
  const spareBits = type === "i8" ? 24 : 16;
  return k.i32.shiftRightSigned(k.i32.shiftLeft(value as Ints, spareBits), spareBits);
}
