// A port is one piece of work written twice, side by side: for ggml-ts, and for PyTorch. Both get the same operands.
import { isDeepStrictEqual } from "node:util";
import {
  customGradient,
  type Device,
  grad,
  type HostBytes,
  openDevice,
  type Program,
  type Tensor,
  type Variable,
} from "ggml-ts";
import { adamW } from "ggml-ts/train";
import type { Contender, Tolerance } from "../measure.js";
import { hostTensor, randomIntegers, randomValues, sizeOf } from "../operands.js";

/** An index is i32 for us, and i64 for PyTorch, which takes no other. */
type OperandType = "f32" | "f64" | "f16" | "bf16" | "i32" | "i64" | "bool" | "index";

export interface Operand {
  readonly shape: readonly number[];
  /** Each side converts the values to this type beforehand. */
  readonly type: OperandType;
  readonly isTrained?: boolean;
  draw(seed: number): Float32Array | Int32Array;
}

export interface Port<Name extends string = string> {
  readonly name: string;
  /** If any is trained, a run also computes its gradient, for a random cotangent of the first result. */
  readonly inputs: Readonly<Record<Name, Operand>>;
  ours(inputs: Readonly<Record<Name, Tensor>>): Tensor | Tensor[];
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
export function port<Name extends string>(definition: Port<Name>): Port {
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

/** What peers/pytorch_ports.py takes. */
export interface PortStep {
  readonly op: "port";
  readonly inputs: Readonly<Record<string, Omit<Operand, "draw"> & { readonly values: HostBytes }>>;
  readonly cotangent?: HostBytes;
  readonly ways: Readonly<Record<string, string>>;
  readonly decode?: string;
  readonly adamW?: typeof ADAMW;
}

/** With the usual eps, a first step would show only a gradient's sign. */
const ADAMW = { learningRate: 1e-4, eps: 1e-3 };

async function upload(device: Device, inputs: PortStep["inputs"]): Promise<Record<string, Variable>> {
  const variables: Record<string, Variable> = {};
  for (const [name, { values, type }] of Object.entries(inputs)) {
    const drawn = device.variable(values);
    variables[name] = drawn;
    if (type === "index" || type === values.dtype) continue;
    variables[name] = device.variable({ shape: values.shape, dtype: type });
    await device.compile(() => variables[name].assign(drawn.to(type))).run();
    await drawn.dispose();
  }
  return variables;
}

export interface DrawnPort {
  readonly work: Port;
  readonly step: PortStep;
  /** The results, and then the gradients. */
  readonly outputs: readonly Pick<Tensor, "shape" | "dtype">[];
}

export async function drawOperands(work: Port): Promise<DrawnPort> {
  const operands = Object.entries(work.inputs);
  const inputs = Object.fromEntries(
    operands.map(([name, { draw, ...operand }], seed) => [
      name,
      { ...operand, values: hostTensor(draw(seed), operand.shape) },
    ]),
  );
  await using device = await openDevice({ threads: 1 });
  const standIns = operands.map(([name, { shape, type }]) => [
    name,
    device.variable({ shape, dtype: type === "index" ? "i32" : type }),
  ]);
  const results = [work.ours(Object.fromEntries(standIns))].flat();
  const parameters = standIns.filter((_, i) => operands[i][1].isTrained).map(([, variable]) => variable as Variable);
  const { shape } = results[0];
  const step: PortStep = {
    op: "port",
    inputs,
    cotangent: parameters.length > 0 ? hostTensor(randomValues(sizeOf(shape), operands.length), shape) : undefined,
    ways: typeof work.pytorch === "string" ? { "": work.pytorch } : work.pytorch,
    decode: work.decode,
    adamW: work.takesStep ? ADAMW : undefined,
  };
  return { work, step, outputs: [...results, ...parameters].map(({ shape, dtype }) => ({ shape, dtype })) };
}

export function tolerancesOf({ work: { tolerance, takesStep }, outputs }: DrawnPort): Tolerance[] {
  return outputs.map(({ dtype }) => {
    if (/^(i\d+|bool)$/.test(dtype)) return { worst: 0 };
    // An update is the difference of two rounded weights, so it has few digits.
    if (takesStep) return { rms: 1e-2 };
    return { rms: tolerance ?? (dtype === "f64" ? 1e-12 : 1e-4) };
  });
}

/** As `torch.autograd.grad(y, parameters, cotangent)`. */
export function vjp(y: Tensor, cotangent: Tensor, parameters: readonly Tensor[]): Tensor[] {
  const seeded = customGradient(
    (x: Tensor) => x.sum(),
    () => [cotangent],
  );
  return grad(seeded(y), parameters);
}

export interface PortContender extends Contender {
  /** Makes a run of its own, and gives the results of that. */
  results(): Promise<ArrayLike<number>[]>;
  /** What `run` runs. */
  readonly program: Pick<Program<unknown, unknown>, "explain" | "profile">;
}

/**
 * A run leaves its results and gradients in working memory, as PyTorch does, and returns one element of each. They are
 * checked through a second program that returns them whole, and that must have the same plan.
 */
export async function preparePort({ work, step, outputs }: DrawnPort, threads: number): Promise<PortContender> {
  const device = await openDevice({ backend: "native", threads });
  const inputs = await upload(device, step.inputs);
  const parameters = Object.entries(inputs).flatMap(([name, input]) => (step.inputs[name].isTrained ? [input] : []));
  const cotangent = step.cotangent && device.variable(step.cotangent);
  const optimizer = step.adamW && adamW(parameters, step.adamW);
  // Returning a quantised tensor would decode it.
  const stored = /^q/.test(outputs[0].dtype) ? device.variable(outputs[0]) : undefined;
  function compute(): Tensor[] {
    const results = [work.ours(inputs)].flat();
    const gradients = cotangent ? vjp(results[0], cotangent, parameters) : [];
    optimizer?.step(gradients);
    stored?.assign(results[0]);
    return stored ? [] : [...results, ...(optimizer ? [] : gradients)].map((each) => each.contiguous());
  }
  const program = device.compile(() => compute().map((each) => each.flatten().slice(0, 0, 1)));
  const whole = device.compile(compute);

  const read = async (variable: Variable): Promise<ArrayLike<number>> => (await variable.read()).data;
  return {
    label: "ggml-ts",
    program,
    run: () => program.run(),
    async results() {
      if (!isDeepStrictEqual(await program.explain(), await whole.explain()))
        throw new Error("the plan that is timed differs from the one that is checked");
      const starts = await Promise.all((optimizer ? parameters : []).map(read));
      const returned = (await whole.run()).map(({ data }) => data);
      const updates = starts.map(async (start, i) =>
        Float32Array.from(await read(parameters[i]), (value, at) => value - start[at]),
      );
      return stored ? [await read(stored)] : [...returned, ...(await Promise.all(updates))];
    },
    dispose: () => device.dispose(),
  };
}
