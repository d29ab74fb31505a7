import { describe, expect, it } from "vitest";
import { at, type Comparison, type Emitter, type Floats, type Ints } from "../../src/kernels/language/emitter.js";
import { everyInt8Target } from "../support/kernels.js";
import { mapLanes, randomSource, runKernel } from "../support/lanes.js";

const FLOATS = [0, -0, 1, -1, 0.5, 1.5, 2.5, -2.5, -0.3, 7.1, 1e-40, 3e38, 8388609, Infinity, -Infinity, NaN];
const INTS = [0, 1, -1, 2, 255, -77, 65535, 0x7fff8000, 0x80008000, 0x12345678, 0xfedcba98, 2 ** 31 - 1, -(2 ** 31)];

const HOLDS: Record<Comparison, (a: number, b: number) => boolean> = {
  eq: (a, b) => a === b,
  ne: (a, b) => a !== b,
  lt: (a, b) => a < b,
  le: (a, b) => a <= b,
  gt: (a, b) => a > b,
  ge: (a, b) => a >= b,
};
const COMPARISONS = Object.keys(HOLDS) as Comparison[];

const roundToEven = (x: number): number => (Math.abs(x % 1) === 0.5 ? 2 * Math.round(x / 2) : Math.round(x));
const halves = (x: number): number[] => [(x << 16) >> 16, x >> 16];
const ofHalves = ([low, high]: number[]): number => (low & 0xffff) | (high << 16);
const pairs = (values: number[]): number[][] => [
  values.flatMap((value) => values.map(() => value)),
  values.flatMap(() => values),
];

