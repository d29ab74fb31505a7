// Formats what the commands print: exact numbers, JSON, tables and a progress bar. Untrusted text is escaped.

import { ProgressLine } from "../base/host/progress-line.js";
import type { GgufValue } from "../gguf.js";
import type { DeviceInfo } from "../index.js";
import { warn } from "./terminal.js";

/** Control characters, line separators and bidirectional overrides. */
// biome-ignore lint/suspicious/noControlCharactersInRegex: \p{Cc} needs the u flag, which slows a long search
const UNSAFE = /[\0-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]/g;

export function escaped(text: string): string {
  return text.replace(UNSAFE, (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

const isPlainNumber = (value: GgufValue): boolean => Number.isFinite(value) && !Object.is(value, -0);

/** Keeps every digit of a bigint. JSON has no NaN, which becomes null; 1e999 parses as infinity. */
export function jsonText(value: GgufValue): string {
  // A vocabulary is stringified much faster in one call than item by item.
  const isText = typeof value === "string" || (typeof value === "object" && typeof value[0] === "string");
  if (isText) return escaped(JSON.stringify(value));
  if (typeof value === "object" && value.every(isPlainNumber)) return JSON.stringify(value);
  if (typeof value === "object") return `[${value.map(jsonText).join(",")}]`;
  if (typeof value !== "number") return String(value);
  if (Number.isFinite(value)) return Object.is(value, -0) ? "-0.0" : String(value);
  return Number.isNaN(value) ? "null" : value > 0 ? "1e999" : "-1e999";
}

/** A short decimal that round-trips to the same f32: 0.1, and not 0.10000000149011612. */
export function f32Text(value: number): string {
  for (let digits = 6; digits < 9; digits++) {
    const short = Number(value.toPrecision(digits));
    if (Math.fround(short) === value) return String(short);
  }
  return String(Number(value.toPrecision(9)));
}

/** As in "1 token" or "1,024 tokens". */
export function counted(count: number, noun: string): string {
  return `${String(count).replace(/\B(?=(\d{3})+$)/g, ",")} ${noun}${count === 1 ? "" : "s"}`;
}

/** Resolves once standard output has accepted the text, so that a slow reader applies backpressure. */
export function print(text: string): Promise<void> {
  return new Promise((resolve) => process.stdout.write(text, () => resolve()));
}

export function describeDevice({ backend, threads, fallbackReason, adapter }: DeviceInfo): string {
  if (adapter)
    return `backend: ${backend}, on ${escaped(adapter.name)}${adapter.isSoftware ? " (software, not a GPU)" : ""}`;
  return `backend: ${backend}, ${counted(threads, "thread")}${fallbackReason ? ` (${fallbackReason})` : ""}`;
}

/** Aligns rows in columns, those from `rightFrom` on to the right. A cell over `maxWidth` misaligns only its row. */
export function formatTable(rows: readonly string[][], { rightFrom = Infinity, maxWidth = Infinity }): string {
  const widest = (column: number): number => rows.reduce((max, row) => Math.max(max, row[column].length), 0);
  const widths = rows[0].map((_, column) => Math.min(widest(column), maxWidth));
  const pad = (cell: string, i: number): string => (i < rightFrom ? cell.padEnd(widths[i]) : cell.padStart(widths[i]));
  return rows.map((row) => `${row.map(pad).join("  ").trimEnd()}\n`).join("");
}

/** A progress line for transfers, in megabytes. */
export class ProgressBar extends ProgressLine {
  show(label: string, loaded: number, total: number): void {
    const fraction = total > 0 ? Math.min(1, loaded / total) : 1;
    this.draw(label, fraction, () => `of ${(total / 1e6).toFixed(1)} MB  ${label}`);
  }

  warn(message: string): void {
    this.clear();
    warn(message);
  }
}
