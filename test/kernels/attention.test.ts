import { describe, expect, it } from "vitest";
import type { Engine } from "../../src/backends/cpu/engine.js";
import { KernelError } from "../../src/backends/cpu/engines/linker.js";
import { type AttentionProblem, attention } from "../../src/kernels/attention/plan.js";
import { ELEMENT_BYTES, type FloatElement } from "../../src/kernels/language/emitter.js";
import type { Operand } from "../../src/kernels/task.js";
import { everyTarget, runWork } from "../support/kernels.js";
import { decoded, type Random, region, seeded, stored } from "./matmul-support.js";

type Index = [item: number, head: number, position: number, element: number];
/** May replace an element's random value. */
type Override = (...index: Index) => number | undefined;

interface Case extends Omit<AttentionProblem, "q" | "k" | "v" | "lengths" | "mask" | "sinks" | "out"> {
  readonly lengths: number[];
  readonly keyType: FloatElement;
  readonly valueType: FloatElement;
  readonly maskType?: FloatElement;
  readonly sinks?: number[];
  readonly overrides?: { readonly k?: Override; readonly v?: Override; readonly mask?: Override };
  /** Whether operands may share their elements along an axis. */
  readonly broadcasts?: boolean;
}

const TYPES = ["f32", "f16", "bf16"] as const;
const PLAIN: Case = {
  ...{ batch: 1, heads: 4, kvHeads: 2, queries: 1, keys: 150, headDim: 16, valueDim: 16, lengths: [140] },
  ...{ scale: 0.5, causal: true, softcap: 0, keyType: "f32", valueType: "f32" },
};
/** Few enough rows to read keys in place, and enough to pack them. */
const QUERY_COUNTS = [1, 3, 21];

interface Tensor {
  readonly operand: Operand<FloatElement>;
  readonly bytes: Uint8Array;
  at(...index: Index): number;
}

/** Lays the outer axes out in a random order, with gaps of NaN. Some are reversed, and those allowed may be shared. */
function tensor(
  random: Random,
  index: number,
  dtype: FloatElement,
  shape: number[],
  shared: number[],
  override?: Override,
): Tensor {
  const strides = [0, 0, 0, 1];
  const turn = random.int(0, 2);
  let [size, origin] = [shape[3], 0];
  for (const axis of [0, 1, 2].map((each) => (each + turn) % 3)) {
    if (shared.includes(axis) && random.int(0, 2) === 0) continue;
    const stride = size + random.int(0, 3);
    const span = stride * Math.max(0, shape[axis] - 1);
    strides[axis] = random.int(0, 3) === 0 ? -stride : stride;
    if (strides[axis] < 0) origin += span;
    size += span;
  }
  const indexOf = (...[a, b, c, d]: Index): number => origin + a * strides[0] + b * strides[1] + c * strides[2] + d;
  const values = new Float32Array(size).fill(Number.NaN);
  for (let row = 0; row < shape[0] * shape[1] * shape[2]; row++) {
    const [a, b, c] = [Math.floor(row / shape[2] / shape[1]), Math.floor(row / shape[2]) % shape[1], row % shape[2]];
    for (let d = 0; d < shape[3]; d++) values[indexOf(a, b, c, d)] = override?.(a, b, c, d) ?? random.float();
  }
  const bytes = stored(dtype, values);
  const rounded = decoded(dtype, bytes, size);
  const pointer = { region: index, offset: origin * ELEMENT_BYTES[dtype] };
  return { operand: { dtype, pointer, strides }, bytes, at: (a, b, c, d) => rounded[indexOf(a, b, c, d)] };
}

