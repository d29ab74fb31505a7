// `ggml-ts convert`, `merge-adapter` and `quantize`: write a GGUF file from a Hugging Face model, or from another GGUF file.
import { checkDestinations, FILE_KINDS } from "../formats/destination.js";
import {
  type ConvertOptions,
  convertToGguf,
  type GgufWriteOptions,
  type MergeOptions,
  mergeAdapter,
  type Progress,
  type QuantizedTensor,
  type QuantizeOptions,
  type QuantizeReport,
  type QuantizeType,
  quantizeGguf,
} from "../gguf.js";
import { formatTable, ProgressBar } from "./output.js";
import { printable } from "./terminal.js";

export type ConvertFlags = Pick<ConvertOptions, "type">;

export type MergeFlags = Pick<MergeOptions, "loraScale">;

export type QuantizeFlags = Pick<QuantizeOptions, "imatrix" | "pure" | "threads">;

export function convert(source: string, output: string, { type }: ConvertFlags, signal: AbortSignal): Promise<void> {
  return write("converting", output, (options) => convertToGguf(source, output, { ...options, type, signal }));
}

export function merge(
  [model, adapter, output]: readonly [string, string, string],
  { loraScale }: MergeFlags,
  signal: AbortSignal,
): Promise<void> {
  return write("merging", output, (options) => mergeAdapter(model, adapter, output, { ...options, loraScale, signal }));
}

async function write(
  activity: string,
  output: string,
  run: (options: GgufWriteOptions) => Promise<void>,
): Promise<void> {
  const bar = new ProgressBar();
  let size = 0;
  await run({
    onProgress({ file, loaded, total }: Progress): void {
      size = total;
      bar.show(file === output ? activity : `downloading ${printable(file)}`, loaded, total);
    },
    onWarning: (message) => bar.warn(message),
  }).finally(() => bar.clear());
  console.log(`wrote ${output}: ${(size / 1e6).toFixed(1)} MB`);
}

export async function quantize(
  input: string,
  output: string,
  type: string,
  flags: QuantizeFlags,
  signal: AbortSignal,
): Promise<void> {
  // The library can quantise in place, but on a command line a typo would destroy the only full-precision copy.
  await checkDestinations({ "the output": { path: output, kind: FILE_KINDS.gguf } }, { "the input": input });
  const bar = new ProgressBar();
  const report = await quantizeGguf(input, output, type as QuantizeType, {
    ...flags,
    signal,
    onProgress: ({ file, loaded, total }) => bar.show(printable(file), loaded, total),
    onWarning: (message) => bar.warn(message),
  }).finally(() => bar.clear());
  process.stdout.write(`${table(report.tensors)}\n${totals(report)}\n`);
}

function table(tensors: readonly QuantizedTensor[]): string {
  const headings = ["tensor", "shape", "type", "size", "error", ""];
  const rows = tensors.map(({ name, shape, inputDtype, dtype, outputBytes, error, fallbackFrom }) => [
    printable(name),
    `[${shape.join(", ")}]`,
    inputDtype === dtype ? dtype : `${inputDtype} -> ${dtype}`,
    megabytes(outputBytes),
    inputDtype === dtype ? "" : percent(error),
    fallbackFrom ? `fallback from ${fallbackFrom}` : "",
  ]);
  return formatTable([headings, ...rows], { rightFrom: headings.indexOf("size") });
}

function totals({ tensors, inputBytes, outputBytes, error }: QuantizeReport): string {
  const values = tensors.reduce((sum, { shape }) => sum + shape.reduce((count, extent) => count * extent, 1), 0);
  const bits = ((8 * outputBytes) / Math.max(1, values)).toFixed(2);
  return `${megabytes(inputBytes)} -> ${megabytes(outputBytes)}, ${bits} bits a weight, RMS error ${percent(error)}`;
}

function megabytes(bytes: number): string {
  return `${(bytes / 1e6).toFixed(2)} MB`;
}

function percent(fraction: number): string {
  return `${(100 * fraction).toFixed(2)}%`;
}
