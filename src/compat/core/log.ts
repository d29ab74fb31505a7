// The log callback that `ggml_log_set` replaces, and `printf` formatting.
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

/** The subset of `printf` that tensor names and abort messages need. */
export function sprintf(template: string, values: readonly unknown[]): string {
  let next = 0;
  return String(template).replace(CONVERSION, (_, flags: string, width: string, digits: string, specifier: string) => {
    if (specifier === "%") return "%";
    const text = formatArgument(specifier, digits === undefined ? undefined : Number(digits), values[next++]);
    if (flags.includes("-")) return text.padEnd(Number(width));
    if (!flags.includes("0")) return text.padStart(Number(width));
    return text.startsWith("-")
      ? `-${text.slice(1).padStart(Number(width) - 1, "0")}`
      : text.padStart(Number(width), "0");
  });
}

function formatArgument(specifier: string, precision: number | undefined, value: unknown): string {
  if ("diu".includes(specifier)) return String(typeof value === "bigint" ? value : Math.trunc(Number(value)));
  if (specifier === "x") return Number(value).toString(16);
  if (specifier === "X") return Number(value).toString(16).toUpperCase();
  if (specifier === "f") return Number(value).toFixed(precision ?? 6);
  if (specifier === "g") return String(Number(Number(value).toPrecision(precision || 6)));
  if (specifier === "c" && typeof value === "number") return String.fromCharCode(value);
  return String(value).slice(0, precision);
}
