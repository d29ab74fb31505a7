// The GGUF container's types, constants and limits, shared by the reader and the writer.
//
//     "GGUF", u32 version, u64 tensor count, u64 key count
//     for each key:     string key, u32 value type, value
//     for each tensor:  string name, u32 rank, u64 extents (innermost first), u32 ggml type, u64 offset
//     padding to the alignment, then the tensors' data, each padded likewise
//
// A string is a u64 length and UTF-8 bytes. An array is a u32 item type, a u64 count and the items.
export type GgufNumberType = "u8" | "i8" | "u16" | "i16" | "u32" | "i32" | "u64" | "i64" | "f32" | "f64";
type ScalarType = GgufNumberType | "bool" | "string";

/** The stored type of a metadata value. In an `array[]`, each inner array has a type of its own. */
export type GgufType = ScalarType | `${ScalarType}[]` | "array[]";

/** A metadata value. 64-bit integers are bigints, and invalid UTF-8 reads as U+FFFD. */
export type GgufValue = number | bigint | boolean | string | readonly GgufValue[];

/** The 13 value types, indexed by their id in a file. */
export const VALUE_KINDS = [
  "u8",
  "i8",
  "u16",
  "i16",
  "u32",
  "i32",
  "f32",
  "bool",
  "string",
  "array",
  "u64",
  "i64",
  "f64",
] as const;

export type ValueKind = (typeof VALUE_KINDS)[number];
export type FixedKind = GgufNumberType | "bool";

interface FixedFormat {
  readonly bytes: number;
  get(view: DataView, at: number): number | bigint | boolean;
  set(view: DataView, at: number, value: number | bigint | boolean): void;
}

function numberFormat(accessor: `${"Int" | "Uint"}${8 | 16 | 32}` | `Float${32 | 64}`, bytes: number): FixedFormat {
  const get = DataView.prototype[`get${accessor}`];
  const set = DataView.prototype[`set${accessor}`];
  return {
    bytes,
    get: (view: DataView, at: number): number => get.call(view, at, true),
    set: (view: DataView, at: number, value: number): void => set.call(view, at, Number(value), true),
  };
}

function bigintFormat(getter: "getBigInt64" | "getBigUint64"): FixedFormat {
  return {
    bytes: 8,
    get: (view: DataView, at: number): bigint => view[getter](at, true),
    set: (view: DataView, at: number, value: bigint): void => view.setBigInt64(at, BigInt(value), true),
  };
}

export const FIXED_FORMATS: Readonly<Record<FixedKind, FixedFormat>> = {
  u8: numberFormat("Uint8", 1),
  i8: numberFormat("Int8", 1),
  u16: numberFormat("Uint16", 2),
  i16: numberFormat("Int16", 2),
  u32: numberFormat("Uint32", 4),
  i32: numberFormat("Int32", 4),
  f32: numberFormat("Float32", 4),
  f64: numberFormat("Float64", 8),
  u64: bigintFormat("getBigUint64"),
  i64: bigintFormat("getBigInt64"),
  bool: {
    bytes: 1,
    get: (view: DataView, at: number): boolean => view.getUint8(at) !== 0,
    set: (view: DataView, at: number, value: boolean): void => view.setUint8(at, value ? 1 : 0),
  },
};

export function isFixed(kind: ValueKind): kind is FixedKind {
  return kind !== "string" && kind !== "array";
}

export function valueKindOf(type: GgufType): ValueKind {
  return type.endsWith("[]") ? "array" : (type as ValueKind);
}

/** Far beyond any real model's header. They stop a corrupt or hostile file from exhausting memory. */
export const LIMITS = {
  headerBytes: 2 ** 28,
  keys: 2 ** 16,
  tensors: 2 ** 20,
  arrayItems: 2 ** 23,
  nesting: 16,
  rank: 8,
  alignment: 2 ** 24,
} as const;

export const MAGIC = "GGUF";
export const ALIGNMENT_KEY = "general.alignment";
export const DEFAULT_ALIGNMENT = 32;

export function isAlignment(value: unknown): value is number {
  return typeof value === "number" && Number.isInteger(value) && value >= 1 && value <= LIMITS.alignment;
}

export function alignUp(position: number, alignment: number): number {
  return position + ((alignment - (position % alignment)) % alignment);
}

/** llama.cpp's split convention: each shard is a valid GGUF file with these keys, and the first has all others. */
export const SPLIT_INDEX_KEY = "split.no";
export const SPLIT_COUNT_KEY = "split.count";
export const SPLIT_TENSORS_KEY = "split.tensors.count";
export const SPLIT_KEYS: readonly string[] = [SPLIT_INDEX_KEY, SPLIT_COUNT_KEY, SPLIT_TENSORS_KEY];

export function shardName(stem: string, index: number, count: number): string {
  return `${stem}-${shardNumber(index + 1)}-of-${shardNumber(count)}.gguf`;
}

export function shardNumber(value: number): string {
  return String(value).padStart(5, "0");
}
