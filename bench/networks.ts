// Whole pretrained networks in f32, from the Hugging Face cache or the hub.
import type { Device, HostBytes } from "ggml-ts";
import { openModelFolder } from "ggml-ts/gguf";
import { loadEmbeddingModel, loadSpeechModel } from "ggml-ts/models";
// @ts-expect-error The example is plain JavaScript.
import { loadResnet18, resnet18 } from "../examples/resnet18-network.mjs";
import type { Contender } from "./measure.js";
import { floatsOf, randomTensor } from "./operands.js";

export const SAMPLE_RATE = 16_000;

const REPOSITORIES = {
  wav2vec2: "facebook/wav2vec2-base-960h",
  MiniLM: "sentence-transformers/all-MiniLM-L6-v2",
  "ResNet-18": "timm/resnet18.a1_in1k",
};

/** Each is one token for BERT. */
const WORDS = "the river runs past an old stone house where children play in summer".split(" ");

export type NetworkName = keyof typeof REPOSITORIES;

export interface NetworkStep {
  readonly op: "network";
  readonly name: NetworkName;
  readonly repository: string;
  readonly input: HostBytes | readonly string[];
}

/** @param size Samples, tokens, or pixels along a side. */
export function networkStep(name: NetworkName, size: number, count = 1): NetworkStep {
  const text = (start: number): string =>
    Array.from({ length: size - 2 }, (_, i) => WORDS[(start + i * i) % WORDS.length]).join(" ");
  const input =
    name === "MiniLM"
      ? Array.from({ length: count }, (_, i) => text(i))
      : randomTensor(name === "wav2vec2" ? [size] : [count, 3, size, size], size);
  return { op: "network", name, repository: REPOSITORIES[name], input };
}

type Compute = (input: NetworkStep["input"]) => Promise<ArrayLike<number>[]>;

/** As a user calls it, so tokenising, normalising and copying in and out all count. */
export async function loadNetwork(device: Device, name: NetworkName): Promise<Compute> {
  const source = `hf:${REPOSITORIES[name]}`;
  if (name === "MiniLM") {
    const model = await loadEmbeddingModel(device, source);
    return (texts) => model.embed(texts as string[]);
  }
  if (name === "wav2vec2") {
    const model = await loadSpeechModel(device, source);
    return async (input) => [
      (await model.logits({ samples: floatsOf(input as HostBytes), sampleRate: SAMPLE_RATE })).data,
    ];
  }
  const weights = await loadResnet18(device, await openModelFolder(source));
  const program = device.compile(({ images }) => ({ logits: resnet18(weights, images) as typeof images }));
  return async (images) => [(await program.run({ images: images as HostBytes })).logits.data];
}

/** It takes the device over, and disposes of it. */
export async function networkContender(label: string, device: Device, step: NetworkStep): Promise<Contender> {
  const compute = await loadNetwork(device, step.name);
  let latest: ArrayLike<number>[] = [];
  return {
    label,
    run: async () => {
      latest = await compute(step.input);
    },
    results: async () => [latest.flatMap((part) => Array.from(part))],
    dispose: () => device.dispose(),
  };
}
