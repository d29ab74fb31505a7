import { checkFlag, checkOptions } from "../base/checks.js";
import type { DType } from "../dtypes/layout.js";
import type { TensorInfo } from "../dtypes/source.js";
import { checkDestinations, FILE_KINDS, kindOfGguf } from "../formats/destination.js";
import type { GgufMetadata } from "../formats/gguf/metadata.js";
import { ggufValue } from "../formats/gguf/metadata.js";
import { openGguf } from "../formats/gguf/open.js";
import { writeGguf } from "../formats/gguf/write.js";
import { type Imatrix, readImatrix } from "../formats/imatrix.js";
import type { TransferOptions } from "../formats/io/byte-source.js";
import { type FileSource, localPath } from "../formats/locate.js";
import { lazyTensorsOf, storedBytes } from "../formats/tensors/lazy-tensor.js";
import { TensorTable } from "../formats/tensors/sources.js";
import { type Choice, chooseTypes, warningsAbout } from "./choices.js";
import { ErrorMeter } from "./error-meter.js";
import { convertByExpert } from "./experts.js";
import { type Mix, parseMix, type QuantizeType } from "./mixes.js";

export interface QuantizeOptions extends TransferOptions {
  /** An importance matrix from llama-imatrix, in GGUF or the older .dat format. The smallest types need one. */
  readonly imatrix?: FileSource;
  /** Gives every weight the same type, where a mix would give some of them more bits. */
  readonly pure?: boolean;
  /** How many threads encode. The default is one for each core. */
  readonly threads?: number;
  /** Hears of requantising, fallbacks and gaps in the importance matrix, before any tensor is written. */
  readonly onWarning?: (message: string) => void;
}

/** The size and error of one tensor, or of all of them. */
export interface QuantizeOutcome {
  readonly inputBytes: number;
  readonly outputBytes: number;
  /** The RMS of the change over the RMS of the values. A tensor of more than 2^18 values is sampled. */
  readonly error: number;
}

/** A tensor of the new file. */
export interface QuantizedTensor extends TensorInfo, QuantizeOutcome {
  readonly inputDtype: DType;
  /** The type that it would have had, if its rows were whole blocks of that. */
  readonly fallbackFrom?: DType;
}

/** The totals count the bytes of all tensors, and the error of those that changed type. */
export interface QuantizeReport extends QuantizeOutcome {
  readonly tensors: readonly QuantizedTensor[];
}

/** The revision of ggml's block formats. */
const QUANTIZATION_VERSION = 2;

/**
 * Quantises a GGUF model, choosing each tensor's type as llama-quantize does. It streams, so memory does not grow with
 * the model. The new file appears whole or not at all. `output` may be `input`, but not a file of another kind.
 * @example const { outputBytes, error } = await quantizeGguf("model-f16.gguf", "model-q4_k_m.gguf", "q4_k_m");
 */
export async function quantizeGguf(
  input: FileSource,
  output: string | URL,
  type: QuantizeType | Uppercase<QuantizeType>,
  options: QuantizeOptions = {},
): Promise<QuantizeReport> {
  options = checkOptions(options, ["imatrix", "pure", "threads", "signal", "onProgress", "onWarning"], "quantizeGguf");
  const { signal, onProgress, onWarning, threads } = options;
  const pure = checkFlag("pure", options.pure ?? false);
  const mix = parseMix(type);
  const path = localPath(output);
  await checkDestinations(
    { "the output": { path, kind: FILE_KINDS.gguf } },
    { "the importance matrix": options.imatrix },
  );
  // A fault in the small file costs no large download.
  const imatrix =
    options.imatrix === undefined ? undefined : await readImatrix(options.imatrix, { signal, onProgress });
  const file = await openGguf(input, { signal, onProgress });
  try {
    await checkDestinations({ "the output": { path, kind: kindOfGguf(file.metadata) } });
    const choices = chooseTypes(file, mix, pure, imatrix);
    const converted = convertByExpert(file, choices, threads);
    const meters = lazyTensorsOf(file).map((original, i) =>
      original.dtype === converted[i].dtype ? undefined : new ErrorMeter(original, converted[i]),
    );
    for (const warning of warningsAbout(choices, imatrix)) onWarning?.(warning);

    const metered = converted.map((tensor, i) => meters[i]?.tensor ?? tensor);
    const tensors = new TensorTable("the quantised model", metered);
    await writeGguf(path, { metadata: stamp(file.metadata, mix, imatrix), tensors }, { signal, onProgress, onWarning });
    return summarise(choices, meters);
  } finally {
    await file.close();
  }
}

function stamp(metadata: GgufMetadata, { fileType }: Mix, imatrix: Imatrix | undefined): GgufMetadata {
  const stale = [...metadata.keys()].filter((key) => key.startsWith("quantize.imatrix."));
  return metadata.with({
    ...Object.fromEntries(stale.map((key) => [key, undefined])),
    "general.quantization_version": ggufValue("u32", QUANTIZATION_VERSION),
    "general.file_type": fileType === undefined ? undefined : ggufValue("u32", fileType),
    "quantize.imatrix.entries_count": imatrix?.entries.size,
  });
}

function sum<T>(items: readonly T[], amount: (item: T) => number): number {
  return items.reduce((total, item) => total + amount(item), 0);
}

function relativeError(meters: readonly (ErrorMeter | undefined)[]): number {
  const error = sum(meters, (meter) => meter?.squares.error ?? 0);
  return error === 0 ? 0 : Math.sqrt(error / sum(meters, (meter) => meter?.squares.values ?? 0));
}

function summarise(choices: readonly Choice[], meters: readonly (ErrorMeter | undefined)[]): QuantizeReport {
  const tensors = choices.map(
    ({ tensor, wanted, dtype }, i): QuantizedTensor => ({
      ...tensor,
      dtype,
      inputDtype: tensor.dtype,
      ...(wanted === dtype ? {} : { fallbackFrom: wanted }),
      inputBytes: storedBytes(tensor),
      outputBytes: storedBytes({ ...tensor, dtype }),
      error: relativeError([meters[i]]),
    }),
  );
  return {
    tensors,
    inputBytes: sum(tensors, ({ inputBytes }) => inputBytes),
    outputBytes: sum(tensors, ({ outputBytes }) => outputBytes),
    error: relativeError(meters),
  };
}
