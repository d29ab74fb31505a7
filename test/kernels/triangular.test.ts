// Triangular solves of systems that are made from their solutions. Small whole numbers keep every step exact.
import { grad, solveTriangular, tensor } from "ggml-ts";
import { expect, test } from "vitest";
import { Dice } from "../support/dice.js";
import { evaluateGuarded } from "../support/guarded-backend.js";
import { everyTarget } from "../support/kernels.js";

const CASES = [
  { batch: 3, size: 1, columns: 1, upper: false, unitriangular: false },
  { batch: 2, size: 11, columns: 83, upper: true, unitriangular: false },
  { batch: 5, size: 16, columns: 9, upper: false, unitriangular: true },
  { batch: 1, size: 262, columns: 2, upper: true, unitriangular: true },
  { batch: 1, size: 262, columns: 17, upper: false, unitriangular: false },
];

test.each(CASES)("$batch of $size by $columns, upper $upper, unit $unitriangular", async (each) => {
  const { batch, size, columns, ...options } = each;
  const dice = new Dice(size);
  const isRead = (row: number, column: number): boolean =>
    row === column ? !options.unitriangular : column > row === options.upper;
  const positionOf = (i: number, width: number): number[] => [
    Math.floor(i / width / size),
    Math.floor(i / width) % size,
    i % width,
  ];
  const a = dice.integers([batch, size, size]).data.map((value, i) => {
    const [, row, column] = positionOf(i, size);
    if (!isRead(row, column)) return Number.NaN;
    return row === column ? dice.pick([-3, 1, 2, 7]) : value;
  });
  const shape = [batch, size, columns];
  /** `a x`, or with the transpose of `a`. */
  const times = (x: number[], isTransposed: boolean): number[] =>
    x.map((_, i) => {
      const [item, index, column] = positionOf(i, columns);
      let total = options.unitriangular ? x[i] : 0;
      for (let k = 0; k < size; k++) {
        const [row, other] = isTransposed ? [k, index] : [index, k];
        if (isRead(row, other))
          total += a[(item * size + row) * size + other] * x[(item * size + k) * columns + column];
      }
      return total;
    });
  const [x, dB] = [dice.integers(shape).data, dice.integers(shape).data];
  const dA = a.map((_, i) => {
    const [item, row, column] = positionOf(i, size);
    let total = 0;
    for (let k = 0; k < columns && isRead(row, column); k++)
      total -= dB[(item * size + row) * columns + k] * x[(item * size + column) * columns + k];
    return total;
  });

  const operands = [tensor({ data: a, shape: [batch, size, size] }), tensor({ data: times(x, false), shape })];
  const solved = solveTriangular(operands[0], operands[1], options);
  const gradients = grad(solved.mul(tensor({ data: times(dB, true), shape })).sum(), operands);
  for (const engine of everyTarget) {
    const actual = await evaluateGuarded(engine, [solved, ...gradients], 3);
    // Text does not tell zero from minus zero.
    expect(actual.map(String), engine.target.name).toEqual([x, dA, dB].map(String));
  }
});
