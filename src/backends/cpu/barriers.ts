import { bytesFor } from "../../dtypes/layout.js";
import { span } from "../../graph/layout.js";
import type { Node } from "../../graph/node.js";
import type { Segment } from "../backend.js";

interface Extent {
  readonly region: number;
  readonly start: number;
  readonly end: number;
}

/** Bounds the search, which is quadratic in this. */
const MOST_UNORDERED_EXTENTS = 128;

function collide(some: readonly Extent[], others: readonly Extent[]): boolean {
  return some.some((a) => others.some((b) => a.region === b.region && a.start < b.end && b.start < a.end));
}

/** For each step, whether it must wait for all before it: it touches what one since the last barrier wrote, or the reverse. */
export function barriers({ steps, locate }: Segment): boolean[] {
  const extentOf = (node: Node): Extent => {
    const { region, offset } = locate(node);
    const { start, end } = span(node);
    return { region, start: offset + bytesFor(node.dtype, start), end: offset + bytesFor(node.dtype, end) };
  };
  let read: Extent[] = [];
  let written: Extent[] = [];
  return steps.map((step) => {
    const reads = step.reads.map(extentOf);
    const writes = step.writes.map(extentOf);
    const isCrowded = read.length + written.length > MOST_UNORDERED_EXTENTS;
    const waits = isCrowded || collide(reads, written) || collide(writes, written) || collide(writes, read);
    read = waits ? reads : read.concat(reads);
    written = waits ? writes : written.concat(writes);
    return waits;
  });
}
