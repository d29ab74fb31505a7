// Unrolls a fused map, and splits it into tasks along the axes that are not reduced, or makes it the epilogue of
// another kernel's tasks. kernel.ts has the algorithm.
import { bytesFor, elementCount } from "../../dtypes/layout.js";
import { at, isFloatElement, type Target } from "../language/emitter.js";
import { wordsOf } from "../language/lanes64.js";
import { type LoopNest, type MemoryRef, nestCall, times } from "../loops.js";
import {
  boxSize,
  type Call,
  floatBits,
  NOT_STORED,
  type Pointer,
  type Range,
  splitBox,
  taskCount,
  type Work,
} from "../task.js";
import { accessPattern, type Cursor, pointerAt, tripCounts } from "./cursors.js";
import { opOf } from "./elementwise64.js";
import { emitMap, type MapArguments, SUM_BLOCK } from "./kernel.js";
import {
  isConstantAlong,
  isLaneType,
  type MapOperand,
  type MapProblem,
  type PassSchedule,
  schedulePasses,
  type Term,
} from "./problem.js";

/** In nanoseconds. */
const INSTRUCTION_COST = 0.17;
const BYTE_COST = 0.03;
const ROW_COST = 6;
/** An op this costly is a long dependency chain. */
const CHAIN_COST = 14;
/** An unrolled chain takes milliseconds to generate, which does not pay off for a map this small. */
const FEW_ELEMENTS = 4096;
/** A few rows of this many elements fit in any L2. */
const MAX_CACHED_ROW = 8192;
/** `fixUpIfAny` passes a word through the scratch memory. */
export const MAP_SCRATCH_BYTES = 4;

/** A map's kernel, which any box that holds the reduced axes whole may call. */
export interface MapCalls {
  /** In nanoseconds. */
  readonly elementCost: number;
  callFor(box: Range[], pointers: MemoryRef[]): Call;
}

export function mapCalls(target: Target, problem: MapProblem): MapCalls {
  const { shape, operands } = problem;
  const schedule = schedulePasses(
    problem,
    (term) => (term.dtype === "f32" || term.dtype === "f64") && isChain(term, problem),
  );
  const cost = instructionsPerVector(target, problem, schedule);
  const moving = operands.filter(({ strides }) => strides.at(-1) !== 0);
  const bytes = moving.reduce((total, { dtype }) => total + bytesFor(dtype, 1), 0);
  const length = shape[shape.length - 1];
  const rowCost = Math.ceil(length / target.lanes) * cost * INSTRUCTION_COST + length * bytes * BYTE_COST + ROW_COST;
  return { elementCost: rowCost / length, callFor: callBuilder(target, problem, schedule, cost, false) };
}

export function mapWork(target: Target, problem: MapProblem, threads: number): Work {
  const { shape, reduced } = problem;
  const { elementCost, callFor } = mapCalls(target, problem);
  const grains = shape.map((extent, axis) => (reduced[axis] ? extent : axis < shape.length - 1 ? 1 : 4 * target.lanes));
  const tasks = splitBox(shape, taskCount(elementCount(shape) * elementCost, threads), grains).map((box) => ({
    calls: [callFor(box, pointersAt(problem, box))],
    cost: boxSize(box) * elementCost,
  }));
  return { tasks, scratchBytes: MAP_SCRATCH_BYTES };
}

/** An elementwise map that a matmul or a convolution applies to each block of its result, while that is in cache. */
export interface Epilogue {
  readonly shape: readonly number[];
  /** In nanoseconds. */
  readonly elementCost: number;
  /** The call needs `MAP_SCRATCH_BYTES`, and leaves them as they were. */
  callFor(box: readonly Range[], anchor?: ScratchBlock): Call;
}

/** Where a box of a matmul's result lies in scratch memory, if it is `NOT_STORED`. All three count bytes. */
export interface ScratchBlock {
  readonly start: number;
  readonly rowStep: number;
  /** From one group of columns to the next. */
  readonly groupStep: number;
}

