// Random loops, grown tenfold. The plan's memory and work must grow no faster than the job, which is linear in the steps.
import { checkpoint, concat, grad, openDevice, scan, stack, type Tensor, zeros } from "ggml-ts";
import { afterAll, expect, test } from "vitest";
import { Dice } from "../support/dice.js";

const device = await openDevice({ threads: 1 });
afterAll(() => device.dispose());

const [ROWS, WIDTH] = [8, 64];
const STEPS = 12;
/** Whatever is quadratic at all grows about a hundredfold. */
const MOST_GROWTH = 11.5;

interface Job {
  readonly steps: number;
  /** `[steps, ROWS, WIDTH]` */
  readonly xs: Tensor;
  /** Each step's number, as data. */
  readonly positions: Tensor;
}

const at = ({ positions }: Job, t: number) => positions.slice(0, t, t + 1);

/** Ways to take step `t` of a sequence. Each makes its views anew, as the body of a loop would. */
const READS: Record<string, (job: Job, t: number) => Tensor> = {
  select: ({ xs }, t) => xs.select(0, t),
  "select, after a transpose": ({ xs }, t) => xs.transpose(0, 1).select(1, t),
  "slice, after a reshape": ({ xs }, t) => xs.reshape([-1, WIDTH]).slice(0, t * ROWS, (t + 1) * ROWS),
  "the end of a prefix": ({ xs }, t) => xs.slice(0, 0, t + 1).select(0, -1),
  "select, after a flip": ({ xs }, t) => xs.flip(0).select(0, t),
  "a window": ({ xs }, t) => xs.slice(0, Math.max(0, t - 2), t + 1).mean(0),
  asStrided: ({ xs }, t) => xs.asStrided([ROWS, WIDTH], [WIDTH, 1], t * ROWS * WIDTH),
  getRows: (job, t) => job.xs.flatten(1).getRows(at(job, t)).reshape([ROWS, WIDTH]),
  indexSelect: (job, t) => job.xs.indexSelect(0, at(job, t)).squeeze(0),
  gather: (job, t) => job.xs.gather(0, at(job, t).reshape([1, 1, 1]).expand([1, ROWS, WIDTH])).squeeze(0),
};

/** Ways to collect the steps' results. `next` gets the step, and the result before it as that is stored. */
type Collect = (job: Job, next: (t: number, previous: Tensor) => Tensor) => Tensor;

const listed =
  (join: (parts: Tensor[]) => Tensor): Collect =>
  ({ steps }, next) => {
    const parts = [zeros([ROWS, WIDTH])];
    for (let t = 0; t < steps; t++) parts.push(next(t, parts[t]));
    return join(parts.slice(1));
  };

const buffered =
  (write: (job: Job, buffer: Tensor, t: number, row: Tensor) => Tensor): Collect =>
  (job, next) => {
    let buffer = zeros([job.steps, ROWS * WIDTH]);
    for (let t = 0; t < job.steps; t++) {
      const previous = buffer.select(0, Math.max(0, t - 1)).reshape([ROWS, WIDTH]);
      buffer = write(job, buffer, t, next(t, previous).reshape([1, -1]));
    }
    return buffer;
  };

const COLLECTS: Record<string, Collect> = {
  stack: listed((parts) => stack(parts, 0)),
  "stack on the last axis": listed((parts) => stack(parts, -1)),
  concat: listed((parts) => concat(parts, 1)),
  sliceScatter: buffered((_, buffer, t, row) => buffer.sliceScatter(row, 0, t, t + 1)),
  withRows: buffered((job, buffer, t, row) => buffer.withRows(at(job, t), row)),
  withRowsAdded: buffered((job, buffer, t, row) => buffer.withRowsAdded(at(job, t), row)),
};

