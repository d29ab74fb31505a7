// The result of `Program.profile`: step timings grouped by op and shape, as a table or a Chrome trace.
import { distinctReads, type TimedStep } from "../backends/profiler.js";
import { formatType } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import type { Step } from "../plan/step.js";

/** The totals of a run's steps that have the same ops, shapes and backend. */
export interface OpProfile {
  /** The fused ops, joined by `+`. A primitive that has a step of its own follows in brackets. */
  readonly name: string;
  /** Such as `f32 [8, 64], q4_0 [32, 64] -> f32 [8, 32]`. */
  readonly shapes: string;
  readonly backend: string;
  readonly count: number;
  readonly milliseconds: number;
  readonly flops: number;
  /** The bytes read and written, counting each operand and result once, whether or not it was in a cache. */
  readonly bytes: number;
  readonly gigaflopsPerSecond: number;
  readonly gigabytesPerSecond: number;
}

const MAX_NAME_WIDTH = 44;
const HEADINGS = ["ms", "share", "count", "GFLOP/s", "GB/s", "backend", "op", "shapes"];
const NUMBER_COLUMNS = 5;

function nameOf({ nodes }: Step): string {
  const own = nodes.filter(({ op, userOp }) => op.kind === "opaque" && op.name !== userOp);
  return [[...new Set(nodes.map(({ userOp }) => userOp))].join("+"), ...own.map(({ op }) => `(${op.name})`)].join(" ");
}

function shapesOf(step: Step): string {
  const list = (nodes: readonly Node[]): string => nodes.map(formatType).join(", ");
  return `${list(distinctReads(step))} -> ${list((step.epilogue ?? step).writes)}`.trim();
}

type OpTotals = Omit<OpProfile, "gigaflopsPerSecond" | "gigabytesPerSecond">;

function withRates(totals: OpTotals): OpProfile {
  const rate = (amount: number): number => (totals.milliseconds > 0 ? amount / totals.milliseconds / 1e6 : 0);
  return { ...totals, gigaflopsPerSecond: rate(totals.flops), gigabytesPerSecond: rate(totals.bytes) };
}

function aggregate(ops: readonly OpProfile[]): OpProfile {
  const sum = (key: "milliseconds" | "flops" | "bytes"): number => ops.reduce((total, op) => total + op[key], 0);
  const [milliseconds, flops, bytes] = [sum("milliseconds"), sum("flops"), sum("bytes")];
  return withRates({ ...ops[0], count: ops.length, milliseconds, flops, bytes });
}

/** Where the time of one run went. Printing it shows a table. */
export class Profile<Outputs = unknown> {
  /** What `run` would have returned. */
  readonly outputs: Outputs;
  /** The slowest first. */
  readonly ops: readonly OpProfile[];
  /** The time of all the steps. Planning, packing weights and copying inputs and outputs are not counted. */
  readonly milliseconds: number;
  readonly #steps: readonly { readonly start: number; readonly op: OpProfile }[];

  /** @internal */
  constructor(outputs: Outputs, steps: readonly TimedStep[]) {
    this.#steps = steps.map(({ step, start, ...measured }) => ({
      start: start - steps[0].start,
      op: withRates({ name: nameOf(step), shapes: shapesOf(step), backend: step.backend.name, count: 1, ...measured }),
    }));
    const groups = new Map<string, OpProfile[]>();
    for (const { op } of this.#steps) {
      const key = JSON.stringify([op.name, op.shapes, op.backend]);
      if (!groups.has(key)) groups.set(key, []);
      groups.get(key)?.push(op);
    }
    this.outputs = outputs;
    this.ops = [...groups.values()].map(aggregate).sort((a, b) => b.milliseconds - a.milliseconds);
    this.milliseconds = this.ops.reduce((total, op) => total + op.milliseconds, 0);
  }

  /** Each step in order, as JSON in the Trace Event Format, which Perfetto and chrome://tracing open. */
  toChromeTrace(): string {
    const traceEvents = this.#steps.map(({ start, op: { name, backend, milliseconds, count, ...args } }) => ({
      name,
      cat: backend,
      ph: "X",
      ts: start * 1000,
      dur: milliseconds * 1000,
      pid: 1,
      tid: 1,
      args,
    }));
    return JSON.stringify({ traceEvents });
  }

  toString(): string {
    const all = aggregate(this.#steps.map(({ op }) => op));
    const cells = (op: OpProfile): string[] => [
      op.milliseconds.toFixed(3),
      `${((100 * op.milliseconds) / (this.milliseconds || 1)).toFixed(1)}%`,
      String(op.count),
      op.flops === 0 ? "-" : op.gigaflopsPerSecond.toFixed(1),
      op.gigabytesPerSecond.toFixed(1),
      op.backend,
      op.name.length > MAX_NAME_WIDTH ? `${op.name.slice(0, MAX_NAME_WIDTH - 3)}...` : op.name,
      op.shapes,
    ];
    const rows = [HEADINGS, ...[...this.ops, { ...all, backend: "", name: "total", shapes: "" }].map(cells)];
    const widths = HEADINGS.map((_, i) => rows.reduce((widest, row) => Math.max(widest, row[i].length), 0));
    const align = (cell: string, i: number): string =>
      i < NUMBER_COLUMNS ? cell.padStart(widths[i]) : cell.padEnd(widths[i]);
    return rows.map((row) => row.map(align).join("  ").trimEnd()).join("\n");
  }

  [Symbol.for("nodejs.util.inspect.custom")](): string {
    return this.toString();
  }
}
