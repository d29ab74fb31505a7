// Kernels and stages for the runtime's tests. Plain JavaScript, so that child processes can load them too.

const at = (base, offset = 0) => ({ base, offset });
export const word = (region, index) => ({ region, offset: index * 4 });

/** Takes a nanosecond or two a round, so that threads overlap. */
function dawdle(k, rounds) {
  k.repeat(rounds, () => k.word.store(at(k.scratch, 4), k.word.add(k.word.load(at(k.scratch, 4)), 1)));
}

/** (to, a, b, addend, rounds): `to = 3a + b + addend`. */
export const mix = {
  key: "test/mix",
  emit(k) {
    const sum = k.word.add(k.word.mul(k.word.load(at(k.argument(1))), 3), k.word.load(at(k.argument(2))));
    dawdle(k, k.argument(4));
    k.word.store(at(k.argument(0)), k.word.add(sum, k.argument(3)));
  },
};

/** (to, value, rounds) */
export const put = {
  key: "test/put",
  emit(k) {
    dawdle(k, k.argument(2));
    k.word.store(at(k.argument(0)), k.argument(1));
  },
};

/** (to, rounds): tells the threads apart by their scratch addresses. */
export const sign = {
  key: "test/sign",
  emit(k) {
    dawdle(k, k.argument(1));
    k.word.store(at(k.argument(0)), k.scratch);
  },
};

/** (from): fails with that word, unless it is 0. */
export const check = {
  key: "test/check",
  emit(k) {
    const value = k.word.load(at(k.argument(0)));
    k.when([value, "ne", 0], () => k.fail(value));
  },
};

export const task = (kernel, args, cost = 50_000) => ({ calls: [{ kernel, args }], cost });
export const stage = (tasks, barrier = true) => ({ work: { tasks, scratchBytes: 8 }, barrier });
export const times = (length, make) => Array.from({ length }, (_, index) => make(index));

/** Each stage makes a row of region 0 from the row before, so that a missed barrier changes the rest. */
export function lattice(depth, width, { rounds = 2000, cost = 50_000 } = {}) {
  const cell = (row, column) => word(0, row * width + (column % width));
  const stages = times(depth, (row) =>
    stage(
      times(width, (x) => task(mix, [cell(row + 1, x), cell(row, x), cell(row, x + 1), row + x + 1, rounds], cost)),
    ),
  );
  const expected = new Int32Array((depth + 1) * width);
  for (let row = 0; row < depth; row++) {
    const above = expected.subarray(row * width);
    for (let x = 0; x < width; x++) above[width + x] = 3 * above[x] + above[(x + 1) % width] + row + x + 1;
  }
  return { stages, expected };
}

/** A job bound to a zeroed region 0 of this many words. */
export function prepare(Job, engine, stages, length, options) {
  const block = engine.allocate(length * 4);
  block.clear();
  const { buffer, byteOffset } = block.bytes(0, 0);
  const job = new Job(engine, stages, options);
  job.bind([engine.addressOf(block)]);
  return {
    job,
    words: new Int32Array(buffer, byteOffset, length),
    dispose() {
      job.dispose();
      block.free();
    },
  };
}

/** Runs until this many threads have taken part, since workers start in the background. Gives how many did. */
export async function enlist(Job, engine, threads, attempts = 2000) {
  const tasks = times(threads * 4, (index) => task(sign, [word(0, index), 1_000_000], 2_000_000));
  const { job, words, dispose } = prepare(Job, engine, [stage(tasks)], tasks.length, { threads });
  const seen = new Set();
  for (let attempt = 0; attempt < attempts && seen.size < threads; attempt++) {
    await job.run();
    for (const signature of words) seen.add(signature);
  }
  dispose();
  return seen.size;
}
