// `quantizeGguf`: streams a model through `convertTensors` into a new file, and measures the error on the way.
import { checkFlag, checkOptions } from "../base/checks.js";
import { bytesOf, decode } from "../dtypes/codec.js";
import { bytesFor, type DType, elementCount, LAYOUTS, type TensorInfo, type TensorSource } from "../dtypes/layout.js";
import { checkDestinations, FILE_KINDS, kindOfGguf } from "../formats/destination.js";
import { type GgufMetadata, ggufValue } from "../formats/gguf/metadata.js";
import { openGguf } from "../formats/gguf/open.js";
import { writeGguf } from "../formats/gguf/write.js";
import { type Imatrix, readImatrix } from "../formats/imatrix.js";
import type { TransferOptions } from "../formats/io/byte-source.js";
import { type FileSource, localPath } from "../formats/locate.js";
import { type LazyTensor, lazyTensorsOf, storedBytes } from "../formats/tensors/lazy-tensor.js";
import { recode } from "../formats/tensors/recode.js";
import { TensorTable } from "../formats/tensors/sources.js";
import { convertTensors } from "./convert.js";
import { type Mix, parseMix, QUANTIZATION_VERSION, type QuantizeType } from "./mixes.js";
import { chooseTypes, type TypeChoice, warningsFor } from "./tensor-types.js";

export interface QuantizeOptions extends TransferOptions {
  /** An importance matrix from llama-imatrix, in GGUF or the older .dat format. The smallest types need one. */
  readonly imatrix?: FileSource;
  /** Gives every weight the same type, where a mix would give some of them more bits. */
  readonly pure?: boolean;
  /** How many threads encode. The default is one for each core. */
  readonly threads?: number;
  /** Receives warnings of requantising, fallbacks and gaps in the importance matrix, before any tensor is written. */
  readonly onWarning?: (message: string) => void;
}

/** The size and error of one tensor, or of all of them. */
export interface QuantizeOutcome {
  readonly inputBytes: number;
  readonly outputBytes: number;
  /** The RMS error divided by the RMS of the values. A tensor of more than 2^18 values is sampled. */
  readonly error: number;
}

/** A tensor of the new file. */
export interface QuantizedTensor extends TensorInfo, QuantizeOutcome {
  readonly inputDtype: DType;
  /** The type that the mix chose, if the tensor's rows are not whole blocks of it. */
  readonly fallbackFrom?: DType;
}

/** The totals count the bytes of all tensors, and the error of those that changed type. */
export interface QuantizeReport extends QuantizeOutcome {
  readonly tensors: readonly QuantizedTensor[];
}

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
  const inputs = { "the importance matrix": options.imatrix };
  await checkDestinations({ "the output": { path, kind: FILE_KINDS.gguf } }, inputs);
  // The small file is read first, so that an error in it costs no large download.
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
    for (const warning of warningsFor(choices, imatrix)) onWarning?.(warning);

    const metered = converted.map((tensor, i) => meters[i]?.tensor ?? tensor);
    const tensors = new TensorTable("the quantised model", metered);
    await writeGguf(
      path,
      { metadata: updateMetadata(file.metadata, mix, imatrix), tensors },
      { signal, onProgress, onWarning },
    );
    return summarise(choices, meters);
  } finally {
    await file.close();
  }
}