const CELLS: Record<string, (h: Tensor, x: Tensor, w: Tensor) => Tensor> = {
  product: (h, x) => h.mul(x).add(x),
  rnn: (h, x, w) => h.linear(w).add(x).tanh(),
  gated: (h, x, w) => {
    const [gate, value] = concat([h, x], 0).matmul(w).split(ROWS, 0);
    return gate.sigmoid().mul(value);
  },
};

/** From the plan of a training step: its arena, and the bytes that its steps must read and write. */
async function costOf(steps: number, build: (job: Job, w: Tensor) => Tensor) {
  await using xs = device.variable({ shape: [steps, ROWS, WIDTH] });
  await using w = device.variable({ shape: [WIDTH, WIDTH] });
  await using program = device.compile((positions: Tensor) =>
    grad(build({ steps, xs, positions }, w).square().sum(), [xs, w]),
  );
  const positions = Int32Array.from({ length: steps }, (_, t) => t);
  const [plan, { ops }] = [await program.explain(positions), await program.profile(positions)];
  const total = (key: "bytes" | "flops") => ops.reduce((sum, op) => sum + op[key], 0);
  return { memory: plan.arenaBytes, bytes: total("bytes"), flops: total("flops"), kernels: plan.steps.length };
}

async function expectLinear(build: (job: Job, w: Tensor) => Tensor) {
  const [small, large] = [await costOf(STEPS, build), await costOf(10 * STEPS, build)];
  for (const key of ["memory", "bytes", "flops", "kernels"] as const)
    expect(large[key] / small[key], key).toBeLessThan(MOST_GROWTH);
  return { small, large };
}

const drawn = Array.from({ length: 30 }, (_, seed) => {
  const dice = new Dice(seed);
  const pick = (ways: object) => dice.pick(Object.keys(ways));
  // Every read and every way to collect takes its turn.
  const inTurn = (ways: object) => Object.keys(ways)[seed % Object.keys(ways).length];
  return {
    reads: [inTurn(READS), pick(READS)],
    cell: pick(CELLS),
    collect: inTurn(COLLECTS),
    recomputes: dice.oneIn(4),
  };
});

test.each(drawn)("a loop over $reads, collected by $collect", async ({ reads, cell, collect, recomputes }) => {
  await expectLinear((job, w) =>
    COLLECTS[collect](job, (t, previous) => {
      const step = recomputes ? checkpoint(CELLS[cell]) : CELLS[cell];
      return step(previous, READS[reads[0]](job, t).add(READS[reads[1]](job, job.steps - 1 - t)), w);
    }),
  );
});

test("a checkpoint that slices a captured sequence costs only its slice", async () => {
  await expectLinear((job, w) => {
    const xs = job.xs.exp();
    return COLLECTS.stack(job, (t, previous) => checkpoint((h: Tensor) => CELLS.rnn(h, xs.select(0, t), w))(previous));
  });
});

const SCANS: Record<string, (job: Job, w: Tensor) => Tensor> = {
  "its items": ({ xs }, w) => scan((h, x) => [CELLS.gated(h, x, w), h], zeros([ROWS, WIDTH]), xs)[1],
  "a captured table": ({ xs, positions }, w) =>
    scan((h, t) => [CELLS.rnn(h, xs.flatten(1).getRows(t).reshape(h.shape), w), h], zeros([ROWS, WIDTH]), positions)[1],
  "a buffer that it carries and fills": ({ xs, positions, steps }, w) =>
    scan(
      (buffer, [x, t]) => {
        const h = CELLS.rnn(buffer.select(0, 0).reshape(x.shape), x, w);
        return [buffer.withRows(t.unsqueeze(0), h.reshape([1, -1])), null];
      },
      zeros([steps, ROWS * WIDTH]),
      [xs, positions],
    )[0],
};

test.each(Object.keys(SCANS))("a scan over %s is linear, and has the same steps at any length", async (name) => {
  const { small, large } = await expectLinear(SCANS[name]);
  expect(large.kernels).toBe(small.kernels);
});
