/**
 * In the browser build, FOLDER/browser/NAME.ts replaces FOLDER/NAME.ts. Each export takes its type from the one that it
 * replaces, and the build fails if a needed one is missing. This file holds what those twins share.
 */
import { GgmlError } from "../../errors.js";

/** What a class's browser twin must implement. */
export type PublicPart<Instance> = { [Key in keyof Instance]: Instance[Key] };

export function cannotRead(path: string): never {
  throw new GgmlError("UNSUPPORTED", `cannot open ${path}: a browser has no file paths; pass a File, bytes or a URL`);
}

export function cannotWrite(path: string): never {
  const advice = "ask for the bytes instead, as ggufBytes gives them";
  throw new GgmlError("UNSUPPORTED", `cannot write ${path}: a browser has no file paths; ${advice}`);
}