export function mapEpilogue(target: Target, problem: MapProblem): Epilogue {
  const schedule = schedulePasses(problem);
  const cost = instructionsPerVector(target, problem, schedule);
  const builders = new Map<string, ReturnType<typeof callBuilder>>();
  return {
    shape: problem.shape,
    elementCost: (cost * INSTRUCTION_COST) / target.lanes,
    callFor(box, anchor) {
      const isInScratch = ({ pointer }: MapOperand): boolean => pointer.region === NOT_STORED;
      const placed = problem.operands.map((each) =>
        anchor && isInScratch(each) ? { ...each, strides: [anchor.rowStep / 4, 1] } : each,
      );
      const { axes, ranges } = withLongestRows(placed, box);
      const key = `${axes} ${anchor?.rowStep}`;
      let builder = builders.get(key);
      if (builder === undefined) {
        const operands = placed.map((each) => ({ ...each, strides: axes.map((axis) => each.strides[axis]) }));
        builder = callBuilder(target, { ...problem, operands }, schedule, cost, true);
        builders.set(key, builder);
      }
      const groupOf = ({ pointer }: MapOperand): number => pointer.offset / 4 / problem.shape[1];
      const pointers = placed.map((each) =>
        anchor && isInScratch(each) ? anchor.start + groupOf(each) * anchor.groupStep : pointerAt(each, box),
      );
      return builder(ranges, pointers);
    },
  };
}

/**
 * Merges a box's outer axes into its last while the strides allow, and gives the axis whose strides each range follows.
 * A merged axis stays as a range of one, so that all boxes share their code.
 */
function withLongestRows(operands: readonly MapOperand[], box: readonly Range[]): { axes: number[]; ranges: Range[] } {
  const last = box.length - 1;
  const [axes, ranges] = [[...box.keys()], [...box]];
  for (let axis = last - 1; axis >= 0; axis--) {
    const [outer, inner] = [box[axis].length, ranges[last].length];
    if (outer === 1) continue;
    if (inner === 1) axes[last] = axis;
    else if (!operands.every(({ strides }) => strides[axis] === inner * strides[axes[last]])) break;
    ranges[axis] = { start: 0, length: 1 };
    ranges[last] = { start: 0, length: outer * inner };
  }
  return { axes, ranges };
}

const pointersAt = ({ operands }: MapProblem, box: readonly Range[]): Pointer[] =>
  operands.map((operand) => pointerAt(operand, box));

function instructionsPerVector(target: Target, problem: MapProblem, { computed }: PassSchedule): number {
  return computed.reduce((total, term) => total + costOf(problem.terms[term], problem, target), 1);
}

const isChain = (term: Term, { terms }: MapProblem): boolean =>
  term.kind === "elementwise" && opOf(term, terms).cost >= CHAIN_COST;

function costOf(term: Term, { operands, terms }: MapProblem, target: Target): number {
  if (term.kind !== "load") return term.kind === "elementwise" ? opOf(term, terms).cost : 1;
  const costs = { contiguous: 1, broadcast: 1, stride2: 4, strided: 3 * target.lanes };
  return costs[accessPattern(target, operands[term.operand])];
}

/** Everything that the code depends on, apart from the loop structure. */
function structuralKey(target: Target, { reduced, operands, terms, stores }: MapProblem): string {
  const layouts = operands.map((operand) => {
    const flags = `${isConstantAlong(operand, reduced) ? " invariant" : ""}${operand.swapsPairs ? " swapped" : ""}`;
    return `${operand.dtype} ${accessPattern(target, operand)}${flags}`;
  });
  const nameOf = (term: Term) => (term.kind === "load" ? term.operand : term.kind === "constant" ? "c" : term.name);
  const steps = terms.map((term) => `${term.dtype} ${nameOf(term)}(${term.inputs})`);
  const outputs = stores.map(({ term, operand }) => `${term}@${operand}`);
  return `map ${reduced.map(Number).join("")} [${layouts}] ${steps.join(" ")} -> ${outputs}`;
}

/** Unrolling hides the latency of an accumulator or a long chain, and the loop overhead of a short body. */
function unrollingFor(
  problem: MapProblem,
  cost: number,
  isEpilogue: boolean,
): { unroll: number; interleaves: boolean } {
  const { terms, reduced, shape } = problem;
  const hasChain = terms.some((term) => isChain(term, problem));
  const isFew = !isEpilogue && !reduced.includes(true) && elementCount(shape) <= FEW_ELEMENTS;
  if (hasChain && isFew) return { unroll: 1, interleaves: false };
  // Each vector of 64-bit elements is already two registers, interleaved.
  if (!terms.every(({ dtype }) => isLaneType(dtype))) return { unroll: cost <= 128 ? 2 : 1, interleaves: hasChain };
  if (hasChain && cost <= 80) return { unroll: cost <= 48 ? 4 : 3, interleaves: true };
  return { unroll: cost <= 24 ? 4 : reduced.includes(true) ? 2 : 1, interleaves: false };
}

/**
 * The bits of each constant, by the name of its kernel argument. No number holds every 64-bit pattern, so such a
 * constant straddles two arguments: it starts in the high word of one, and ends in the low word of the next.
 */