function build(test: Case, seed = 1) {
  const { batch, heads, kvHeads, queries, keys, headDim, valueDim, lengths, overrides = {} } = test;
  const random = seeded(seed);
  const dead = (item: number, key: number): number | undefined => (key >= lengths[item] ? Number.NaN : undefined);
  const cache = (index: number, dtype: FloatElement, size: number, override?: Override): Tensor =>
    tensor(
      random,
      index,
      dtype,
      [batch, kvHeads, keys, size],
      test.broadcasts ? [1] : [],
      (item, group, key, i) => dead(item, key) ?? override?.(item, group, key, i),
    );
  const q = tensor(random, 0, "f32", [batch, heads, queries, headDim], test.broadcasts ? [0, 1, 2] : []);
  const k = cache(1, test.keyType, headDim, overrides.k);
  const v = cache(2, test.valueType, valueDim, overrides.v);
  const mask = tensor(
    random,
    3,
    test.maskType ?? "f32",
    [batch, heads, queries, keys],
    test.broadcasts ? [1, 2] : [],
    (item, head, query, key) => dead(item, key) ?? overrides.mask?.(item, head, query, key),
  );
  const problem: AttentionProblem = {
    ...test,
    q: q.operand,
    k: k.operand,
    v: v.operand,
    mask: test.maskType && mask.operand,
    lengths: { pointer: { region: 4, offset: (batch - 1) * 4 }, strides: [-1] },
    sinks: test.sinks && { pointer: region(5), strides: [2] },
    out: region(6),
  };

  const run = (engine: Engine, threads = 1): Float32Array => {
    const out = new Float32Array(batch * queries * heads * valueDim).fill(12345);
    const sinks = Float32Array.from(test.sinks?.flatMap((sink) => [sink, Number.NaN]) ?? []);
    const regions = [q.bytes, k.bytes, v.bytes, mask.bytes, Int32Array.from(lengths).reverse(), sinks, out];
    runWork(engine, attention(engine.target, problem, threads), regions, threads);
    return out;
  };

  const expectedRow = (item: number, query: number, head: number): number[] => {
    const group = Math.floor(head / (heads / kvHeads));
    const own = test.causal ? lengths[item] - queries + query : query;
    const scores = upTo(test.causal ? own + 1 : lengths[item]).map((position) => {
      if (test.window && Math.abs(own - position) >= test.window) return -Infinity;
      const key = position % keys;
      const score = test.scale * sum(headDim, (i) => q.at(item, head, query, i) * k.at(item, group, key, i));
      const capped = test.softcap ? test.softcap * Math.tanh(score / test.softcap) : score;
      return capped + (test.maskType ? mask.at(item, head, query, key) : 0);
    });
    const logits = [...scores, test.sinks?.[head] ?? -Infinity];
    const largest = Math.max(...logits);
    if (largest === -Infinity) return upTo(valueDim).map(() => 0);
    const weights = logits.map((logit) => Math.exp(logit - largest));
    const total = sum(weights.length, (key) => weights[key]);
    return upTo(valueDim).map(
      (i) => sum(scores.length, (key) => weights[key] * v.at(item, group, key % keys, i)) / total,
    );
  };
  const expected = (): number[] =>
    upTo(batch).flatMap((item) =>
      upTo(queries).flatMap((query) => upTo(heads).flatMap((head) => expectedRow(item, query, head))),
    );
  return { problem, run, expected };
}

function upTo(length: number): number[] {
  return Array.from({ length }, (_, index) => index);
}

function sum(count: number, term: (index: number) => number): number {
  let total = 0;
  for (let index = 0; index < count; index++) total += term(index);
  return total;
}

/** Values are at most 1 and scores a few units, so f32 is good to some units of 2^-23. */
const TOLERANCE = 2e-6;

function check(engine: Engine, test: Case, seed = 1): Float32Array {
  const { run, expected } = build(test, seed);
  const [out, wanted] = [run(engine), expected()];
  const wrong = wanted.findIndex((x, i) =>
    Number.isNaN(x) ? !Number.isNaN(out[i]) : !(Math.abs(x - out[i]) <= TOLERANCE),
  );
  expect(wrong, `got ${out[wrong]} for ${wanted[wrong]} in ${JSON.stringify(test)}`).toBe(-1);
  expect(Buffer.from(run(engine, 3).buffer).equals(Buffer.from(out.buffer)), "the same bits on 3 threads").toBe(true);
  return out;
}

function randomCase(random: Random): Case {
  const pick = <T>(choices: readonly T[]): T => choices[random.int(0, choices.length - 1)];
  const [batch, kvHeads, keys] = [random.int(1, 2), random.int(1, 3), random.int(0, 200)];
  const heads = kvHeads * random.int(1, 5);
  const size = (): number => pick([random.int(1, 20), random.int(21, 150), 64]);
  const headDim = size();
  return {
    ...{ batch, heads, kvHeads, keys, headDim, valueDim: size(), queries: pick([1, 1, 2, random.int(3, 20)]) },
    lengths: upTo(batch).map(() => pick([keys, random.int(0, keys)])),
    scale: 3 / Math.sqrt(headDim),
    causal: pick([true, false]),
    softcap: pick([0, 0, 1.5]),
    keyType: pick(TYPES),
    valueType: pick(TYPES),
    maskType: pick([undefined, undefined, ...TYPES]),
    sinks: pick([undefined, upTo(heads).map(() => 4 * random.float())]),
    overrides: { mask: (_, __, query, key) => ((query + key) % 5 === 0 ? -Infinity : undefined) },
    broadcasts: true,
  };
}

