// Writes docs/op-support.md, by building each op and asking each backend's planner who takes its steps.
import * as api from "ggml-ts";
import { type Device, type DType, GgmlError, grad, type Tensor, type Variable } from "ggml-ts";
import { DTYPES, isFloat, isQuantized } from "../../src/dtypes/layout.js";
import { type CaseInput, dataFor, f32, indicesBelow, type OpCase } from "../../src/testing/case.js";
import { ALL_CASES } from "../../src/testing/cases/all.js";
import { uniform, weightedLoss } from "../../src/testing/check-gradients.js";

type Use = Pick<OpCase, "inputs" | "build">;

const PLAIN = DTYPES.filter((dtype) => !isQuantized(dtype));
const STATE: CaseInput = { shape: [2], dtype: "i32" };

/** The ops that `ggml-ts test-ops` has no case for. */
const drawing: Record<string, Use> = {
  rand: { inputs: [STATE], build: (state) => api.rand(state as Variable, [9]) },
  randn: { inputs: [STATE], build: (state) => api.randn(state as Variable, [9]) },
  bernoulli: { inputs: [STATE], build: (state) => api.bernoulli(state as Variable, [9], 0.5) },
  dropout: { inputs: [f32(9), STATE], build: (x, state) => api.dropout(x, 0.5, state as Variable) },
};

/** The cases of an op whose operands are dense, and have the dtype that its first case has. */
function usesOf(op: string): Use[] {
  const dense = ALL_CASES.filter(
    (each) =>
      each.op === op && !each.isPerf && !each.inputs.some(({ view, dtype = "f32" }) => view || isQuantized(dtype)),
  );
  const dtypesOf = ({ inputs }: Use): string => String(inputs.map(({ dtype = "f32" }) => dtype).slice(0, 1));
  if (op === "to") return [{ inputs: [f32(9)], build: (x) => x.to(x.dtype === "f32" ? "f16" : "f32") }];
  return op in drawing ? [drawing[op]] : dense.filter((each) => dtypesOf(each) === dtypesOf(dense[0]));
}

/** With this dtype for its floating-point operands, or where it has none, for those like its first. */
function inDType({ inputs, build }: Use, dtype: DType): Use {
  const usual = inputs.some((input) => (input.dtype ?? "f32") === "f32") ? "f32" : inputs[0].dtype;
  return { build, inputs: inputs.map((input) => ((input.dtype ?? "f32") === usual ? { ...input, dtype } : input)) };
}

const gradientOf = ({ inputs, build }: Use): Use => ({
  inputs,
  build(...operands) {
    const floats = operands.filter(({ dtype }) => isFloat(dtype));
    return api.concat(grad(weightedLoss(build(...operands), 0), floats).map((each) => each.flatten()));
  },
});

/** Whether the device's own backend takes every step; undefined if the op refuses these dtypes. */
async function isOnKernels(device: Device, { inputs, build }: Use): Promise<boolean | undefined> {
  const variables = inputs.map(({ shape, dtype, frozen }) => device.variable({ shape, dtype }, { frozen }));
  try {
    const { steps } = await device.compile(() => build(...variables)).explain();
    return steps.every(({ backend }) => backend === device.info.backend);
  } catch (error) {
    if (error instanceof GgmlError && error.code === "DTYPE") return undefined;
    throw error;
  } finally {
    for (const variable of variables) await variable.dispose();
  }
}

async function gradientText(reference: Device, use: Use): Promise<string> {
  if (!use.inputs.some(({ dtype = "f32" }) => isFloat(dtype))) return "none";
  const random = uniform(0);
  const variables = use.inputs.map((input) => reference.variable(dataFor(input, random)));
  const program = reference.compile(() => {
    const result = use.build(...variables);
    return isFloat(result.dtype) ? gradientOf({ ...use, build: () => result }).build(...variables) : undefined;
  });
  const gradient = await program.run();
  return gradient === undefined ? "none" : gradient.data.some(Boolean) ? "yes" : "zero";
}

async function filter<T>(items: readonly T[], keep: (item: T) => Promise<unknown>): Promise<T[]> {
  const kept: T[] = [];
  for (const item of items) if (await keep(item)) kept.push(item);
  return kept;
}

function listed(some: readonly DType[], all: readonly DType[]): string {
  const others = all.filter((dtype) => !some.includes(dtype));
  if (some.length === 0 || others.length === 0) return some.length === 0 ? "none" : "all";
  return others.length < some.length ? `all but ${others.join(", ")}` : some.join(", ");
}

