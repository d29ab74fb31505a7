// The tiled GEMM under the GPU's matmul and convolution: C[M, N] = A[M, K] B[K, N].
//
// Layout: a workgroup of 256 invocations computes a 64 x 64 tile of C, and each invocation keeps 4 x 4 accumulators in
// registers. Operands are read through callbacks, so they may be strided, quantised or gathered.
//
// Loop order: for each block of 32 along K, the workgroup stages A and B in workgroup memory, swizzled against bank
// conflicts, and then each invocation accumulates its outer products.
import { times } from "../loops.js";
import { CHUNK } from "./accessor.js";
import type { Dispatch } from "./dispatch.js";
import { GROUP, LOCAL, type Shader } from "./shader.js";

const [TILE, BLOCK_K, INVOCATIONS, UNROLL] = [64, CHUNK, 256, 4];

/** A or B. `outer` is a row of A, or a column of B. */
export interface GemmOperand {
  /** Whether it is contiguous along K, which decides how invocations share its loads. */
  readonly isKContiguous: boolean;
  /** What `load` returns: an f32, an f16 that is staged as f16, or the dequantised chunk of 32 that starts there. */
  readonly yields: "f32" | "f16" | "chunk";
  load(outer: string, k: string): string;
}

export interface GpuGemm {
  /** How many GEMMs there are. The statements of `setup` see which one as `item`. */
  readonly batch: number;
  readonly setup: string;
  readonly m: number;
  readonly n: number;
  readonly k: number;
  readonly a: GemmOperand;
  readonly b: GemmOperand;
  store(row: string, column: string, value: string): string;
}

/** XOR-swizzles runs of four by `k`, so that invocations which write along K hit different banks. */
const swizzle = (outer: string, k: string): string => `${k} * ${TILE}u + ((${outer}) ^ ((${k} & 15u) << 2u))`;

export function tiledGemm(shader: Shader, gemm: GpuGemm): Dispatch {
  const { batch, setup, a, b, store } = gemm;
  const [down, across] = [gemm.m, gemm.n].map((extent) => Math.ceil(extent / TILE));
  const [m, n, k] = [gemm.m, gemm.n, gemm.k].map((each) => shader.parameter(each));
  const tile = shader.unravel(GROUP, [batch, across, down]);
  for (const [name, { yields }] of Object.entries({ tileA: a, tileB: b })) {
    const type = yields === "f16" ? "f16" : "f32";
    shader.declare(name, () => `var<workgroup> ${name}: array<${type}, ${TILE * BLOCK_K}>;`);
  }
  const four = (name: string, first: string): string =>
    `vec4f(vec4(${times(4, (i) => `${name}[${swizzle(first, "step")} + ${i}u]`)}))`;
  const step = (next: number): string => `{
    let step = first + ${next}u;
    let a = ${four("tileA", "ownRow")};
    let b = ${four("tileB", "ownColumn")};
    ${times(4, (i) => `partial${i} = fma(vec4f(a[${i}]), b, partial${i});`).join("\n")}
  }`;
  // Each block of K is summed separately, since one accumulator over all of K would lose accuracy.
  const steps = `${times(4, (i) => `var partial${i} = vec4f();`).join("\n")}
    for (var first = 0u; first < ${BLOCK_K}u; first += ${UNROLL}u) {\n${times(UNROLL, step).join("\n")}\n}
    ${times(4, (i) => `sums${i} += partial${i};`).join("\n")}`;
  const body = `${tile.code}
    let item = ${tile.coordinates[0]};
    let firstColumn = ${tile.coordinates[1]} * ${TILE}u;
    let firstRow = ${tile.coordinates[2]} * ${TILE}u;
    ${setup}
    let ownRow = 4u * (${LOCAL} / 16u);
    let ownColumn = 4u * (${LOCAL} % 16u);
    ${times(4, (i) => `var sums${i} = vec4f();`).join("\n")}
    for (var start = 0u; start < ${k}; start += ${BLOCK_K}u) {
      ${stageTile("tileA", a, "firstRow", m, k)}
      ${stageTile("tileB", b, "firstColumn", n, k)}
      workgroupBarrier();
      if (firstRow + ownRow < ${m} && firstColumn + ownColumn < ${n}) {\n${steps}\n}
      workgroupBarrier();
    }
    var sums = array(sums0, sums1, sums2, sums3);
    for (var i = 0u; i < 16u; i++) {
      let row = firstRow + ownRow + i / 4u;
      let column = firstColumn + ownColumn + i % 4u;
      if (row < ${m} && column < ${n}) { ${store("row", "column", "sums[i / 4u][i % 4u]")} }
    }`;
  return shader.finish(INVOCATIONS, batch * across * down, body);
}

/** Copies one block of an operand to workgroup memory, with zeros outside its bounds. */
function stageTile(name: string, operand: GemmOperand, first: string, extent: string, k: string): string {
  const { isKContiguous, yields, load } = operand;
  const fetch = (type: string): string => `var value = ${type}();
    if (${first} + outer < ${extent} && start + step < ${k}) { value = ${load(`${first} + outer`, "start + step")}; }`;
  if (yields !== "chunk") {
    const [outer, step] = isKContiguous ? [`i / ${BLOCK_K}u`, `i % ${BLOCK_K}u`] : [`i % ${TILE}u`, `i / ${TILE}u`];
    return `for (var i = ${LOCAL}; i < ${TILE * BLOCK_K}u; i += ${INVOCATIONS}u) {
      let outer = ${outer};
      let step = ${step};
      ${fetch(yields)}
      ${name}[${swizzle("outer", "step")}] = value;
    }`;
  }
  const [outer, step] = isKContiguous
    ? [LOCAL, "0u"]
    : [`${CHUNK}u * (${LOCAL} / ${BLOCK_K}u)`, `${LOCAL} % ${BLOCK_K}u`];
  const slot = isKContiguous ? swizzle("outer", "i") : swizzle("outer + i", "step");
  return `if (${LOCAL} < ${(TILE * BLOCK_K) / CHUNK}u) {
    let outer = ${outer};
    let step = ${step};
    ${fetch("array<vec4f, 8>")}
    for (var i = 0u; i < ${CHUNK}u; i++) { ${name}[${slot}] = value[i / 4u][i % 4u]; }
  }`;
}
