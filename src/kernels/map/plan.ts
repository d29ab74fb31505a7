// One generator for every fused chain of elementwise ops and reductions.
import { bytesFor, elementCount } from "../../dtypes/layout.js";
import type { Target } from "../language/emitter.js";
import { type LoopNest, nestCall, times } from "../loops.js";
import { type Call, floatBits, type Range, splitBox, taskCount, type Work } from "../task.js";
import { type Cursor, extentValues, pointerAt, spacingOf } from "./cursors.js";
import { emitMap, SUM_BLOCK } from "./kernel.js";
import { isFloatLane, type MapProblem, type Schedule, schedulePasses, type Term } from "./problem.js";
import { SCALARS } from "./scalars.js";

/** In nanoseconds. */
const INSTRUCTION_COST = 0.17;
const BYTE_COST = 0.03;
const ROW_COST = 6;
/** A scalar this heavy is a long chain of instructions that each wait for the last. */
const CHAIN_WEIGHT = 14;
/** Unrolling a chain takes milliseconds to generate, which a map of so few elements never wins back. */
const FEW_ELEMENTS = 512;
/** A few rows of this many elements fit in any second-level cache. */
const LONGEST_CACHED_ROW = 8192;

function weightOf(term: Term, { streams }: MapProblem, target: Target): number {
  if (term.kind === "load") {
    const { type, strides } = streams[term.stream];
    return { adjacent: 1, repeated: 1, alternate: 4, strided: 3 * target.lanes }[
      spacingOf(target, type, strides[strides.length - 1])
    ];
  }
  return term.kind === "scalar" ? SCALARS[term.name].weight : 1;
}

/** Everything that the code depends on, apart from the lanes' tail. */
function describe(target: Target, { reduced, streams, terms, stores }: MapProblem): string {
  const layouts = streams.map(({ type, strides, swapsPairs }) => {
    const isSteady = strides.every((stride, axis) => stride === 0 || !reduced[axis]);
    return `${type} ${spacingOf(target, type, strides[strides.length - 1])}${isSteady ? " steady" : ""}${swapsPairs ? " swapped" : ""}`;
  });
  const steps = terms.map(
    (term) =>
      `${term.type} ${term.kind === "load" ? term.stream : term.kind === "constant" ? "c" : term.name}(${term.inputs})`,
  );
  return `map ${reduced.map(Number).join("")} [${layouts}] ${steps.join(" ")} -> ${stores.map(({ term, stream }) => `${term}@${stream}`)}`;
}

interface Unrolling {
  readonly unroll: number;
  readonly isAbreast: boolean;
}

/** Unrolling hides the latency of a running total or a long chain, and the loop's own cost where the body is short. */
function unrollingFor({ terms, reduced, shape }: MapProblem, weight: number): Unrolling {
  const hasChain = terms.some((term) => term.kind === "scalar" && SCALARS[term.name].weight >= CHAIN_WEIGHT);
  const isFew = !reduced.includes(true) && elementCount(shape) <= FEW_ELEMENTS;
  if (hasChain && isFew) return { unroll: 1, isAbreast: false };
  if (hasChain && weight <= 80) return { unroll: weight <= 48 ? 4 : 3, isAbreast: true };
  return { unroll: weight <= 24 ? 4 : reduced.includes(true) ? 2 : 1, isAbreast: false };
}

/** The bits of each constant, by the name that the kernel knows it by. */
function constantsOf({ terms }: MapProblem): Record<string, number> {
  const constants: Record<string, number> = {};
  terms.forEach((term, index) => {
    if (term.kind !== "constant") return;
    const { type, value } = term;
    constants[`constant ${index}`] = isFloatLane(type) ? floatBits(value) : type === "bool" ? -value : value;
  });
  return constants;
}

