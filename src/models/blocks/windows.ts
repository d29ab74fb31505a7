// Sliding windows in both formats: their size, and which layers have one.
import { type Decoder, readLayerTypes } from "./decoder.js";

const PATTERN = "attention.sliding_window_pattern";

export interface WindowOptions {
  /** What transformers assumes where config.json lacks `sliding_window`. A null there stands for none. */
  readonly defaultWindow?: number;
  /** Whether llama.cpp attends over the whole context all the same, of which `convert` then warns. */
  readonly isIgnoredByLlamaCpp?: boolean;
  /** Whether a layer slides where config.json has no `layer_types`. By default all do. */
  readonly slides?: (layer: number) => boolean;
  /** What llama.cpp assumes for the pattern: the last of every so many layers has full attention. */
  readonly ggufPeriod?: number;
  /** Whether llama.cpp needs the pattern as a list. */
  readonly isListInGguf?: boolean;
}

/** The window of a model whose layers all have the same, or undefined if they have full attention. */
export function readWindow({ config, contextLength }: Decoder, options: WindowOptions = {}): number | undefined {
  const json = config.transformers;
  const fallback = json.keys().includes("sliding_window") ? 0 : (options.defaultWindow ?? 0);
  const window = config.integer(["sliding_window", "attention.sliding_window"], { transformers: fallback, gguf: 0 });
  if (options.isIgnoredByLlamaCpp && window > 0 && window < contextLength) {
    const problem = `llama.cpp ignores this architecture's "sliding_window", which ggml-ts applies from the file`;
    config.log.warnings.push(`${problem}, so there it computes another model after ${window} tokens`);
  }
  return window || undefined;
}

/** Each layer's window, or undefined for one with full attention. */
export function readWindows(decoder: Decoder, options: WindowOptions = {}): (number | undefined)[] {
  const window = readWindow(decoder, options);
  const sliding = decoder.config.isGguf ? slidingInGguf(decoder, options) : slidingInFolder(decoder, options);
  return sliding.map((slides) => (slides ? window : undefined));
}

/** A period of 0 gives no layer full attention. */
const slidesInPeriod = (layer: number, period: number): boolean => period === 0 || (layer + 1) % period !== 0;

function slidingInGguf({ config, layers }: Decoder, { ggufPeriod = 0 }: WindowOptions): boolean[] {
  const pattern = config.perLayer<number | boolean>(PATTERN, layers, ggufPeriod);
  const isList = typeof config.peek(PATTERN) === "object";
  return pattern.map((each, layer) => (isList ? Boolean(each) : slidesInPeriod(layer, Number(each))));
}

function slidingInFolder(decoder: Decoder, options: WindowOptions): readonly boolean[] {
  const { config, layers } = decoder;
  const { slides = (): boolean => true, ggufPeriod = 0, isListInGguf } = options;
  const sliding =
    readLayerTypes(decoder, { full_attention: false, sliding_attention: true }) ??
    Array.from({ length: layers }, (_, layer) => slides(layer));

  // Older versions of llama.cpp take only a period.
  const fits = (period: number): boolean => sliding.every((each, layer) => each === slidesInPeriod(layer, period));
  const period = sliding.indexOf(false) + 1;
  if (isListInGguf) config.inGguf({ [PATTERN]: sliding });
  else if (!fits(ggufPeriod)) config.inGguf({ [PATTERN]: fits(period) ? period : sliding });
  return sliding;
}
