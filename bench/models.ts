// GGUF models, made on first use and kept in the user's cache folder.
import { existsSync, mkdirSync, mkdtempSync, rmSync } from "node:fs";
import { join } from "node:path";
import {
  type ArrayTensor,
  convertToGguf,
  type GgufFile,
  type GgufMetadataInput,
  openGguf,
  type QuantizeType,
  quantizeGguf,
  storedBytes,
  type TensorInfo,
  type TensorSource,
  tensorsOf,
  writeGguf,
} from "ggml-ts/gguf";
import { type Blueprint, blueprintOf, type ModelName, shallowBlueprintOf } from "./blueprints.js";
import { CACHE_FOLDER } from "./machine.js";

const FOLDER = join(CACHE_FOLDER, "bench-models");
/** Only so many rows of each matrix are quantised. The others are runs of the same blocks. */
const SAMPLE_ROWS = 32;
/** Experts are chosen by the tokens, so those must differ. */
const ROUTED_EMBEDDING_ROWS = 2048;
/** Every block length divides this, and every row length that has long blocks. */
const LONG_BLOCK = 256;
const LARGEST_WEIGHT = 0.035;

/** The path of a file in the cache. If it is missing, `make` writes it, and has a folder for what it needs meanwhile. */
async function cached(name: string, make: (path: string, scratch: string) => Promise<unknown>): Promise<string> {
  const path = join(FOLDER, `${name}.gguf`);
  if (existsSync(path)) return path;
  mkdirSync(FOLDER, { recursive: true });
  const scratch = mkdtempSync(join(FOLDER, "scratch-"));
  await make(path, scratch).finally(() => rmSync(scratch, { recursive: true }));
  return path;
}

/** A model with random weights, whose tensors have the types that `quantizeGguf`, like llama-quantize, gives them. */
export function modelFile(name: ModelName, type: QuantizeType): Promise<string> {
  return randomModel(name, type, blueprintOf(name));
}

/** The same matrices, but fewer layers and tokens. */
export function shallowModelFile(name: ModelName, type: QuantizeType): Promise<string> {
  return randomModel(name, type, shallowBlueprintOf(name), "-shallow");
}

/** Tokens that every one of these models has. */
export function someTokens(count: number, first = 0): number[] {
  const { vocabulary } = shallowBlueprintOf("135M");
  return Array.from({ length: count }, (_, i) => scramble(first + i) % vocabulary);
}

function randomModel(name: string, type: QuantizeType, blueprint: Blueprint, suffix = ""): Promise<string> {
  return cached(`${blueprint.architecture}-${name}-${type}${suffix}`, async (path, scratch) => {
    const [plain, quantized] = [join(scratch, "plain.gguf"), join(scratch, "quantized.gguf")];
    await writeGguf(plain, { metadata: metadataOf(blueprint), tensors: sampleOf(blueprint) });
    await quantizeGguf(plain, quantized, type);
    const sample = await openGguf(quantized);
    const tensors = await enlarge(sample, blueprint.shapes).finally(() => sample.close());
    await writeGguf(path, { metadata: sample.metadata, tensors });
  });
}

/** The real GPT-2, from the Hugging Face cache or the hub. */
export function gpt2File(type: QuantizeType): Promise<string> {
  return cached(`gpt2-${type}`, async (path, scratch) => {
    const plain = join(scratch, "plain.gguf");
    await convertToGguf("hf:openai-community/gpt2", plain, { type: "f16" });
    await quantizeGguf(plain, path, type);
  });
}

/** The same, with the embedding, which is also the output layer, left in f16. */
export function gpt2FileWithPlainOutput(type: QuantizeType): Promise<string> {
  return cached(`gpt2-${type}-plain-output`, async (path, scratch) => {
    await convertToGguf("hf:openai-community/gpt2", join(scratch, "plain.gguf"), { type: "f16" });
    await using plain = await openGguf(join(scratch, "plain.gguf"));
    await using quantized = await openGguf(await gpt2File(type));
    const fileOf = (name: string): GgufFile => (/^(token_embd|output)\./.test(name) ? plain : quantized);
    const tensors: TensorSource = {
      tensors: [plain, quantized].flatMap((file) => file.tensors.filter(({ name }) => fileOf(name) === file)),
      readBytes: (name, target, byteOffset) => fileOf(name).readBytes(name, target, byteOffset),
    };
    await writeGguf(path, { metadata: quantized.metadata, tensors });
  });
}

/** 32 well-mixed bits. */
export function scramble(n: number): number {
  const once = Math.imul(n ^ (n >>> 16), 0x45d9f3b);
  const twice = Math.imul(once ^ (once >>> 16), 0x45d9f3b);
  return (twice ^ (twice >>> 16)) >>> 0;
}

/** Turns a number from -1 to 1 into a weight in this row. */
type Distribution = (uniform: number, row: number) => number;

const scaled =
  (factor: number): Distribution =>
  (uniform) =>
    uniform * LARGEST_WEIGHT * factor;

/** The first pattern that a tensor's name matches decides. */
const DISTRIBUTIONS: readonly (readonly [RegExp, Distribution])[] = [
  [/_norm\./, () => 1],
  // The delta rule's heads forget over a few tokens, or over hundreds.
  [/ssm_a$/, (uniform) => -Math.exp(2 * uniform)],
  [/ssm_dt/, (uniform) => uniform - 3.5],
  [/ssm_conv1d/, (uniform) => uniform],
  [/./, scaled(1)],
];

