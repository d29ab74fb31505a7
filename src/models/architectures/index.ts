// The built-in architectures. Each file is loaded when a model first needs it.
import type { Architecture } from "../architecture.js";

type Row = {
  [Task in keyof Architecture]-?: readonly [
    modelType: string,
    ggufName: string,
    task: Task,
    builder: () => Promise<NonNullable<Architecture[Task]>>,
  ];
}[keyof Architecture];

/** Where rows share a name in GGUF, the first loads such files, and so must read what the others write. */
export const BUILT_IN: readonly Row[] = [
  ["llama", "llama", "language", async () => (await import("./llama.js")).llama],
  ["qwen2", "qwen2", "language", async () => (await import("./qwen.js")).qwen2],
  ["qwen3", "qwen3", "language", async () => (await import("./qwen.js")).qwen3],
  ["qwen3_moe", "qwen3moe", "language", async () => (await import("./qwen3-moe.js")).qwen3Moe],
  ["gpt2", "gpt2", "language", async () => (await import("./gpt2.js")).gpt2],

  ["bert", "bert", "embedding", async () => (await import("./bert.js")).bert],

  ["wav2vec2", "wav2vec2", "speech", async () => (await import("./wav2vec2.js")).wav2vec2],
];
