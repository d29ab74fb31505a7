/** The CPU backends' `Packing`: which uses of a frozen weight can read it packed, and how to pack and unpack it. */
import { elementCount } from "../../dtypes/layout.js";
import type { Shape } from "../../graph/layout.js";
import type { Node } from "../../graph/node.js";
import { withSharedKernels } from "../../kernels/loops.js";
import { packInPlace, unpackPanels } from "../../kernels/matmul/pack.js";
import { hasMatmul } from "../../kernels/matmul/strategy.js";
import type { Work } from "../../kernels/task.js";
import { isWinogradWeight } from "../../kernels/winograd/plan.js";
import type { Packing } from "../backend.js";
import type { Engine } from "./engine.js";
import { ruleFor } from "./steps/rules.js";
import { CpuExecutable } from "./threads/job.js";

/** A Winograd convolution's weight is packed as a matrix with a row for each output channel. */
function rowLength(shape: Shape): number {
  return elementCount(shape.slice(isWinogradWeight(shape) ? 1 : -1));
}

/** Whether each matrix of a view consists of whole rows of its storage, and starts at a panel. */
function coversPanels({ shape, strides, offset, storage }: Node, rowsPerPanel: number): boolean {
  const depth = rowLength(storage.shape);
  const fits = (extent: number, axis: number): boolean => {
    const fromEnd = shape.length - axis;
    if (fromEnd === 1) return extent === depth && (extent === 1 || strides[axis] === 1);
    return extent === 1 || (fromEnd === 2 ? strides[axis] === depth : strides[axis] % (rowsPerPanel * depth) === 0);
  };
  return shape.length >= 2 && offset % (rowsPerPanel * depth) === 0 && shape.every(fits);
}

function createPacking(engine: Engine): Packing {
  const { target } = engine;
  const packing: Packing = {
    rowLength,
    panelRows: (dtype, shape) =>
      hasMatmul(dtype) && shape.length >= 2 && elementCount(shape) > 0 ? target.lanes : undefined,
    preference(node, input) {
      const rule = ruleFor(node);
      if (rule?.weight?.input !== input || !rule.supports(node)) return "plain";
      const weight = rule.weight.matrix ? rule.weight.matrix(node) : node.inputs[input];
      const rows = weight && packing.panelRows(weight.dtype, weight.storage.shape);
      if (!weight || !rows || !coversPanels(weight, rows)) return "plain";
      return rule.weight.wantsPacked ? "packed" : "either";
    },
    *packer(weights, threads) {
      // Layers repeat their shapes, so a few lists of tasks serve every weight.
      const byShape = new Map<string, Work>();
      const stages = weights.map(({ dtype, shape }, region) => {
        const key = `${dtype} ${shape}`;
        const depth = rowLength(shape);
        const matrix = { dtype, pointer: { region: 0, offset: 0 }, rows: elementCount(shape) / depth, depth };
        const work = byShape.get(key) ?? withSharedKernels(() => packInPlace(target, matrix, threads));
        byShape.set(key, work);
        return { work: { ...work, bases: [{ region, offset: 0 }] }, barrier: false };
      });
      yield* engine.kernels.warmUp(byShape.values());
      return new CpuExecutable(engine, stages, { threads });
    },
    unpack: (dtype, depth, packed, plain) => unpackPanels(target, dtype, depth, packed, plain),
  };
  return packing;
}

const packings = new Map<Engine, Packing>();

/** Memoised, so that devices which share an engine recognise each other's packed weights. */
export function packingFor(engine: Engine): Packing {
  if (!packings.has(engine)) packings.set(engine, createPacking(engine));
  return packings.get(engine) as Packing;
}
