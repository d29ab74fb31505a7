// Fourier transforms against their definition, at lengths and in layouts that take each path through ops/fft.ts and the
// kernel. PyTorch's fixtures cover the options and the gradients.
import { irfft, rfft, stft, type Tensor, tensor, zeros } from "ggml-ts";
import { describe, expect, test } from "vitest";
import { evaluateGuarded } from "../support/guarded-backend.js";
import { everyTarget } from "../support/kernels.js";
import { randomSource } from "../support/lanes.js";

const TOLERANCES = { f32: 2e-6, f64: 1e-14 };
const CHECKED_BINS = 12;

/** One bin of the DFT, by a compensated sum. */
function exactBin(signal: ArrayLike<number>, bin: number): number[] {
  return [Math.cos, Math.sin].map((wave) => {
    let [sum, error] = [0, 0];
    for (let i = 0; i < signal.length; i++) {
      const term = signal[i] * wave((-2 * Math.PI * ((i * bin) % signal.length)) / signal.length) + error;
      error = sum - (sum + term) + term;
      sum += term;
    }
    return sum;
  });
}

type Size = [path: string, dtype: "f32" | "f64", rows: number, length: number];

const SHORT: Size[] = [
  ["radices 8 and 5, with a tail of rows", "f32", 19, 80],
  ["radices 8 and 4", "f32", 16, 64],
  ["radix 2", "f32", 2, 12],
  ["an odd length", "f32", 3, 3 * 13],
  ["Bluestein", "f32", 2, 67],
  ["radices 4 and 3", "f64", 9, 24],
];
const LONG: Size[] = [
  ["several tasks", "f32", 70, 400],
  ["the largest radix", "f32", 1, 61],
  ["Bluestein, for an even length", "f32", 2, 2 * 67],
  ["four steps", "f32", 1, 4200],
  ["four steps, for an odd length", "f32", 2, 3 ** 7],
  ["Bluestein in four steps", "f64", 1, 1409],
];

const transposed = (x: Tensor): Tensor => x.transpose(0, 1);
const gapped = (x: Tensor): Tensor =>
  x
    .unsqueeze(-1)
    .expand([...x.shape, 3])
    .contiguous()
    .select(-1, 1);
const reordered = (x: Tensor, first: number, second: number): Tensor =>
  x.transpose(first, second).contiguous().transpose(first, second);

describe.each(everyTarget.map((engine) => ({ engine, name: engine.target.name })))("$name", ({ engine }) => {
  const isEmulated = engine.name !== "native" && engine.name !== "wasm";

  test.each(isEmulated ? SHORT : [...SHORT, ...LONG])("%s: %s [%i, %i]", async (_, dtype, rows, n) => {
    const random = randomSource(n);
    const data = (dtype === "f32" ? Float32Array : Float64Array).from({ length: rows * n }, () => random() - 0.5);
    const x = tensor({ data, shape: [rows, n], dtype });
    const [spectrum, signal] = await evaluateGuarded(engine, [rfft(x), irfft(rfft(x), { n })], 3);

    const bins = Math.floor(n / 2) + 1;
    const errors = Array.from({ length: CHECKED_BINS }, (_, i) => {
      const [row, bin] = [rows - 1 - (i % rows), Math.round((i * (bins - 1)) / (CHECKED_BINS - 1))];
      const exact = exactBin(data.subarray(row * n, (row + 1) * n), bin);
      return Math.hypot(...exact.map((part, j) => spectrum[2 * (row * bins + bin) + j] - part));
    });
    expect(Math.max(...errors) / Math.sqrt(n)).toBeLessThan(TOLERANCES[dtype]);
    expect(Math.max(...data.map((value, i) => Math.abs(value - signal[i])))).toBeLessThan(TOLERANCES[dtype]);
    // The angle of a negative real bin depends on the sign of this zero.
    expect([spectrum[1], spectrum[n % 2 === 0 ? n + 1 : 1]]).toEqual([0, 0]);
  });

  test.each([20, 9])("every layout gives the same bits, at length %i", async (n) => {
    const x = tensor({ data: Float32Array.from({ length: 19 * n }, randomSource(n)), shape: [19, n] });
    const z = rfft(x);
    const spectra = [z, rfft(gapped(x)), transposed(rfft(transposed(reordered(x, 0, 1)), { axis: 0 }))];
    const signals = [z, gapped(z), reordered(z, 1, 2)].map((each) => irfft(each, { n }));
    signals.push(transposed(irfft(transposed(reordered(z, 0, 1)), { n, axis: 0 })));
    for (const outputs of [spectra, signals]) {
      const [first, ...others] = await evaluateGuarded(engine, outputs, 1);
      for (const other of others) expect(other).toEqual(first);
    }
  });

  test("a NaN stays in its own signal", async () => {
    const data = new Float32Array(9 * 16).fill(1).with(16 * 4 + 3, Number.NaN);
    const [spectra] = await evaluateGuarded(engine, [rfft(tensor({ data, shape: [9, 16] }))], 1);
    const hasNaN = Array.from({ length: 9 }, (_, row) => spectra.slice(18 * row, 18 * row + 18).some(Number.isNaN));
    expect(hasNaN).toEqual(hasNaN.map((_, row) => row === 4));
  });
});

test("a batch of no signals has no spectra", () => {
  const results = [rfft(zeros([0, 67])), irfft(zeros([0, 3, 2])), stft(zeros([0, 9]), 4)];
  expect(results.map(({ shape }) => shape.join())).toEqual(["0,34,2", "0,4", "0,3,10,2"]);
});
