import { concat, type Device, type DType, type Tensor, tensor, type Variable, where } from "ggml-ts";
import { randomSource } from "./lanes.js";

/** Seeded choices. */
export class Dice {
  readonly #next: () => number;

  constructor(seed: number) {
    this.#next = randomSource(seed);
  }

  /** From `least` to `most`, both included. */
  int(least: number, most: number): number {
    return least + Math.floor(this.#next() * (most - least + 1));
  }

  pick<T>(items: readonly T[]): T {
    return items[this.int(0, items.length - 1)];
  }

  shuffled<T>(items: readonly T[]): T[] {
    const left = [...items];
    return items.map(() => left.splice(this.int(0, left.length - 1), 1)[0]);
  }

  /** Sizes round the lane counts, with a long one now and then so that threads share the work. */
  shape(): number[] {
    const shape = Array.from({ length: this.int(1, 4) }, () => this.pick([1, 2, 3, 4, 5, 7, 8, 9]));
    return shape.with(this.int(0, shape.length - 1), this.pick([1, 6, 16, 17, 33, 47, 70, 259]));
  }

  integers(shape: readonly number[], least = -4, most = 4): { data: number[]; shape: readonly number[] } {
    const length = shape.reduce((count, extent) => count * extent, 1);
    return { data: Array.from({ length }, () => this.int(least, most)), shape };
  }
}

const DTYPES: DType[] = ["f32", "f32", "f32", "f16", "bf16", "i32", "i16", "i8", "bool"];
const MOST_ELEMENTS = 60_000;

/**
 * Grows a random graph of views, elementwise ops, reductions, products and writes. Every value is a small whole
 * number, so every backend and every order of summing must give exactly the same results.
 */
export function randomGraph(dice: Dice, variables: readonly Variable[], steps: number): Tensor[] {
  const fresh = (shape: readonly number[]) => tensor(dice.integers(shape)).to(dice.pick(DTYPES));
  const pool: Tensor[] = [...variables, fresh(dice.shape()), fresh(dice.shape())];
  const recent = () => pool[Math.max(dice.int(0, pool.length - 1), pool.length - dice.pick([1, 1, 2, 3, 99]))];
  const axisOf = (x: Tensor) => dice.int(0, x.rank - 1);
  const small = (x: Tensor) => x.clamp({ min: -9, max: 9 });
  const indices = (count: number, rows: number) => tensor(dice.integers([count], 0, rows - 1), { dtype: "i32" });
  const shaped = (shape: readonly number[]) => {
    const same = pool.filter((x) => String(x.shape) === String(shape));
    return same.length > 0 && dice.int(0, 3) > 0 ? dice.pick(same) : fresh(shape);
  };
  const partner = (x: Tensor) => shaped(dice.int(0, 1) ? x.shape : x.shape.map((extent) => dice.pick([1, extent])));
  const matrix = (x: Tensor) => (x.rank < 2 ? x.unsqueeze(-1) : x);
  const fold = (x: Tensor, keepDims: boolean) => {
    const axes = dice.shuffled([...x.shape.keys()]).slice(0, dice.int(1, x.rank));
    return small(
      x.to(x.dtype === "i32" ? "i32" : "f32")[dice.pick(["sum", "max", "min"] as const)](axes, { keepDims }),
    );
  };

  const moves: ((x: Tensor) => Tensor)[] = [
    (x) => small(x[dice.pick(["add", "sub", "mul", "maximum", "minimum"] as const)](partner(x))),
    (x) => small(x.add(partner(x)).mul(dice.int(-2, 2))),
    (x) => x[dice.pick(["neg", "abs", "relu", "sign", "floor"] as const)](),
    (x) => where(x[dice.pick(["lt", "ge", "eq", "ne"] as const)](partner(x)), partner(x), x),
    (x) => x.to(dice.pick(DTYPES)),
    (x) => fold(x, false),
    (x) => small(x.sub(fold(x, true))),
    (x) => x.permute(dice.shuffled([...x.shape.keys()])),
    (x) => x.transpose(0, -1).contiguous(),
    (x) => x.flip(axisOf(x)),
    (x) => x.reshape(dice.shuffled(x.shape)),
    (x) => (x.size % 2 === 0 ? x.reshape([-1, 2]).flip(-1).add(1) : x.flatten()),
    (x) => x.slice(axisOf(x), dice.pick([0, -1, -2, -5]), undefined, dice.int(1, 2)),
    (x) => (x.rank < 4 ? x.unsqueeze(0).expand([dice.int(1, 3), ...x.shape]) : x.select(axisOf(x), -1)),
    (x) => x.asStrided([Math.ceil(x.size / 3), Math.min(2, x.size)], [1, 1]),
    (x) => concat([x, shaped(x.shape), x], axisOf(x)),
    (x) => small(x.to("f32").linear(shaped([dice.int(1, 19), x.shape[x.rank - 1]]).to(dice.pick(["f32", "f16"])))),
    (x) => matrix(x).getRows(indices(dice.int(1, 5), matrix(x).shape.at(-2) as number)),
    (x) => {
      const table = matrix(x).to("f32");
      const count = dice.int(1, 4);
      const values = shaped(table.shape.with(-2, count));
      return small(
        table[dice.pick(["withRows", "withRowsAdded"] as const)](indices(count, table.shape.at(-2) as number), values),
      );
    },
    (x) => {
      if (variables.length === 0) return x;
      const variable = dice.pick(variables);
      const before = variable.named("before");
      if (dice.int(0, 1)) variable.assign(small(shaped(variable.shape).add(dice.pick([0, before]))));
      else variable.setRows(indices(2, variable.shape[0]), shaped(variable.shape.with(0, 2)));
      return dice.pick([before, variable.named("after"), x]);
    },
  ];

  for (let step = 0; step < steps; step++) {
    const move = step % 4 === 3 && variables.length > 0 ? moves[moves.length - 1] : dice.pick(moves);
    const made = move(recent());
    if (made.size <= MOST_ELEMENTS) pool.push(made.rank === 0 ? made.unsqueeze(0) : made);
  }
  return [...pool.slice(-2), dice.pick(pool), dice.pick(pool)];
}

/** Everything that two runs of the seed's program give, and leave in its variables. */
export async function outcome(device: Device, seed: number, onCpu: readonly boolean[] = []): Promise<string[]> {
  const dice = new Dice(seed);
  const shape = [dice.int(2, 9), dice.pick([3, 8, 21, 300])];
  const variables = (["f32", "f32", "f16"] as const).map((dtype, i) =>
    device.variable({ ...dice.integers(shape), dtype }, { onCpu: onCpu[i] }),
  );
  const program = device.compile(() => randomGraph(dice, variables, 24));
  const results = [...(await program.run()), ...(await program.run())];
  for (const variable of variables) {
    results.push(await variable.read());
    await variable.dispose();
  }
  return results.map(({ dtype, shape, data }) => `${dtype} [${shape}] ${data.join()}`);
}
