import { describe, expect, it } from "vitest";
import { KernelError } from "../../src/backends/cpu/engines/linker.js";
import { at, type Emitter, type Ints, RegisterPressure, type Word } from "../../src/kernels/language/emitter.js";
import {
  missingAvx2Feature,
  missingAvx512Feature,
  missingAvx512VnniFeature,
  missingAvxVnniFeature,
} from "../../src/kernels/targets/x64/stubs.js";
import { everyTarget } from "../support/kernels.js";
import { randomSource, runKernel } from "../support/lanes.js";

/** The part of the language that random programs use, so that plain JavaScript can run them too. */
interface Interpreter<W, V> {
  word(value: number): W;
  wordOperation(name: "add" | "sub" | "min" | "max", a: W, b: W | number): W;
  vector(word: W): V;
  vectorOperation(name: "add" | "sub" | "mul" | "xor", a: V, b: V | number): V;
  set<R extends W | V>(register: R, value: R): void;
  repeat(count: W, body: () => void): void;
  when(a: W, b: W, then: () => void, otherwise: () => void): void;
  record(word: W, vector: V): void;
}

/** Follows the seed alone, so that every interpreter, and every round of a loop, is given the same calls. */
function randomBlock<W, V>(m: Interpreter<W, V>, seed: number, depth: number, outer: [W[], V[]]): void {
  const random = randomSource(seed);
  const below = (limit: number): number => Math.floor(random() * limit);
  const any = <T>(items: readonly T[]): T => items[below(items.length)];
  const recent = <T>(items: readonly T[]): T => (random() < 0.5 ? items[items.length - 1] : any(items));
  const [words, vectors] = [[...outer[0]], [...outer[1]]];
  const nested = (): (() => void) => {
    const inner = below(2 ** 30);
    return () => randomBlock(m, inner, depth + 1, [words, vectors]);
  };
  const bounded = (word: W, least: number, most: number): W =>
    m.wordOperation("max", m.wordOperation("min", word, most), least);

  if (depth === 0) {
    for (let count = 2 + below(45); count > 0; count--) words.push(m.word(below(9) - 3));
    for (let count = 1 + below(24); count > 0; count--) vectors.push(m.vector(any(words)));
  }
  for (let steps = depth === 0 ? 60 : 4 + below(10); steps > 0; steps--) {
    const choice = below(depth < 3 ? 12 : 10);
    if (choice < 2) {
      const name = any(["add", "sub", "min", "max"] as const);
      words.push(bounded(m.wordOperation(name, recent(words), any([any(words), below(5)])), -999, 999));
    } else if (choice < 6) {
      const name = any(["add", "sub", "mul", "xor"] as const);
      vectors.push(m.vectorOperation(name, recent(vectors), any([any(vectors), any(vectors), below(99)])));
    } else if (choice === 6) m.set(any(words), recent(words));
    else if (choice < 9) m.set(any(vectors), m.vectorOperation("add", recent(vectors), any(vectors)));
    else if (choice === 9) m.record(any(words), any(vectors));
    else if (choice === 10) m.repeat(bounded(any(words), -1, 3), nested());
    else m.when(any(words), any(words), nested(), nested());
  }
  if (depth === 0) for (let count = below(40); count > 0; count--) m.record(any(words), any(vectors));
}

const ARITHMETIC = {
  add: (a: number, b: number) => (a + b) | 0,
  sub: (a: number, b: number) => (a - b) | 0,
  xor: (a: number, b: number) => a ^ b,
  mul: Math.imul,
  min: Math.min,
  max: Math.max,
};

/** Returns, for each lane, a hash of all that the program recorded. */
function interpret(seed: number, lanes: number): number[] {
  type Cell = { values: number[] };
  let hash = Array<number>(lanes).fill(0);
  const operation = (name: keyof typeof ARITHMETIC, a: Cell, b: Cell | number): Cell => ({
    values: a.values.map((value, lane) => ARITHMETIC[name](value, typeof b === "number" ? b : b.values[lane])),
  });
  const interpreter: Interpreter<Cell, Cell> = {
    word: (value) => ({ values: [value] }),
    wordOperation: operation,
    vector: ({ values: [word] }) => ({ values: hash.map((_, lane) => word + lane) }),
    vectorOperation: operation,
    set: (register, { values }) => Object.assign(register, { values }),
    repeat({ values: [count] }, body) {
      for (let round = 0; round < count; round++) body();
    },
    when: (a, b, then, otherwise) => (a.values[0] < b.values[0] ? then() : otherwise()),
    record({ values: [word] }, { values }) {
      hash = hash.map((sum, lane) => (Math.imul(sum, 31) + word) ^ values[lane]);
    },
  };
  randomBlock(interpreter, seed, 0, [[], []]);
  return hash;
}

