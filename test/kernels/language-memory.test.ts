import { describe, expect, it } from "vitest";
import {
  type Access,
  type Address,
  at,
  ELEMENT_BYTES,
  type Emitter,
  type FloatElement,
  type IntElement,
  type Word,
} from "../../src/kernels/language/emitter.js";
import { wasmTarget } from "../../src/kernels/targets/wasm/simd128.js";
import { everyTarget } from "../support/kernels.js";
import { mapLanes, randomSource, runKernel } from "../support/lanes.js";
import { needsCorrect } from "../support/skips.js";

type Element = FloatElement | IntElement;

const FRACTION_BITS = { f16: 10, bf16: 7 };

/** The value of a 16-bit float, from IEEE 754's definition. */
function decode(element: "f16" | "bf16", bits: number): number {
  const unit = 2 ** FRACTION_BITS[element];
  const top = 0x8000 / unit - 1;
  const [exponent, fraction] = [Math.floor((bits % 0x8000) / unit), (bits % unit) / unit];
  const sign = bits >= 0x8000 ? -1 : 1;
  if (exponent === top) return fraction === 0 ? sign * Infinity : NaN;
  return sign * (exponent === 0 ? fraction : 1 + fraction) * 2 ** (Math.max(exponent, 1) - (top - 1) / 2);
}

const READ: Record<Element, (view: DataView, offset: number) => number> = {
  f32: (view, offset) => view.getFloat32(offset, true),
  f16: (view, offset) => decode("f16", view.getUint16(offset, true)),
  bf16: (view, offset) => decode("bf16", view.getUint16(offset, true)),
  i32: (view, offset) => view.getInt32(offset, true),
  i16: (view, offset) => view.getInt16(offset, true),
  u16: (view, offset) => view.getUint16(offset, true),
  i8: (view, offset) => view.getInt8(offset),
  u8: (view, offset) => view.getUint8(offset),
};
const ELEMENTS = Object.keys(READ) as Element[];

const isFloat = (element: Element): element is FloatElement => element.includes("f");
const wideArray = (element: Element, length: number): Float32Array | Int32Array =>
  isFloat(element) ? new Float32Array(length) : new Int32Array(length);

function widen(k: Emitter, element: Element, from: Address, to: Address, access?: Access): void {
  if (isFloat(element)) k.f32.store("f32", to, k.f32.load(element, from, access));
  else k.i32.store("i32", to, k.i32.load(element, from, access));
}

function narrow(k: Emitter, element: Element, from: Address, to: Address, access?: Access, source?: Access): void {
  if (isFloat(element)) k.f32.store(element, to, k.f32.load("f32", from, source), access);
  else k.i32.store(element, to, k.i32.load("i32", from, source), access);
}

