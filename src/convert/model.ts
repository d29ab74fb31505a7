// Reads a Hugging Face checkpoint's config, tokenizer and weights, and writes them as one GGUF file.
import { checkOptions } from "../base/checks.js";
import { GgmlError, throwIfAborted } from "../base/errors.js";
import { needsImportance } from "../dtypes/codec.js";
import {
  DTYPES,
  type DType,
  hasWholeBlocks,
  isFloat,
  isQuantized,
  type TensorInfo,
  type TensorSource,
} from "../dtypes/layout.js";
import { checkDestinations, FILE_KINDS } from "../formats/destination.js";
import { type GgufWriteOptions, writeGguf } from "../formats/gguf/write.js";
import type { ByteSource } from "../formats/io/byte-source.js";
import { readAndClose, readJson } from "../formats/io/text.js";
import { type FileSource, localPath } from "../formats/locate.js";
import { describe, quote } from "../formats/messages.js";
import { openSafetensors } from "../formats/safetensors/open.js";
import type { TensorFile } from "../formats/tensors/sources.js";
import { TensorTable } from "../formats/tensors/sources.js";
import type { Config } from "../formats/transformers/config.js";
import { defaultsAsGguf } from "../formats/transformers/generation.js";
import { textConfigIn } from "../formats/transformers/multimodal.js";
import {
  ADAPTER_CONFIG,
  adapterFolderError,
  checkLayerSettings,
  checkWeightSettings,
  headIn,
  isCausalIn,
  TEXT_CLASSIFIER,
  TOKEN_CLASSIFIER,
} from "../formats/transformers/variants.js";
import type { ClassifierNetwork, EmbeddingNetwork } from "../models/architecture.js";
import { readModelConfig } from "../models/files.js";
import { classifierOf, embedderOf, type PipelineFolder } from "../models/pipelines.js";
import { type Build, builderFor, knownNames, type Task, tasksOf } from "../models/registry.js";
import { jsonFileKeys } from "../models/speech/files.js";
import type { WeightRole } from "../models/weights/stored.js";
import { convertTensors } from "../quantize/convert.js";
import { parseMix, QUANTIZATION_VERSION } from "../quantize/mixes.js";
import { roleKeys } from "../quantize/roles.js";
import { type DeclaredTensor, declaredKeys, KEEP_NAMES, runDeclaration, UnrelatedWeights } from "./declaration.js";
import {
  type CheckpointFiles,
  type MetadataKeys,
  modelFilesOf,
  StrictConfig,
  type Warn,
  withPrefix,
} from "./model-files.js";
import { readVocabulary } from "./vocabulary.js";

export interface ConvertOptions extends GgufWriteOptions {
  /** The matrices' type, in any letter case. The default is f16, or bf16 if they are stored in that. */
  readonly type?: DType | Uppercase<DType>;
  /** Receives a warning for anything that the file cannot hold as given, or that llama.cpp would refuse. */
  readonly onWarning?: (message: string) => void;
}

const F16_EXPONENT = 0x7c;

/** ggml has q8_1 and q8_k only for intermediate results. */
const TYPES = DTYPES.filter(
  (type) => (isFloat(type) || isQuantized(type)) && !["f64", "q8_1", "q8_k"].includes(type) && !needsImportance(type),
);

/** What goes into the file, before its matrices take their type. */
interface Contents {
  readonly architecture: string;
  readonly keys: MetadataKeys;
  readonly tensors: TensorSource;
  readonly isMatrix: (tensor: TensorInfo) => boolean;
}

/** @param change Gives other values for the tensors, of a model with this name in GGUF. */
export async function convertModel(
  source: FileSource,
  output: string | URL,
  options: ConvertOptions,
  change?: (tensors: TensorSource, architecture: string) => TensorSource,
): Promise<void> {
  const { type, signal, onProgress, onWarning } = checkConvertOptions(options);
  const path = localPath(output);
  const warn: Warn = (message) => onWarning?.(message);
  throwIfAborted(signal);
  await checkDestinations({ "the output": { path, kind: FILE_KINDS.model } }, { "the source": source });

  // The config is read first, so that an unsupported model costs no large download.
  const files = await modelFilesOf(source, { signal, onProgress });
  if (await files.json(ADAPTER_CONFIG)) throw adapterFolderError();
  let checkpoint: TensorFile | undefined;
  const open = async (): Promise<TensorFile> => (checkpoint ??= await openSafetensors(source, { signal, onProgress }));
  try {
    const contents = await readContents(files, open, warn, signal);
    const { architecture, keys, isMatrix } = contents;
    const tensors = change?.(contents.tensors, architecture) ?? contents.tensors;
    const matrices = contents.tensors.tensors.filter(isMatrix);
    const chosen = type ?? (matrices.some(({ dtype }) => dtype === "bf16") ? "bf16" : "f16");
    const fallback = matrices.filter(({ shape }) => !hasWholeBlocks(chosen, shape));
    if (fallback.length > 0) {
      const which = `${fallback.length} of ${matrices.length} matrices, such as ${quote(fallback[0].name)}`;
      warn(`${which}, have rows that are not whole blocks of ${chosen}, and are written in f16`);
    }
    const metadata = {
      "general.architecture": architecture,
      "general.file_type": parseMix(chosen).fileType,
      "general.quantization_version": QUANTIZATION_VERSION,
      ...keys,
    };
    const converted = convertTensors(tensors, (tensor) =>
      isMatrix(tensor) ? matrixType(tensor, chosen) : exactType(tensor),
    );
    await writeGguf(
      path,
      { metadata, tensors: tensors === checkpoint ? converted : withF16OverflowCheck(converted, tensors) },
      { signal, onProgress, onWarning },
    );
  } finally {
    await checkpoint?.close();
  }
}

