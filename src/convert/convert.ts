// `convertToGguf`: reads a Hugging Face checkpoint's config, tokenizer and weights, and writes them as one GGUF file.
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
import { readJson } from "../formats/io/text.js";
import { type FileSource, localPath } from "../formats/locate.js";
import { describe, quote } from "../formats/messages.js";
import { openSafetensors } from "../formats/safetensors/open.js";
import { TensorTable } from "../formats/tensors/sources.js";
import { defaultsAsGguf } from "../formats/transformers/generation.js";
import { pipelineKeys, readPipeline } from "../formats/transformers/sentence-transformers.js";
import {
  ADAPTER_CONFIG,
  adapterFolderError,
  checkLayerSettings,
  checkWeightSettings,
  isCausalIn,
} from "../formats/transformers/variants.js";
import { convertTensors } from "../quantize/convert.js";
import { parseMix, QUANTIZATION_VERSION } from "../quantize/mixes.js";
import {
  type ArchitectureMapping,
  belongsTo,
  KEEP_NAMES,
  type MetadataKeys,
  type ReadMapping,
  renameTensors,
  withPrefix,
} from "./architecture.js";
import { bert } from "./bert.js";
import { gpt2 } from "./gpt2.js";
import { llama, qwen2, qwen3 } from "./llama.js";
import { type CheckpointFiles, modelFilesOf, StrictConfig, type Warn } from "./model-files.js";
import { readVocabulary } from "./vocabulary.js";

export interface ConvertOptions extends GgufWriteOptions {
  /** The matrices' type, in any letter case. The default is f16, or bf16 if they are stored in that. */
  readonly type?: DType | Uppercase<DType>;
  /** Receives a warning for anything that the file cannot hold as given, or that llama.cpp would refuse. */
  readonly onWarning?: (message: string) => void;
}

/** Keyed by `model_type` in config.json, which for these is also llama.cpp's architecture name. */
const ARCHITECTURES: ReadonlyMap<string, ReadMapping> = new Map(Object.entries({ llama, qwen2, qwen3, gpt2, bert }));

const F16_EXPONENT = 0x7c;

/** ggml has q8_1 and q8_k only for intermediate results. */
const TYPES = DTYPES.filter(
  (type) => (isFloat(type) || isQuantized(type)) && !["f64", "q8_1", "q8_k"].includes(type) && !needsImportance(type),
);

/**
 * Converts a Hugging Face model in safetensors to one GGUF file, which appears whole or not at all.
 * Llama, Qwen2, Qwen3, GPT-2 and BERT get llama.cpp's names, metadata and vocabulary. Other models of transformers
 * are refused. Weights from elsewhere keep their own names.
 * @param source A folder, `hf:owner/name`, or a safetensors file or index.
 * @example await convertToGguf("hf:openai-community/gpt2", "gpt2.gguf", { type: "q8_0" });
 */
