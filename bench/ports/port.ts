// A port is one piece of work written twice, side by side: for ggml-ts, and for PyTorch. Both get the same operands.
import type { Tensor } from "ggml-ts";
import type { Layer, Layers } from "ggml-ts/train";
import { randomIntegers, randomValues, sizeOf } from "../operands.js";

/** An index is i32 for us, and i64 for PyTorch, which takes no other. */
type OperandType = "f32" | "f64" | "f16" | "bf16" | "i32" | "i64" | "bool" | "index";

export interface Operand {
  readonly shape: readonly number[];
  /** Each side converts the values to this type beforehand. */
  readonly type: OperandType;
  readonly isTrained?: boolean;
  draw(seed: number): Float32Array | Int32Array;
}

export interface Port<Name extends string = string, Module extends Layer = Layer> {
  readonly name: string;
  /** If any is trained, a run also computes its gradient, for a random cotangent of the first result. */
  readonly inputs: Readonly<Record<Name, Operand>>;
  /** A layer to train. PyTorch's is `layer` in its code, and starts with our parameters. */
  readonly layer?: { ours(nn: Layers): Module; readonly pytorch: string };
  ours(inputs: Readonly<Record<Name, Tensor>>, layer: Module): Tensor | Tensor[];
  /**
   * Python, whose last line gives the results; or several ways by name, of which the fastest is timed. It sees the
   * inputs, and the names in peers/pytorch_ports.py.
   */
  readonly pytorch: string | Readonly<Record<string, string>>;
  /** Python that turns `results` into ours, outside the timing. */
  readonly decode?: string;
  /** A run ends with a step of AdamW, and it is the updates that are compared, in place of the gradients. */
  readonly takesStep?: boolean;
  /** For the RMS of each result's error, as a share of its own, where the default for its dtype does not suit. */
  readonly tolerance?: number;
}

/** Infers the names of the inputs. */
export function port<Name extends string, Module extends Layer>(definition: Port<Name, Module>): Port {
  return definition;
}

export function uniform(shape: readonly number[], low: number, high: number): Operand {
  const draw = (seed: number): Float32Array =>
    randomValues(sizeOf(shape), seed).map((value) => low + ((value + 1) / 2) * (high - low));
  return { shape, type: "f32", draw };
}

export function normal(shape: readonly number[], deviation = 1): Operand {
  function draw(seed: number): Float32Array {
    const [values, pairs] = [new Float32Array(sizeOf(shape)), randomValues(2 * sizeOf(shape), seed)];
    for (let i = 0; i < values.length; i++) {
      const radius = Math.sqrt(-2 * Math.log(Math.abs(pairs[2 * i])));
      values[i] = deviation * radius * Math.cos(Math.PI * pairs[2 * i + 1]);
    }
    return values;
  }
  return { shape, type: "f32", draw };
}

/** From `low` up to `high`, which is left out. */
export function integers(shape: readonly number[], low: number, high: number, type: OperandType = "i32"): Operand {
  return { shape, type, draw: (seed) => randomIntegers(sizeOf(shape), high - low, seed).map((value) => value + low) };
}

export function indices(shape: readonly number[], limit: number): Operand {
  return integers(shape, 0, limit, "index");
}

export function typed(type: OperandType, operand: Operand): Operand {
  return { ...operand, type };
}

export function trained(operand: Operand): Operand {
  return { ...operand, isTrained: true };
}

/** Trained, and initialised as torch.nn would. */
export function weight(shape: readonly number[], fanIn = sizeOf(shape.slice(1))): Operand {
  return trained(uniform(shape, -1 / Math.sqrt(fanIn), 1 / Math.sqrt(fanIn)));
}