/**
 * These come before the others. A deep random model whose layers drown its embedding amplifies the rounding of
 * activations, until no two programs agree. In a mixture, attention would also give every token the same few experts.
 * The router's rows differ in length, so that experts get from a fiftieth of the mean load to over twice it.
 */
const OWN_DISTRIBUTIONS: Readonly<Record<string, typeof DISTRIBUTIONS>> = {
  qwen35: [[/token_embd/, scaled(40)]],
  qwen3moe: [
    [/token_embd/, scaled(24)],
    [/attn_output/, scaled(0.15)],
    [/ffn_gate_inp/, (uniform, row) => scaled(1 + (3 * scramble(row)) / 2 ** 32)(uniform, row)],
  ],
};

function sampleOf({ architecture, shapes, settings }: Blueprint): TensorSource {
  const isRouted = "expert_count" in settings;
  const distributions = [...(OWN_DISTRIBUTIONS[architecture] ?? []), ...DISTRIBUTIONS];
  let drawn = 0;
  const sample = (name: string, whole: number[]): ArrayTensor => {
    const columns = whole[whole.length - 1];
    const rows = isRouted && name === "token_embd.weight" ? ROUTED_EMBEDDING_ROWS : SAMPLE_ROWS;
    const shape = whole.length === 1 || /ffn_gate_inp|ssm_conv1d/.test(name) ? whole : [rows, columns];
    const [, weightOf] = distributions.find(([pattern]) => pattern.test(name)) ?? DISTRIBUTIONS[0];
    const data = new Float32Array(shape.reduce((size, extent) => size * extent));
    for (let i = 0; i < data.length; i++) data[i] = weightOf(scramble(drawn++) / 2 ** 31 - 1, Math.floor(i / columns));
    return { data, shape };
  };
  return tensorsOf(new Map([...shapes].map(([name, shape]) => [name, sample(name, shape)])));
}

async function enlarge(sample: GgufFile, shapes: ReadonlyMap<string, number[]>): Promise<TensorSource> {
  const pools = new Map<string, { bytes: Uint8Array; rowBytes: number; stepBytes: number; isWhole: boolean }>();
  for (const info of sample.tensors) {
    const bytes = new Uint8Array(storedBytes(info));
    await sample.readBytes(info.name, bytes, 0);
    const columns = info.shape[info.shape.length - 1];
    const bytesOf = (length: number): number => storedBytes({ ...info, shape: [length] });
    const step = columns % LONG_BLOCK === 0 ? LONG_BLOCK : 32;
    const isWhole = String(info.shape) === String(shapes.get(info.name));
    pools.set(info.name, { bytes, rowBytes: bytesOf(columns), stepBytes: bytesOf(step), isWhole });
  }
  return {
    tensors: sample.tensors.map(({ name, dtype }): TensorInfo => ({ name, dtype, shape: shapes.get(name) ?? [] })),
    async readBytes(name, target, byteOffset) {
      const pool = pools.get(name);
      if (!pool) throw new Error(`the model has no tensor ${name}`);
      const { bytes, rowBytes, stepBytes } = pool;
      if (pool.isWhole) return target.set(bytes.subarray(byteOffset, byteOffset + target.length));
      const starts = (bytes.length - rowBytes) / stepBytes + 1;
      for (let done = 0; done < target.length; ) {
        const [row, within] = [Math.floor((byteOffset + done) / rowBytes), (byteOffset + done) % rowBytes];
        const from = (scramble(row) % starts) * stepBytes + within;
        const length = Math.min(rowBytes - within, target.length - done);
        target.set(bytes.subarray(from, from + length), done);
        done += length;
      }
    },
  };
}

function metadataOf({ architecture, settings, vocabulary }: Blueprint): GgufMetadataInput {
  return {
    "general.architecture": architecture,
    ...Object.fromEntries(Object.entries(settings).map(([key, value]) => [`${architecture}.${key}`, value])),
    ...vocabularyOf(vocabulary),
  };
}

/** Byte-level BPE: an end token, the bytes, and then ever longer words of small letters, each with its merge. */
function vocabularyOf(size: number): GgufMetadataInput {
  let unprintable = 0;
  const bytes = Array.from({ length: 256 }, (_, byte) => {
    const isPrintable = (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
    return String.fromCharCode(isPrintable ? byte : 256 + unprintable++);
  });
  const letters = bytes.slice(97, 123);
  const words = [bytes[32], ...letters];
  const tokens = ["<|endoftext|>", ...bytes];
  const merges: string[] = [];
  for (let i = 0; tokens.length < size; i++) {
    const parts = [words[Math.floor(i / letters.length)], letters[i % letters.length]];
    merges.push(parts.join(" "));
    for (const list of [words, tokens]) list.push(parts.join(""));
  }
  const [NORMAL, CONTROL] = [1, 3];
  return {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "smollm",
    "tokenizer.ggml.tokens": tokens,
    "tokenizer.ggml.token_type": new Int32Array(size).fill(NORMAL).fill(CONTROL, 0, 1),
    "tokenizer.ggml.merges": merges,
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.ggml.eos_token_id": 0,
  };
}