async function readContents(
  files: CheckpointFiles,
  open: () => Promise<TensorSource>,
  warn: Warn,
  signal: AbortSignal | undefined,
): Promise<Contents> {
  const json = (await jsonIn(files, "config.json")) ?? {};
  const { config, ownTensors } = readModelConfig(json);
  const name = config.transformers.text("model_type", "unknown");
  const task = await taskOf(name, config, files);
  async function asStored(architecture: string, cause: string): Promise<Contents> {
    const tensors = await open();
    warn(
      `${cause}, so the tensors keep their own names, and neither llama.cpp nor the built-in models will run the file`,
    );
    return { architecture, keys: {}, tensors, isMatrix: ({ dtype, shape }) => isFloat(dtype) && shape.length >= 2 };
  }
  const undescribed = "no config.json describes these weights as a known architecture";
  if (task === undefined) {
    if (!config.has("model_type")) return asStored(name, undescribed);
    if (!config.has("architectures") && !config.has("transformers_version")) {
      return asStored(name, `the model type is ${quote(name)}`);
    }
    const known = `the types that can be converted are ${knownNames(false).join(", ")}`;
    throw new GgmlError(
      "UNSUPPORTED",
      `nothing would run a GGUF file of the model type ${quote(name)}: ${known}. ${KEEP_NAMES}`,
    );
  }

  const { build: own, ggufName } = await builderFor(name, false, task, config);
  const build = withPipeline(task, own, folderOf(files));
  const weights = async (): Promise<TensorSource> => {
    checkWeightSettings(config);
    return ownTensors(await open());
  };
  const declaration = await runDeclaration(build, { config, ggufShapes: undefined }, weights, signal).catch((error) => {
    if (!(error instanceof UnrelatedWeights)) throw error;
    if (!files.isFolder) return undefined;
    const problem = `config.json describes a ${name} model, but the weights have none of its tensors`;
    throw new GgmlError("FORMAT", `${problem}. ${KEEP_NAMES}`);
  });
  if (declaration === undefined) return asStored("unknown", undescribed);

  const { vocabularySize, contextLength = Number.POSITIVE_INFINITY } = declaration.network;
  checkLayerSettings(config.transformers, contextLength);
  if (task === "speech") config.inGguf(await jsonFileKeys((name) => jsonIn(files, name), vocabularySize !== undefined));
  if (task === "language" && !isCausalIn(config.transformers)) config.inGguf({ "attention.causal": false });
  const reload = withPipeline(task, (await builderFor(ggufName, true, task)).build, undefined);
  const keys = await declaredKeys(reload, ggufName, config, declaration.tensors);
  checkDenseLayers(ggufName, config, declaration.tensors);
  for (const warning of config.log.warnings) warn(warning);
  const strict = new StrictConfig("config.json", textConfigIn(json) ?? json);
  // llama.cpp runs no speech model, so what it would make of the tokenizer does not matter.
  const warnOfTokens: Warn = (message) =>
    task === "speech" && message.includes("llama.cpp") ? undefined : warn(message);
  const vocabulary =
    vocabularySize === undefined ? {} : await readVocabulary(files, strict, vocabularySize, warnOfTokens);
  const sampling =
    task === "language" ? defaultsAsGguf((await files.json("generation_config.json")) ?? strict, warn) : {};
  const kept = new Set(declaration.tensors.filter((each) => !isDeclaredMatrix(each)).map((each) => each.name));
  const named = (role: WeightRole): string[] =>
    declaration.tensors.filter((each) => each.role === role).map((each) => each.name);
  const roles = roleKeys(declaration.tensors, { exact: named("exact"), vocabulary: named("vocabulary") });
  return {
    architecture: ggufName,
    keys: { ...sampling, ...withPrefix(ggufName, keys), ...roles, ...vocabulary },
    tensors: new TensorTable("the converted model", declaration.tensors),
    isMatrix: (tensor) => !kept.has(tensor.name),
  };
}

