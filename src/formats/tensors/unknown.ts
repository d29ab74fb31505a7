import { GgmlError } from "../../base/errors.js";
import { quote } from "../messages.js";

/** A tensor of a type that ggml has retired, or that is newer than this library. It is listed, but cannot be read. */
export interface UnknownTensor {
  readonly name: string;
  /** The type's number in the file. */
  readonly typeId: number;
  readonly shape: readonly number[];
  /** Its place among all tensors of the file, known and unknown. */
  readonly index: number;
}

export function unknownTypeError(action: string, { name, typeId }: UnknownTensor): GgmlError {
  const reason = "which ggml has retired, or which is newer than this ggml-ts";
  return new GgmlError(
    "UNSUPPORTED",
    `cannot ${action}: tensor ${quote(name)} has the type number ${typeId}, ${reason}`,
  );
}
