// Joins an encoder's architecture to the steps round it that the model's other files describe: sentence-transformers'
// modules, or a classifier's scoring. The result is again a function of a checkpoint, for the loader and the converter.
import { isRecord, show } from "../base/values.js";
import { FolderTensor } from "../formats/transformers/rearrange.js";
import {
  type ClassifierPipeline,
  classifierKeys,
  classifierPipelineInGguf,
  type DenseModule,
  denseName,
  type EmbeddingPipeline,
  POOLING_TYPE_RANK,
  pipelineInGguf,
  pipelineKeys,
  type ReadJson,
  readClassifierPipeline,
  readPipeline,
  type TextSettings,
} from "../formats/transformers/sentence-transformers.js";
import {
  type FoundKind,
  HEADLESS,
  headIn,
  TEXT_CLASSIFIER,
  TOKEN_CLASSIFIER,
  taskModelError,
} from "../formats/transformers/variants.js";
import { GgmlError, type Tensor } from "../index.js";
import { type ModelFolder, openSafetensors } from "../tensor-files.js";
import type {
  Checkpoint,
  ClassifierNetwork,
  Config,
  EmbeddingNetwork,
  FromFolder,
  Linear,
  Stored,
} from "./architecture.js";
import { headLinear, inSequence } from "./blocks/encoder.js";
import type { Build } from "./registry.js";
import { CheckpointTensors } from "./weights/checkpoint-tensors.js";

/** @internal Undefined for a GGUF file. */
export type PipelineFolder = Pick<ModelFolder, "has" | "json" | "bytes"> | undefined;

/** @internal */
export type ClassifierTask = "textClassification" | "tokenClassification";

/** @internal */
export interface Embedder extends EmbeddingNetwork {
  readonly pipeline: EmbeddingPipeline & { readonly pooling: NonNullable<EmbeddingPipeline["pooling"]> };
  /** The dense layers. */
  readonly project: Linear;
}

/** @internal */
export interface Classifier extends ClassifierNetwork {
  readonly pipeline: ClassifierPipeline;
}

/** Our key, since llama.cpp has no token classifiers. */
const PER_TOKEN = "classifier.per_token";

const DENSE_ACTIVATIONS: Readonly<Record<DenseModule["activation"], Linear>> = {
  Identity: (x: Tensor): Tensor => x,
  Tanh: (x: Tensor): Tensor => x.tanh(),
  GELU: (x: Tensor): Tensor => x.gelu(),
  ReLU: (x: Tensor): Tensor => x.relu(),
  SiLU: (x: Tensor): Tensor => x.silu(),
  Sigmoid: (x: Tensor): Tensor => x.sigmoid(),
};

/** @internal `pooling` overrides the files'. */
export function embedderOf(
  build: Build<EmbeddingNetwork>,
  folder: PipelineFolder,
  pooling?: EmbeddingPipeline["pooling"],
): Build<Embedder> {
  return async (checkpoint) => {
    const { config, ggufShapes } = checkpoint;
    const marked = ggufShapes && markedHead(config);
    if (marked) throw taskModelError(marked);
    const own = ggufShapes ? pipelineInGguf(config, ggufShapes) : await readPipeline(jsonIn(folder), pooling);
    const dense: Stored<Linear>[] = [];
    for (const [i, module] of own.dense.entries()) dense.push(await denseLayer(module, i, folder));

    let project: Linear = (x) => x;
    const load = (async (tree: Stored<unknown>, options: Parameters<Checkpoint["load"]>[1]) => {
      const loaded = await checkpoint.load({ tree, dense: inSequence(dense) }, options);
      project = loaded.dense;
      return loaded.tree;
    }) as Checkpoint["load"];
    const network = await build({ ...checkpoint, load });
    for (const [i, { shape }] of own.dense.entries()) {
      const given = own.dense[i - 1]?.shape[0] ?? network.width;
      if (shape[1] === given) continue;
      throw new GgmlError(
        "SHAPE",
        `dense layer ${i + 1} takes ${shape[1]} numbers, but the step before it gives ${given}`,
      );
    }
    const pipeline = { ...own, pooling: pooling ?? own.pooling ?? network.pooling ?? "mean" };
    if (!ggufShapes) {
      config.inGguf(pipelineKeys(pipeline, network.contextLength));
      noteOwnSettings(config, pipeline);
    }
    const { vocabularySize, contextLength, width } = network;
    return { vocabularySize, contextLength, width, hidden: (batch) => network.hidden(batch), pipeline, project };
  };
}