/** A tensor that is stored quantised stays so. */
function isDeclaredMatrix({ role, dtype }: DeclaredTensor): boolean {
  return role !== "exact" && isFloat(dtype);
}

/** The job that the files are meant for, among those that the architecture can do. */
async function taskOf(name: string, config: Config, files: CheckpointFiles): Promise<Task | undefined> {
  const tasks = tasksOf(name, false);
  const head = headIn(config)?.head;
  const isPooled = JSON.stringify((await jsonIn(files, "modules.json")) ?? []).includes('Pooling"');
  const meant: (Task | false)[] = [
    (isPooled || config.peek("use_bidirectional_attention") === true) && "embedding",
    head === TEXT_CLASSIFIER && "textClassification",
    head === TOKEN_CLASSIFIER && "tokenClassification",
  ];
  return meant.find((task) => task && tasks.includes(task)) || tasks[0];
}

function withPipeline(task: Task, build: Build<object>, folder: PipelineFolder): Build<object> {
  if (task === "embedding") return embedderOf(build as Build<EmbeddingNetwork>, folder);
  const classifies = task === "textClassification" || task === "tokenClassification";
  return classifies ? classifierOf(build as Build<ClassifierNetwork>, folder, task) : build;
}

function folderOf(files: CheckpointFiles): PipelineFolder {
  return {
    async has(name: string): Promise<boolean> {
      const file = await files.open(name);
      await file?.close();
      return file !== undefined;
    },
    json: (name: string): Promise<unknown> => jsonIn(files, name),
    bytes: async (name: string): Promise<Uint8Array> => readAndClose((await files.open(name)) as ByteSource),
  };
}

/** llama.cpp has sentence-transformers' dense layers only as EmbeddingGemma uses them: two, and purely linear. */
function checkDenseLayers(architecture: string, config: Config, tensors: readonly TensorInfo[]): void {
  const names = tensors.map(({ name }) => name).filter((name) => name.startsWith("dense_"));
  const isLinear = ![...config.log.ggufKeys.keys()].some((key) => key.endsWith(".activation_function"));
  const isKnown = architecture === "gemma-embedding" && isLinear && String(names) === "dense_2.weight,dense_3.weight";
  if (names.length > 0 && !isKnown) config.unlikeLlamaCpp("does not have its dense layers, and may not load the file");
}

async function jsonIn(files: CheckpointFiles, name: string): Promise<unknown> {
  const file = await files.open(name);
  return file && readJson(file);
}

/** Makes a read fail if a value overflowed in being narrowed to f16. */
export function withF16OverflowCheck(converted: TensorSource, original: TensorSource): TensorSource {
  const isNarrowed = ({ dtype }: TensorInfo, i: number): boolean =>
    dtype === "f16" && original.tensors[i].dtype !== dtype;
  const narrowed = new Set(converted.tensors.filter(isNarrowed).map(({ name }) => name));
  return {
    tensors: converted.tensors,
    async readBytes(name: string, target: Uint8Array, byteOffset: number): Promise<void> {
      await converted.readBytes(name, target, byteOffset);
      if (!narrowed.has(name)) return;
      // The exponent is in each value's second byte.
      for (let i = 1 - (byteOffset % 2); i < target.length; i += 2) {
        if ((target[i] & F16_EXPONENT) !== F16_EXPONENT) continue;
        const problem = `tensor ${quote(name)} has a value that is not finite in f16, which ends at 65504`;
        throw new GgmlError("DTYPE", `${problem}; convert to bf16 or f32`);
      }
    },
  };
}

function matrixType({ shape }: TensorInfo, chosen: DType): DType {
  return hasWholeBlocks(chosen, shape) ? chosen : "f16";
}

function exactType({ dtype }: TensorInfo): DType {
  if (dtype === "bool") return "i8";
  return isFloat(dtype) ? "f32" : dtype;
}

function checkConvertOptions(options: ConvertOptions): ConvertOptions & { type?: DType } {
  options = checkOptions(options, ["type", "signal", "onProgress", "onWarning"]);
  const type = TYPES.find((each) => each === String(options.type).toLowerCase());
  if (type || options.type === undefined) return { ...options, type };
  const fix = "for a mix such as q4_k_m, or a type that needs an importance matrix, convert to f16 and then quantise";
  throw new GgmlError(
    "DTYPE",
    `cannot convert to ${describe(options.type)}: the types are ${TYPES.join(", ")}; ${fix}`,
  );
}
