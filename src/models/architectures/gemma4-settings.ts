// What each layer of Gemma 4 is made of. Full and sliding layers differ in their heads, and the last layers may share the
// caches of earlier ones.
import type { Config } from "../architecture.js";
import { type Decoder, type Heads, type Rotary, readWindows } from "../blocks/index.js";
import { PERIOD, readRotaries } from "./gemma3.js";

export interface Gemma4Layer extends Heads {
  readonly window: number | undefined;
  readonly rotary: Rotary;
  /** The layer whose keys and values this one uses, if it has none. */
  readonly sharesWith: number | undefined;
  /** Whether the keys' projection gives the values too. */
  readonly keysAreValues: boolean;
  readonly ffnWidth: number;
}

export function readLayers(decoder: Decoder, defaultWindow: number): Gemma4Layer[] {
  const { config, layers, ggufShapes } = decoder;
  const json = config.transformers;
  const slides = (layer: number): boolean => (layer + 1) % PERIOD !== 0 && layer < layers - 1;
  const windows = readWindows(decoder, { defaultWindow, slides, ggufPeriod: PERIOD, isListInGguf: true });
  config.check(windows.at(-1) === undefined, 'the last of its "layer_types" must be full attention');
  const isFull = windows.map((window) => window === undefined);
  const keysAreValues = json.flag("attention_k_eq_v", false);

  const heads = config.count(["num_attention_heads", "attention.head_count"], { transformers: 8 });
  const own = isFull.map((full, layer) => headsInFolder(json, layer, full, keysAreValues));
  const kvHeads = config.perLayer([() => own.map((each) => each.kvHeads), "attention.head_count_kv"], layers, heads);
  const [full, sliding] = [true, false].map((kind) => {
    const sizes = own.filter((_, layer) => isFull[layer] === kind).map((each) => each.headSize);
    config.check(config.isGguf || new Set(sizes).size <= 1, 'layers of one type must have the same "head_dim"');
    const suffix = kind ? "" : "_swa";
    const headSize = config.count([() => sizes[0] ?? own[0].headSize, `attention.key_length${suffix}`]);
    config.inGguf({ [`attention.value_length${suffix}`]: headSize });
    return { headSize };
  });
  const rotaries = readRotaries(decoder, { ...full, defaultProportion: 0.25 }, sliding);

  const sources = readSharing(config, isFull);
  const ffnWidth = json.count("intermediate_size", 9216);
  const sharingWidth = json.flag("use_double_wide_mlp", false) ? 2 * ffnWidth : ffnWidth;
  const implied = (): number[] => sources.map((source) => (source === undefined ? ffnWidth : sharingWidth));
  const ffnWidths = config.perLayer([implied, "feed_forward_length"], layers);

  return windows.map((window, i) => {
    config.check(
      heads % kvHeads[i] === 0,
      `${heads} attention heads cannot share ${kvHeads[i]} key-value heads evenly`,
    );
    const hasValues = ["v", "qkv"].some((name) => ggufShapes?.has(`blk.${i}.attn_${name}.weight`));
    return {
      heads,
      kvHeads: kvHeads[i],
      headSize: (isFull[i] ? full : sliding).headSize,
      window,
      rotary: rotaries[isFull[i] ? 0 : 1],
      sharesWith: sources[i],
      keysAreValues: config.isGguf ? !hasValues : keysAreValues && isFull[i],
      ffnWidth: ffnWidths[i],
    };
  });
}

/** Published configs give the full layers' sizes as `global` keys, and transformers now saves `per_layer_config`. */
function headsInFolder(json: Config, layer: number, isFull: boolean, keysAreValues: boolean): Omit<Heads, "heads"> {
  const [headSize, kvHeads] = [json.count("head_dim", 256), json.count("num_key_value_heads", 4)];
  if (!json.keys().includes("per_layer_config")) {
    if (!isFull) return { headSize, kvHeads };
    return {
      headSize: json.count("global_head_dim", 512),
      kvHeads: keysAreValues ? json.count("num_global_key_value_heads", kvHeads) : kvHeads,
    };
  }
  const all = json.section("per_layer_config");
  // The layers' numbers are padded with zeros.
  const own = all.section(all.keys().find((key) => Number(key) === layer) ?? String(layer));
  const other = own.keys().find((key) => key !== "head_dim" && key !== "num_key_value_heads");
  if (other !== undefined) own.choice(other, []);
  return { headSize: own.count("head_dim", headSize), kvHeads: own.count("num_key_value_heads", kvHeads) };
}

/** Each of the last layers shares with the last layer of its type that has a cache. */
function readSharing(config: Config, isFull: readonly boolean[]): (number | undefined)[] {
  const count = config.integer(["num_kv_shared_layers", "attention.shared_kv_layers"], 0);
  const owners = isFull.slice(0, Math.max(isFull.length - count, 0));
  const sources = isFull.slice(owners.length).map((full) => owners.lastIndexOf(full));
  config.check(!sources.includes(-1), `its last ${count} layers need earlier ones of their types to share caches with`);
  // llama.cpp takes the last two of those to be sliding and then full.
  if (!config.isGguf && sources.some((source) => source !== owners.length - (isFull[source] ? 1 : 2))) {
    config.fixedInGguf("num_kv_shared_layers", count, 0);
  }
  return [...owners.map(() => undefined), ...sources];
}