function emitRandom(k: Emitter, seed: number, hash: Word): void {
  const { i32 } = k;
  const emitting: Interpreter<Word, Ints> = {
    word: k.word.of,
    wordOperation: (name, a, b) => k.word[name](a, b),
    vector: (word) => i32.add(i32.fromWord(word), i32.ofLanes([...Array(k.target.lanes).keys()])),
    vectorOperation: (name, a, b) => i32[name](a, b),
    set: k.set,
    repeat: k.repeat,
    when: (a, b, then, otherwise) => k.when([a, "lt", b], then, otherwise),
    record(word, vector) {
      const sum = i32.add(i32.mul(i32.load("i32", at(hash)), 31), i32.fromWord(word));
      i32.store("i32", at(hash), i32.xor(sum, vector));
    },
  };
  randomBlock(emitting, seed, 0, [[], []]);
}

describe.each(everyTarget)("on $name $target.name", (engine) => {
  const { target } = engine;

  it("runs random programs, with nested control flow and spills, as JavaScript does", () => {
    for (let seed = 1; seed <= 150; seed++) {
      const hash = new Int32Array(target.lanes);
      runKernel(engine, [hash], (k, pointer) => emitRandom(k, seed, pointer));
      expect([...hash], `seed ${seed}`).toEqual(interpret(seed, target.lanes));
    }
  });

  it.each([-2, 0, 1, 300])("repeats %i times, reading the count once", (count) => {
    const output = new Int32Array(2);
    const body = (k: Emitter, to: Word, variable: Word): void => {
      for (const [index, times] of [variable, count].entries()) {
        const rounds = k.word.of(0);
        k.repeat(times, () => {
          k.word.advance(rounds, 1);
          k.set(variable, 7);
        });
        k.word.store(at(to, 4 * index), rounds);
      }
    };
    runKernel(engine, [output], body, [count]);
    expect([...output]).toEqual(Array(2).fill(Math.max(0, count)));
  });

  it("fails from inside loops, with registers saved and spilled", () => {
    const output = new Int32Array(1);
    const body = (k: Emitter, to: Word): void => {
      const words = Array.from({ length: 40 }, (_, index) => k.word.of(index));
      k.repeat(5, () => {
        k.repeat(2, () => k.when([words[0], "eq", 3], () => k.fail(words.reduce(k.word.sub))));
        k.word.advance(words[0], 1);
        k.word.store(at(to), words[0]);
      });
    };
    expect(() => runKernel(engine, [output], body)).toThrow(new KernelError(0, 3 - (39 * 40) / 2));
    expect(output[0]).toBe(3);
  });

  /** `count` sums grow in a loop, while `bystanders` more wait outside it. */
  function accumulate(count: number, bystanders: number, hot: boolean): number[] {
    const output = new Float32Array(count + bystanders);
    runKernel(engine, [output], (k, to) => {
      const sums = Array.from(output, (_, index) => k.f32.of(index));
      const round = (): void => {
        for (const sum of sums.slice(0, count)) k.set(sum, k.f32.add(k.f32.add(sum, 30), 70));
      };
      k.repeat(3, () => k.repeat(1, round), { hot });
      const doubles = sums.map((sum) => k.f32.add(sum, sum));
      for (const [index, sum] of sums.entries()) {
        k.f32.store("f32", at(to, 4 * index), k.f32.sub(doubles[index], sum), { lanes: 1 });
      }
    });
    return Array.from(output, (sum, index) => sum - index);
  }

  it("fills every register in a hot loop, by spilling around it", () => {
    const count = target.vectorRegisters;
    expect(accumulate(count, 20, true)).toEqual([...Array(count).fill(300), ...Array(20).fill(0)]);
  });

  it("throws RegisterPressure for a hot loop that would spill, and spills in any other", () => {
    const count = Math.max(16, target.vectorRegisters) + 1;
    expect(() => accumulate(count, 0, true)).toThrow(RegisterPressure);
    expect(accumulate(count, 0, false)).toEqual(Array(count).fill(300));
  });

  it("spills to a frame of several pages", () => {
    expect(accumulate(4, 700, true)).toEqual([...Array(4).fill(300), ...Array(700).fill(0)]);
  });

  it("reaches constants that lie a megabyte away, inside loops and branches", () => {
    const table = Int32Array.from({ length: 2 ** 18 + 5 }, (_, index) => 3 * index);
    const output = new Int32Array(1);
    runKernel(engine, [output], (k, to) => {
      const sum = k.i32.gather(table, k.i32.of(table.length - 1));
      const round = k.word.of(0);
      const add = (term: number) => () => k.set(sum, k.i32.add(sum, term));
      k.repeat(3, () => {
        k.when([round, "lt", 1], add(100), add(7));
        k.word.advance(round, 1);
      });
      k.i32.store("i32", at(to), sum, { lanes: 1 });
    });
    expect(output[0]).toBe(3 * (table.length - 1) + 114);
  });

  it.each<[string, (k: Emitter) => unknown, RegExp]>([
    ["too many lanes", (k) => k.f32.load("f32", at(k.scratch), { lanes: 99 }), /99 as a lane count/],
    ["a fractional offset", (k) => k.word.load(at(k.scratch, 0.5)), /0.5 as a word constant/],
    ["a shift by the whole width", (k) => k.packed.shiftLeftInt16(k.i32.of(1), 16), /16 as a shift/],
    ["a swap by three lanes", (k) => k.i32.swapLanes(k.i32.of(1), 3), /lane distance/],
    [
      "a register that has outlived its loop",
      (k) => {
        let leaked = k.scratch;
        k.repeat(2, () => {
          leaked = k.word.of(1);
        });
        k.word.advance(leaked, 1);
      },
      /outside the loop or branch/,
    ],
  ])("refuses %s", (_, body, message) => expect(() => target.assemble(body)).toThrow(message));
});

