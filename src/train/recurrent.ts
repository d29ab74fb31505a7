// The LSTM and GRU layers. For each layer and direction, one matmul projects the inputs of all time steps, and a `scan`
// then runs the cell, which is left with the hidden state's matmul and the gates.
import { checkFlag, checkInteger, checkOptions } from "../base/checks.js";
import {
  arange,
  concat,
  customGradient,
  dropout,
  GgmlError,
  scan,
  stack,
  type Tensor,
  type Variable,
  where,
  zeros,
} from "../index.js";
import { init } from "./init.js";
import {
  asBatchFirst,
  checkDropout,
  type ForwardOptions,
  inLayoutOf,
  type Layer,
  type VariableFactory,
} from "./layer.js";
import { checkTensor, upcast } from "./parameters.js";

export interface RecurrentLayerOptions {
  /** How many layers are stacked. The default is 1. */
  readonly numLayers?: number;
  /** Each layer also runs backwards, and its output has both directions side by side. The default is false. */
  readonly bidirectional?: boolean;
  /** The probability of dropping an output of each layer but the last. The default is 0. */
  readonly dropout?: number;
  /** False leaves the biases out. */
  readonly bias?: boolean;
  /** True by default, unlike in PyTorch. With false, sequences are `[positions, batch, width]`. */
  readonly batchFirst?: boolean;
}

export interface GruState {
  /** `[layers * directions, batch, size]`, whatever `batchFirst` is. It has a batch axis only if the input has. */
  readonly hidden: Tensor;
}

export interface LstmState extends GruState {
  /** It has the shape of `hidden`. */
  readonly cell: Tensor;
}

export interface RecurrentForwardOptions<State> extends ForwardOptions {
  /** The state before the first position. The default is zeros. */
  readonly initial?: State;
  /**
   * `[batch]`, of integers: how many positions of each item are not padding, as in a packed sequence. The others keep
   * the state as it is, and give zeros.
   */
  readonly lengths?: Tensor;
}

/** Its parameters have PyTorch's names, such as `weight_ih_l0` and `bias_hh_l1_reverse`, and its order of gates. */
export interface RecurrentLayer<State> extends Layer<Readonly<Record<string, Variable>>> {
  /** The last layer's hidden state at each position: `[batch, positions, directions * size]`. */
  forward(x: Tensor, options?: RecurrentForwardOptions<State>): Tensor;
  /** As `forward`, but also gives the final state, which may be the `initial` one of a later call. */
  forwardWithState(x: Tensor, options?: RecurrentForwardOptions<State>): { output: Tensor; final: State };
}

/** @internal Of one layer in one direction. The gates are stacked along the first axis. */
interface CellParameters {
  readonly weight_ih: Variable;
  readonly weight_hh: Variable;
  readonly bias_ih?: Variable;
  readonly bias_hh?: Variable;
}

/** @internal What a cell's gates are computed from: `[batch, gates * size]`, for one position or stacked for all. */
interface GateTerms {
  /** Between `project` and `step`, the hidden state's product with `weight_hh` is added to this. */
  readonly recurrent: Tensor;
  /** For a cell that keeps the input's term apart. */
  readonly input?: Tensor;
}

/** @internal The mathematics of one kind of recurrent layer. */
interface Cell<State> {
  readonly name: string;
  readonly gates: number;
  /** The parts of the state. The first is also the output. */
  readonly parts: readonly (keyof State & string)[];
  /** All of the gates' terms that do not depend on the state. */
  project(x: Tensor, parameters: CellParameters): GateTerms;
  step(state: readonly Tensor[], terms: GateTerms): Tensor[];
}

/** @internal */
export const LSTM: Cell<LstmState> = {
  name: "lstm",
  gates: 4,
  parts: ["hidden", "cell"],
  project: (x, { weight_ih, bias_ih, bias_hh }) => ({
    recurrent: x.linear(weight_ih, bias_hh && bias_ih?.add(bias_hh)),
  }),
  step([hidden, cell], { recurrent }) {
    const [input, forget, candidate, output] = recurrent.split(hidden.shape[1], 1);
    const next = forget.sigmoid().mul(cell).add(input.sigmoid().mul(candidate.tanh()));
    return [output.sigmoid().mul(next.tanh()), next];
  },
};