describe.each(everyTarget)("attention on $name $target.name", (engine) => {
  it.each(upTo(60))("matches f64 on random shape %i", (seed) => {
    check(engine, randomCase(seeded(7919 * (seed + 1))), seed);
  });

  it.each(upTo(24))("matches f64 under a window, on random shape %i", (seed) => {
    const random = seeded(104_729 * (seed + 1));
    check(engine, { ...randomCase(random), window: random.int(1, seed % 2 ? 12 : 130) }, seed);
  });

  it.each([true, false])("slides a window along a long prompt, causal: %s", (causal) => {
    const shape = { heads: 2, kvHeads: 1, queries: 300, keys: 300, lengths: [280], headDim: 8, valueDim: 5 };
    check(engine, { ...PLAIN, ...shape, causal, window: 70 });
  });

  it("splits a long prompt among calls", () => {
    check(engine, { ...PLAIN, heads: 3, kvHeads: 1, queries: 199, keys: 230, lengths: [211], headDim: 8, valueDim: 5 });
  });

  it("splits one group's heads among threads, with the same result", () => {
    const shape = { heads: 7, kvHeads: 1, keys: 2048, lengths: [777], headDim: 300, valueDim: 290 };
    const test = { ...PLAIN, ...shape, scale: 0.1 };
    expect(attention(engine.target, build(test).problem, 3).tasks.length).toBe(3);
    check(engine, test);
  });

  it("generates no kernel for another capacity, batch or prompt length", () => {
    const keysOf = (changes: Partial<Case>): Set<string> => {
      const { tasks } = attention(engine.target, build({ ...PLAIN, ...changes }).problem, 2);
      return new Set(tasks.flatMap(({ calls }) => calls.map(({ kernel }) => kernel.key)));
    };
    expect(keysOf({ queries: 301, keys: 400, batch: 2, heads: 6 })).toEqual(keysOf({ queries: 20 }));
    expect(keysOf({ keys: 999, batch: 2 })).toEqual(keysOf({}));
  });

  describe.each(QUERY_COUNTS)("with %i queries", (queries) => {
    const base = { ...PLAIN, queries };

    it.each([0, 1, 2, 63, 64, 65, 128])("takes a length of %i, with and without room to spare", (length) => {
      check(engine, { ...base, lengths: [length] });
      check(engine, { ...base, lengths: [length], keys: length, maskType: "f16" });
    });

    it.each([5, 128, 129, 170, 200, 256])("reads a ring at a length of %i", (length) => {
      check(engine, { ...base, keys: 128, lengths: [length], window: 129 - queries, ring: true });
    });

    it("reads no block of keys before a window", () => {
      const early: Override = (_, __, key) => (key < 64 ? Number.NaN : undefined);
      const { run } = build({ ...base, window: 56, overrides: { k: early, v: early } });
      expect(run(engine).some(Number.isNaN)).toBe(false);
    });

    it.each([-1, 151])("fails on a length of %i", (length) => {
      const { run } = build({ ...base, lengths: [length] });
      expect(() => run(engine)).toThrow(KernelError);
      expect(() => run(engine)).toThrow(expect.objectContaining({ detail: length }));
    });

    it("gives zeros for a row that is all masked, and recovers from a masked block", () => {
      const mask: Override = (_, head, __, key) => (head === 0 || (head === 1 && key < 100) ? -Infinity : undefined);
      const out = check(engine, { ...base, maskType: "f32", overrides: { mask } });
      expect([...out.subarray(0, base.valueDim)]).toEqual(upTo(base.valueDim).map(() => 0));
      check(engine, { ...base, maskType: "f32", overrides: { mask }, sinks: [-Infinity, 0, 200, -200] });
    });

    it("follows scores that rise or fall far beyond the range of exp", () => {
      const mask: Override = (_, head, __, key) => (head % 2 ? 100 : -100) * key;
      check(engine, { ...base, maskType: "f32", overrides: { mask } });
    });

    it.each([0, 70, 139])("gives NaN in just the rows that see a NaN in key %i", (bad) => {
      const k: Override = (_, group, key, i) => (group === 0 && key === bad && i === 3 ? Number.NaN : undefined);
      expect(check(engine, { ...base, overrides: { k } }).some(Number.isNaN)).toBe(true);
    });
  });

  it.each([3, 21])("ignores huge numbers that causality hides from all but the last of %i queries", (queries) => {
    const huge: Override = (_, __, key) => (key === 139 ? 3e38 : undefined);
    const earlier = (overrides: Case["overrides"]): Float32Array =>
      build({ ...PLAIN, queries, overrides })
        .run(engine)
        .subarray(0, (queries - 1) * PLAIN.heads * PLAIN.valueDim);
    const small: Override = (_, __, key) => (key === 139 ? 1 : undefined);
    expect(earlier({ k: huge, v: huge })).toEqual(earlier({ k: small, v: small }));
  });
});
