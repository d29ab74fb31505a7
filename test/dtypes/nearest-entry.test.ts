import { expect, test } from "vitest";
import { iq1sGrid, iq2sGrid, iq2xsGrid, iq2xxsGrid, iq3sGrid, iq3xxsGrid } from "../../src/dtypes/blocks/codebooks.js";
import { GridIndex } from "../../src/dtypes/blocks/grid-search.js";

test.each([
  ["iq1s", iq1sGrid, 8],
  ["iq2xxs", iq2xxsGrid, 8],
  ["iq2xs", iq2xsGrid, 8],
  ["iq2s", iq2sGrid, 8],
  ["iq3xxs", iq3xxsGrid, 4],
  ["iq3s", iq3sGrid, 4],
] as const)("the search of %s finds what trying every entry does", (_, unpack, width) => {
  const grid = unpack();
  const [least, greatest] = [Math.min(...grid), Math.max(...grid)];
  const length = 100 * width;
  const point = Float64Array.from({ length }, (_, i) => least + (greatest - least) * (0.5 + 0.7 * Math.sin(i * i)));
  const weights = Float32Array.from({ length }, (_, i) => 30 ** Math.cos(i * i * i));
  const nearest = new GridIndex(grid, width);
  for (let first = 0; first < length; first += width) {
    const distances = new Float64Array(grid.length / width).map((_, entry) => {
      let sum = 0;
      for (let i = 0; i < width; i++) sum += weights[first + i] * (point[first + i] - grid[entry * width + i]) ** 2;
      return sum;
    });
    const shortest = Math.min(...distances);
    expect(nearest.find(point, weights, first)).toBe(distances.indexOf(shortest));
    expect(nearest.distance / shortest).toBeCloseTo(1, 10);
  }
});