/** @internal */
export const GRU: Cell<GruState> = {
  name: "gru",
  gates: 3,
  parts: ["hidden"],
  project(x, { weight_ih, bias_ih, bias_hh = zeros([]) }) {
    const input = x.linear(weight_ih, bias_ih);
    return { input, recurrent: bias_hh.expand(input.shape) };
  },
  step([hidden], { recurrent, input }) {
    const [fromInput, fromHidden] = [input as Tensor, recurrent].map((gates) => gates.split(hidden.shape[1], 1));
    const [reset, update] = [0, 1].map((gate) => fromInput[gate].add(fromHidden[gate]).sigmoid());
    const candidate = fromInput[2].add(reset.mul(fromHidden[2])).tanh();
    return [candidate.add(update.mul(hidden.sub(candidate)))];
  },
};

/** @internal */
export function recurrentLayer<State extends GruState>(
  cell: Cell<State>,
  variables: VariableFactory,
  inputs: number,
  size: number,
  options: RecurrentLayerOptions,
): RecurrentLayer<State> {
  const owner = cell.name;
  options = checkOptions(options, ["numLayers", "bidirectional", "dropout", "bias", "batchFirst"], owner);
  const { numLayers = 1, bidirectional = false, dropout: p = 0, bias = true, batchFirst = true } = options;
  for (const [name, count] of Object.entries({ inputs, size, numLayers })) checkInteger([owner, name], count, 1);
  for (const [name, flag] of Object.entries({ bidirectional, bias, batchFirst })) checkFlag([owner, name], flag);
  checkDropout(owner, p);

  const suffixes = bidirectional ? ["", "_reverse"] : [""];
  const parameters: Record<string, Variable> = {};
  const stacked = Array.from({ length: numLayers }, (_, depth) =>
    suffixes.map((suffix) => {
      const own = cellParameters(variables, cell.gates, depth === 0 ? inputs : suffixes.length * size, size, bias);
      for (const [name, variable] of Object.entries(own)) parameters[`${name}_l${depth}${suffix}`] = variable;
      return own;
    }),
  );
  const state = p > 0 && numLayers > 1 ? variables.randomState() : undefined;

  function forwardWithState(x: Tensor, given: RecurrentForwardOptions<State> = {}): { output: Tensor; final: State } {
    const { training = false, initial, lengths } = checkOptions(given, ["training", "initial", "lengths"], owner);
    checkFlag([owner, "training"], training);
    let sequence = upcast(asBatchFirst(owner, "the input", x, inputs, batchFirst).transpose(0, 1));
    const [positions, batch] = sequence.shape;
    const stateShape = [numLayers * suffixes.length, ...(x.rank === 3 ? [batch] : []), size];
    const starts = initialParts(cell, initial, stateShape).map((part) => part.to(sequence.dtype));
    const isValid = lengths === undefined ? undefined : validPositions(owner, lengths, positions, batch);
    // Padding may hold anything, and a NaN there would reach the weights' gradients.
    if (isValid) sequence = where(isValid, sequence, 0);

    const finals: Tensor[][] = [];
    for (const [depth, directions] of stacked.entries()) {
      if (depth > 0 && training && state) sequence = dropout(sequence, p, state);
      const outputs = directions.map((own, direction) => {
        const start = starts.map((part) => part.select(0, finals.length).reshape([batch, size]));
        const [last, output] = scanCell(cell, own, start, sequence, isValid, direction === 1);
        finals.push(last);
        return output;
      });
      sequence = bidirectional ? concat(outputs, 2) : outputs[0];
    }
    const final = cell.parts.map((name, i) => [name, stack(finals.map((parts) => parts[i])).reshape(stateShape)]);
    return { output: inLayoutOf(x, sequence.transpose(0, 1), batchFirst), final: Object.fromEntries(final) };
  }
  return { parameters, state, forward: (x, given) => forwardWithState(x, given).output, forwardWithState };
}

function cellParameters(
  variables: VariableFactory,
  gates: number,
  inputs: number,
  size: number,
  hasBias: boolean,
): CellParameters {
  const bound = 1 / Math.sqrt(size);
  const make = (...rest: number[]): Variable =>
    variables.parameter([gates * size, ...rest], init.uniform(-bound, bound));
  return { weight_ih: make(inputs), weight_hh: make(size), ...(hasBias && { bias_ih: make(), bias_hh: make() }) };
}

