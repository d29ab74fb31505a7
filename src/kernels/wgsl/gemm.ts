// The tiled product under matmul and convolution. A workgroup stages 32 steps of depth for 64 rows and 64 columns in its
// own memory, and each invocation keeps a square of 4 x 4 sums in registers.
import { times } from "../loops.js";
import { CHUNK } from "./accessor.js";
import type { Dispatch } from "./dispatch.js";
import { GROUP, LOCAL, type Shader } from "./shader.js";

const [TILE, DEPTH, INVOCATIONS, UNROLL] = [64, CHUNK, 256, 4];

/** One operand, with an `outer` coordinate for its row or column. */
export interface Side {
  /** Which way its neighbours in memory lie. */
  readonly runsAlongDepth: boolean;
  /** `load` gives an f32, or an f16 that is staged as one, or the chunk of 32 that starts there. */
  readonly gives: "f32" | "f16" | "chunk";
  load(outer: string, depth: string): string;
}

export interface TiledProduct {
  /** How many products there are. The statements of `setup` see which, as `item`. */
  readonly items: number;
  readonly setup: string;
  readonly rows: number;
  readonly columns: number;
  readonly depth: number;
  readonly left: Side;
  readonly right: Side;
  store(row: string, column: string, value: string): string;
}

/** Runs of four are shuffled by depth, so that invocations which write down a column meet different banks. */
const slot = (outer: string, depth: string): string => `${depth} * ${TILE}u + ((${outer}) ^ ((${depth} & 15u) << 2u))`;

export function tiledProduct(shader: Shader, product: TiledProduct): Dispatch {
  const { items, setup, left, right, store } = product;
  const [down, across] = [product.rows, product.columns].map((extent) => Math.ceil(extent / TILE));
  const [rows, columns, depth] = [product.rows, product.columns, product.depth].map((each) => shader.parameter(each));
  const tile = shader.unravel(GROUP, [items, across, down]);
  for (const [name, { gives }] of Object.entries({ left, right })) {
    shader.declare(name, () => `var<workgroup> ${name}: array<${gives === "f16" ? "f16" : "f32"}, ${TILE * DEPTH}>;`);
  }
  const four = (name: string, first: string): string =>
    `vec4f(vec4(${times(4, (i) => `${name}[${slot(first, "step")} + ${i}u]`)}))`;
  const step = (next: number): string => `{
    let step = first + ${next}u;
    let a = ${four("left", "ownRow")};
    let b = ${four("right", "ownColumn")};
    ${times(4, (i) => `partial${i} = fma(vec4f(a[${i}]), b, partial${i});`).join("\n")}
  }`;
  // Each stage is summed apart, since one running total over the whole depth would lose accuracy.
  const steps = `${times(4, (i) => `var partial${i} = vec4f();`).join("\n")}
    for (var first = 0u; first < ${DEPTH}u; first += ${UNROLL}u) {\n${times(UNROLL, step).join("\n")}\n}
    ${times(4, (i) => `sums${i} += partial${i};`).join("\n")}`;
  const body = `${tile.code}
    let item = ${tile.coordinates[0]};
    let firstColumn = ${tile.coordinates[1]} * ${TILE}u;
    let firstRow = ${tile.coordinates[2]} * ${TILE}u;
    ${setup}
    let ownRow = 4u * (${LOCAL} / 16u);
    let ownColumn = 4u * (${LOCAL} % 16u);
    ${times(4, (i) => `var sums${i} = vec4f();`).join("\n")}
    for (var start = 0u; start < ${depth}; start += ${DEPTH}u) {
      ${staging("left", left, "firstRow", rows, depth)}
      ${staging("right", right, "firstColumn", columns, depth)}
      workgroupBarrier();
      if (firstRow + ownRow < ${rows} && firstColumn + ownColumn < ${columns}) {\n${steps}\n}
      workgroupBarrier();
    }
    var sums = array(sums0, sums1, sums2, sums3);
    for (var i = 0u; i < 16u; i++) {
      let row = firstRow + ownRow + i / 4u;
      let column = firstColumn + ownColumn + i % 4u;
      if (row < ${rows} && column < ${columns}) { ${store("row", "column", "sums[i / 4u][i % 4u]")} }
    }`;
  return shader.finish(INVOCATIONS, items * across * down, body);
}

/** What lies outside the operand is staged as zero. */
function staging(name: string, side: Side, first: string, extent: string, depth: string): string {
  const { runsAlongDepth, gives, load } = side;
  const fetch = (type: string): string => `var value = ${type}();
    if (${first} + outer < ${extent} && start + step < ${depth}) { value = ${load(`${first} + outer`, "start + step")}; }`;
  if (gives !== "chunk") {
    const [outer, step] = runsAlongDepth ? [`i / ${DEPTH}u`, `i % ${DEPTH}u`] : [`i % ${TILE}u`, `i / ${TILE}u`];
    return `for (var i = ${LOCAL}; i < ${TILE * DEPTH}u; i += ${INVOCATIONS}u) {
      let outer = ${outer};
      let step = ${step};
      ${fetch(gives)}
      ${name}[${slot("outer", "step")}] = value;
    }`;
  }
  const [outer, step] = runsAlongDepth ? [LOCAL, "0u"] : [`${CHUNK}u * (${LOCAL} / ${DEPTH}u)`, `${LOCAL} % ${DEPTH}u`];
  const place = runsAlongDepth ? slot("outer", "i") : slot("outer + i", "step");
  return `if (${LOCAL} < ${(TILE * DEPTH) / CHUNK}u) {
    let outer = ${outer};
    let step = ${step};
    ${fetch("array<vec4f, 8>")}
    for (var i = 0u; i < ${CHUNK}u; i++) { ${name}[${place}] = value[i / 4u][i % 4u]; }
  }`;
}
