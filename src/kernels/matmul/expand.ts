/**
 * Expands a packed cache block of quantised weights for the GEMM: to vectors that its dot product takes as they are, in
 * the order that it reads them. `ExpandedLayout` gives the stored form.
 */
import { roundUp } from "../../base/math.js";
import { type DType, LAYOUTS } from "../../dtypes/layout.js";
import type { Emitter, Ints, Target, Word } from "../language/emitter.js";
import { at, CACHE_LINE, ELEMENT_BYTES } from "../language/emitter.js";
import { nestCall, times } from "../loops.js";
import { subBlockCount, subBlockLength, withCentredQuants } from "../weights/format.js";
import type { GroupLayout, GroupScales, SubBlock, WeightVector } from "./int8-dot.js";
import { DOT_INT8_BY_LANE, groupLayout, MATMUL_INT8, packedGroups, sumScaleVectors } from "./int8-dot.js";
import { L1_PREFETCH_DISTANCE } from "./microkernel.js";
import type { BlockExtents, PackedBlock } from "./pack.js";

/** How many weights along K one iteration of the GEMM's innermost loop multiplies, if a group has so many. */
export const GEMM_UNROLL = 32;
const EXPAND_PREFETCH_DISTANCE = 2048;

/**
 * The layout of one expanded group of a panel. It is one strip, or for `smmla` a strip for each pair of columns. A
 * strip is its parts, then its scale, its min and its `sumScales`. A part is its weight vectors and then any sub-block
 * scale. Sizes and offsets count vectors.
 */
export interface ExpandedLayout {
  /** With the GEMM's dot product, and the format of the expanded quants. */
  readonly layout: GroupLayout;
  readonly strips: number;
  /** A part is a sub-block if the format has them, and otherwise at most `GEMM_UNROLL` weights. */
  readonly parts: number;
  /** The weight vectors in a part. */
  readonly operands: number;
  readonly partSize: number;
  /** The bytes of a row's activations that a part takes. */
  readonly partBytes: number;
  readonly scaleOffset: number;
  readonly minOffset: number;
  readonly sumScalesOffset: number;
  readonly stripSize: number;
  readonly size: number;
}

export function expandedLayout(target: Target, dtype: DType): ExpandedLayout {
  const layout = gemmLayout(target, dtype);
  const { format, dot } = layout;
  const strips = dot.step / 4;
  const length = Math.min(subBlockLength(format), GEMM_UNROLL);
  const parts = format.groupLength / length;
  const operands = (length * ELEMENT_BYTES[dot.element]) / dot.step;
  const partSize = operands + (format.subBlocks ? 1 : 0);
  const partBytes = format.subBlocks ? layout.subBlockBytes : operands * dot.step;
  const scaleOffset = parts * partSize;
  const minOffset = scaleOffset + 1;
  const sumScalesOffset = minOffset + (format.min ? 1 : 0);
  const stripSize = sumScalesOffset + sumScaleVectors(layout);
  const size = strips * stripSize;
  return {
    layout,
    strips,
    parts,
    operands,
    partSize,
    partBytes,
    scaleOffset,
    minOffset,
    sumScalesOffset,
    stripSize,
    size,
  };
}

/** A signed dot product takes centred quants, which leaves the GEMM no zero point to correct for. */
function gemmLayout(target: Target, dtype: DType): GroupLayout {
  const layout = groupLayout(target, dtype);
  if (target.int8Dot !== "signed") return layout;
  const centred = { ...layout, format: withCentredQuants(layout.format) };
  if (target.hasInt8Matmul) return { ...centred, dot: MATMUL_INT8 };
  return target.hasDotByLane ? { ...centred, dot: DOT_INT8_BY_LANE } : centred;
}

/** The size of one expanded column of B. */
export function expandedBytes(target: Target, dtype: DType, depth: number): number {
  const { layout, size } = expandedLayout(target, dtype);
  return (depth / layout.format.groupLength) * size * 4;
}

