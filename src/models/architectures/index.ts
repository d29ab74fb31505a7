// The built-in architectures. Each file is loaded when a model first needs it.
import type { Architecture, Config } from "../architecture.js";
import type { EncoderArchitecture } from "../blocks/encoder.js";

type Row = {
  [Task in keyof Architecture]-?: readonly [
    modelType: string,
    ggufName: string,
    task: Task,
    builder: () => Promise<NonNullable<Architecture[Task]>>,
    /** Another name in GGUF, for a config.json that calls for one. */
    otherGgufName?: (config: Config) => string | undefined,
  ];
}[keyof Architecture];

function encoder(modelType: string, ggufName: string, load: () => Promise<EncoderArchitecture>): Row[] {
  return [
    [modelType, ggufName, "embedding", async () => (await load()).embedding],
    [modelType, ggufName, "textClassification", async () => (await load()).textClassification],
    [modelType, ggufName, "tokenClassification", async () => (await load()).tokenClassification],
  ];
}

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
  ["qwen3_5_text", "qwen35", "language", async () => (await import("./qwen35.js")).qwen35],
  ["qwen3_5_moe_text", "qwen35moe", "language", async () => (await import("./qwen35.js")).qwen35Moe],
  ["lfm2", "lfm2", "language", async () => (await import("./lfm2.js")).lfm2],
  ["lfm2_moe", "lfm2moe", "language", async () => (await import("./lfm2.js")).lfm2Moe],
  ["granite", "granite", "language", async () => (await import("./granite.js")).granite],
  ["granitemoe", "granitemoe", "language", async () => (await import("./granite.js")).graniteMoe],
  ["granitemoeshared", "granitemoe", "language", async () => (await import("./granite.js")).graniteMoe],
  [
    "granitemoehybrid",
    "granitehybrid",
    "language",
    async () => (await import("./granite.js")).graniteHybrid,
    plainGranite,
  ],
  ["qwen2", "qwen2", "language", async () => (await import("./qwen.js")).qwen2],
  ["qwen3", "qwen3", "language", async () => (await import("./qwen.js")).qwen3],
  ["mixtral", "llama", "language", async () => (await import("./mixtral.js")).mixtral],
  ["gpt_oss", "gpt-oss", "language", async () => (await import("./gpt-oss.js")).gptOss],
  ["qwen3_moe", "qwen3moe", "language", async () => (await import("./qwen3-moe.js")).qwen3Moe],
  ["gpt2", "gpt2", "language", async () => (await import("./gpt2.js")).gpt2],

  ...encoder("bert", "bert", async () => (await import("./bert.js")).bert),
  ...encoder("distilbert", "bert", async () => (await import("./bert.js")).distilbert),
  ...encoder("roberta", "bert", async () => (await import("./bert.js")).roberta),
  ...encoder("xlm-roberta", "bert", async () => (await import("./bert.js")).roberta),
  ...encoder("camembert", "bert", async () => (await import("./bert.js")).roberta),
  ...encoder("mpnet", "mpnet", async () => (await import("./bert.js")).mpnet),
  ...encoder("modernbert", "modern-bert", async () => (await import("./modernbert.js")).modernBert),
  ...encoder("nomic_bert", "nomic-bert", async () => (await import("./nomic-bert.js")).nomicBert),
  ["qwen3", "qwen3", "embedding", async () => (await import("./qwen.js")).qwen3Embedder],
  ["gemma3_text", "gemma-embedding", "embedding", async () => (await import("./gemma3.js")).gemma3Embedder],

  ["wav2vec2", "wav2vec2", "speech", async () => (await import("./wav2vec2.js")).wav2vec2],
  ["whisper", "whisper", "speech", async () => (await import("./whisper.js")).whisper],
];

/** llama.cpp cannot run a hybrid that has no recurrent layer. */
function plainGranite(config: Config): string | undefined {
  const types = config.peek("layer_types");
  if (!Array.isArray(types) || !types.every((type) => type === "attention" || type === "full_attention"))
    return undefined;
  return config.peek("num_local_experts") === 0 ? "granite" : "granitemoe";
}