/** Runs one layer in one direction over `[positions, batch, inputs]`. Gives the final state and the outputs. */
function scanCell<State>(
  cell: Cell<State>,
  parameters: CellParameters,
  start: Tensor[],
  sequence: Tensor,
  isValid: Tensor | undefined,
  reverse: boolean,
): [Tensor[], Tensor] {
  const { weight_hh: weight } = parameters;
  const terms = cell.project(sequence, parameters);
  // Summing the weight's gradient in the loop would rewrite all of it at each position. The loop adds the weight's
  // product to `terms.recurrent`, so the gradient of those terms gives the weight's in one matmul, after the loop.
  const withWeightGradient = customGradient(
    function recurrentWeight(recurrent: Tensor, _weight: Tensor, _anchor: Tensor): Tensor {
      return recurrent;
    },
    (g): (Tensor | null)[] => [g, g.flatten(0, 1).transpose().matmul(stacked.previous.flatten(0, 1)), null],
  );
  // That rule must run in each iteration of any enclosing scan, even if the terms are loop-invariant there. The result
  // of a loop never is, so this one, which is never computed, keeps the rule inside.
  const [anchor] = scan((carry) => [carry, null], zeros([]), null, { length: 1 });
  const [final, stacked] = scan(
    (state, { recurrent, input, isValid }) => {
      const [previous] = state;
      const next = cell.step(state, { input, recurrent: recurrentProduct(previous, weight).add(recurrent) });
      if (!isValid) return [next, { previous, output: next[0] }];
      return [next.map((part, i) => where(isValid, part, state[i])), { previous, output: where(isValid, next[0], 0) }];
    },
    start,
    { ...terms, recurrent: withWeightGradient(terms.recurrent, weight, anchor), isValid },
    { reverse },
  );
  return [final, stacked.output];
}

/** The fewest items that are worth spreading over a vector's lanes. */
const MIN_BATCH_IN_LANES = 8;

/** A GEMM packs its second operand at each call, so this makes the batch that operand where it is much the smaller. */
function linear(x: Tensor, weight: Tensor): Tensor {
  const [batch] = x.shape;
  if (batch < MIN_BATCH_IN_LANES || 2 * batch > Math.min(...weight.shape)) return x.linear(weight);
  return weight.contiguous().linear(x).transpose();
}

/** It gives the weight no gradient: see `scanCell`. */
function recurrentProduct(hidden: Tensor, weight: Tensor): Tensor {
  return customGradient(linear, (g, [, matrix]) => [linear(g, matrix.transpose()), null])(hidden, weight);
}

function initialParts<State extends object>(
  { name: owner, parts }: Cell<State>,
  initial: State | undefined,
  shape: readonly number[],
): Tensor[] {
  if (initial === undefined) return parts.map(() => zeros(shape));
  checkOptions(initial, parts, `${owner}: initial`);
  return parts.map((name) => {
    const part = checkTensor(owner, `initial.${name}`, initial[name]);
    if (String(part.shape) === String(shape)) return part;
    const axes = `[layers * directions, ${shape.length === 3 ? "batch, " : ""}size]`;
    throw new GgmlError(
      "SHAPE",
      `${owner}: initial.${name} must be ${axes}, which is [${shape.join(", ")}], not ${part}`,
    );
  });
}

/** A bool mask, `[positions, batch, 1]`. */
function validPositions(owner: string, lengths: Tensor, positions: number, batch: number): Tensor {
  const { rank, size, dtype } = checkTensor(owner, "lengths", lengths);
  if (rank > 1 || size !== batch)
    throw new GgmlError("SHAPE", `${owner}: lengths must be [${batch}], one for each item, not ${lengths}`);
  if (!/^i\d+$/.test(dtype)) throw new GgmlError("DTYPE", `${owner}: lengths must be integers, not ${dtype}`);
  // A lookup, so that a length out of range rejects the run.
  const checked = arange(positions + 1).gather(0, lengths.reshape([batch]));
  return arange(positions).reshape([positions, 1, 1]).lt(checked.unsqueeze(1));
}
