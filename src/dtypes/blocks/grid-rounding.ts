/** The two ways in which a grid type rounds a group of values at a given scale. */
import { NearestEntry } from "./nearest-entry.js";

/** A block's codes, and the level that they give each value. */
export class GridCodes {
  readonly entries = new Uint16Array(64);
  /** For each octet, its sign bits, or 1 if it is nudged down. */
  readonly signs = new Uint8Array(32);
  readonly levels = new Float32Array(256);
}

export interface GridRounding {
  readonly grid: Int8Array;
  readonly width: 4 | 8;
  /** Chooses codes for the block's values from `start` to `end`, each multiplied by `inverse`. */
  round(values: Float32Array, weights: Float32Array, start: number, end: number, inverse: number, to: GridCodes): void;
}

const point = new Float64Array(256);

/** For grids of magnitudes. With `evenSigns`, each octet must have an even number of negative values. */
export function signedRounding(grid: Int8Array, width: 4 | 8, evenSigns: boolean): GridRounding {
  const nearest = new NearestEntry(grid, width);
  return {
    grid,
    width,
    round(
      values: Float32Array,
      weights: Float32Array,
      start: number,
      end: number,
      inverse: number,
      to: GridCodes,
    ): void {
      for (let first = start; first < end; first += 8) {
        let signs = 0;
        let odd = 0;
        for (let i = 0; i < 8; i++) {
          const negative = Number(values[first + i] < 0);
          signs |= negative << i;
          odd ^= negative;
          point[first + i] = Math.abs(values[first + i]) * inverse;
        }
        if (evenSigns && odd) {
          const flipped = cheapestFlip(weights, first);
          signs ^= 1 << (flipped - first);
          point[flipped] *= -1;
        }
        to.signs[first >> 3] = signs;
        for (let at = first; at < first + 8; at += width, signs >>= width) {
          const entry = nearest.find(point, weights, at);
          to.entries[at / width] = entry;
          for (let i = 0; i < width; i++) to.levels[at + i] = grid[entry * width + i] * (1 - 2 * ((signs >> i) & 1));
        }
      }
    },
  };
}

/** The wrong sign adds 4 * weight * magnitude * level to the error, and the level will be the lowest. */
function cheapestFlip(weights: Float32Array, first: number): number {
  let cheapest = first;
  for (let i = first + 1; i < first + 8; i++) {
    if (weights[i] * point[i] < weights[cheapest] * point[cheapest]) cheapest = i;
  }
  return cheapest;
}

/** Every level of the ternary grid is moved up by an eighth, or down if `down` is 1. */
export function nudge(down: number): number {
  return (1 - 2 * down) / 8;
}

/** For the ternary grid. Each `span` values, at most 32, share a nudge. */
export function nudgedRounding(grid: Int8Array, span: number): GridRounding {
  const nearest = new NearestEntry(grid, 8);
  const entries = new Uint16Array(8);
  return {
    grid,
    width: 8,
    round(
      values: Float32Array,
      weights: Float32Array,
      start: number,
      end: number,
      inverse: number,
      to: GridCodes,
    ): void {
      for (let first = start; first < end; first += span) {
        let gainOfDown = 0;
        for (let down = 0; down < 2; down++) {
          for (let i = first; i < first + span; i++) point[i] = values[i] * inverse - nudge(down);
          for (let octet = 0; 8 * octet < span; octet++) {
            entries[2 * octet + down] = nearest.find(point, weights, first + 8 * octet);
            gainOfDown += (1 - 2 * down) * nearest.distance;
          }
        }
        const down = Number(gainOfDown > 0);
        for (let octet = 0, at = first; at < first + span; octet++, at += 8) {
          const entry = entries[2 * octet + down];
          to.entries[at >> 3] = entry;
          to.signs[at >> 3] = down;
          for (let i = 0; i < 8; i++) to.levels[at + i] = grid[8 * entry + i] + nudge(down);
        }
      }
    },
  };
}