describe.each(everyInt8Target)("on $name $target.name", (engine) => {
  const { lanes, hasMaddubs, int8Dot, hasDotByLane, hasInt8Matmul, hasFusedMulAdd } = engine.target;
  const mapFloats = (inputs: number[][], map: Parameters<typeof mapLanes>[2]): ArrayBuffer =>
    mapLanes(
      engine,
      inputs.map((values) => Float32Array.from(values)),
      map,
    );
  const mapInts = (inputs: number[][], map: (k: Emitter, ...vectors: Ints[]) => Ints | Floats): ArrayBuffer =>
    mapLanes(
      engine,
      inputs.map((values) => Int32Array.from(values)),
      (k, ...vectors) => map(k, ...vectors.map(k.i32.bitsOf)),
    );
  const expectFloats = (bits: ArrayBuffer, expected: number[]): void =>
    expect([...new Float32Array(bits)]).toEqual(expected.map(Math.fround));
  const expectInts = (bits: ArrayBuffer, expected: number[]): void =>
    expect([...new Int32Array(bits)]).toEqual(expected.map((value) => value | 0));

  /** Tries two registers, and a constant on either side. */
  function checkBinary<V>(
    values: number[],
    run: (inputs: number[][], map: (k: Emitter, ...vectors: V[]) => Ints | Floats) => ArrayBuffer,
    check: typeof expectInts,
    emit: (k: Emitter, a: V | number, b: V | number) => Ints | Floats,
    model: (a: number, b: number) => number,
  ): void {
    const [xs, ys] = pairs(values);
    const constant = values[9];
    const expected = (a: (i: number) => number, b: (i: number) => number): number[] =>
      xs.map((_, i) => model(a(i), b(i)));
    const [x, y, c] = [(i: number) => xs[i], (i: number) => ys[i], () => constant];
    check(run([xs, ys], emit), expected(x, y));
    check(
      run([xs], (k, a) => emit(k, a, constant)),
      expected(x, c),
    );
    check(
      run([ys], (k, b) => emit(k, constant, b)),
      expected(c, y),
    );
  }
  const floats = FLOATS.map(Math.fround);
  const ints = INTS.map((value) => value | 0);

  describe("floats", () => {
    it.each([
      ["add", (a: number, b: number) => a + b],
      ["sub", (a: number, b: number) => a - b],
      ["mul", (a: number, b: number) => a * b],
      ["div", (a: number, b: number) => a / b],
    ] as const)("%s", (name, model) => {
      checkBinary<Floats>(floats, mapFloats, expectFloats, (k, a, b) => k.f32[name](a, b), model);
    });

    it.each(["min", "max"] as const)("%s, which keeps a NaN in its second operand", (name) => {
      const specified = floats.filter((value) => !Number.isNaN(value) && !Object.is(value, -0));
      checkBinary<Floats>(specified, mapFloats, expectFloats, (k, a, b) => k.f32[name](a, b), Math[name]);
      expectFloats(
        mapFloats([[NaN]], (k, x) => k.f32[name](3, x)),
        [NaN],
      );
    });

    it.each(COMPARISONS)("compare %s", (comparison) => {
      const model = (a: number, b: number): number => -HOLDS[comparison](a, b);
      checkBinary<Floats>(floats, mapFloats, expectInts, (k, a, b) => k.f32.compare(a, comparison, b), model);
    });

    it.each<[string, (k: Emitter, x: Floats) => Floats, (x: number) => number]>([
      ["of", (k, x) => k.f32.of(x), (x) => x],
      ["of a constant", (k) => k.f32.of(-0), () => -0],
      ["abs", (k, x) => k.f32.abs(x), Math.abs],
      ["sqrt", (k, x) => k.f32.sqrt(x), Math.sqrt],
      ["round to even", (k, x) => k.f32.round(x, "even"), roundToEven],
      ["round down", (k, x) => k.f32.round(x, "down"), Math.floor],
      ["round up", (k, x) => k.f32.round(x, "up"), Math.ceil],
      ["round to zero", (k, x) => k.f32.round(x, "zero"), Math.trunc],
      ["select", (k, x) => k.f32.select(k.f32.compare(x, "lt", 1), x, 9), (x) => (x < 1 ? x : 9)],
      ["select of constants", (k, x) => k.f32.select(k.f32.compare(x, "lt", 1), 4, 9), (x) => (x < 1 ? 4 : 9)],
    ])("%s", (_, emit, model) => expectFloats(mapFloats([floats], emit), floats.map(model)));

    it("mulAdd takes constants anywhere, and may overwrite any operand", () => {
      const values = [3, 5, 7];
      const output = new Float32Array(8 * 4);
      runKernel(engine, [output], (k, to) => {
        for (let index = 0; index < output.length; index++) {
          const registers = values.map((value) => k.f32.of(value));
          const [a, b, c] = values.map((value, place) => (index & (1 << place) ? value : registers[place]));
          const sum = k.f32.mulAdd(a, b, c);
          const result = registers[index >> 3] ?? sum;
          if (result !== sum) k.set(result, sum);
          for (const register of registers) k.f32.store("f32", at(k.scratch), register);
          k.f32.store("f32", at(to, 4 * index), result, { lanes: 1 });
        }
      });
      expect(new Set(output)).toEqual(new Set([22]));
    });

    it.each<[string, (k: Emitter, a: Floats, x: Floats) => Floats, (x: number) => number]>([
      ["its first factor", (k, a, x) => k.f32.mulAdd(a, x, 1), (x) => 3 * x + 1],
      ["its second factor", (k, a, x) => k.f32.mulAdd(x, a, x), (x) => 4 * x],
      ["both factors", (k, a, x) => k.f32.mulAdd(a, a, x), (x) => 9 + x],
      ["a factor and its addend", (k, a, x) => k.f32.mulAdd(a, x, a), (x) => 3 * x + 3],
      ["a factor that is used again", (k, a, x) => k.f32.add(k.f32.mulAdd(a, x, x), a), (x) => 4 * x + 3],
    ])("mulAdd takes a broadcast as %s", (_, emit, model) => {
      const values = [1, 2, 4, 8, 16, 32, 64, 128];
      const result = mapFloats([values], (k, x) => {
        k.f32.store("f32", at(k.scratch), k.f32.of(3), { lanes: 1 });
        return emit(k, k.f32.broadcast("f32", at(k.scratch)), x);
      });
      expectFloats(result, values.map(model));
    });

    it("mulAdd rounds once just where the target says so", () => {
      const x = 1 + 2 ** -12;
      expectFloats(
        mapFloats([[x]], (k, a) => k.f32.mulAdd(a, a, -1)),
        [(hasFusedMulAdd ? x * x : Math.fround(x * x)) - 1],
      );
    });

    it("converts to and from the whole range of i32", () => {
      const values = [0.5, 1.5, 2.5, -0.5, -3.5, 0.75, 4194304.5, 8388609, -16777218, 2147483520, -2147483648];
      expectInts(
        mapFloats([values], (k, x) => k.i32.fromFloats(x)),
        values.map(roundToEven),
      );
      expectFloats(
        mapInts([ints], (k, x) => k.f32.fromInts(x)),
        ints,
      );
    });

    it("transposes", () => {
      const square = Float32Array.from({ length: lanes * lanes }, (_, index) => index);
      runKernel(engine, [square], (k, base) => {
        const rows = Array.from({ length: lanes }, (_, row) => k.f32.load("f32", at(base, 4 * lanes * row)));
        for (const [row, vector] of k.f32.transpose(rows).entries()) {
          k.f32.store("f32", at(base, 4 * lanes * row), vector);
        }
      });
      expect([...square]).toEqual([...square.keys()].map((i) => (i % lanes) * lanes + Math.floor(i / lanes)));
    });
  });

  describe("integers", () => {
    it.each([
      ["add", (a: number, b: number) => a + b],
      ["sub", (a: number, b: number) => a - b],
      ["mul", Math.imul],
      ["min", Math.min],
      ["max", Math.max],
      ["and", (a: number, b: number) => a & b],
      ["or", (a: number, b: number) => a | b],
      ["xor", (a: number, b: number) => a ^ b],
    ] as const)("%s", (name, model) => {
      checkBinary<Ints>(ints, mapInts, expectInts, (k, a, b) => k.i32[name](a, b), model);
    });

    it.each(COMPARISONS)("compare %s", (comparison) => {
      const model = (a: number, b: number): number => -HOLDS[comparison](a, b);
      checkBinary<Ints>(ints, mapInts, expectInts, (k, a, b) => k.i32.compare(a, comparison, b), model);
    });

    it.each<[string, (k: Emitter, x: Ints) => Ints, (x: number, index: number) => number]>([
      ["abs", (k, x) => k.i32.abs(x), (x) => Math.abs(x)],
      ["of an unsigned constant", (k) => k.i32.of(0xf0f0f0f0), () => 0xf0f0f0f0],
      [
        "ofLanes",
        (k) => k.i32.ofLanes([...INTS, ...INTS].slice(0, lanes)),
        (_, index) => [...INTS, ...INTS][index % lanes],
      ],
      ["fromWord", (k) => k.i32.fromWord(k.word.of(-123456)), () => -123456],
      ["select", (k, x) => k.i32.select(k.i32.compare(x, "gt", 1), -5, x), (x) => (x > 1 ? -5 : x)],
      ["shiftLeft", (k, x) => k.i32.shiftLeft(x, 31), (x) => x << 31],
      ["shiftRight", (k, x) => k.i32.shiftRight(x, 5), (x) => x >>> 5],
      ["shiftRightSigned", (k, x) => k.i32.shiftRightSigned(x, 5), (x) => x >> 5],
      ["shiftLeftInt16", (k, x) => k.packed.shiftLeftInt16(x, 3), (x) => ofHalves(halves(x).map((h) => h << 3))],
      [
        "shiftRightSignedInt16",
        (k, x) => k.packed.shiftRightSignedInt16(x, 9),
        (x) => ofHalves(halves(x).map((h) => h >> 9)),
      ],
    ])("%s", (_, emit, model) => expectInts(mapInts([ints], emit), ints.map(model)));

    it.each([1, 2, 4].filter((distance) => distance < lanes))("swaps lanes %i apart", (distance) => {
      const indices = [...Array(lanes).keys()];
      const swapped = indices.map((index) => index ^ distance);
      expectInts(
        mapInts([indices], (k, x) => k.i32.swapLanes(x, distance)),
        swapped,
      );
      expectFloats(
        mapFloats([indices], (k, x) => k.f32.swapLanes(k.f32.abs(x), distance)),
        swapped,
      );
    });

    it("adds and multiplies int16 pairs", () => {
      const [xs, ys] = pairs(ints);
      const each = (i: number, combine: (a: number, b: number) => number): number[] =>
        halves(xs[i]).map((half, place) => combine(half, halves(ys[i])[place]));
      expectInts(
        mapInts([xs, ys], (k, a, b) => k.packed.addInt16(a, b)),
        xs.map((_, i) => ofHalves(each(i, (a, b) => a + b))),
      );
      expectInts(
        mapInts([xs, ys], (k, a, b) => k.packed.dotInt16(a, b)),
        xs.map((_, i) => each(i, (a, b) => a * b).reduce((a, b) => a + b)),
      );
    });

    it("looks bytes up in a table, and shuffles them within a lane", () => {
      const table = Array.from({ length: 16 }, (_, index) => 255 - 13 * index);
      const ofBytes = (byteAt: (byte: number) => number): number =>
        [0, 1, 2, 3].reduce((word, byte) => word | (byteAt(byte) << (8 * byte)), 0);
      expectInts(
        mapInts([INTS], (k, a) => k.packed.lookUp(table, k.i32.and(a, 0x0f0f0f0f))),
        INTS.map((x) => ofBytes((byte) => table[(x >> (8 * byte)) & 15])),
      );
      const sources = [3, -1, 0, 0];
      expectInts(
        mapInts([INTS], (k, a) => k.packed.shuffleBytes(a, sources)),
        INTS.map((x) => ofBytes((byte) => (sources[byte] < 0 ? 0 : (x >> (8 * sources[byte])) & 255))),
      );
    });

    it("gathers from several tables of any length", () => {
      const first = Int32Array.from({ length: 1001 }, (_, index) => (index * 7) % 13);
      const second = Int32Array.from(INTS);
      const indices = [...first.keys()].reverse();
      expectInts(
        mapInts([indices], (k, a) => k.i32.xor(k.i32.gather(second, k.i32.gather(first, a)), k.i32.gather(first, a))),
        indices.map((index) => second[first[index]] ^ first[index]),
      );
    });

    it("has an int8 dot product, or throws", () => {
      const random = randomSource(2);
      const some = (): number[] => Array.from({ length: 510 }, () => random() * 2 ** 32);
      const [xs, sums] = [0, 1].map(() => [0x80808080, 0x80808080, ...some()]);
      const bytes = new Int8Array(Int32Array.of(0x81818181, 0x7f7f7f7f, ...some()).buffer).map((y) =>
        Math.max(y, -127),
      );
      const ys = [...new Int32Array(bytes.buffer)];
      const run = (): ArrayBuffer => mapInts([xs, ys, sums], (k, a, b, sum) => k.packed.dotInt8(a, b, sum));
      if (!int8Dot) return expect(run).toThrow(/int8Dot/);
      const left = new (int8Dot === "signed" ? Int8Array : Uint8Array)(Int32Array.from(xs).buffer);
      const product = (i: number, byte: number): number => left[4 * i + byte] * bytes[4 * i + byte];
      expectInts(
        run(),
        xs.map((_, i) => [0, 1, 2, 3].reduce((sum, byte) => sum + product(i, byte), sums[i] | 0)),
      );
    });

    if (int8Dot) {
      it("computes an int8 dot product into any of its operands, and keeps the others", () => {
        const inputs = [[0x01020304], [0x05060708], [1000]];
        for (const changed of [0, 1, 2]) {
          const result = mapInts(inputs, (k, ...values) => {
            k.set(values[changed], k.packed.dotInt8(values[0], values[1], values[2]));
            return values.reduce((sum, value) => k.i32.add(sum, value));
          });
          expectInts(result, [0x01020304 + 0x05060708 + 1000 - inputs[changed][0] + 1070]);
        }
      });
    }

    const [xs, ys, sums] = [3, 4, 5].map((seed) => {
      const random = randomSource(seed);
      return [0x80808080, 0x7f7f7f7f, ...Array.from({ length: 62 }, () => random() * 2 ** 32)].map((x) => x | 0);
    });
    /** The dot product of the signed bytes in a lane of `xs` and a lane of `ys`. */
    const dot = (x: number, y: number): number =>
      [0, 8, 16, 24].reduce((sum, shift) => sum + ((xs[x] << shift) >> 24) * ((ys[y] << shift) >> 24), 0);

    it.each([0, 1, 2, 3])("has an int8 dot product by lane %i, or throws", (lane) => {
      const run = (): ArrayBuffer => mapInts([xs, ys, sums], (k, a, b, sum) => k.packed.dotInt8ByLane(a, b, lane, sum));
      if (!hasDotByLane) return expect(run).toThrow(/hasDotByLane/);
      expectInts(
        run(),
        sums.map((sum, i) => sum + dot(i, i - (i % 4) + lane)),
      );
    });

    it.each([0, 1, 2])("has an int8 matmul into its operand %i, or throws", (changed) => {
      const run = (): ArrayBuffer =>
        mapInts([xs, ys, sums], (k, ...values) => {
          k.set(values[changed], k.packed.matmulInt8(values[0], values[1], values[2]));
          return values[changed];
        });
      if (!hasInt8Matmul) return expect(run).toThrow(/hasInt8Matmul/);
      const entry = (first: number, row: number, column: number): number =>
        dot(first + 2 * row, first + 2 * column) + dot(first + 2 * row + 1, first + 2 * column + 1);
      expectInts(
        run(),
        sums.map((sum, i) => sum + entry(i - (i % 4), (i >> 1) % 2, i % 2)),
      );
    });

    it("multiplies and adds", () => {
      expectInts(
        mapInts([xs, ys, sums], (k, a, b, sum) => k.i32.mulAdd(a, b, sum)),
        sums.map((sum, i) => sum + Math.imul(xs[i], ys[i])),
      );
    });

    it.each([
      [1, 0, [0, 4, 1, 5]],
      [1, 1, [2, 6, 3, 7]],
      [2, 0, [0, 1, 4, 5]],
      [2, 1, [2, 3, 6, 7]],
    ] as const)("interleaves runs of %i from half %i", (run, half, sources) => {
      expectInts(
        mapInts([xs, ys], (k, a, b) => k.i32.zip(a, b, run, half)),
        xs.map((_, i) => (sources[i % 4] < 4 ? xs : ys)[i - (i % 4) + (sources[i % 4] % 4)]),
      );
    });

    it("has maddubs, or throws", () => {
      const random = randomSource(1);
      const [xs, ys] = [0, 1].map(() => Array.from({ length: 512 }, () => random() * 2 ** 32));
      const run = (): ArrayBuffer => mapInts([xs, ys], (k, a, b) => k.packed.maddubs(a, b));
      if (!hasMaddubs) return expect(run).toThrow(/hasMaddubs/);
      const product = (i: number, byte: number): number =>
        ((xs[i] >>> (8 * byte)) & 255) * ((ys[i] << (24 - 8 * byte)) >> 24);
      const sum = (i: number, byte: number): number =>
        Math.max(-32768, Math.min(32767, product(i, byte) + product(i, byte + 1)));
      expectInts(
        run(),
        xs.map((_, i) => ofHalves([sum(i, 0), sum(i, 2)])),
      );
    });
  });

  describe("words", () => {
    const WORDS = [0, 1, -1, 127, 128, -129, 40000];

    it.each([
      ["add", (a: number, b: number) => a + b],
      ["sub", (a: number, b: number) => a - b],
      ["mul", (a: number, b: number) => a * b],
      ["min", Math.min],
      ["max", Math.max],
    ] as const)("%s, into a new register or over either operand", (name, model) => {
      const [xs, ys] = pairs(WORDS);
      const output = new Int32Array(xs.length * 6);
      runKernel(engine, [output], (k, to) => {
        for (let index = 0; index < output.length; index++) {
          const [i, variant] = [Math.floor(index / 6), index % 6];
          const registers = [k.word.of(xs[i]), k.word.of(ys[i])];
          const value = k.word[name](registers[0], variant < 3 ? registers[1] : ys[i]);
          const result = registers[variant % 3] ?? value;
          if (result !== value) k.set(result, value);
          for (const register of registers) k.word.store(at(k.scratch), register);
          k.word.store(at(to, 4 * index), result);
        }
      });
      expectInts(
        output.buffer,
        xs.flatMap((x, i) => Array(6).fill(model(x, ys[i]))),
      );
    });

    it.each(COMPARISONS)("branches on %s", (comparison) => {
      const [xs, ys] = pairs(WORDS);
      const output = new Int32Array(2 * xs.length);
      runKernel(engine, [output, Int32Array.from(xs)], (k, to, from) => {
        for (let index = 0; index < output.length; index++) {
          const i = Math.floor(index / 2);
          const note = (value: number) => () => k.word.store(at(to, 4 * index), k.word.of(value));
          k.when([k.word.load(at(from, 4 * i)), comparison, index % 2 ? ys[i] : k.word.of(ys[i])], note(1), note(2));
        }
      });
      expect([...output]).toEqual(xs.flatMap((x, i) => Array(2).fill(HOLDS[comparison](x, ys[i]) ? 1 : 2)));
    });

    it("reads a byte without its sign", () => {
      const output = new Int32Array(2);
      runKernel(engine, [Uint8Array.of(1, 200, 3, 255), output], (k) => {
        const [from, to] = [k.argument(0), k.argument(1)];
        for (const i of [0, 1]) k.word.store(at(to, 4 * i), k.word.loadByte(at(from, 2 * i + 1)));
      });
      expect([...output]).toEqual([200, 255]);
    });

    it("reads arguments, and shifts them with their sign", () => {
      const output = new Int32Array(2);
      const body = (k: Emitter): void => {
        k.word.store(at(k.argument(0)), k.word.shiftRight(k.argument(1), 3));
        k.i32.store("i32", at(k.argument(0), 4), k.i32.broadcast("i32", k.argumentAddress(2)), { lanes: 1 });
      };
      runKernel(engine, [output], body, [-41, -7]);
      expect([...output]).toEqual([-6, -7]);
    });

    it("takes constants and offsets beyond 32 bits", () => {
      const far = 5 * 2 ** 32 + 12;
      const output = new Int32Array(2);
      runKernel(engine, [output], (k, to) => {
        k.word.store(at(k.word.add(to, far), -far), k.word.of(far));
        k.word.store(at(k.word.sub(to, far), far + 4), k.word.shiftRight(k.word.mul(k.word.of(3), far), 4));
        k.prefetch(at(to, far));
        k.prefetchForWrite(at(to, far));
      });
      expect([...output]).toEqual([12, engine.name === "wasm" ? 2 : Math.floor((3 * far) / 16) | 0]);
    });
  });
});
