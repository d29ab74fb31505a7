import { join } from "node:path";
import {
  type GgufInput,
  type GgufMetadataInput,
  ggufBytes,
  ggufValue,
  openGguf,
  tensorsOf,
  writeGguf,
} from "ggml-ts/gguf";
import { scratchFolder } from "../formats/support.js";

export type Shapes = Record<string, number[]>;

export interface MadeUpModel {
  readonly shapes: Shapes;
  readonly metadata?: GgufMetadataInput;
}

/** Bell-shaped, and the same for the same seed. */
export function noise(length: number, seed: number): Float32Array {
  let state = Math.imul(seed + 1, 0x9e3779b9);
  const uniform = (): number => {
    state = (Math.imul(state, 1664525) + 1013904223) | 0;
    return state / 2 ** 31;
  };
  return new Float32Array(length).map(() => 0.05 * (uniform() + uniform() + uniform()));
}

/** Writes the model in f32, in a folder that lasts for the test. `tweak` may change a tensor's values. */
export async function writeModel(
  { shapes, metadata }: MadeUpModel,
  tweak?: (name: string, data: Float32Array) => void,
): Promise<string> {
  const tensors = Object.entries(shapes).map(([name, shape], seed) => {
    const data = noise(
      shape.reduce((count, extent) => count * extent, 1),
      seed,
    );
    tweak?.(name, data);
    return [name, { data, shape }];
  });
  const path = join(scratchFolder(), "model.gguf");
  await writeGguf(path, { metadata, tensors: tensorsOf(Object.fromEntries(tensors)) });
  return path;
}

export interface Design {
  readonly architecture?: "llama" | "gpt2" | "falcon";
  readonly layers: number;
  readonly width?: number;
  readonly keyHeads?: number;
  readonly experts?: number;
  /** Whether a layer of experts also has a dense MLP. */
  readonly sharedExpert?: boolean;
  readonly tied?: boolean;
  /** Gives every matrix this many rows, which quantisers allow, though the model then cannot run. */
  readonly rows?: number;
}

const HEADS = 4;
const BYTES = Array.from({ length: 256 }, (_, byte) => `<0x${byte.toString(16).toUpperCase().padStart(2, "0")}>`);
const TOKENS = ["<unk>", "<s>", "</s>", ...BYTES];

export function transformer(design: Design): MadeUpModel {
  const { architecture = "llama", layers, width = 256, keyHeads = HEADS, experts = 0, tied, rows } = design;
  const matrix = (height = width): number[] => [rows ?? height, width];
  const keys = matrix((width / HEADS) * keyHeads);
  const stack = [experts, ...matrix()];
  const attention: Shapes =
    architecture === "llama" ? { attn_q: matrix(), attn_k: keys, attn_v: keys } : { attn_qkv: matrix(3 * width) };
  const feedForward: Shapes = experts
    ? { ffn_gate_inp: [experts, width], ffn_gate_exps: stack, ffn_up_exps: stack, ffn_down_exps: stack }
    : { ...(architecture === "llama" && { ffn_gate: matrix() }), ffn_up: matrix(), ffn_down: matrix() };
  const shared = design.sharedExpert && { ffn_gate_shexp: matrix(), ffn_up_shexp: matrix(), ffn_down_shexp: matrix() };
  const block = {
    attn_norm: [width],
    ...attention,
    attn_output: matrix(),
    ffn_norm: [width],
    ...feedForward,
    ...shared,
  };

  const shapes: Shapes = { "token_embd.weight": matrix(TOKENS.length), "output_norm.weight": [width] };
  if (!tied) shapes["output.weight"] = matrix(TOKENS.length);
  if (architecture === "gpt2") shapes["position_embd.weight"] = matrix(64);
  for (let layer = 0; layer < layers; layer++) {
    for (const [name, shape] of Object.entries(block)) shapes[`blk.${layer}.${name}.weight`] = shape;
  }
  const settings: Record<string, GgufInput> = {
    context_length: 64,
    embedding_length: width,
    feed_forward_length: width,
    block_count: layers,
    "attention.head_count": HEADS,
    "attention.head_count_kv": keyHeads,
    [`attention.layer_norm${architecture === "llama" ? "_rms" : ""}_epsilon`]: 1e-5,
    ...(experts > 0 && { expert_count: experts, expert_used_count: 2 }),
  };
  const metadata = {
    "general.architecture": architecture,
    ...Object.fromEntries(Object.entries(settings).map(([key, value]) => [`${architecture}.${key}`, value])),
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": ggufValue("i32[]", [2, 3, 3, ...BYTES.map(() => 6)]),
  };
  return { shapes, metadata };
}

/** An importance matrix in the older format. */
export function datImatrix(sums: Record<string, ArrayLike<number>>, calls = 1): Buffer {
  const numbers = (...values: number[]): Buffer => Buffer.from(Int32Array.from(values).buffer);
  const entries = Object.entries(sums).flatMap(([name, values]) => [
    numbers(name.length),
    Buffer.from(name),
    numbers(calls, values.length),
    Buffer.from(Float32Array.from(values).buffer),
  ]);
  return Buffer.concat([numbers(Object.keys(sums).length), ...entries]);
}

export function ggufImatrix(tensors: Record<string, number[][]>): Promise<Uint8Array> {
  const entries = Object.entries(tensors).map(([name, rows]) => [
    name,
    { data: Float32Array.from(rows.flat()), shape: [rows.length, rows[0].length] },
  ]);
  return ggufBytes({ metadata: { "general.type": "imatrix" }, tensors: tensorsOf(Object.fromEntries(entries)) });
}

/** The squared error of each value, times the importance of its column. */
export function weightedError(before: ArrayLike<number>, after: ArrayLike<number>, weights: ArrayLike<number>): number {
  let sum = 0;
  for (let i = 0; i < before.length; i++) sum += weights[i % weights.length] * (after[i] - before[i]) ** 2;
  return sum;
}

export async function floatsIn(path: string, name: string): Promise<Float32Array> {
  const file = await openGguf(path);
  return (await file.read(name).finally(() => file.close())).data as Float32Array;
}
