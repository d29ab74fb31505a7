import { GgmlError } from "../../base/errors.js";
import { quote } from "../messages.js";

/** GGUF files that are no model, or that a model's first shard stands for. */
const NO_MODEL = /(^|[/._-])(mmproj|imatrix)[^/]*$|-(?!00001)\d{5}-of-\d{5}\.gguf$/i;
const MOST_LISTED = 40;

/** The name of the one GGUF model among a folder's files. */
export function onlyGguf(label: string, names: readonly string[]): string {
  const models = names.filter((name) => /\.gguf$/i.test(name) && !NO_MODEL.test(name)).sort();
  if (models.length === 1) return models[0];
  if (models.length === 0) throw new GgmlError("NOT_FOUND", `${label} has no GGUF model`);
  const listed = models.slice(0, MOST_LISTED).map(quote).join(", ") + (models.length > MOST_LISTED ? ", ..." : "");
  throw new GgmlError(
    "ARGUMENT",
    `${label} has ${models.length} GGUF models; write ${label}/FILE with one of ${listed}`,
  );
}
