import type { Tensor } from "ggml-ts";
import { trace } from "../../src/api/trace.js";
import { Dice } from "../support/dice.js";
import { type Action, type Case, isState, namesIn, type Program, pruned } from "./case.js";
import { contraction, SCATTERS, SPECTRAL, STATISTICS } from "./moves/arrays.js";
import { echo, repetition } from "./moves/echoes.js";
import { ELEMENTWISE, REDUCTIONS } from "./moves/elementwise.js";
import { EPILOGUES, SQUARE_LAYERS } from "./moves/epilogues.js";
import { attention, LAYERS, recurrence } from "./moves/layers.js";
import { INDEXING, REARRANGEMENTS, VIEWS } from "./moves/layout.js";
import { loop } from "./moves/loops.js";
import { MODULES } from "./moves/modules.js";
import { anyShape, fresh, type Move, plainType, times } from "./moves/operands.js";
import { PRODUCTS, solve } from "./moves/products.js";
import { CONVOLUTIONS, POOLING } from "./moves/spatial.js";
import { gradient, random, USER_DEFINED, WRITES } from "./moves/training.js";
import { Broken, DeadEnd, type Scale, Sketch } from "./sketch.js";

const LOOPS: Move[] = [
  loop((s) => {
    times(s.dice.int(1, 5), () => makeMove(s, s.dice.pick(FAMILIES)));
  }),
];

const ATTENTION = [attention];

/** Each family, as often as it is to be drawn. */
const FAMILIES: Move[][] = (
  [
    [8, ELEMENTWISE],
    [5, VIEWS],
    [4, REDUCTIONS],
    [6, PRODUCTS],
    [3, REARRANGEMENTS],
    [3, WRITES],
    [3, [gradient]],
    [2, [repetition]],
    [2, INDEXING],
    [2, SCATTERS],
    [1, STATISTICS],
    [1, [contraction]],
    [1, SPECTRAL],
    [2, CONVOLUTIONS],
    [2, LAYERS],
    [2, SQUARE_LAYERS],
    [2, ATTENTION],
    [2, MODULES],
    [2, LOOPS],
    [1, POOLING],
    [1, [solve, recurrence, recurrence, random, random, ...USER_DEFINED]],
  ] as [number, Move[]][]
).flatMap(([count, moves]) => times(count, () => moves));

const EDGES = [6, 12, 15, 16, 17, 24, 25, 31, 32, 33];

/** With the number of moves in a program. Small cases try the planner, and large ones are cut into blocks and tasks. */
const SMALL: [Scale, number] = [{ elements: 300, flops: 400_000, extents: EDGES }, 24];
const MEDIUM: [Scale, number] = [
  { elements: 4_000, flops: 4_000_000, extents: [...EDGES, 47, 48, 63, 64, 65, 70, 96, 127, 129, 256, 259] },
  12,
];
const LARGE: [Scale, number] = [
  {
    elements: 80_000,
    flops: 40_000_000,
    extents: [17, 33, 65, 70, 97, 130, 193, 256, 300, 515, 1_025, 2_051, 4_099, 70_001],
  },
  4,
];

const ATTEMPTS = 6;

function recent({ dice, pool }: Sketch): Tensor {
  return pool[Math.max(dice.int(0, pool.length - 1), pool.length - dice.pick([1, 1, 1, 2, 3, 99]))];
}

function makeMove(s: Sketch, family: readonly Move[], given?: Tensor): void {
  for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
    const before = [...s.pool];
    try {
      const isNew = s.pool.length === 0 || s.dice.oneIn(12);
      s.dice.pick(family)(s, given ?? (isNew ? fresh(s, anyShape(s), { dtype: plainType(s) }) : recent(s)));
      return;
    } catch (error) {
      if (!(error instanceof DeadEnd)) throw error;
      s.pool = before;
    }
  }
}

function drawProgram(s: Sketch, moves: number, families: readonly Move[][]): Program {
  s.startProgram();
  try {
    for (let move = 0; move < moves; move++) {
      const family = s.dice.pick(families);
      makeMove(s, family);
      if ([PRODUCTS, CONVOLUTIONS].includes(family) && s.dice.oneIn(2)) makeMove(s, EPILOGUES, s.pool.at(-1));
      // These have backward kernels, or ways to use the forward ones, of their own.
      if ([PRODUCTS, CONVOLUTIONS, LOOPS, ATTENTION, POOLING].includes(family) && s.dice.oneIn(3))
        makeMove(s, [gradient]);
    }
  } catch (error) {
    if (error instanceof Broken) return { statements: s.statements, outputs: [error.message] };
    throw error;
  }
  const usable = new Set(s.pool.map((each) => s.nameOf(each)));
  const used = new Set(
    s.statements.flatMap(({ name, code, result }) => (usable.has(name) || !result ? namesIn(code) : [])),
  );
  // Most values in between are left out, so that they can be fused and their memory reused.
  const outputs = [...usable].filter((name) => (name.startsWith("t") && !used.has(name)) || s.dice.oneIn(12));
  return { statements: s.statements, outputs };
}

/** The same program but for one detail, if that can still be built. */
function twinOf(s: Sketch, { statements, outputs }: Program): Program[] {
  s.startProgram();
  try {
    const renamed = echo(s, statements);
    return [{ statements: s.statements, outputs: outputs.map((name) => renamed.get(name) ?? name) }];
  } catch (error) {
    if (error instanceof Broken) return [{ statements: s.statements, outputs: [error.message] }];
    if (error instanceof DeadEnd) return [];
    throw error;
  }
}

/** A few programs that share variables, and an order in which to run them. */
export function drawCase(seed: number): Case {
  const dice = new Dice(seed);
  const [scale, moves] = dice.pick([SMALL, SMALL, SMALL, SMALL, MEDIUM, MEDIUM, MEDIUM, LARGE]);
  const s = new Sketch(dice, scale);
  // A case that keeps to a few families meets their rarer combinations.
  const families = dice.oneIn(2) ? FAMILIES : times(dice.int(2, 6), () => dice.pick(FAMILIES));
  const programs = times(dice.pick([1, 1, 2]), () => trace(() => drawProgram(s, dice.int(1, moves), families)).result);
  if (dice.oneIn(5)) programs.push(...trace(() => twinOf(s, programs[0])).result);
  const states = s.leaves.filter(isState);
  const actions: Action[] = programs.map((_, run) => ({ run }));
  if (states.length > 0 && dice.oneIn(5)) actions.push({ write: dice.pick(states).name }, { run: 0 });
  else if (dice.oneIn(2)) actions.push({ run: 0 });
  return pruned({ seed, leaves: s.leaves, programs, actions });
}
