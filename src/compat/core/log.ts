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
