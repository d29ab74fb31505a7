import { show } from "../base/values.js";
import { GgmlError } from "../index.js";
import type { Architecture } from "./architecture.js";
import { bert } from "./architectures/bert.js";
import { gpt2 } from "./architectures/gpt2.js";
import { llama, qwen2, qwen3 } from "./architectures/llama.js";
import { wav2vec2 } from "./architectures/wav2vec2.js";
import { checkOptions } from "./checks.js";

export type Job = keyof Architecture;

const USES: Readonly<Record<Job, string>> = {
  language: 'generate text (loadModel, or "ggml-ts run")',
  embedding: 'embed text (loadEmbeddingModel, or "ggml-ts embed")',
  speech: 'transcribe speech (loadSpeechModel, or "ggml-ts transcribe")',
};
const JOBS = Object.keys(USES) as Job[];

const architectures = new Map<string, Architecture>([
  ["gpt2", { language: gpt2 }],
  ["llama", { language: llama }],
  ["qwen2", { language: qwen2 }],
  ["qwen3", { language: qwen3 }],
  ["bert", { embedding: bert }],
  ["wav2vec2", { speech: wav2vec2 }],
]);

/**
 * Teaches the loaders the models whose `model_type` in config.json, or `general.architecture` in GGUF, is `name`. It
 * takes the place of any architecture with that name for the same job, so it outlasts one that a release adds.
 * @example registerArchitecture("olmo", { language: olmo });
 */
export function registerArchitecture(name: string, architecture: Architecture): void {
  if (typeof name !== "string" || name === "") {
    throw new GgmlError("ARGUMENT", `registerArchitecture takes a name first, not ${show(name)}`);
  }
  architecture = checkOptions(architecture, JOBS);
  const builders = Object.values(architecture);
  if (builders.length === 0 || builders.some((build) => typeof build !== "function")) {
    throw new GgmlError("ARGUMENT", `an architecture has a function for one or more of ${JOBS.join(", ")}`);
  }
  architectures.set(name, { ...architectures.get(name), ...architecture });
}

/** @internal */
export function builderFor<J extends Job>(name: string, job: J): NonNullable<Architecture[J]> {
  const architecture = architectures.get(name);
  const build = architecture?.[job];
  if (build) return build;
  const known = [...architectures].filter(([, each]) => each[job]).map(([name]) => show(name));
  const uses = JOBS.filter((other) => architecture?.[other]).map((other) => USES[other]);
  const fault = architecture ? `can only ${uses.join(" or ")}` : "is not known; add it with registerArchitecture";
  throw new GgmlError(
    "UNSUPPORTED",
    `the architecture ${show(name)} ${fault}. The ${job} models are ${known.join(", ")}`,
  );
}
