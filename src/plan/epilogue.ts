// Epilogue fusion. A matmul or a convolution (the anchor) takes in the elementwise step that first reads its result. The
// backend then applies that step to each block of the result as soon as the block is finished, while it is in cache.
// The rule looks only at layouts, so it serves any bias, activation, residual or gate, at any number of rows.

import { elementCount } from "../dtypes/layout.js";
import { broadcastStrides, denseStrides, type Layout, reshapeStrides, type Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { NodeMap } from "../graph/node-map.js";
import { allOperands, baseOf, type Domain, type Step, type Tiling } from "./step.js";

/** As many as an LSTM has gates. More would leave each task only a few columns of each. */
const MAX_COLUMN_GROUPS = 4;
/** The commit phase ignores aborts, so an anchor that joins it must be brief: some tens of milliseconds on a core. */
const MAX_COMMITTED_FLOPS = 2 ** 32;

/**
 * Merges each anchor with its epilogue, at the epilogue's position.
 * @param kept The nodes that must be stored to memory.
 */
export function fuseEpilogues(steps: readonly Step[], kept: ReadonlySet<Node>, committed: ReadonlySet<Node>): Step[] {
  const lastReaders = new NodeMap<Step>();
  for (const step of steps) for (const { storage } of allOperands(step)) lastReaders.set(storage, step);
  const isLastUse = (node: Node, step: Step): boolean => lastReaders.get(node) === step && !kept.has(node);

  const fused: Step[] = [];
  /** The index of the step that can still be delayed. Only maps that do not read it have come since. */
  let waiting = -1;
  for (const step of steps) {
    const anchor = waiting < 0 ? undefined : fused[waiting];
    const readsAnchor = step.reads.some(({ storage }) => storage === anchor?.nodes[0]);
    const merged = anchor && readsAnchor && merge(anchor, step, isLastUse(anchor.nodes[0], step), committed);
    if (merged) fused.splice(waiting, 1);
    fused.push(merged || step);
    // Delaying an anchor past another would keep its operands alive; past an update, it could force a copy of one.
    if (step.domain === undefined) waiting = fused.length - 1;
    else if (readsAnchor || baseOf(step)) waiting = -1;
  }
  return fused;
}

function merge(anchor: Step, map: Step, isLastUse: boolean, committed: ReadonlySet<Node>): Step | undefined {
  const { backend, domain } = map;
  if (backend !== anchor.backend || domain === undefined || domain.reduced || baseOf(map)) return undefined;
  const [node] = anchor.nodes;
  const tiling = backend.tilingOf?.(node);
  const shape = tiling && epilogueShape(node, tiling, map, domain);
  if (shape === undefined) return undefined;
  // An epilogue that joins groups of columns cannot overwrite them, so they are best never stored.
  const writes = isLastUse && elementCount(shape) < node.size ? map.writes : [...map.writes, node];
  if (writes.some((result) => committed.has(result)) && !canCommit(node)) return undefined;
  return {
    backend,
    nodes: [node, ...map.nodes],
    domain: undefined,
    reads: [...anchor.reads, ...map.reads.filter(({ storage }) => storage !== node)],
    writes,
    epilogue: { ...map, domain, shape },
  };
}

/** An anchor that read intermediate values would keep them alive until the commit phase. */
function canCommit(node: Node): boolean {
  const { flops = 0 } = node.op.cost?.(node, () => new Float64Array()) ?? {};
  return flops <= MAX_COMMITTED_FLOPS && node.inputs.every(({ storage }) => storage.op.kind === "leaf");
}

/** The map's domain on the anchor's axes; undefined if a block of the anchor's result is not a box of that domain. */
function epilogueShape(node: Node, tiling: Tiling, map: Step, domain: Domain): Shape | undefined {
  const columns = tiling.shape[tiling.shape.length - 1];
  const groups = node.size / elementCount(domain.shape);
  const width = columns / groups;
  const canGroup = Number.isInteger(groups) && groups <= MAX_COLUMN_GROUPS && width % (tiling.columnGrain ?? 0) === 0;
  if (groups !== 1 && !canGroup) return undefined;

  const shape = tiling.shape.with(-1, width);
  const own = denseStrides(tiling.shape);
  const fits = (operand: Node): boolean => {
    const strides = stridesOn(shape, domain, operand);
    if (strides === undefined || operand.storage !== node) return strides !== undefined;
    const isInOrder = strides.every((stride, axis) => shape[axis] === 1 || stride === own[axis]);
    return isInOrder && operand.offset % width === 0 && operand.offset < columns;
  };
  return map.reads.every(fits) ? shape : undefined;
}

/** An operand's strides when the domain is reshaped to `shape`; undefined if that would take a copy. */
function stridesOn(shape: Shape, domain: Domain, operand: Layout): number[] | undefined {
  return reshapeStrides({ shape: domain.shape, strides: broadcastStrides(operand, domain.shape), offset: 0 }, shape);
}
