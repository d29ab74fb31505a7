import { writeToStandardError } from "../../base/host/system.js";
import { GGML_LOG_LEVEL_INFO } from "../constants.js";

export type GgmlLogCallback<Data = unknown> = (level: number, text: string, user_data: Data) => void;

export function defaultLogCallback(_level: number, text: string): void {
  writeToStandardError(text);
}

export const logger: { callback: GgmlLogCallback; data: unknown } = { callback: defaultLogCallback, data: null };

export function logLines(lines: readonly string[], level: number = GGML_LOG_LEVEL_INFO): void {
  for (const line of lines) logger.callback(level, `${line}\n`, logger.data);
}

const CONVERSION = /%([-+ 0#]*)(\d*)(?:\.(\d+))?(?:hh?|ll?|[zjt])?([%a-zA-Z])/g;

function convert(kind: string, precision: number | undefined, value: unknown): string {
  if ("diu".includes(kind)) return String(typeof value === "bigint" ? value : Math.trunc(Number(value)));
  if (kind === "x") return Number(value).toString(16);
  if (kind === "X") return Number(value).toString(16).toUpperCase();
  if (kind === "f") return Number(value).toFixed(precision ?? 6);
  if (kind === "g") return String(Number(Number(value).toPrecision(precision || 6)));
  if (kind === "c" && typeof value === "number") return String.fromCharCode(value);
  return String(value).slice(0, precision);
}

/** As much of `printf` as names and messages need. */
export function format(template: string, values: readonly unknown[]): string {
  let next = 0;
  return String(template).replace(CONVERSION, (_, flags: string, width: string, digits: string, kind: string) => {
    if (kind === "%") return "%";
    const text = convert(kind, digits === undefined ? undefined : Number(digits), values[next++]);
    if (flags.includes("-")) return text.padEnd(Number(width));
    if (!flags.includes("0")) return text.padStart(Number(width));
    return text.startsWith("-")
      ? `-${text.slice(1).padStart(Number(width) - 1, "0")}`
      : text.padStart(Number(width), "0");
  });
}
