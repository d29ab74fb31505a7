// Matmul on the GPU, in f32 arithmetic, with weights in any float or quantised type. Operands are read in place.
//
// Up to 8 rows take a GEMV: a workgroup computes four columns, its invocations stride along K and apply each weight to
// every row, and a workgroup sum finishes each row. More rows, or weights that are not contiguous along K, take the
// tiled GEMM of gemm.ts.
import { elementCount, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import { times } from "../loops.js";
import type { Operand } from "../task.js";
import { Accessor, CHUNK, chunkDequantizer } from "./accessor.js";
import { type Dispatch, type DispatchContext, type GpuProblem, type Subproblem, splitToFit } from "./dispatch.js";
import { type GemmOperand, tiledGemm } from "./gemm.js";
import { GROUP, LOCAL, Shader, workgroupSum } from "./shader.js";

type MatmulOperands = Readonly<Record<"a" | "b" | "out", Operand>>;

/** The axes are `[...batch, M, N, K]`. The blocks of a quantised `b` run along K or along N. */
export type GpuMatmulProblem = GpuProblem<MatmulOperands>;

/** Up to this many rows, the matmul is bound by reading the weights, and staging them would gain nothing. */
const MAX_GEMV_ROWS = 8;
/** The columns of a GEMV workgroup, one for each component of a vec4. */
const COLUMNS = 4;

export function matmulDispatches(problem: GpuMatmulProblem, context: DispatchContext): Dispatch[] {
  const { b } = problem.operands;
  const isKContiguous = b.strides.at(-1) === 1;
  const grains = problem.shape.map(() => 1).with(isKContiguous ? -1 : -2, LAYOUTS[b.dtype].blockLength);
  const isGemv = isKContiguous && (problem.shape.at(-3) as number) <= MAX_GEMV_ROWS;
  return splitToFit(problem, grains, context.target).map((part) => {
    const shader = new MatmulShader(part, context);
    return isGemv ? shader.gemv() : shader.gemm();
  });
}

class MatmulShader {
  readonly #part: Subproblem<MatmulOperands>;
  readonly #shader: Shader;
  readonly #tensors: Readonly<Record<keyof MatmulOperands, Accessor>>;
  readonly #batch: readonly number[];

  constructor(part: Subproblem<MatmulOperands>, context: DispatchContext) {
    const { shape, operands } = part;
    const shader = new Shader(context);
    this.#part = part;
    this.#shader = shader;
    this.#batch = shape.slice(0, -3);
    this.#tensors = {
      a: new Accessor(shader, operands.a, shape),
      b: new Accessor(shader, operands.b, shape),
      out: new Accessor(shader, operands.out, shape, "write"),
    };
  }

  gemm(): Dispatch {
    const [m, n, k] = this.#part.shape.slice(-3);
    return tiledGemm(this.#shader, {
      batch: elementCount(this.#batch),
      setup: this.#setup(),
      m,
      n,
      k,
      a: this.#gemmOperand("a", (row, step) => this.#index("a", row, "0u", step)),
      b: this.#gemmOperand("b", (column, step) => this.#index("b", "0u", column, step)),
      store: (row, column, value) => this.#store(row, column, value),
    });
  }

  gemv(): Dispatch {
    const shader = this.#shader;
    const { a, b } = this.#tensors;
    const [m, n, k] = this.#part.shape.slice(-3);
    const { blockLength } = LAYOUTS[b.dtype];
    const size = k / blockLength < 64 ? 32 : 64;
    const perColumn = size / COLUMNS;
    const [across, paddedRows] = [Math.ceil(n / COLUMNS), 2 ** Math.ceil(Math.log2(m))];
    const [lastRow, lastColumn, end] = [m - 1, n - 1, k].map((each) => shader.parameter(each));
    const tile = shader.unravel(GROUP, [elementCount(this.#batch), across]);

    const activation = (step: string): string => a.load(this.#index("a", `min(row, ${lastRow})`, "0u", step));
    const forEachRow = (statements: string): string =>
      `for (var row = 0u; row < ${paddedRows}u; row++) {\n${statements}\n}`;
    const weight = this.#index("b", "0u", "column", "step");
    const quad = (i: number): string =>
      `dot(weights[${i}], vec4f(${times(4, (j) => activation(`step + ${4 * i + j}u`))}))`;
    // Adjacent invocations take the same chunk of different blocks, so that they do not diverge. Float weights are also
    // summed a chunk at a time, for accuracy.
    const loop = isQuantized(b.dtype)
      ? `for (var chunk = 0u; chunk < ${blockLength}u; chunk += ${CHUNK}u) {
          for (var step = lane * ${blockLength}u + chunk; step < ${end}; step += ${perColumn * blockLength}u) {
            let weights = ${chunkDequantizer(shader, b)}(${weight});
            ${forEachRow(`sums[row] += ${times(8, quad).join(" + ")};`)}
          }
        }`
      : `for (var start = 0u; start < ${end}; start += ${perColumn * CHUNK}u) {
          var partials = array<f32, ${paddedRows}>();
          for (var step = start + lane; step < min(start + ${perColumn * CHUNK}u, ${end}); step += ${perColumn}u) {
            let weight = ${b.load(weight)};
            ${forEachRow(`partials[row] = fma(weight, ${activation("step")}, partials[row]);`)}
          }
          ${forEachRow("sums[row] += partials[row];")}
        }`;
    const body = `${tile.code}
      let item = ${tile.coordinates[0]};
      let firstColumn = ${tile.coordinates[1]} * ${COLUMNS}u;
      ${this.#setup()}
      let own = ${LOCAL} / ${perColumn}u;
      let lane = ${LOCAL} % ${perColumn}u;
      let column = min(firstColumn + own, ${lastColumn});
      var sums = array<f32, ${paddedRows}>();
      ${loop}
      for (var row = 0u; row <= ${lastRow}; row++) {
        let spread = select(vec4f(), vec4f(sums[row]), vec4u(0, 1, 2, 3) == vec4u(own));
        let totals = ${workgroupSum(shader, "vec4f", size)}(spread, ${LOCAL});
        if (lane == 0u && firstColumn + own <= ${lastColumn}) { ${this.#store("row", "column", "totals[own]")} }
      }`;
    return shader.finish(size, elementCount(this.#batch) * across, body);
  }

  #setup(): string {
    const { code, coordinates } = this.#shader.unravel("item", this.#batch);
    const starts = Object.entries(this.#tensors).map(([name, each]) => `let ${name}Start = ${each.at(coordinates)};`);
    return [code, ...starts].join("\n");
  }

  #index(name: keyof MatmulOperands, row: string, column: string, step: string): string {
    return `${name}Start + ${this.#tensors[name].at([row, column, step], this.#batch.length)}`;
  }

  #gemmOperand(name: "a" | "b", index: (outer: string, step: string) => string): GemmOperand {
    const tensor = this.#tensors[name];
    const isKContiguous = this.#part.operands[name].strides.at(-1) === 1;
    if (isQuantized(tensor.dtype)) {
      const decode = chunkDequantizer(this.#shader, tensor);
      return { isKContiguous, yields: "chunk", load: (outer, step) => `${decode}(${index(outer, step)})` };
    }
    if (tensor.dtype === "f16" && this.#shader.target.hasF16) {
      return { isKContiguous, yields: "f16", load: (outer, step) => tensor.loadHalf(index(outer, step)) };
    }
    return { isKContiguous, yields: "f32", load: (outer, step) => tensor.load(index(outer, step)) };
  }

  /** A part that starts midway along K accumulates onto the earlier parts' result. */
  #store(row: string, column: string, value: string): string {
    const { out } = this.#tensors;
    const index = this.#index("out", row, column, "0u");
    return out.store(index, this.#part.origin.at(-1) === 0 ? value : `${out.load(index)} + ${value}`);
  }
}
