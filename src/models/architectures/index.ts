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
  ["mistral", "llama", "language", async () => (await import("./mistral.js")).mistral],
  ["ministral", "llama", "language", async () => (await import("./mistral.js")).mistral],
  ["ministral3", "mistral3", "language", async () => (await import("./mistral.js")).ministral3],
  ["smollm3", "smollm3", "language", async () => (await import("./smollm3.js")).smollm3],
  ["phi3", "phi3", "language", async () => (await import("./phi3.js")).phi3],
  ["gemma3_text", "gemma3", "language", async () => (await import("./gemma3.js")).gemma3],
  ["gemma4_text", "gemma4", "language", async () => (await import("./gemma4.js")).gemma4],
  ["gemma4_unified_text", "gemma4", "language", async () => (await import("./gemma4.js")).gemma4],
  ["gpt_neox", "gptneox", "language", async () => (await import("./gpt-neox.js")).gptNeox],
  ["qwen2", "qwen2", "language", async () => (await import("./qwen.js")).qwen2],
  ["qwen3", "qwen3", "language", async () => (await import("./qwen.js")).qwen3],
  ["qwen3_moe", "qwen3moe", "language", async () => (await import("./qwen3-moe.js")).qwen3Moe],
  ["gpt2", "gpt2", "language", async () => (await import("./gpt2.js")).gpt2],

  ["bert", "bert", "embedding", async () => (await import("./bert.js")).bert],

  ["wav2vec2", "wav2vec2", "speech", async () => (await import("./wav2vec2.js")).wav2vec2],
  ["whisper", "whisper", "speech", async () => (await import("./whisper.js")).whisper],
];
