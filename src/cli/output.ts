// Values from files as text: exact, and harmless in a terminal.
import type { GgufValue } from "../gguf.js";
import type { DeviceInfo } from "../index.js";

/** Controls, and the marks that break a line or turn its direction. */
// biome-ignore lint/suspicious/noControlCharactersInRegex: \p{Cc} needs the u flag, which slows a long search
const UNSAFE = /[\0-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]/g;

export function escaped(text: string): string {
  return text.replace(UNSAFE, (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

const isPlainNumber = (value: GgufValue): boolean => Number.isFinite(value) && !Object.is(value, -0);

/** Keeps every digit of a bigint. JSON has no NaN, which becomes null; 1e999 parses as infinity. */
export function jsonText(value: GgufValue): string {
  // A vocabulary is much faster in one call.
  const isText = typeof value === "string" || (typeof value === "object" && typeof value[0] === "string");
  if (isText) return escaped(JSON.stringify(value));
  if (typeof value === "object" && value.every(isPlainNumber)) return JSON.stringify(value);
  if (typeof value === "object") return `[${value.map(jsonText).join(",")}]`;
  if (typeof value !== "number") return String(value);
  if (Number.isFinite(value)) return Object.is(value, -0) ? "-0.0" : String(value);
  return Number.isNaN(value) ? "null" : value > 0 ? "1e999" : "-1e999";
}

/** 0.1 and not 0.10000000149011612: few digits, which still give the same f32. */
export function f32Text(value: number): string {
  for (let digits = 6; digits < 9; digits++) {
    const short = Number(value.toPrecision(digits));
    if (Math.fround(short) === value) return String(short);
  }
  return String(Number(value.toPrecision(9)));
}

export function counted(count: number, noun: string): string {
  return `${String(count).replace(/\B(?=(\d{3})+$)/g, ",")} ${noun}${count === 1 ? "" : "s"}`;
}

/** Waits until standard output has taken the text, so that a slow reader holds the command back. */
export function print(text: string): Promise<void> {
  return new Promise((resolve) => process.stdout.write(text, () => resolve()));
}

export function describeDevice({ backend, threads, fallbackReason, adapter }: DeviceInfo): string {
  if (adapter)
    return `backend: ${backend}, on ${escaped(adapter.name)}${adapter.isSoftware ? " (software, not a GPU)" : ""}`;
  return `backend: ${backend}, ${counted(threads, "thread")}${fallbackReason ? ` (${fallbackReason})` : ""}`;
}
