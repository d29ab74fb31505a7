// Hands the FFT primitive to kernels/fft/plan.ts: merges its batch axes, and chooses the one for the lanes.
import { mergeAxes } from "../../../graph/layout.js";
import type { Node } from "../../../graph/node.js";
import { fftWork, type Signals } from "../../../kernels/fft/plan.js";
import { type FftAttrs, fftOp, withPartsLast } from "../../../ops/fft.js";
import { pointerTo } from "../../operands.js";
import type { CpuRule } from "./context.js";

export const fftRule: CpuRule<FftAttrs> = {
  op: fftOp,
  supports: () => true,
  work(node, context) {
    const [x, roots] = node.inputs;
    const { axis, length, inverse, scale } = node.attrs;
    const layouts = [x, withPartsLast(node, node.attrs)];
    const ofBatch = (items: readonly number[]): number[] => items.slice(0, -1).toSpliced(axis, 1);
    const batchStrides = layouts.map(({ strides }) => ofBatch(strides));
    const merged = mergeAxes(ofBatch(x.shape), batchStrides);
    // The innermost axis that fills the lanes, or else the longest.
    const filled = merged.shape.map((extent) => Math.min(extent, context.target.lanes));
    const lanesAxis = filled.lastIndexOf(Math.max(...filled));
    const withLanesLast = (items: readonly number[], single: number): number[] =>
      lanesAxis < 0 ? [single] : [...items.toSpliced(lanesAxis, 1), items[lanesAxis]];

    const [input, output] = [x, node].map((side: Node, i): Signals => {
      const { shape, strides } = layouts[i];
      return {
        pointer: pointerTo(side, context),
        batchStrides: withLanesLast(merged.strides[i], 0),
        elements: shape[axis],
        elementStride: strides[axis],
        parts: shape[shape.length - 1],
        partStride: strides[shape.length - 1],
      };
    });
    const batch = withLanesLast(merged.shape, 1);
    const dtype = node.dtype as "f32" | "f64";
    const problem = { dtype, length, inverse, scale, batch, input, output, roots: pointerTo(roots, context) };
    return fftWork(context.target, problem, context.threads);
  },
};
