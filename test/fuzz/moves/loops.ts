// Loops whose bodies are random programs.
import type { Tensor } from "ggml-ts";
import { DeadEnd, type Sketch } from "../sketch.js";
import { anyShape, fresh, type Move, plainType, reshaped, times } from "./operands.js";

const MOST_STEPS = 5;

/**
 * The body is drawn as ordinary statements on the first item and the first carries. Those are then moved into a
 * function, under names that the rest of the fuzzer does not take for its own.
 */
export function loop(drawBody: (s: Sketch) => void): Move {
  return (s, x) => {
    const { dice } = s;
    const length = dice.oneIn(30) ? 0 : dice.int(1, MOST_STEPS);
    const axis = x.shape.findIndex((extent) => extent > 0 && extent <= MOST_STEPS);
    const sequence =
      axis < 0 || dice.oneIn(3)
        ? fresh(s, [length || 1, ...anyShape(s, dice.int(0, 3))], { dtype: plainType(s) })
        : s.method(x, "transpose", 0, axis);
    const initial = times(dice.int(0, 3), () =>
      dice.oneIn(2) ? dice.pick(s.pool) : fresh(s, sequence.shape.slice(1)),
    );
    const items = length === 0 ? s.method(sequence, "slice", 0, 0, 0) : sequence;

    const [pool, first] = [[...s.pool], s.statements.length];
    let body: string;
    try {
      const given = [s.method(sequence, "select", 0, 0), ...initial.map((each) => s.method(each, "named", "carry"))];
      drawBody(s);
      const made = s.pool.filter((each) => !pool.includes(each));
      const next = initial.map(({ shape, dtype }, i) => {
        if (dice.oneIn(10)) return given[i + 1];
        const value = s.method(reshaped(s, dice.pick(made), shape), "to", dtype);
        return dice.oneIn(2) ? value : s.method(s.method(given[i + 1], "add", value), "to", dtype);
      });
      const outputs = [made[made.length - 1], dice.pick(made)];
      const [item, ...carries] = s.statements.slice(first, first + given.length).map(({ name }) => name);
      const lines = s.statements.slice(first + given.length).map(({ name, code }) => `const ${name} = ${code};`);
      const list = (values: Tensor[]) => `[${values.map((value) => s.nameOf(value)).join(", ")}]`;
      const inner = new Set(s.statements.slice(first).map(({ name }) => name));
      body = `([${carries.join(", ")}], ${item}) => { ${lines.join(" ")} return [${list(next)}, ${list(outputs)}]; }`;
      body = body.replaceAll(/\bt\d+\b/g, (name) => (inner.has(name) ? `u${name.slice(1)}` : name));
    } finally {
      s.statements.length = first;
      s.pool = pool;
    }
    if (body.length > 4000) throw new DeadEnd();
    const operands = `[${initial.map((each) => s.nameOf(each)).join(", ")}], ${s.nameOf(items)}`;
    const step = dice.oneIn(6) ? `checkpoint(${body})` : body;
    const results = s.add<Tensor[]>(`scan(${step}, ${operands}, { reverse: ${dice.oneIn(2)} }).flat()`);
    for (const i of dice.shuffled([...results.keys()]).slice(0, dice.int(1, 4))) s.let`${results}[${i}]`;
  };
}