export async function convertToGguf(
  source: FileSource,
  output: string | URL,
  options: ConvertOptions = {},
): Promise<void> {
  const { type, signal, onProgress, onWarning } = checkConvertOptions(options);
  const path = localPath(output);
  const warn: Warn = (message) => onWarning?.(message);
  throwIfAborted(signal);
  await checkDestinations({ "the output": { path, kind: FILE_KINDS.model } }, { "the source": source });

  // The config is read first, so that an unsupported model costs no large download.
  const files = await modelFilesOf(source, { signal, onProgress });
  if (await files.json(ADAPTER_CONFIG)) throw adapterFolderError();
  const config = (await files.json("config.json")) ?? new StrictConfig("config.json", {});
  const name = config.text("model_type", "unknown");
  const architecture = ARCHITECTURES.get(name)?.(config);
  if (architecture) {
    checkWeightSettings(config);
    checkLayerSettings(config, architecture.contextLength);
  } else if (config.has("model_type") && (config.has("architectures") || config.has("transformers_version"))) {
    const known = `the types that can be converted are ${[...ARCHITECTURES.keys()].join(", ")}`;
    throw new GgmlError(
      "UNSUPPORTED",
      `nothing would run a GGUF file of the model type ${quote(name)}: ${known}. ${KEEP_NAMES}`,
    );
  }
  const usage = architecture && (await usageKeys(architecture, files, config, warn));
  const checkpoint = await openSafetensors(source, { signal, onProgress });

  async function toLlamaCpp(known: ArchitectureMapping): Promise<{ keys: MetadataKeys; tensors: TensorSource }> {
    const tensors = new TensorTable("the converted model", await renameTensors(known, checkpoint, signal));
    const vocabulary = await readVocabulary(files, config, known.vocabularySize, warn);
    const own = { block_count: known.layers, context_length: known.contextLength, ...known.hyperparameters };
    const hyperparameters = withPrefix(name, { ...own, ...usage, vocab_size: known.vocabularySize });
    const sampling = defaultsAsGguf((await files.json("generation_config.json")) ?? config, warn);
    return { keys: { ...sampling, ...hyperparameters, ...vocabulary }, tensors };
  }

  try {
    const isKnown = architecture && belongsTo(architecture, checkpoint.tensors);
    if (!isKnown) {
      if (architecture && files.isFolder) {
        const problem = `config.json describes a ${name} model, but the weights have none of its tensors`;
        throw new GgmlError("FORMAT", `${problem}. ${KEEP_NAMES}`);
      }
      const reason = config.has("model_type") && !architecture ? `the model type is ${quote(name)}` : undefined;
      const cause = reason ?? `no config.json describes these weights as ${[...ARCHITECTURES.keys()].join(", ")}`;
      warn(
        `${cause}, so the tensors keep their own names, and neither llama.cpp nor the built-in models will run the file`,
      );
    }
    const { keys, tensors } = isKnown ? await toLlamaCpp(architecture) : { keys: {}, tensors: checkpoint };
    const matrices = tensors.tensors.filter(isMatrix);
    const chosen = type ?? (matrices.some(({ dtype }) => dtype === "bf16") ? "bf16" : "f16");
    const fallback = matrices.filter(({ shape }) => !hasWholeBlocks(chosen, shape));
    if (fallback.length > 0) {
      const which = `${fallback.length} of ${matrices.length} matrices, such as ${quote(fallback[0].name)}`;
      warn(`${which}, have rows that are not whole blocks of ${chosen}, and are written in f16`);
    }
    const metadata = {
      "general.architecture": architecture && !isKnown ? "unknown" : name,
      "general.file_type": parseMix(chosen).fileType,
      "general.quantization_version": QUANTIZATION_VERSION,
      ...keys,
    };
    const converted = convertTensors(tensors, (tensor) => typeOf(tensor, chosen));
    await writeGguf(
      path,
      { metadata, tensors: isKnown ? withF16OverflowCheck(converted, tensors) : converted },
      { signal, onProgress, onWarning },
    );
  } finally {
    await checkpoint.close();
  }
}

/** The keys for a decoder's causal mask, or for an encoder's pooling. */
async function usageKeys(
  architecture: ArchitectureMapping,
  files: CheckpointFiles,
  config: StrictConfig,
  warn: Warn,
): Promise<MetadataKeys> {
  if (!architecture.isEncoder) return isCausalIn(config) ? {} : { "attention.causal": false };
  const pipeline = await readPipeline(async (name) => {
    const file = await files.open(name);
    return file && readJson(file);
  });
  const unsupported = [
    pipeline.pooling === "max" && "max pooling",
    pipeline.prefix !== "" && `the default prompt ${quote(pipeline.prefix)}`,
    pipeline.lowerCase && "do_lower_case",
    pipeline.dimensions !== undefined && "truncate_dim",
  ].filter(Boolean);
  if (unsupported.length > 0)
    warn(`ggml-ts applies ${unsupported.join(" and ")} from the file, but llama.cpp does not`);
  return pipelineKeys(pipeline, architecture.contextLength);
}

/** Makes a read fail if a value overflowed in being narrowed to f16. */
function withF16OverflowCheck(converted: TensorSource, original: TensorSource): TensorSource {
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

/** llama.cpp adds position and token-type embeddings without conversion, so they stay f32 like norms and biases. */
function isMatrix({ name, dtype, shape }: TensorInfo): boolean {
  return isFloat(dtype) && shape.length >= 2 && !["position_embd.weight", "token_types.weight"].includes(name);
}

function typeOf(tensor: TensorInfo, chosen: DType): DType {
  if (isMatrix(tensor)) return hasWholeBlocks(chosen, tensor.shape) ? chosen : "f16";
  if (tensor.dtype === "bool") return "i8";
  return isFloat(tensor.dtype) ? "f32" : tensor.dtype;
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