function updateMetadata(metadata: GgufMetadata, { fileType }: Mix, imatrix: Imatrix | undefined): GgufMetadata {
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

function summarise(choices: readonly TypeChoice[], meters: readonly (ErrorMeter | undefined)[]): QuantizeReport {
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

/** A tensor, or one MoE expert of it, with at most one importance weight for each column. */
interface ExpertSlice extends TypeChoice {
  readonly tensor: LazyTensor;
}

function splitByExpert(tensor: LazyTensor, choice: TypeChoice): ExpertSlice[] {
  const { importance } = choice;
  const columns = tensor.shape[tensor.shape.length - 1];
  if (!importance || importance.length === columns) return [{ ...choice, tensor }];
  const matrix = { ...tensor, shape: tensor.shape.slice(-2) };
  return Array.from({ length: elementCount(tensor.shape.slice(0, -2)) }, (_, expert) => {
    const readRange = (target: Uint8Array, byteOffset: number): Promise<void> =>
      tensor.readRange(target, expert * storedBytes(matrix) + byteOffset);
    return {
      ...choice,
      tensor: { ...matrix, name: `${tensor.name}, expert ${expert}`, readRange },
      importance: importance.subarray(expert * columns, (expert + 1) * columns),
    };
  });
}

/** The tensors of `source` in their chosen types. Each expert of a stack is encoded with its own importance. */
function convertByExpert(source: TensorSource, choices: readonly TypeChoice[], threads?: number): LazyTensor[] {
  const groups = lazyTensorsOf(source).map((tensor, i) => splitByExpert(tensor, choices[i]));
  const slices = new Map(groups.flat().map((slice) => [slice.tensor.name, slice]));
  const table = new TensorTable(
    "the model",
    groups.flat().map(({ tensor }) => tensor),
  );
  const converted = convertTensors(table, ({ name }) => slices.get(name)?.dtype, {
    threads,
    importance: ({ name }) => slices.get(name)?.importance,
  });

  return choices.map(({ tensor, dtype }, i): LazyTensor => {
    const sliceBytes = storedBytes({ ...groups[i][0].tensor, dtype });
    async function readRange(target: Uint8Array, byteOffset: number): Promise<void> {
      for (let done = 0; done < target.length; ) {
        const { name } = groups[i][Math.floor((byteOffset + done) / sliceBytes)].tensor;
        const within = (byteOffset + done) % sliceBytes;
        const part = target.subarray(done, done + sliceBytes - within);
        await converted.readBytes(name, part, within);
        done += part.length;
      }
    }
    return { ...tensor, dtype, readRange };
  });
}

/** Decoding all of a large tensor would take longer than quantising it, so it is sampled in evenly spaced windows. */
const WINDOWS = 16;
const WINDOW_VALUES = 2 ** 14;

/** Compares a converted tensor with its original as the writer reads it, in whole blocks. */
class ErrorMeter {
  /** The converted tensor, whose reads feed the meter. */
  readonly tensor: LazyTensor;
  readonly #original: LazyTensor;
  #squaredError = 0;
  #squaredValues = 0;
  #sampled = 0;

  constructor(original: LazyTensor, converted: LazyTensor) {
    this.#original = recode(original, "f32");
    const readRange = async (target: Uint8Array, byteOffset: number): Promise<void> => {
      await converted.readRange(target, byteOffset);
      await this.#sample(target, byteOffset);
    };
    this.tensor = { ...converted, readRange };
  }

  /** Sums of squares, scaled up to the whole tensor. */
  get squares(): { error: number; values: number } {
    const scale = elementCount(this.tensor.shape) / Math.max(1, this.#sampled);
    return { error: scale * this.#squaredError, values: scale * this.#squaredValues };
  }

  async #sample(bytes: Uint8Array, byteOffset: number): Promise<void> {
    const { dtype, shape } = this.tensor;
    const { blockLength, blockBytes } = LAYOUTS[dtype];
    const first = Math.ceil(byteOffset / blockBytes) * blockLength;
    const last = Math.floor((byteOffset + bytes.length) / blockBytes) * blockLength;
    const spacing = Math.ceil(elementCount(shape) / WINDOWS / WINDOW_VALUES) * WINDOW_VALUES;
    for (let window = first - (first % spacing); window < last; window += spacing) {
      const start = Math.max(window, first);
      const count = Math.min(window + WINDOW_VALUES, last) - start;
      if (count <= 0) continue;
      const [before, after] = [new Float32Array(count), new Float32Array(count)];
      await this.#original.readRange(bytesOf(before), bytesFor("f32", start));
      decode(dtype, bytes.subarray(bytesFor(dtype, start) - byteOffset), after);
      this.#compare(before, after);
    }
  }

  #compare(before: Float32Array, after: Float32Array): void {
    let [error, values] = [0, 0];
    for (let i = 0; i < before.length; i++) {
      // A mask's infinities pass through a floating-point type unchanged.
      if (!Number.isFinite(before[i])) continue;
      const difference = after[i] - before[i];
      error += difference * difference;
      values += before[i] * before[i];
    }
    this.#squaredError += error;
    this.#squaredValues += values;
    this.#sampled += before.length;
  }
}
