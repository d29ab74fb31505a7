import { GgmlError, throwIfAborted } from "../../base/errors.js";
import { checkOptions } from "../../base/options.js";
import { needsImportance } from "../../dtypes/codec.js";
import { DTYPES, type DType, hasWholeBlocks, isFloat, isQuantized } from "../../dtypes/layout.js";
import type { TensorInfo, TensorSource } from "../../dtypes/source.js";
import { type GgufWriteOptions, writeGguf } from "../../formats/gguf/write.js";
import { type FileSource, localPath } from "../../formats/locate.js";
import { describe, quote } from "../../formats/messages.js";
import { openSafetensors } from "../../formats/safetensors/open.js";
import { lazyTensorsOf } from "../../formats/tensors/lazy-tensor.js";
import { TensorTable } from "../../formats/tensors/table.js";
import { defaultsAsGguf } from "../../formats/transformers/generation.js";
import { convertTensors } from "../convert.js";
import { parseMix } from "../mixes.js";
import {
  type Architecture,
  belongsTo,
  type Keys,
  type ReadArchitecture,
  renameTensors,
  withPrefix,
} from "./architecture.js";
import { gpt2 } from "./gpt2.js";
import { llama, qwen2, qwen3 } from "./llama.js";
import { modelFilesOf, type Warn } from "./model-files.js";
import { Settings } from "./settings.js";
import { readVocabulary } from "./vocabulary.js";

export interface ConvertOptions extends GgufWriteOptions {
  /** The matrices' type, in any letter case. The default is f16, or bf16 if they are stored in that. */
  readonly type?: DType | Uppercase<DType>;
  /** Told of each thing that the file cannot hold as it was given, or that llama.cpp would refuse. */
  readonly onWarning?: (message: string) => void;
}

/** By the `model_type` in config.json, which for these is also llama.cpp's name. */
const ARCHITECTURES: ReadonlyMap<string, ReadArchitecture> = new Map(Object.entries({ llama, qwen2, qwen3, gpt2 }));

/** ggml has q8_1 and q8_k only for intermediate results. */
const TYPES = DTYPES.filter(
  (type) => (isFloat(type) || isQuantized(type)) && !["f64", "q8_1", "q8_k"].includes(type) && !needsImportance(type),
);

/**
 * Converts a Hugging Face model in safetensors to one GGUF file, which appears whole or not at all.
 * Llama, Qwen2, Qwen3 and GPT-2 get llama.cpp's names, metadata and vocabulary. Any other model keeps its own names.
 * @param source A folder, `hf:owner/name`, or a safetensors file or index.
 * @example await convertToGguf("hf:openai-community/gpt2", "gpt2.gguf", { type: "q8_0" });
 */
export async function convertToGguf(
  source: FileSource,
  output: string | URL,
  options: ConvertOptions = {},
): Promise<void> {
  const { type, signal, onProgress, onWarning } = settingsOf(options);
  const path = localPath(output);
  const warn: Warn = (message) => onWarning?.(message);
  throwIfAborted(signal);

  // The config comes first, so that a refusal costs no large download.
  const files = await modelFilesOf(source, { signal, onProgress });
  const config = (await files.json("config.json")) ?? new Settings("config.json", {});
  const name = config.text("model_type", "unknown");
  const architecture = ARCHITECTURES.get(name)?.(config);
  const checkpoint = await openSafetensors(source, { signal, onProgress });

  async function inLlamaCppForm(known: Architecture): Promise<{ keys: Keys; tensors: TensorSource }> {
    const tensors = new TensorTable("the converted model", renameTensors(known, lazyTensorsOf(checkpoint)));
    const vocabulary = await readVocabulary(files, config, known.vocabularySize, warn);
    const hyperparameters = withPrefix(name, { ...known.hyperparameters, vocab_size: known.vocabularySize });
    const sampling = defaultsAsGguf((await files.json("generation_config.json")) ?? config, warn);
    return { keys: { ...sampling, ...hyperparameters, ...vocabulary }, tensors };
  }

  try {
    const isKnown = architecture && belongsTo(architecture, checkpoint.tensors);
    if (!isKnown) {
      const reason = config.has("model_type") && !architecture ? `the model type is ${quote(name)}` : undefined;
      const cause = reason ?? `no config.json describes these weights as ${[...ARCHITECTURES.keys()].join(", ")}`;
      warn(
        `${cause}, so the tensors keep their own names, and neither llama.cpp nor the built-in models will run the file`,
      );
    }
    const { keys, tensors } = isKnown ? await inLlamaCppForm(architecture) : { keys: {}, tensors: checkpoint };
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
      "general.quantization_version": 2,
      ...keys,
    };
    const converted = convertTensors(tensors, (tensor) => typeOf(tensor, chosen));
    await writeGguf(path, { metadata, tensors: converted }, { signal, onProgress, onWarning });
  } finally {
    await checkpoint.close();
  }
}

/** llama.cpp adds the position embedding as it is, so that stays f32 with the norms and biases. */
function isMatrix({ name, dtype, shape }: TensorInfo): boolean {
  return isFloat(dtype) && shape.length >= 2 && name !== "position_embd.weight";
}

function typeOf(tensor: TensorInfo, chosen: DType): DType {
  if (isMatrix(tensor)) return hasWholeBlocks(chosen, tensor.shape) ? chosen : "f16";
  if (tensor.dtype === "bool") return "i8";
  return isFloat(tensor.dtype) ? "f32" : tensor.dtype;
}

function settingsOf(options: ConvertOptions): ConvertOptions & { type?: DType } {
  options = checkOptions(options, ["type", "signal", "onProgress", "onWarning"]);
  const type = TYPES.find((each) => each === String(options.type).toLowerCase());
  if (type || options.type === undefined) return { ...options, type };
  const fix = "for a mix such as q4_k_m, or a type that needs an importance matrix, convert to f16 and then quantise";
  throw new GgmlError(
    "DTYPE",
    `cannot convert to ${describe(options.type)}: the types are ${TYPES.join(", ")}; ${fix}`,
  );
}
