// Products with weights in any float or quantised type, which are read where they lie. All arithmetic is in f32.
import { elementCount, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import { times } from "../loops.js";
import { CHUNK, chunkDecoder, Elements } from "./accessor.js";
import { type Dispatch, inPieces, type Operand, type Piece, type Problem, type Setting } from "./dispatch.js";
import { type Side, tiledProduct } from "./gemm.js";
import { GROUP, LOCAL, Shader, workgroupSum } from "./shader.js";

type Operands = Readonly<Record<"a" | "b" | "out", Operand>>;

/** Its axes are `[...batch, rows, columns, depth]`. The blocks of a quantised `b` run along the depth or the columns. */
export type ProductProblem = Problem<Operands>;

/** With no more rows than this, reading the weights takes the time, and staging them would gain nothing. */
const MOST_STREAMED_ROWS = 8;
/** A workgroup of the streaming kernel takes as many columns as a vec4 holds. */
const COLUMNS = 4;

export function productDispatches(problem: ProductProblem, setting: Setting): Dispatch[] {
  const { b } = problem.operands;
  const runsAlongDepth = b.strides.at(-1) === 1;
  const grains = problem.shape.map(() => 1).with(runsAlongDepth ? -1 : -2, LAYOUTS[b.dtype].blockLength);
  const streams = runsAlongDepth && (problem.shape.at(-3) as number) <= MOST_STREAMED_ROWS;
  return inPieces(problem, grains, setting.target).map((piece) => {
    const product = new Product(piece, setting);
    return streams ? product.streamed() : product.tiled();
  });
}

class Product {
  readonly #piece: Piece<Operands>;
  readonly #shader: Shader;
  readonly #tensors: Readonly<Record<keyof Operands, Elements>>;
  readonly #batch: readonly number[];

  constructor(piece: Piece<Operands>, setting: Setting) {
    const { shape, operands } = piece;
    const shader = new Shader(setting);
    this.#piece = piece;
    this.#shader = shader;
    this.#batch = shape.slice(0, -3);
    this.#tensors = {
      a: new Elements(shader, operands.a, shape),
      b: new Elements(shader, operands.b, shape),
      out: new Elements(shader, operands.out, shape, "write"),
    };
  }

  tiled(): Dispatch {
    const [rows, columns, depth] = this.#piece.shape.slice(-3);
    return tiledProduct(this.#shader, {
      items: elementCount(this.#batch),
      setup: this.#setup(),
      rows,
      columns,
      depth,
      left: this.#side("a", (row, step) => this.#index("a", row, "0u", step)),
      right: this.#side("b", (column, step) => this.#index("b", "0u", column, step)),
      store: (row, column, value) => this.#store(row, column, value),
    });
  }

  /** The invocations that share a column take turns along it, and each weight that they read serves every row. */
  streamed(): Dispatch {
    const shader = this.#shader;
    const { a, b } = this.#tensors;
    const [rows, columns, depth] = this.#piece.shape.slice(-3);
    const { blockLength } = LAYOUTS[b.dtype];
    const size = depth / blockLength < 64 ? 32 : 64;
    const team = size / COLUMNS;
    const [across, held] = [Math.ceil(columns / COLUMNS), 2 ** Math.ceil(Math.log2(rows))];
    const [lastRow, lastColumn, end] = [rows - 1, columns - 1, depth].map((each) => shader.parameter(each));
    const place = shader.unravel(GROUP, [elementCount(this.#batch), across]);

    const activation = (step: string): string => a.load(this.#index("a", `min(row, ${lastRow})`, "0u", step));
    const forEachRow = (statements: string): string => `for (var row = 0u; row < ${held}u; row++) {\n${statements}\n}`;
    const weight = this.#index("b", "0u", "column", "step");
    const quad = (i: number): string =>
      `dot(weights[${i}], vec4f(${times(4, (j) => activation(`step + ${4 * i + j}u`))}))`;
    // Neighbours take the same part of different blocks, so that they run the same code. Floats too are summed a
    // chunk at a time, for accuracy.
    const walk = isQuantized(b.dtype)
      ? `for (var part = 0u; part < ${blockLength}u; part += ${CHUNK}u) {
          for (var step = member * ${blockLength}u + part; step < ${end}; step += ${team * blockLength}u) {
            let weights = ${chunkDecoder(shader, b)}(${weight});
            ${forEachRow(`sums[row] += ${times(8, quad).join(" + ")};`)}
          }
        }`
      : `for (var start = 0u; start < ${end}; start += ${team * CHUNK}u) {
          var partials = array<f32, ${held}>();
          for (var step = start + member; step < min(start + ${team * CHUNK}u, ${end}); step += ${team}u) {
            let weight = ${b.load(weight)};
            ${forEachRow(`partials[row] = fma(weight, ${activation("step")}, partials[row]);`)}
          }
          ${forEachRow("sums[row] += partials[row];")}
        }`;
    const body = `${place.code}
      let item = ${place.coordinates[0]};
      let firstColumn = ${place.coordinates[1]} * ${COLUMNS}u;
      ${this.#setup()}
      let own = ${LOCAL} / ${team}u;
      let member = ${LOCAL} % ${team}u;
      let column = min(firstColumn + own, ${lastColumn});
      var sums = array<f32, ${held}>();
      ${walk}
      for (var row = 0u; row <= ${lastRow}; row++) {
        let spread = select(vec4f(), vec4f(sums[row]), vec4u(0, 1, 2, 3) == vec4u(own));
        let totals = ${workgroupSum(shader, "vec4f", size)}(spread, ${LOCAL});
        if (member == 0u && firstColumn + own <= ${lastColumn}) { ${this.#store("row", "column", "totals[own]")} }
      }`;
    return shader.finish(size, elementCount(this.#batch) * across, body);
  }

  #setup(): string {
    const { code, coordinates } = this.#shader.unravel("item", this.#batch);
    const starts = Object.entries(this.#tensors).map(([name, each]) => `let ${name}Start = ${each.at(coordinates)};`);
    return [code, ...starts].join("\n");
  }

  #index(name: keyof Operands, row: string, column: string, step: string): string {
    return `${name}Start + ${this.#tensors[name].at([row, column, step], this.#batch.length)}`;
  }

  #side(name: "a" | "b", index: (outer: string, step: string) => string): Side {
    const tensor = this.#tensors[name];
    const runsAlongDepth = this.#piece.operands[name].strides.at(-1) === 1;
    if (isQuantized(tensor.dtype)) {
      const decode = chunkDecoder(this.#shader, tensor);
      return { runsAlongDepth, gives: "chunk", load: (outer, step) => `${decode}(${index(outer, step)})` };
    }
    if (tensor.dtype === "f16" && this.#shader.target.hasF16) {
      return { runsAlongDepth, gives: "f16", load: (outer, step) => tensor.loadHalf(index(outer, step)) };
    }
    return { runsAlongDepth, gives: "f32", load: (outer, step) => tensor.load(index(outer, step)) };
  }

  /** A piece that starts part way along the depth adds to what the pieces before it left. */
  #store(row: string, column: string, value: string): string {
    const { out } = this.#tensors;
    const index = this.#index("out", row, column, "0u");
    return out.store(index, this.#piece.origin.at(-1) === 0 ? value : `${out.load(index)} + ${value}`);
  }
}
