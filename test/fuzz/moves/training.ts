// Gradients, writes to variables, and random numbers.
import type { Tensor } from "ggml-ts";
import { isFloat, LAYOUTS } from "../../../src/dtypes/layout.js";
import { reachable } from "../../../src/graph/node.js";
import { DeadEnd, type Sketch } from "../sketch.js";
import { rowsFor } from "./layout.js";
import { anyShape, extent, fresh, type Move, narrower, operand, plainType, real, reshaped, short } from "./operands.js";

/** Of a loss made from `x`, for some of the values that it depends on. A variable may then take a step. */
export const gradient: Move = (s, x) => {
  const { dice } = s;
  const needed = new Set(reachable([x.node], (node) => node.inputs));
  const candidates = s.pool.filter((each) => each !== x && isFloat(each.dtype) && needed.has(each.node));
  if (!isFloat(x.dtype) || candidates.length === 0) throw new DeadEnd();
  const parameters = dice.shuffled(candidates).slice(0, dice.int(1, 4));
  const loss = dice.oneIn(5)
    ? s.method(x, "sum")
    : s.let`${x}.mul(${fresh(s, x.shape, { dtype: "f32", fill: "quarters" })}).sum()`;
  const gradients = s.call<Tensor[]>("grad", loss, parameters);
  const writable = s.variables("variable");
  for (const [i, parameter] of parameters.entries()) {
    const slope = s.let`${gradients}[${i}]`;
    if (writable.includes(parameter) && dice.oneIn(2)) s.let`${parameter}.assign(${parameter}.sub(${slope}.mul(0.25)))`;
  }
};

export const USER_DEFINED: Move[] = [
  (s, x) =>
    s.let`checkpoint((a) => a.mul(${real(s, operand(s, narrower(s, x.shape)))}).square().add(a))(${real(s, x)})`,
  (s, x) => s.let`customGradient((a) => a.round(), (g, [a]) => [g.mul(a)])(${real(s, x)})`,
  (s, x) =>
    s.let`customOp({ name: "reverse", result: ({ shape }) => ({ shape }), compute: (y, a) => y.data.set(a.data.toReversed()), gradient: (g) => [g.flatten().flip(0).reshape(g.shape)] })(${x})`,
];

function writable(s: Sketch, x: Tensor): Tensor {
  const known = s.variables("variable");
  if (known.length > 0 && !s.dice.oneIn(4)) return s.dice.pick(known);
  if (!s.dice.oneIn(5))
    return s.leaf(s.dice.oneIn(2) ? x.shape : anyShape(s), { dtype: plainType(s), kind: "variable" });
  const dtype = s.dice.pick(["q8_0", "q8_0", "q4_0", "q5_1"]);
  return s.leaf([short(s), extent(s), LAYOUTS[dtype].blockLength * short(s)], { dtype, kind: "variable" });
}

/** The program may go on to use what the variable held before. */
function withHistory(write: (s: Sketch, variable: Tensor, x: Tensor) => void): Move {
  return (s, x) => {
    const variable = writable(s, x);
    if (s.dice.oneIn(2)) s.method(variable, "named", "before");
    write(s, variable, x);
    if (s.dice.oneIn(2)) s.method(variable, "named", "after");
  };
}

export const WRITES: Move[] = [
  withHistory((s, variable, x) => {
    const value = s.dice.oneIn(2) ? reshaped(s, x, variable.shape) : operand(s, narrower(s, variable.shape));
    s.method(variable, "assign", s.dice.oneIn(2) ? s.method(variable, "add", value) : value);
  }),
  withHistory((s, variable) => {
    const turned = s.dice.oneIn(2)
      ? s.method(variable, "flip", -1)
      : s.let`${variable}.transpose().reshape(${variable.shape})`;
    s.method(
      variable,
      "assign",
      s.dice.pick<() => Tensor | number>([() => turned, () => s.method(turned, "neg"), () => 1])(),
    );
  }),
  withHistory((s, variable) => {
    if (variable.rank < 2) throw new DeadEnd();
    s.method(variable, "setRows", ...rowsFor(s, variable));
  }),
];

export const random: Move = (s, x) => {
  const state = s.leaf([2], {
    dtype: "i32",
    kind: "variable",
    fill: s.dice.oneIn(4) ? [-2, -1] : [-(2 ** 31), 2 ** 31 - 1],
  });
  const name = s.dice.pick(["rand", "randn", "bernoulli", "dropout"]);
  if (name === "dropout") return s.call(name, real(s, x), s.dice.pick([0, 0.25, 0.5, 1]), state);
  const chance = () => (s.dice.oneIn(2) ? 0.3 : fresh(s, narrower(s, x.shape), { fill: "positive" }));
  return s.call(name, state, x.shape, name === "bernoulli" ? chance() : undefined);
};