it("names the feature that a processor lacks", () => {
  const [fma, avx, f16c] = [2 ** 12, 2 ** 28, 2 ** 29];
  const missing = (...words: number[]): string | undefined => missingAvx2Feature(Uint32Array.from(words));
  expect(missing(13, fma + avx + f16c, 32, 7)).toBeUndefined();
  expect(missing(13, fma + avx + f16c, 0, 7)).toBe("AVX2");
  expect(missing(6, fma + avx + f16c, 32, 7)).toBe("AVX2");
  expect(missing(13, avx + f16c, 32, 7)).toBe("FMA");
  expect(missing(13, fma + avx, 32, 7)).toBe("F16C");
  expect(missing(13, fma + avx + f16c, 32, 3)).toMatch(/operating system/);
});

it("takes AVX-512 only with all four of its parts, and where the system saves its registers", () => {
  const [avx2, f, dq, bw, vl] = [5, 16, 17, 30, 31].map((bit) => 2 ** bit);
  const missing = (extended: number, state: number): string | undefined =>
    missingAvx512Feature(Uint32Array.of(13, 2 ** 12 + 2 ** 28 + 2 ** 29, extended, state));
  expect(missing(avx2 + f + dq + bw + vl, 0xe7)).toBeUndefined();
  expect(missing(avx2, 7)).toBe("AVX-512 F");
  // Knights Landing.
  expect(missing(avx2 + f, 0xe7)).toBe("AVX-512 DQ");
  expect(missing(avx2 + f + dq + vl, 0xe7)).toBe("AVX-512 BW");
  expect(missing(avx2 + f + dq + bw, 0xe7)).toBe("AVX-512 VL");
  expect(missing(f + dq + bw + vl, 0xe7)).toBe("AVX2");
  for (const state of [7, 0x67, 0xa7, 0xc7]) expect(missing(avx2 + f + dq + bw + vl, state)).toMatch(/ZMM/);
});

it("tells the two kinds of VNNI apart, and takes each only with the vectors that it extends", () => {
  const [avx2, avx512] = [2 ** 5, 2 ** 5 + 2 ** 16 + 2 ** 17 + 2 ** 30 + 2 ** 31];
  const missing = (...words: number[]): (string | undefined)[] =>
    [missingAvx512VnniFeature, missingAvxVnniFeature].map((each) =>
      each(Uint32Array.of(13, 2 ** 12 + 2 ** 28 + 2 ** 29, ...words)),
    );
  // Skylake-SP, Zen 4, Alder Lake and Zen 5.
  expect(missing(avx512, 0xe7, 0, 0)).toEqual(["AVX-512 VNNI", "AVX-VNNI"]);
  expect(missing(avx512, 0xe7, 2 ** 11, 2 ** 5)).toEqual([undefined, "AVX-VNNI"]);
  expect(missing(avx2, 7, 0, 2 ** 4)).toEqual(["AVX-512 F", undefined]);
  expect(missing(avx512, 0xe7, 2 ** 11, 2 ** 4)).toEqual([undefined, undefined]);
  expect(missing(avx512, 7, 2 ** 11, 2 ** 4)).toEqual([expect.stringContaining("ZMM"), undefined]);
});
