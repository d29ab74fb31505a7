import { GgmlError } from "../../base/errors.js";
import { quote } from "../messages.js";

/** GGUF files that are no model, such as projectors, or that a model's first shard stands for. */
const NO_MODEL = /(^|[/._-])(mmproj|imatrix)[^/]*$|-(?!00001)\d{5}-of-\d{5}\.gguf$/i;
/** A draft for speculative decoding. In capitals, as in m-MTP-Q8_0.gguf, the word is part of a whole model's name. */
const DRAFT = /(^|[/._-])(mtp|dflash|eagle3|dspark)-[^/]*$/;
/** A type in a file's name, with the shard's number after it. */
const TYPE_SUFFIX = /(^|[._-])(UD-)?([it]?q\d\w*|b?fp?(16|32)|(mx|nv)fp4\w*)(-\d{5}-of-\d{5})?\.gguf$/i;
const DEFAULT_TAGS = ["Q4_K_M", "Q8_0"];
const MOST_LISTED = 40;

/** The tag must be a whole word of the path, so that F16 does not find BF16. */
function hasTag(path: string, tag: string): boolean {
  return new RegExp(`(^|[./_-])${tag.replaceAll(".", "\\.")}([.-]|$)`, "i").test(path);
}

/**
 * Picks a GGUF model from a repository's files as llama.cpp's -hf does: by the tag, or else Q4_K_M, Q8_0 or the first.
 * The first will do only if the files are types of one model.
 */
export function chooseGguf(label: string, paths: readonly string[], tag: string | undefined): string {
  const models = paths.filter((path) => /\.gguf$/i.test(path) && !NO_MODEL.test(path) && !DRAFT.test(path)).sort();
  if (models.length === 0) throw new GgmlError("NOT_FOUND", `${label} has no GGUF model`);
  for (const wanted of tag ? [tag] : DEFAULT_TAGS) {
    const found = models.find((path) => hasTag(path, wanted));
    if (found) return found;
  }
  const stems = new Set(models.map((path) => path.slice(path.lastIndexOf("/") + 1).replace(TYPE_SUFFIX, "")));
  if (!tag && (models.length === 1 || (stems.size === 1 && TYPE_SUFFIX.test(models[0])))) return models[0];
  const listed = models.slice(0, MOST_LISTED).map(quote).join(", ") + (models.length > MOST_LISTED ? ", ..." : "");
  if (tag) throw new GgmlError("NOT_FOUND", `${label} has no ${tag} model, only ${listed}`);
  throw new GgmlError(
    "ARGUMENT",
    `${label} has ${models.length} GGUF models; write ${label}/FILE with one of ${listed}`,
  );
}
