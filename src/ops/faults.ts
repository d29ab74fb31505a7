import { GgmlError } from "../base/errors.js";
import { formatShape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";

/** Thrown while running, by an op that was given an index it cannot use. The backend adds which node it was. */
export class IndexFault extends Error {
  readonly index: number;

  constructor(index: number) {
    super();
    this.index = index;
  }
}

/** Every op that takes run-time indices has them index the last axis but one of one input. */
export function indexError(node: Node, index: number): GgmlError {
  const isLength = node.op.name === "attention";
  const { shape } = node.inputs[isLength ? 1 : 0];
  const limit = shape[shape.length - 2];
  // A kernel that encodes rows reports one that it cannot by its index, which is in range.
  if (index >= 0 && index < limit) {
    const fault = `a value for row ${index} is not finite, or is too large for a block's scale`;
    return new GgmlError("ARGUMENT", `${node.userOp}: cannot quantise to ${node.dtype}: ${fault}`);
  }
  const reason = isLength
    ? `length ${index} is out of range for keys of shape ${formatShape(shape)}; it must be from 0 to ${limit}`
    : `index ${index} is out of range for an axis of size ${limit}`;
  return new GgmlError("INDEX", `${node.userOp}: ${reason}`);
}
