// GGUF models, made on first use and kept in the user's cache folder.
import { existsSync, mkdirSync, mkdtempSync, rmSync } from "node:fs";
import { join } from "node:path";
import {
  type ArrayTensor,
  convertToGguf,
  type GgufFile,
  type GgufMetadataInput,
  ggufValue,
  openGguf,
  type QuantizeType,
  quantizeGguf,
  storedBytes,
  type TensorInfo,
  type TensorSource,
  tensorsOf,
  writeGguf,
} from "ggml-ts/gguf";
import { CACHE_FOLDER } from "./machine.js";

/** SmolLM2-135M and Llama 3.2 1B. Both tie their output to their embedding. */
export const SHAPES = {
  "135M": { vocabulary: 49_152, layers: 30, width: 576, inner: 1536, heads: 9, kvHeads: 3 },
  "1B": { vocabulary: 128_256, layers: 16, width: 2048, inner: 8192, heads: 32, kvHeads: 8 },
} as const;

export type ModelSize = keyof typeof SHAPES;
type Shape = Record<keyof (typeof SHAPES)[ModelSize], number>;

const FOLDER = join(CACHE_FOLDER, "bench-models");
/** Only so many rows of each matrix are quantised. The others are runs of the same blocks. */
const SAMPLE_ROWS = 32;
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
export function modelFile(size: ModelSize, type: QuantizeType): Promise<string> {
  return randomModel(`llama-${size}-${type}`, SHAPES[size], type);
}

/** The same matrices, but an eighth of the layers and of the vocabulary. */
export function shallowModelFile(size: ModelSize, type: QuantizeType): Promise<string> {
  const { layers, vocabulary } = SHAPES[size];
  const shape = { ...SHAPES[size], layers: Math.ceil(layers / 8), vocabulary: vocabulary / 8 };
  return randomModel(`llama-${size}-${type}-shallow`, shape, type);
}

/** Tokens that every one of these models has. */
export function someTokens(count: number, first = 0): number[] {
  return Array.from({ length: count }, (_, i) => scramble(first + i) % (SHAPES["135M"].vocabulary / 8));
}

/** Of keys and values in f16. */
export function kvCacheBytes(size: ModelSize, tokens: number): number {
  const { layers, width, heads, kvHeads } = SHAPES[size];
  return 2 * 2 * layers * tokens * kvHeads * (width / heads);
}

function randomModel(name: string, shape: Shape, type: QuantizeType): Promise<string> {
  return cached(name, async (path, scratch) => {
    const shapes = tensorShapes(shape);
    const [plain, quantized] = [join(scratch, "plain.gguf"), join(scratch, "quantized.gguf")];
    await writeGguf(plain, { metadata: metadataOf(shape), tensors: sampleOf(shapes) });
    await quantizeGguf(plain, quantized, type);
    const sample = await openGguf(quantized);
    const tensors = await enlarge(sample, shapes).finally(() => sample.close());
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

function tensorShapes({ vocabulary, layers, width, inner, heads, kvHeads }: Shape): Map<string, number[]> {
  const kvWidth = (width / heads) * kvHeads;
  const layer = Object.entries({
    attn_norm: [width],
    attn_q: [width, width],
    attn_k: [kvWidth, width],
    attn_v: [kvWidth, width],
    attn_output: [width, width],
    ffn_norm: [width],
    ffn_gate: [inner, width],
    ffn_up: [inner, width],
    ffn_down: [width, inner],
  });
  const shapes = new Map<string, number[]>([["token_embd.weight", [vocabulary, width]]]);
  for (let i = 0; i < layers; i++) for (const [name, shape] of layer) shapes.set(`blk.${i}.${name}.weight`, shape);
  return shapes.set("output_norm.weight", [width]);
}

function sampleOf(shapes: ReadonlyMap<string, number[]>): TensorSource {
  let drawn = 0;
  const sample = (whole: number[]): ArrayTensor => {
    if (whole.length === 1) return { data: new Float32Array(whole[0]).fill(1), shape: whole };
    const data = new Float32Array(SAMPLE_ROWS * whole[1]);
    for (let i = 0; i < data.length; i++) data[i] = (scramble(drawn++) / 2 ** 31 - 1) * LARGEST_WEIGHT;
    return { data, shape: [SAMPLE_ROWS, whole[1]] };
  };
  return tensorsOf(new Map([...shapes].map(([name, shape]) => [name, sample(shape)])));
}

async function enlarge(sample: GgufFile, shapes: ReadonlyMap<string, number[]>): Promise<TensorSource> {
  const pools = new Map<string, { bytes: Uint8Array; rowBytes: number; stepBytes: number }>();
  for (const info of sample.tensors) {
    const bytes = new Uint8Array(storedBytes(info));
    await sample.readBytes(info.name, bytes, 0);
    const columns = info.shape[info.shape.length - 1];
    const bytesOf = (length: number): number => storedBytes({ ...info, shape: [length] });
    const step = columns % LONG_BLOCK === 0 ? LONG_BLOCK : 32;
    pools.set(info.name, { bytes, rowBytes: bytesOf(columns), stepBytes: bytesOf(step) });
  }
  return {
    tensors: sample.tensors.map(({ name, dtype }): TensorInfo => ({ name, dtype, shape: shapes.get(name) ?? [] })),
    async readBytes(name, target, byteOffset) {
      const pool = pools.get(name);
      if (!pool) throw new Error(`the model has no tensor ${name}`);
      const { bytes, rowBytes, stepBytes } = pool;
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

function metadataOf(shape: Shape): GgufMetadataInput {
  return {
    "general.architecture": "llama",
    "llama.context_length": 8192,
    "llama.block_count": shape.layers,
    "llama.embedding_length": shape.width,
    "llama.feed_forward_length": shape.inner,
    "llama.attention.head_count": shape.heads,
    "llama.attention.head_count_kv": shape.kvHeads,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "llama.rope.freq_base": ggufValue("f32", 100_000),
    ...vocabularyOf(shape.vocabulary),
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
