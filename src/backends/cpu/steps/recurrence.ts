// How the CPU backends compute the linear recurrences and their gradient.
import { isDense } from "../../../graph/layout.js";
import type { Node } from "../../../graph/node.js";
import type { StreamName } from "../../../kernels/recurrence/loops.js";
import {
  type RecurrenceOperand,
  type RecurrenceProblem,
  recurrence,
  recurrenceGradient,
} from "../../../kernels/recurrence/plan.js";
import type { Work } from "../../../kernels/task.js";
import { copy } from "../../../ops/cast.js";
import {
  type RecurrenceAttrs,
  recurrenceByScan,
  recurrenceGradientOp,
  recurrenceOp,
  recurrenceUpdateOp,
  unpack,
} from "../../../ops/linear-recurrence.js";
import {
  gradientShapes,
  INPUTS,
  type InputName,
  named,
  type RecurrenceForm,
} from "../../../ops/linear-recurrence-reference.js";
import { expand } from "../../../ops/views.js";
import { pointerTo, withContiguousRows, withoutBroadcast } from "../../operands.js";
import type { CpuRule, StepContext } from "./context.js";

const STATE_SHAPED: ReadonlySet<StreamName> = new Set([
  "state",
  "previous",
  "next",
  "rates",
  "dFinal",
  "dState",
  "dRates",
]);

const GRADIENTS: Readonly<Record<InputName, StreamName>> = {
  state: "dState",
  queries: "dQueries",
  keys: "dKeys",
  values: "dValues",
  decay: "dDecay",
  beta: "dBeta",
  a: "dA",
  b: "dB",
  steps: "dSteps",
  rates: "dRates",
};

const inputStreams = (form: RecurrenceForm): StreamName[] => [...INPUTS[form], "dFinal", "dOutput"];

function withDenseMatrices(x: Node): Node {
  const matrix = { shape: x.shape.slice(2), strides: x.strides.slice(2), offset: 0 };
  return isDense(matrix) ? x : expand(copy(withoutBroadcast(x, 2)), x.shape);
}

function lower(node: Node, form: RecurrenceForm): Node {
  if (node.dtype !== "f32") return recurrenceByScan(node);
  const names = inputStreams(form);
  const lowered = node.inputs.map((x, i) => {
    if (i === 0 && node.op.updates) return x;
    return STATE_SHAPED.has(names[i]) ? withDenseMatrices(x) : withContiguousRows(x, ["f32"]);
  });
  return node.withInputs(lowered);
}

type Streams = Partial<Record<StreamName, Node>>;

function problemOf(
  form: RecurrenceForm,
  inputs: readonly Node[],
  streams: Streams,
  context: StepContext,
): RecurrenceProblem {
  const { state, values, decay } = named(form, inputs);
  const [batch, tokens, heads, valueSize] = values.shape;
  const operands: Partial<Record<StreamName, RecurrenceOperand>> = {};
  for (const [name, x] of Object.entries(streams) as [StreamName, Node][]) {
    operands[name] = {
      pointer: pointerTo(x, context),
      strides: x.strides,
      heads: x.shape[STATE_SHAPED.has(name) ? 1 : 2],
    };
  }
  const hasScalarDecay = form !== "selective" && decay.shape[3] === 1;
  return { form, batch, tokens, heads, valueSize, keySize: state.shape[3], hasScalarDecay, operands };
}

/** `companion` is the output of a node that gives only the state. */
function forwardWork(node: Node<RecurrenceAttrs>, context: StepContext, companion?: Node): Work {
  const { form, results } = node.attrs;
  const { state, ...inputs } = named(form, node.inputs);
  const [next, output] =
    results === "both" ? unpack(node, [state.shape, inputs.values.shape]) : [node, companion ?? node];
  const streams: Streams = { ...inputs, previous: node.op.updates ? next : state };
  if (results !== "output") streams.next = next;
  if (results !== "state" || companion) streams.output = output;
  return recurrence(context.target, problemOf(form, node.inputs, streams, context), context.threads);
}

const forwardRule: CpuRule<RecurrenceAttrs> = {
  op: recurrenceOp,
  lower: (node) => lower(node, node.attrs.form),
  supports: (node) => node.dtype === "f32",
  work: (node, context) => forwardWork(node, context),
};

const updateRule: CpuRule<RecurrenceAttrs> = {
  ...forwardRule,
  op: recurrenceUpdateOp,
  companion: {
    accepts: (node, { attrs }) =>
      node.is(recurrenceOp) && node.attrs.results === "output" && node.attrs.form === attrs.form,
    work: (output, update, context) => forwardWork(update, context, output),
  },
};

const gradientRule: CpuRule<RecurrenceForm> = {
  op: recurrenceGradientOp,
  lower: (node) => lower(node, node.attrs),
  supports: (node) => node.dtype === "f32",
  work(node, context) {
    const { inputs, attrs: form } = node;
    const gradients = unpack(node, gradientShapes(form, inputs));
    const streams: Streams = Object.fromEntries([
      ...inputStreams(form).map((name, i) => [name, inputs[i]]),
      ...INPUTS[form].map((name, i) => [GRADIENTS[name], gradients[i]]),
    ]);
    return recurrenceGradient(context.target, problemOf(form, inputs, streams, context), context.threads);
  },
};

export const RECURRENCE_RULES: readonly CpuRule[] = [forwardRule, updateRule, gradientRule];
