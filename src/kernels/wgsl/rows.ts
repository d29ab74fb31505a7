// Reading and writing rows at indices that are data, and decoding quantised rows.
import { elementCount, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import type { Vector } from "../language/emitter.js";
import { isFloatLane, type LaneType } from "../map/problem.js";
import { converted } from "../map/scalars.js";
import { CHUNK, chunkDecoder, Elements } from "./accessor.js";
import { Lanes, NARROW_FLOATS } from "./arithmetic.js";
import { type Dispatch, inPieces, type Operand, type Piece, type Problem, type Setting } from "./dispatch.js";
import { Shader } from "./shader.js";

type Operands = { readonly table: Operand; readonly values: Operand; readonly indices: Operand | undefined };

/** Its axes are `[...batch, count, width, rows]`. Without indices, the table's own stride for the count picks the row. */
export interface RowsProblem extends Problem<Operands> {
  readonly action: "get" | "set" | "add";
}

export function rowsDispatches(problem: RowsProblem, setting: Setting): Dispatch[] {
  const grains = problem.shape.map(() => 1).with(-2, LAYOUTS[problem.operands.table.dtype].blockLength);
  return inPieces(problem, grains, setting.target).map((piece) => moveRows(problem, piece, new Shader(setting)));
}

function moveRows({ action, shape: whole }: RowsProblem, piece: Piece<Operands>, shader: Shader): Dispatch {
  const { shape, origin, operands } = piece;
  const table = new Elements(shader, operands.table, shape, action === "get" ? "read" : "write");
  const values = new Elements(shader, operands.values, shape, action === "get" ? "write" : "read");
  const indices = operands.indices && new Elements(shader, operands.indices, shape);
  const [count, width, rows] = shape.slice(-3);
  const run = isQuantized(table.dtype) ? CHUNK : 1;
  // A writer takes a column through all of the indices in order, so that repeated ones give the same result every time.
  const grid = [...shape.slice(0, -3), action === "get" ? count : 1, width / run];
  const { code, coordinates } = shader.unravel("item", grid);
  const at = (next = "0u"): string[] => [...coordinates.slice(0, -2), "entry", `column + ${next}`, "row"];

  const move =
    run === 1
      ? moveElement(shader, action, table, values, at())
      : action === "get"
        ? `var chunk = ${chunkDecoder(shader, table)}(${table.at(at())});
          for (var i = 0u; i < ${CHUNK}u; i++) { ${values.store(values.at(at("i")), "chunk[i / 4u][i % 4u]")} }`
        : encodeBlock(shader, table, table.at(at()), values.load(values.at(at("i"))));
  const checked = indices
    ? `let index = ${indices.load(indices.at(at().slice(0, -2)))};
      if (index >= ${shader.parameter(whole.at(-1) as number)}) { ${shader.fail("index")} }
      let row = index - ${shader.parameter(origin.at(-1) as number)};
      if (row < ${shader.parameter(rows)}) {\n${move}\n}`
    : `let row = 0u;\n${move}`;
  const body =
    action === "get"
      ? `let entry = ${coordinates.at(-2)};\n${checked}`
      : `for (var entry = 0u; entry < ${shader.parameter(count)}; entry++) {\n${checked}\n}`;
  return shader.finishForEach(elementCount(grid), `${code}\nlet column = ${coordinates.at(-1)} * ${run}u;\n${body}`);
}

function moveElement(
  shader: Shader,
  action: RowsProblem["action"],
  table: Elements,
  values: Elements,
  at: string[],
): string {
  const lanes = new Lanes(shader);
  const [from, to] = action === "get" ? [table, values] : [values, table];
  const load = (tensor: Elements): Vector => {
    const expression = tensor.load(tensor.at(at));
    return isFloatLane(tensor.dtype as LaneType) ? lanes.floats(expression) : lanes.ints(expression);
  };
  const value = lanes.nameOf(converted(lanes.k, load(from), from.dtype as LaneType, to.dtype as LaneType));
  const result = action === "add" ? `${lanes.nameOf(load(to))} + ${value}` : value;
  return `${lanes.take()}\n${to.store(to.at(at), result)}`;
}

/** A block of q8_0, for a KV cache: a scale in f16, and 32 bytes that are rounded away from zero at halves. */
function encodeBlock(shader: Shader, table: Elements, index: string, valueAtI: string): string {
  const lanes = new Lanes(shader);
  const scale = lanes.nameOf(NARROW_FLOATS.f16.encode(lanes.k, lanes.floats("scale")));
  return `var block = array<f32, ${CHUNK}>();
    var peak = 0f;
    for (var i = 0u; i < ${CHUNK}u; i++) {
      block[i] = ${valueAtI};
      peak = max(peak, abs(block[i]));
    }
    let scale = peak / 127f;
    let inverse = select(0f, 1f / scale, scale > 1e-37f);
    let address = ${table.blockOf(index)};
    ${lanes.take()}
    ${table.patch("address", 2, scale)}
    for (var i = 0u; i < ${CHUNK}u; i++) {
      let code = bitcast<u32>(i32(fma(block[i], inverse, 0.5f * sign(block[i]))));
      ${table.patch("address + 2u + i", 1, "code")}
    }`;
}
