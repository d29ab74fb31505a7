// Sets a port up on our side, and describes it to PyTorch's.
import { isDeepStrictEqual } from "node:util";
import {
  customGradient,
  type Device,
  type DType,
  grad,
  type HostBytes,
  openDevice,
  type Program,
  type Tensor,
  type Variable,
} from "ggml-ts";
import { adamW, type Layer, layers, stateDict } from "ggml-ts/train";
import type { Contender, Tolerance } from "../measure.js";
import { hostTensor, randomTensor } from "../operands.js";
import type { Operand, Port } from "./port.js";

/** With the usual eps, a first step would show only a gradient's sign. */
const ADAMW = { learningRate: 1e-4, eps: 1e-3 };

/** What peers/pytorch_ports.py takes. */
export interface PortStep {
  readonly op: "port";
  readonly inputs: Readonly<Record<string, Omit<Operand, "draw"> & { readonly values: HostBytes }>>;
  readonly layer?: { readonly code: string; readonly parameters: Readonly<Record<string, HostBytes>> };
  readonly cotangent?: HostBytes;
  readonly ways: Readonly<Record<string, string>>;
  readonly decode?: string;
  readonly adamW?: typeof ADAMW;
}

/** The first result of a port, which must be known before the program that is timed is traced. */
export interface Signature {
  readonly shape: readonly number[];
  readonly dtype: DType;
}

const dtypeOf = ({ type }: Pick<Operand, "type">): DType => (type === "index" ? "i32" : type);
const mapValues = <A, B>(record: Readonly<Record<string, A>>, map: (value: A, index: number) => B): Record<string, B> =>
  Object.fromEntries(Object.entries(record).map(([name, value], index) => [name, map(value, index)]));
const read = async (variable: Variable): Promise<ArrayLike<number>> => (await variable.read()).data;

/** Its parameters are the same on every device. A port without a layer never looks at it. */
function layerOf({ layer }: Port, device: Device): { layer: Layer; named: [string, Variable][] } {
  const made = layer?.ours(layers(device, { seed: 0 }));
  return { layer: made as Layer, named: made ? [...stateDict({ parameters: made.parameters })] : [] };
}

export async function signatureOf(work: Port): Promise<Signature> {
  await using device = await openDevice({ threads: 1 });
  const inputs = mapValues(work.inputs, (operand) =>
    device.variable({ shape: operand.shape, dtype: dtypeOf(operand) }),
  );
  const { layer } = layerOf(work, device);
  let results: Tensor[] = [];
  await device
    .compile(() => {
      results = [work.ours(inputs, layer)].flat();
    })
    .explain();
  return { shape: results[0].shape, dtype: results[0].dtype };
}

export async function drawOperands(work: Port, { shape }: Signature): Promise<PortStep> {
  await using device = await openDevice({ threads: 1 });
  const parameters: Record<string, HostBytes> = {};
  for (const [name, variable] of layerOf(work, device).named)
    parameters[name] = hostTensor((await read(variable)) as Float32Array, variable.shape);
  const operands = Object.values(work.inputs);
  const isTraining = work.layer !== undefined || operands.some(({ isTrained }) => isTrained);
  return {
    op: "port",
    inputs: mapValues(work.inputs, ({ draw, ...rest }, seed) => ({
      ...rest,
      values: hostTensor(draw(seed), rest.shape),
    })),
    layer: work.layer && { code: work.layer.pytorch, parameters },
    cotangent: isTraining ? randomTensor(shape, operands.length) : undefined,
    ways: typeof work.pytorch === "string" ? { "": work.pytorch } : work.pytorch,
    decode: work.decode,
    adamW: work.takesStep ? ADAMW : undefined,
  };
}

async function upload(device: Device, inputs: PortStep["inputs"]): Promise<Record<string, Variable>> {
  const variables = mapValues(inputs, ({ values }) => device.variable(values));
  for (const [name, drawn] of Object.entries(variables)) {
    const dtype = dtypeOf(inputs[name]);
    if (dtype === drawn.dtype) continue;
    variables[name] = device.variable({ shape: drawn.shape, dtype });
    await device.compile(() => variables[name].assign(drawn.to(dtype))).run();
    await drawn.dispose();
  }
  return variables;
}

/** As `torch.autograd.grad(y, parameters, cotangent)`. */
function vjp(y: Tensor, cotangent: Tensor, parameters: Tensor[]): Tensor[] {
  const seeded = customGradient(
    (x: Tensor) => x.sum(),
    () => [cotangent],
  );
  return grad(seeded(y), parameters);
}

function toleranceFor({ tolerance }: Port, dtype: DType): Tolerance {
  if (/^(i\d+|bool)$/.test(dtype)) return { worst: 0 };
  return { rms: tolerance ?? (dtype === "f64" ? 1e-12 : 1e-4) };
}

/** An update is the difference of two rounded weights, so it has few digits. */
const UPDATE_TOLERANCE: Tolerance = { rms: 1e-2 };

export interface PortContender extends Pick<Contender, "label" | "run" | "dispose"> {
  readonly program: Pick<Program<Record<string, Tensor>, unknown>, "explain" | "profile">;
  /** Makes a run, and gives its results and then its gradients or updates, with the error that each may have. */
  sample(): Promise<{ values: ArrayLike<number>; tolerance: Tolerance }[]>;
}

/**
 * A run leaves its results and gradients in working memory, as PyTorch does, and returns one element of each. They are
 * checked through a second program that returns them whole, and that must have the same plan.
 */
export async function preparePort(
  work: Port,
  step: PortStep,
  signature: Signature,
  threads: number,
): Promise<PortContender> {
  const device = await openDevice({ backend: "native", threads });
  const inputs = await upload(device, step.inputs);
  const { layer, named } = layerOf(work, device);
  const trained = Object.entries(inputs).filter(([name]) => step.inputs[name].isTrained);
  const parameters = [...trained, ...named].map(([, variable]) => variable);
  const cotangent = step.cotangent && device.variable(step.cotangent);
  const optimizer = step.adamW && adamW(parameters, step.adamW);
  // Returning a quantised tensor would decode it.
  const quantized = signature.dtype.startsWith("q") ? device.variable(signature) : undefined;
  function compute(): Tensor[] {
    const results = [work.ours(inputs, layer)].flat();
    const gradients = cotangent ? vjp(results[0], cotangent, parameters) : [];
    optimizer?.step(gradients);
    quantized?.assign(results[0]);
    return quantized ? [] : [...results, ...(optimizer ? [] : gradients)].map((each) => each.contiguous());
  }
  const program = device.compile(() => compute().map((each) => each.flatten().slice(0, 0, 1)));
  const whole = device.compile(compute);

  return {
    label: "ggml-ts",
    program,
    run: () => program.run(),
    async sample() {
      if (!isDeepStrictEqual(await program.explain(), await whole.explain()))
        throw new Error("the plan that is timed differs from the one that is checked");
      const starts = await Promise.all((optimizer ? parameters : []).map(read));
      const results = [...(await whole.run()), ...(quantized ? [await quantized.read()] : [])];
      const updates = starts.map(async (start, i) =>
        Float32Array.from(await read(parameters[i]), (value, at) => value - start[at]),
      );
      return [
        ...results.map(({ data, dtype }) => ({ values: data, tolerance: toleranceFor(work, dtype) })),
        ...(await Promise.all(updates)).map((values) => ({ values, tolerance: UPDATE_TOLERANCE })),
      ];
    },
    dispose: () => device.dispose(),
  };
}
