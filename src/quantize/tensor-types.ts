// Chooses each tensor's type and importance weights. Every error and warning about them comes from here, before any
// tensor is read.
import { GgmlError } from "../base/errors.js";
import { needsImportance } from "../dtypes/codec.js";
import { type DType, elementCount, isQuantized, type TensorInfo } from "../dtypes/layout.js";
import type { GgufFile } from "../formats/gguf/open.js";
import type { Imatrix } from "../formats/imatrix.js";
import { quote, shapeText } from "../formats/messages.js";
import { type Mix, typeForWeight, withFallback } from "./mixes.js";
import { classifyWeights, type TensorRole } from "./roles.js";

export interface TypeChoice {
  readonly tensor: TensorInfo;
  /** Undefined for a tensor that is never quantised. */
  readonly role?: TensorRole;
  /** The type before any fallback. */
  readonly wanted: DType;
  readonly dtype: DType;
  /** A weight for each column, for the whole tensor or for each of its experts in turn. */
  readonly importance?: Float32Array;
}

/** These can be encoded with no importance matrix, but llama-quantize refuses to. */
const COARSE_TYPES: readonly DType[] = ["iq1_m", "iq2_s", "iq3_xxs"];

export function chooseTypes(file: GgufFile, mix: Mix, pure: boolean, imatrix: Imatrix | undefined): TypeChoice[] {
  const weights = classifyWeights(file.tensors, file.metadata);
  return file.tensors.map((tensor): TypeChoice => {
    const weight = weights.get(tensor.name);
    if (!weight) return { tensor, wanted: tensor.dtype, dtype: tensor.dtype };
    const wanted = pure ? mix.base : typeForWeight(mix, weight, imatrix !== undefined);
    const choice = { tensor, role: weight.role, wanted, dtype: withFallback(wanted, weight.rowLength) };
    return isQuantizedAnew(choice) ? { ...choice, importance: importanceFor(choice, imatrix) } : choice;
  });
}

function isQuantizedAnew({ tensor, dtype }: TypeChoice): boolean {
  return isQuantized(dtype) && dtype !== tensor.dtype && elementCount(tensor.shape) > 0;
}

/** By default llama-imatrix collects no statistics for the embedding or the output layer. */
function isUnmeasured({ role }: TypeChoice): boolean {
  return role === "embedding" || role === "output";
}

function importanceFor(choice: TypeChoice, imatrix: Imatrix | undefined): Float32Array | undefined {
  const { name, shape } = choice.tensor;
  const columns = shape[shape.length - 1];
  const values = imatrix?.entries.get(name);
  if (imatrix && values) {
    const expected = columns * elementCount(shape.slice(0, -2));
    if (values.length === expected || values.length === columns) return values;
    const problem = `${values.length} values for ${quote(name)}, whose shape ${shapeText(shape)} needs ${expected}`;
    throw new GgmlError("SHAPE", `${imatrix.label} has ${problem}; use an importance matrix made from this model`);
  }
  if (!needsImportance(choice.dtype)) return undefined;
  if (imatrix && isUnmeasured(choice)) return new Float32Array(columns).fill(1);
  const fix = imatrix
    ? `${imatrix.label} has no entry for it; make one from this model, with more text`
    : "none was given; make one with llama-imatrix and pass it as imatrix (--imatrix), or choose a larger type";
  throw new GgmlError(
    "ARGUMENT",
    `tensor ${quote(name)} needs an importance matrix to become ${choice.dtype}, but ${fix}`,
  );
}

function listNames(choices: readonly TypeChoice[]): string {
  const first = quote(choices[0].tensor.name);
  return choices.length === 1 ? first : `${first} and ${choices.length - 1} more`;
}

export function warningsFor(choices: readonly TypeChoice[], imatrix: Imatrix | undefined): string[] {
  const warnings: string[] = [];
  function warn(applies: (choice: TypeChoice) => boolean, text: (names: string) => string): void {
    const affected = choices.filter(applies);
    if (affected.length > 0) warnings.push(text(listNames(affected)));
  }
  if (!choices.some(({ role }) => role))
    warnings.push("the model has no weight matrices, so no tensor changes its type");
  warn(
    (choice) => isQuantizedAnew(choice) && isQuantized(choice.tensor.dtype),
    (names) => `requantising ${names}, which adds error to error; start from an f32, f16 or bf16 model if there is one`,
  );
  const describeFallback = ({ wanted, dtype }: TypeChoice): string => `${wanted}, so they fall back to ${dtype}`;
  for (const fallback of new Set(choices.filter(({ wanted, dtype }) => wanted !== dtype).map(describeFallback))) {
    warn(
      (choice) => describeFallback(choice) === fallback,
      (names) => `the rows of ${names} are not whole blocks of ${fallback}`,
    );
  }
  warn(
    (choice) => imatrix !== undefined && isQuantizedAnew(choice) && !choice.importance && !isUnmeasured(choice),
    (names) => `the importance matrix has no entry for ${names}, so all columns there count alike`,
  );
  warn(
    (choice) => imatrix === undefined && isQuantizedAnew(choice) && COARSE_TYPES.includes(choice.dtype),
    (names) => `${names} will lose much accuracy at so few bits without an importance matrix; see llama-imatrix`,
  );
  return warnings;
}