function constantsOf({ terms }: MapProblem): Record<string, number> {
  const constants: Record<string, number> = {};
  terms.forEach((term, index) => {
    if (term.kind !== "constant") return;
    const { dtype, value } = term;
    if (isLaneType(dtype)) {
      constants[`constant ${index}`] = isFloatElement(dtype) ? floatBits(value) : dtype === "bool" ? -value : value;
      return;
    }
    const [low, high] = wordsOf(dtype === "f64" ? "doubles" : "longs", value);
    constants[`constant ${index}`] = low * 2 ** 32;
    constants[`high word ${index}`] = high;
  });
  return constants;
}

function callBuilder(
  target: Target,
  problem: MapProblem,
  schedule: PassSchedule,
  cost: number,
  isEpilogue: boolean,
): (box: Range[], pointers: MemoryRef[]) => Call {
  const { unroll, interleaves } = unrollingFor(problem, cost, isEpilogue);
  const { shape, reduced, operands, stores } = problem;
  const last = shape.length - 1;
  const steps = shape.map((_, axis) => operands.map(({ dtype, strides }) => bytesFor(dtype, strides[axis])));
  const outerAxes = times(last, (axis) => axis);
  const reducedAxes = outerAxes.filter((axis) => reduced[axis]);
  const keptAxes = outerAxes.filter((axis) => !reduced[axis]);
  const roundsPerRow = reduced[last] ? Math.ceil(shape[last] / (unroll * target.lanes)) : 1;
  const isLong = roundsPerRow * elementCount(reducedAxes.map((axis) => shape[axis])) > 2 * SUM_BLOCK;
  const rowAxis = keptAxes.at(-1);
  const hasShortRows = rowAxis !== undefined && reducedAxes.length === 0 && shape[last] <= MAX_CACHED_ROW;
  const contiguous = [...operands.keys()].filter((operand) => operands[operand].strides[last] === 1);
  const cached = hasShortRows && !isEpilogue ? contiguous.filter((operand) => steps[rowAxis][operand] === 0) : [];
  // Past the end of an epilogue's row lies another task's block.
  const prefetchesRows = isEpilogue || (hasShortRows && reduced[last] && schedule.passes.length > 1);
  const reloads = schedule.passes.some((pass) => pass.reload);
  const key = `${structuralKey(target, problem)} ${unroll} reloads=${reloads} long=${isLong} byRows=${prefetchesRows} cached=${cached}`;

  // No box splits a reduced axis, so only the inner loop's trip counts differ between boxes.
  const common = constantsOf(problem);
  for (const axis of reducedAxes) common[`count ${axis}`] = shape[axis];
  for (const axis of [...reducedAxes, last]) {
    for (let operand = 0; operand < operands.length; operand++)
      common[`step ${axis} ${operand}`] = steps[axis][operand];
  }
  if (prefetchesRows) for (const operand of contiguous) common[`row step ${operand}`] = steps[rowAxis ?? last][operand];
  const nestFor = (length: number): Omit<LoopNest<string>, "pointers" | "loops"> => ({
    key: `${key} tail=${length % target.lanes}`,
    values: Object.assign(tripCounts(length, target.lanes, unroll), common),
    body(k, addresses, value, address) {
      const cursors = operands.map(({ dtype }, operand): [number, Cursor] => {
        const pattern = accessPattern(target, operands[operand]);
        const stride = pattern === "strided" ? value(`step ${last} ${operand}`) : undefined;
        const [isCached, isStored] = [cached.includes(operand), stores.some((store) => store.operand === operand)];
        return [operand, { dtype, pattern, address: addresses[operand], stride, isCached, isStored }];
      });
      const tail = length % target.lanes;
      const args: MapArguments = {
        schedule,
        innerLoop: { unroll, tail, trips: () => value("trips"), remainder: () => value("remainder") },
        interleaves,
        isLong,
        rowStep: prefetchesRows ? (operand) => value(`row step ${operand}`) : undefined,
        reducedLoops: reducedAxes.map((axis) => ({
          count: () => value(`count ${axis}`),
          step: (operand) => value(`step ${axis} ${operand}`),
        })),
        constant(term) {
          const { base, offset } = address(`constant ${term}`);
          return at(base, isLaneType(problem.terms[term].dtype) ? offset : offset + 4);
        },
      };
      emitMap(k, problem, args, new Map(cursors));
    },
  });

  const byLength = new Map<number, ReturnType<typeof nestFor>>();
  return (box, pointers) => {
    const { length } = box[last];
    const nest = byLength.get(length) ?? nestFor(length);
    byLength.set(length, nest);
    const loops = keptAxes.map((axis) => ({ count: box[axis].length, steps: steps[axis] }));
    return nestCall({ key: nest.key, pointers, loops, values: nest.values, body: nest.body });
  };
}