async function denseLayer(module: DenseModule, index: number, folder: PipelineFolder): Promise<Stored<Linear>> {
  const { path, shape, bias } = module;
  const options = { bias, activation: DENSE_ACTIVATIONS[module.activation] };
  if (!folder) return headLinear(denseName(index), shape, options);
  const name = `${path}/model.safetensors`;
  if (!(await folder.has(name))) {
    const fix = "if it has pytorch_model.bin instead, save the model again with sentence-transformers";
    throw new GgmlError("NOT_FOUND", `the model lacks ${name}, which modules.json calls for; ${fix}`);
  }
  const tensors = new CheckpointTensors(await openSafetensors(await folder.bytes(name)), false, "");
  if (!bias && tensors.has("linear.bias")) {
    throw new GgmlError("FORMAT", `${name} has ${show("linear.bias")}, but its config.json says that there is no bias`);
  }
  const from: FromFolder = (declared) => new FolderTensor(tensors.read(declared.name, declared.shape));
  return headLinear(["linear", denseName(index)], shape, { ...options, from });
}

/** @internal */
export function classifierOf(
  build: Build<ClassifierNetwork>,
  folder: PipelineFolder,
  task: ClassifierTask,
): Build<Classifier> {
  return async (checkpoint) => {
    const { config, ggufShapes } = checkpoint;
    const isPerToken = task === "tokenClassification";
    const found = ggufShapes ? kindOfGguf(config, ggufShapes) : await kindOfFolder(config, jsonIn(folder));
    if (found && found.head !== (isPerToken ? TOKEN_CLASSIFIER : TEXT_CLASSIFIER)) throw taskModelError(found);
    const pipeline = ggufShapes
      ? classifierPipelineInGguf(config)
      : await readClassifierPipeline(jsonIn(folder), config.transformers);
    const network = await build(checkpoint);
    if (!ggufShapes) {
      config.inGguf(classifierKeys(pipeline, network.contextLength));
      config.inGguf(isPerToken ? { [PER_TOKEN]: true } : { pooling_type: POOLING_TYPE_RANK });
      noteOwnSettings(config, pipeline);
      if (isPerToken) config.unlikeLlamaCpp("has no token classifiers, and gives the tokens' states without the head");
    }
    const { vocabularySize, contextLength, labels } = network;
    return { vocabularySize, contextLength, labels, logits: (batch) => network.logits(batch), pipeline };
  };
}

/** The settings that change the result, but that only our own keys hold. */
function noteOwnSettings(config: Config, pipeline: TextSettings & Partial<EmbeddingPipeline>): void {
  const settings = [
    pipeline.pooling === "max" && "max pooling",
    pipeline.prefix !== "" && `the default prompt ${show(pipeline.prefix)}`,
    pipeline.lowerCase && "do_lower_case",
    pipeline.dimensions !== undefined && "truncate_dim",
  ].filter(Boolean);
  if (settings.length > 0) config.unlikeLlamaCpp(`does not apply ${settings.join(" or ")}`);
}

/** The head that a GGUF file's keys speak of. Its labels tell nothing, as llama.cpp's converter gives any encoder some. */
function markedHead(config: Config): FoundKind | undefined {
  if (config.flag(PER_TOKEN, false)) return { head: TOKEN_CLASSIFIER, evidence: `it has ${show(PER_TOKEN)}` };
  if (config.get("pooling_type") !== POOLING_TYPE_RANK) return undefined;
  return { head: TEXT_CLASSIFIER, evidence: `its "pooling_type" is ${POOLING_TYPE_RANK}, for rank` };
}

function kindOfGguf(config: Config, shapes: ReadonlyMap<string, unknown>): FoundKind {
  // A norm with no output layer after it is what is left of ModernBERT's head for masked words.
  const names = shapes.has("cls.norm.weight") ? ["cls.output.weight"] : ["cls.output.weight", "cls.weight"];
  const name = names.find((each) => shapes.has(each));
  const byTensors = name
    ? { head: TEXT_CLASSIFIER, evidence: `it has the tensor ${show(name)}` }
    : { head: HEADLESS, evidence: `it lacks the tensor ${show(names[0])}` };
  return markedHead(config) ?? byTensors;
}

/** Undefined if the class does not tell. */
async function kindOfFolder(config: Config, json: ReadJson): Promise<FoundKind | undefined> {
  const bare = [config.get("architectures")].flat().find((name) => /(Model|LM|PreTraining)$/.test(String(name)));
  if (bare === undefined) return headIn(config);
  // A cross-encoder can have its head in sentence-transformers' modules.
  const library = await json("config_sentence_transformers.json");
  if (isRecord(library) && library.model_type === "CrossEncoder") return undefined;
  return { head: HEADLESS, evidence: `${config.label} names the class ${show(String(bare))}` };
}

function jsonIn(folder: PipelineFolder): ReadJson {
  return async (name) => ((await folder?.has(name)) ? folder?.json(name) : undefined);
}
