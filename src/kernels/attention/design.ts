import { roundUp } from "../../base/math.js";
import { type DType, isQuantized } from "../../dtypes/layout.js";
import { CACHE_LINE, type FloatElement, type Target } from "../language/emitter.js";
import type { AttentionProblem } from "./problem.js";

/** How many keys take part in each step of the softmax. */
export const BLOCK = 64;
export const PANEL_VECTORS = 2;
export const SCORE_ROW_BYTES = BLOCK * 4;

const MOST_DIRECT_ROWS = 8;
const TALLEST_DIRECT_TILE = 4;

/** All that a kernel's code depends on. A row is one query of one head. */
export interface Design {
  readonly depth: number;
  readonly width: number;
  readonly keyType: DType;
  readonly valueType: DType;
  readonly maskType: FloatElement | undefined;
  readonly hasMaskScales: boolean;
  readonly hasSoftcap: boolean;
  readonly hasSinks: boolean;
  /** Whether enough rows share each block to repay rearranging it in scratch. Otherwise it is read where it lies. */
  readonly staged: boolean;
  /** How many rows share each load of a key or a value. A row's result does not depend on it. */
  readonly tileRows: number;
}

export function rowsPerGroup({ heads, groups, queries }: AttentionProblem): number {
  return (heads / groups) * queries;
}

export function isStaged(problem: AttentionProblem): boolean {
  return rowsPerGroup(problem) > MOST_DIRECT_ROWS;
}

/** Whether the sums of a tile fit in registers, with the factors of one step. */
export function tileFits(target: Target, rows: number, vectors: number): boolean {
  const factors = target.hoistsLoads ? rows + vectors : Math.min(rows, vectors) + 1;
  return rows * vectors + factors <= target.vectorRegisters;
}

export function stagedTileRows(target: Target): number {
  let rows = 1;
  while (tileFits(target, rows + 1, PANEL_VECTORS)) rows++;
  return rows;
}

/** The kernel for a call that takes so many of a group's rows. */
export function chooseDesign(target: Target, problem: AttentionProblem, rows: number): Design {
  const staged = isStaged(problem);
  return {
    depth: problem.depth,
    width: problem.width,
    keyType: problem.k.dtype,
    valueType: problem.v.dtype,
    maskType: problem.mask?.dtype,
    hasMaskScales: problem.maskScales !== undefined,
    hasSoftcap: problem.softcap !== 0,
    hasSinks: problem.sinks !== undefined,
    staged,
    tileRows: staged ? stagedTileRows(target) : Math.ceil(rows / Math.ceil(rows / TALLEST_DIRECT_TILE)),
  };
}

/** Where each named part starts, and the size of the whole. */
type Offsets<Name extends string> = Readonly<Record<Name | "bytes", number>>;

export interface Layout {
  /** The elements across a panel of a staged block. */
  readonly panel: number;
  /** What a row carries from block to block. `largest`, `total` and `decay` are vectors, and the last three words. */
  readonly row: Offsets<"q" | "mixed" | "largest" | "total" | "decay" | "limit" | "query" | "head">;
  /** The rows follow these. */
  readonly scratch: Offsets<
    "scores" | "partialScores" | "keyPanels" | "valuePanels" | "convertedKeys" | "decodedKeys" | "decodedValues"
  >;
}

function placed<Name extends string>(sizes: Record<Name, number>): Offsets<Name> {
  const offsets: Record<string, number> = {};
  let bytes = 0;
  for (const [name, size] of Object.entries<number>(sizes)) {
    offsets[name] = bytes;
    bytes += size;
  }
  return { ...offsets, bytes: roundUp(bytes, CACHE_LINE) } as Offsets<Name>;
}

export function layOut({ lanes }: Target, { depth, width, keyType, valueType, staged, tileRows }: Design): Layout {
  const panel = PANEL_VECTORS * lanes;
  const vector = lanes * 4;
  const [q, mixed] = [depth, width].map((size) => roundUp(size, panel) * 4);
  const stagedKeys = staged ? BLOCK : 0;
  return {
    panel,
    row: placed({ q, mixed, largest: vector, total: vector, decay: vector, limit: 4, query: 4, head: 4 }),
    scratch: placed({
      scores: tileRows * SCORE_ROW_BYTES,
      partialScores: staged ? 0 : tileRows * BLOCK * vector,
      keyPanels: stagedKeys * q,
      valuePanels: stagedKeys * mixed,
      convertedKeys: stagedKeys * q,
      decodedKeys: isQuantized(keyType) ? BLOCK * depth * 4 : 0,
      decodedValues: isQuantized(valueType) ? BLOCK * width * 4 : 0,
    }),
  };
}