/** Gives the call for each box of a problem. */
function caller(
  target: Target,
  problem: MapProblem,
  schedule: Schedule,
  { unroll, isAbreast }: Unrolling,
): (box: readonly Range[]) => Call {
  const { shape, reduced, streams } = problem;
  const last = shape.length - 1;
  const steps = shape.map((_, axis) => streams.map(({ type, strides }) => bytesFor(type, strides[axis])));
  const outerAxes = times(last, (axis) => axis);
  const reducedAxes = outerAxes.filter((axis) => reduced[axis]);
  const keptAxes = outerAxes.filter((axis) => !reduced[axis]);
  const roundsPerRow = reduced[last] ? Math.ceil(shape[last] / (unroll * target.lanes)) : 1;
  const isLong = roundsPerRow * elementCount(reducedAxes.map((axis) => shape[axis])) > 2 * SUM_BLOCK;
  const rowAxis = keptAxes.at(-1);
  const hasShortRows = rowAxis !== undefined && reducedAxes.length === 0 && shape[last] <= LONGEST_CACHED_ROW;
  const adjacent = [...streams.keys()].filter((stream) => streams[stream].strides[last] === 1);
  const cached = hasShortRows ? adjacent.filter((stream) => steps[rowAxis][stream] === 0) : [];
  const revisitsRows = hasShortRows && reduced[last] && schedule.passes.length > 1;
  const key = `${describe(target, problem)} ${unroll} long=${isLong} revisits=${revisitsRows} cached=${cached}`;

  // No box cuts a reduced axis, so only the runs along the lanes differ between boxes.
  const common = constantsOf(problem);
  for (const axis of reducedAxes) common[`count ${axis}`] = shape[axis];
  for (const axis of [...reducedAxes, last]) {
    for (let stream = 0; stream < streams.length; stream++) common[`step ${axis} ${stream}`] = steps[axis][stream];
  }
  if (revisitsRows) for (const stream of adjacent) common[`row step ${stream}`] = steps[rowAxis][stream];
  const nestFor = (length: number): Omit<LoopNest<string>, "pointers" | "loops"> => ({
    key: `${key} tail=${length % target.lanes}`,
    values: Object.assign(extentValues(length, target.lanes, unroll), common),
    body(k, addresses, value, address) {
      const cursors = streams.map(({ type, strides }, stream): [number, Cursor] => {
        const spacing = spacingOf(target, type, strides[last]);
        const stride = spacing === "strided" ? value(`step ${last} ${stream}`) : undefined;
        return [stream, { type, spacing, address: addresses[stream], stride, isCached: cached.includes(stream) }];
      });
      emitMap(
        k,
        problem,
        schedule,
        {
          lanesAxis: {
            unroll,
            tail: length % target.lanes,
            runs: () => value("runs"),
            singles: () => value("singles"),
          },
          isAbreast,
          isLong,
          rowStep: revisitsRows ? (stream) => value(`row step ${stream}`) : undefined,
          reducedLoops: reducedAxes.map((axis) => ({
            count: () => value(`count ${axis}`),
            step: (stream) => value(`step ${axis} ${stream}`),
          })),
          constant: (term) => address(`constant ${term}`),
        },
        new Map(cursors),
      );
    },
  });

  const byLength = new Map<number, ReturnType<typeof nestFor>>();
  return (box) => {
    const { length } = box[last];
    const nest = byLength.get(length) ?? nestFor(length);
    byLength.set(length, nest);
    const places = streams.map((stream) => pointerAt(stream, box));
    const loops = keptAxes.map((axis) => ({ count: box[axis].length, steps: steps[axis] }));
    return nestCall({ key: nest.key, pointers: places, loops, values: nest.values, body: nest.body });
  };
}

export function mapWork(target: Target, problem: MapProblem, threads: number): Work {
  const { shape, reduced, streams, terms } = problem;
  const schedule = schedulePasses(problem);
  const weight = schedule.computed.reduce((total, term) => total + weightOf(terms[term], problem, target), 1);
  const unrolling = unrollingFor(problem, weight);
  const bytes = streams.reduce((total, { type, strides }) => total + (strides.at(-1) === 0 ? 0 : bytesFor(type, 1)), 0);
  const length = shape[shape.length - 1];
  const rowCost = Math.ceil(length / target.lanes) * weight * INSTRUCTION_COST + length * bytes * BYTE_COST + ROW_COST;
  const elementCost = rowCost / length;

  const grains = shape.map((extent, axis) =>
    reduced[axis] ? extent : axis === shape.length - 1 ? 4 * target.lanes : 1,
  );
  const callFor = caller(target, problem, schedule, unrolling);
  const tasks = splitBox(shape, taskCount(elementCount(shape) * elementCost, threads), grains).map((box) => ({
    calls: [callFor(box)],
    cost: elementCount(box.map((range) => range.length)) * elementCost,
  }));
  // `fixUpIfAny` passes a word through the scratch memory.
  return { tasks, scratchBytes: 4 };
}