async function cellsForOp(op: string, devices: readonly Device[], reference: Device): Promise<string[]> {
  const uses = usesOf(op);
  const isStateOnly = uses[0].inputs.every((input) => input === STATE);
  const gradient = await gradientText(reference, uses[0]);
  const further = [...uses.slice(1), ...(gradient === "yes" ? uses.map(gradientOf) : [])];
  const cells: string[] = [];
  let taken: DType[] = isStateOnly ? ["i32"] : PLAIN;
  for (const device of devices) {
    const verdicts = new Map<DType, boolean | undefined>();
    for (const dtype of taken) verdicts.set(dtype, await isOnKernels(device, inDType(uses[0], dtype)));
    taken = taken.filter((dtype) => verdicts.get(dtype) !== undefined);
    const fast = taken.filter((dtype) => verdicts.get(dtype));
    const slow = fast.length === 0 ? [] : await filter(further, async (use) => !(await isOnKernels(device, use)));
    const exception = slow.some((use) => uses.includes(use)) ? "some options" : "the gradient";
    cells.push(listed(fast, taken) + (slow.length > 0 ? `; not ${exception}` : ""));
  }
  return [listed(taken, PLAIN), gradient, ...cells];
}

/** Names whose cells are alike share a row. */
function table(headings: readonly string[], rows: readonly (readonly [string, string[]])[]): string {
  const groups = new Map<string, string[]>();
  for (const [name, cells] of rows) groups.set(cells.join(" | "), [...(groups.get(cells.join(" | ")) ?? []), name]);
  const lines = [...groups].map(([cells, names]) => `| ${names.join(", ")} | ${cells} |`);
  return [`| ${headings.join(" | ")} |`, `|${"---|".repeat(headings.length)}`, ...lines].join("\n");
}

const blocks = (dtype: DType, ...shape: number[]): CaseInput => ({ shape: [...shape, 256], dtype });
const weight = (dtype: DType, ...shape: number[]): CaseInput => ({ ...blocks(dtype, ...shape), frozen: true });

const QUANTIZED_USES: Record<string, (dtype: DType) => Use> = {
  "A weight in `linear`": (dtype) => ({ inputs: [f32(3, 256), weight(dtype, 16)], build: (x, w) => x.linear(w) }),
  "The gradient through such a weight": (dtype) => gradientOf(QUANTIZED_USES["A weight in `linear`"](dtype)),
  "The weights of `expertLinear`": (dtype) => ({
    inputs: [f32(3, 1, 256), weight(dtype, 4, 8), indicesBelow(4, 3, 2)],
    build: api.expertLinear,
  }),
  "The table of `getRows`": (dtype) => ({
    inputs: [weight(dtype, 16), indicesBelow(16, 3)],
    build: (x, at) => x.getRows(at),
  }),
  "The keys and values of `attention`": (dtype) => ({
    inputs: [f32(2, 3, 256), blocks(dtype, 2, 5), blocks(dtype, 2, 5)],
    build: (queries, keys, values) => api.attention(queries, keys, values),
  }),
  "Decoding, by `to` or as any other operand": (dtype) => ({
    inputs: [blocks(dtype, 3)],
    build: (x: Tensor) => x.exp(),
  }),
  "Encoding, by `to`": (dtype) => ({ inputs: [f32(3, 256)], build: (x) => x.to(dtype) }),
  "Encoding, by `variable.setRows`": (dtype) => ({
    inputs: [blocks(dtype, 5), indicesBelow(5, 2), f32(2, 256)],
    build: (x, at, rows) => {
      (x as Variable).setRows(at, rows);
      return rows;
    },
  }),
};

export async function supportPage(
  ops: readonly string[],
  devices: readonly Device[],
  reference: Device,
): Promise<string> {
  const backends = devices.map(({ info }) => info.backend);
  const opRows: [string, string[]][] = [];
  for (const op of ops.toSorted()) opRows.push([`\`${op}\``, await cellsForOp(op, devices, reference)]);

  const types = DTYPES.filter(isQuantized);
  const typeRows: string[] = [];
  for (const [title, use] of Object.entries(QUANTIZED_USES)) {
    const cells: string[] = [];
    for (const device of devices)
      cells.push(listed(await filter(types, (type) => isOnKernels(device, use(type))), types));
    typeRows.push(`| ${title} | ${cells.join(" | ")} |`);
  }

  return `<!-- Generated by \`npx vitest run --project unit test/reports/op-support.test.ts --update\`. -->

# Op support

Every op works on every backend. This page says where it has generated kernels. Any other step runs on the reference
backend, which is slow; on webgpu it runs on the CPU, with copies on either side. \`program.explain(inputs)\` answers for
your own program, and \`ggml-ts test-ops support\` for each test case.

## Ops

*Dtypes* are the plain ones that an op takes: ${PLAIN.join(", ")}.
A backend's column has those of them for which it takes every step. That also holds for the op's other options and its
gradient, in f32, unless the cell says otherwise. A gradient is *none* where the result or every operand is an integer or
a bool. For the random ops, the dtype is the state's. [Tensors](tensors.md#dtypes) gives the result's dtype.

${table(["Ops", "Dtypes", "Gradient", ...backends], opRows)}

## Quantised types

They are ${types.map((type) => `\`${type}\``).join(", ")}.

${table(["Use", ...backends], [])}
${typeRows.join("\n")}
`;
}