/** Expands a packed block into the scratch memory that follows it. */
export function expandToScratch(
  target: Target,
  dtype: DType,
  packed: PackedBlock,
  { batches, rows, depth }: BlockExtents,
): PackedBlock {
  const source = packed.panels;
  const start = roundUp(packed.scratchBytes, CACHE_LINE);
  const { lanes } = target;
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  const panelStep = lanes * expandedBytes(target, dtype, depth);
  const panels = Math.ceil(rows / lanes);
  const batchStep = panels * panelStep;
  const call = nestCall({
    key: `expand ${dtype}`,
    pointers: [source.start, start],
    loops: [
      { count: batches, steps: [source.batchStep, batchStep] },
      { count: panels, steps: [source.panelStep, panelStep] },
      { count: depth / blockLength, steps: [lanes * blockBytes, lanes * expandedBytes(target, dtype, blockLength)] },
    ],
    values: {},
    body: (k, [from, to]) => expandBlock(k, dtype, from, to),
  });
  return {
    calls: [...packed.calls, call],
    panels: { start, batchStep, panelStep, laneStep: 0, depthStep: 0 },
    scratchBytes: start + batches * batchStep,
  };
}

function expandBlock(k: Emitter, dtype: DType, from: Word, to: Word): void {
  const { lanes } = k.target;
  const expanded = expandedLayout(k.target, dtype);
  const { layout, strips, operands, partSize, scaleOffset, minOffset, sumScalesOffset, stripSize, size } = expanded;
  const { format } = layout;
  k.prefetch(at(from, EXPAND_PREFETCH_DISTANCE), lanes * LAYOUTS[dtype].blockBytes);
  for (const [index, group] of packedGroups(k, dtype, layout, from).entries()) {
    const store = (vector: number, inStrip: (strip: number) => Ints): void => {
      for (let strip = 0; strip < strips; strip++) {
        k.i32.store("i32", at(to, (index * size + strip * stripSize + vector) * lanes * 4), inStrip(strip));
      }
    };
    // A 2x2 fragment of C has its pair of columns twice.
    const storeScale = (vector: number, scale: Ints): void =>
      store(vector, (strip) => (strips === 1 ? scale : k.i32.zip(scale, scale, 2, strip)));
    // An operand of `smmla` has two consecutive quads of each column, which may be unpacked in either order.
    const unpaired = new Map<number, Ints>();
    const storeQuad = (start: number, quad: number, value: Ints): void => {
      const vector = start + Math.floor(quad / strips);
      const other = unpaired.get(vector);
      if (strips === 1) store(vector, () => value);
      else if (!other) unpaired.set(vector, value);
      else store(vector, (strip) => (quad % 2 ? k.i32.zip(other, value, 1, strip) : k.i32.zip(value, other, 1, strip)));
    };

    for (let part = 0; part < subBlockCount(format); part++) {
      const subBlock = group.subBlock(part);
      for (const { offset, weights } of subBlock.operands) storeQuad(part * partSize, offset / 4, weights);
      if (subBlock.multiplier) storeScale(part * partSize + operands, subBlock.multiplier());
    }
    storeScale(scaleOffset, k.i32.bitsOf(group.scale()));
    if (format.min) storeScale(minOffset, k.i32.bitsOf(group.min()));
    times(strips * sumScaleVectors(layout), (quad) => storeQuad(sumScalesOffset, quad, group.sumScales(quad)));
  }
}

/** Loads one strip of an expanded group. */
export interface StripReader extends GroupScales {
  /** Its weights are for the activations from the start of the first part. */
  part(index: number): SubBlock;
}

export function stripReader(k: Emitter, expanded: ExpandedLayout, panel: Word, strip = 0): StripReader {
  const { layout, operands, partSize, partBytes, scaleOffset, minOffset, sumScalesOffset, stripSize } = expanded;
  const offsetOf = (vector: number): number => (strip * stripSize + vector) * k.target.lanes * 4;
  const load = (vector: number): Ints => k.i32.load("i32", at(panel, offsetOf(vector)));
  function* operandsOf(part: number): Generator<WeightVector, void> {
    for (let index = 0; index < operands; index++) {
      const vector = part * partSize + index;
      if (k.target.tuning.aggressivePrefetch) k.prefetch(at(panel, offsetOf(vector) + L1_PREFETCH_DISTANCE.b));
      yield { offset: part * partBytes + index * layout.dot.step, weights: load(vector) };
    }
  }
  return {
    scale: () => k.f32.fromBits(load(scaleOffset)),
    min: () => k.f32.fromBits(load(minOffset)),
    sumScales: (vector) => load(sumScalesOffset + vector),
    part: (index) => ({
      operands: operandsOf(index),
      multiplier: layout.format.subBlocks && (() => load(index * partSize + operands)),
      biasOffset: layout.sums === "bias" ? index * partBytes + operands * layout.dot.step : undefined,
    }),
  };
}