describe.each(everyTarget)("on $name $target.name", (engine) => {
  const width = engine.target.lanes;
  const random = randomSource(7);
  const randomBytes = (length: number): Uint8Array => Uint8Array.from({ length }, () => random() * 256);

  /** Every lane count, dense and strided. Each region ends at its last element, where reading on would fault. */
  function eachAccess(
    element: Element,
    test: (bytes: number, offsets: number[], access: (word: Word) => Access, stride: number) => void,
  ): void {
    const size = ELEMENT_BYTES[element];
    for (let lanes = 1; lanes <= width; lanes++) {
      for (const stride of [size, 2 * size, 3 * size + 1, -2 * size]) {
        const bytes = (lanes - 1) * Math.abs(stride) + size;
        const offsets = Array.from({ length: lanes }, (_, lane) => (stride < 0 ? bytes - size : 0) + lane * stride);
        test(bytes, offsets, () => (stride === size ? { lanes } : { lanes, stride }), stride);
        test(bytes, offsets, (word) => ({ lanes, stride: word }), stride);
      }
    }
  }

  it.each(ELEMENTS)("loads %s, and gives zero in the other lanes", (element) => {
    eachAccess(element, (bytes, offsets, access, stride) => {
      const source = randomBytes(bytes);
      const output = wideArray(element, width).fill(99);
      const body = (k: Emitter, from: Word, to: Word, step: Word): void =>
        widen(k, element, at(from, offsets[0]), at(to), access(step));
      runKernel(engine, [source, output], body, [stride]);
      const values = offsets.map((offset) => READ[element](new DataView(source.buffer), offset));
      expect([...output]).toEqual([...values, ...Array(width - values.length).fill(0)]);
    });
  });

  it.each(ELEMENTS)("stores %s, and leaves all other bytes", (element) => {
    const size = ELEMENT_BYTES[element];
    eachAccess(element, (bytes, offsets, access, stride) => {
      // Clearing a bit of each byte keeps floats from being NaNs, whose payloads are free to change.
      const elements = randomBytes(width * size).map((byte) => (isFloat(element) ? byte & 0xbf : byte));
      const values = wideArray(element, width).map((_, lane) => {
        const value = READ[element](new DataView(elements.buffer), lane * size);
        return isFloat(element) ? value : value + 0x12345 * 2 ** (8 * size);
      });
      const output = randomBytes(bytes);
      const expected = output.slice();
      for (const [lane, offset] of offsets.entries()) {
        expected.set(elements.subarray(lane * size, (lane + 1) * size), offset);
      }
      const body = (k: Emitter, from: Word, to: Word, step: Word): void =>
        narrow(k, element, at(from), at(to, offsets[0]), access(step));
      runKernel(engine, [values, output], body, [stride]);
      expect(output).toEqual(expected);
    });
  });

  if (engine.name === "bochs") {
    it("loads nothing past a region without the emulator noticing", () => {
      const readPast = (k: Emitter, start: Word): void =>
        k.f32.store("f32", at(k.scratch), k.f32.load("f32", at(start, 4)));
      expect(() => runKernel(engine, [new Float32Array(engine.target.lanes)], readPast)).toThrow(/outside its memory/);
    });
  }

  it.each(ELEMENTS)("broadcasts %s", (element) => {
    const source = Uint8Array.of(0x21, 0xc3, 0x45, 0xc7).slice(-ELEMENT_BYTES[element]);
    const output = wideArray(element, width);
    runKernel(engine, [source, output], (k, from, to) => {
      if (isFloat(element)) k.f32.store("f32", at(to), k.f32.broadcast(element, at(from)));
      else k.i32.store("i32", at(to), k.i32.broadcast(element, at(from)));
    });
    expect([...output]).toEqual(Array(width).fill(READ[element](new DataView(source.buffer), 0)));
  });

  describe.each(["f16", "bf16"] as const)("%s", (element) => {
    function convert(direction: typeof narrow, from: Uint16Array | Float32Array, to: Uint16Array | Float32Array): void {
      runKernel(engine, [from, to], (k, source, target) => {
        k.repeat(Math.floor(from.length / width), () => {
          direction(k, element, at(source), at(target));
          k.word.advance(source, width * from.BYTES_PER_ELEMENT);
          k.word.advance(target, width * to.BYTES_PER_ELEMENT);
        });
        const tail = { lanes: from.length % width };
        if (tail.lanes > 0) direction(k, element, at(source), at(target), tail, tail);
      });
    }
    const differences = (actual: ArrayLike<number>, expected: number[]): number[][] =>
      expected.flatMap((value, index) => (Object.is(value, actual[index]) ? [] : [[index, value, actual[index]]]));

    it("widens every bit pattern", () => {
      const patterns = Uint16Array.from({ length: 65536 }, (_, bits) => bits);
      const values = new Float32Array(patterns.length);
      convert(widen, patterns, values);
      const expected = Array.from(patterns, (bits) => decode(element, bits));
      expect(differences(values, expected)).toEqual([]);
    });

    it("rounds to even at, just below and just above the midpoint of every two neighbours", (context) => {
      if (element === "f16") needsCorrect(context, engine, "vcvtps2ph");
      const inputs: number[] = [];
      const expected: number[] = [];
      const cell = new Float32Array(1);
      const cellBits = new Int32Array(cell.buffer);
      for (let bits = 0; decode(element, bits) < Infinity; bits++) {
        const [lower, upper] = [decode(element, bits), decode(element, bits + 1)];
        const gap = upper < Infinity ? upper - lower : lower - decode(element, bits - 1);
        for (const nudge of [-1, 0, 1]) {
          cell[0] = lower + gap / 2;
          cellBits[0] += nudge;
          const nearest = nudge > 0 || (nudge === 0 && bits % 2 === 1) ? upper : lower;
          inputs.push(cell[0], -cell[0]);
          expected.push(nearest, -nearest);
        }
      }
      const nans = [0x7f800001, 0x7fffffff, 0xffffffff, 0xffc00000];
      const values = Float32Array.from([...inputs, Infinity, -Infinity, 3.4e38, 1e-45, ...nans]);
      new Uint32Array(values.buffer).set(nans, values.length - nans.length);
      expected.push(Infinity, -Infinity, Infinity, 0, NaN, NaN, NaN, NaN);

      const stored = new Uint16Array(values.length);
      convert(narrow, values, stored);
      const decoded = Array.from(stored, (bits) => decode(element, bits));
      expect(differences(decoded, expected)).toEqual([]);
      const narrowed = mapLanes(engine, [values], (k, x) => k.f32.narrow(x, element));
      expect(differences(new Float32Array(narrowed), expected)).toEqual([]);
    });
  });
});

it("WebAssembly reaches addresses beyond 2 GiB, by pointer, by constant and by offset", () => {
  const far = 3_038_874_944;
  const memory = new WebAssembly.Memory({ initial: Math.ceil(far / 65536) + 1, maximum: 65536, shared: true });
  const code = wasmTarget({ relaxed: false }).assemble((k) => {
    const values = k.f32.load("f32", at(k.argument(0), -16));
    k.f32.store("f32", at(k.word.of(0), far + 16), k.f32.add(values, 10));
    k.f32.store("f32", at(k.word.of(far + 32)), k.f32.add(values, 20));
  });
  const { exports } = new WebAssembly.Instance(new WebAssembly.Module(code.slice()), { env: { memory } });
  const floats = new Float32Array(memory.buffer, far, 12);
  floats.set([1, 2, 3, 4]);
  new DataView(memory.buffer).setBigInt64(far - 8, BigInt(far + 16), true);
  expect((exports.kernel as (args: number, scratch: number) => number)(far - 8, 0)).toBe(0);
  expect([...floats]).toEqual([1, 2, 3, 4, 11, 12, 13, 14, 21, 22, 23, 24]);
});
