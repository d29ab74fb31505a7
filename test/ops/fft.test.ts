// Fourier transforms against their definition, at lengths and in layouts that take each path through ops/fft.ts and the
// kernel. PyTorch's fixtures cover the options and the gradients.
import { irfft, rfft, stft, type Tensor, zeros } from "ggml-ts";
import { expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";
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

const SIZES: [path: string, dtype: "f32" | "f64", rows: number, length: number][] = [
  ["radices 8 and 5, with a tail of rows", "f32", 19, 400],
  ["radices 8 and 4", "f32", 8, 256],
  ["an odd length", "f32", 3, 3 * 7 * 13],
  ["several tasks", "f32", 70, 128],
  ["Bluestein", "f32", 3, 401],
  ["Bluestein, for an even length", "f32", 2, 2 * 67],
  ["four steps", "f32", 1, 4200],
  ["four steps, for an odd length", "f32", 2, 3 ** 7],
  ["Bluestein in four steps", "f32", 1, 1409],
  ["radices 4, 3 and 5", "f64", 5, 120],
  ["Bluestein in four steps", "f64", 1, 1409],
];

await describeEachDevice((device) => {
  test.each(SIZES)("%s: %s [%i, %i]", async (_, dtype, rows, length) => {
    const random = randomSource(length);
    const data = (dtype === "f32" ? Float32Array : Float64Array).from({ length: rows * length }, () => random() - 0.5);
    const program = device.compile((x: Tensor) => ({ spectrum: rfft(x), signal: irfft(rfft(x), { n: length }) }));
    const { spectrum, signal } = await program.run({ data, shape: [rows, length], dtype });

    const bins = Math.floor(length / 2) + 1;
    expect(spectrum.shape).toEqual([rows, bins, 2]);
    const errors = Array.from({ length: CHECKED_BINS }, (_, i) => {
      const [row, bin] = [rows - 1 - (i % rows), Math.round((i * (bins - 1)) / (CHECKED_BINS - 1))];
      const exact = exactBin(data.subarray(row * length, (row + 1) * length), bin);
      return Math.hypot(...exact.map((part, j) => spectrum.data[2 * (row * bins + bin) + j] - part));
    });
    expect(Math.max(...errors) / Math.sqrt(length)).toBeLessThan(TOLERANCES[dtype]);
    expect(Math.max(...data.map((value, i) => Math.abs(value - signal.data[i])))).toBeLessThan(TOLERANCES[dtype]);
    // The angle of a negative real bin depends on the sign of this zero.
    expect([spectrum.data[1], spectrum.data[length % 2 === 0 ? length + 1 : 1]]).toEqual([0, 0]);
  });

  test("a NaN stays in its own signal", async () => {
    const data = new Float32Array(9 * 16).fill(1).with(16 * 4 + 3, Number.NaN);
    const { data: spectra } = await device.compile((x: Tensor) => rfft(x)).run({ data, shape: [9, 16] });
    const hasNaN = Array.from({ length: 9 }, (_, row) => spectra.subarray(18 * row, 18 * row + 18).some(Number.isNaN));
    expect(hasNaN).toEqual(hasNaN.map((_, row) => row === 4));
  });

  test("a batch of no signals has no spectra", async () => {
    const results = await device.evaluate([rfft(zeros([0, 67])), irfft(zeros([0, 3, 2])), stft(zeros([0, 9]), 4)]);
    expect(results.map(({ shape }) => shape.join())).toEqual(["0,34,2", "0,4", "0,3,10,2"]);
  });
});
