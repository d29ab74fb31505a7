// Gathers and scatters rows by index on the GPU, and dequantises whole tensors. In a gather, an invocation copies one
// element, or one chunk of a quantised row. In a scatter, it takes one column through all of the indices in order, so
// that repeated indices give a deterministic result without float atomics.
import { elementCount, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import { isFloatElement, type Vector } from "../language/emitter.js";
import { convertValue } from "../map/elementwise.js";
import type { LaneType } from "../map/problem.js";
import type { Operand } from "../task.js";
import { Accessor, CHUNK, chunkDequantizer } from "./accessor.js";
import { NARROW_FLOATS, WgslEmitter } from "./arithmetic.js";
import { type Dispatch, type DispatchContext, type GpuProblem, type Subproblem, splitToFit } from "./dispatch.js";
import { Shader } from "./shader.js";

type RowsOperands = { readonly table: Operand; readonly values: Operand; readonly indices: Operand | undefined };

/** The axes are `[...batch, count, width, rows]`. Without indices, the table's stride along `count` picks the row. */
export interface GpuRowsProblem extends GpuProblem<RowsOperands> {
  readonly action: "get" | "set" | "add";
}

export function rowsDispatches(problem: GpuRowsProblem, context: DispatchContext): Dispatch[] {
  const grains = problem.shape.map(() => 1).with(-2, LAYOUTS[problem.operands.table.dtype].blockLength);
  return splitToFit(problem, grains, context.target).map((part) => moveRows(problem, part, new Shader(context)));
}

function moveRows({ action, shape: whole }: GpuRowsProblem, part: Subproblem<RowsOperands>, shader: Shader): Dispatch {
  const { shape, origin, operands } = part;
  const table = new Accessor(shader, operands.table, shape, action === "get" ? "read" : "write");
  const values = new Accessor(shader, operands.values, shape, action === "get" ? "write" : "read");
  const indices = operands.indices && new Accessor(shader, operands.indices, shape);
  const [count, width, rows] = shape.slice(-3);
  const run = isQuantized(table.dtype) ? CHUNK : 1;
  const grid = [...shape.slice(0, -3), action === "get" ? count : 1, width / run];
  const { code, coordinates } = shader.unravel("item", grid);
  const at = (next = "0u"): string[] => [...coordinates.slice(0, -2), "entry", `column + ${next}`, "row"];

  const move =
    run === 1
      ? moveElement(shader, action, table, values, at())
      : action === "get"
        ? `var chunk = ${chunkDequantizer(shader, table)}(${table.at(at())});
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
  action: GpuRowsProblem["action"],
  table: Accessor,
  values: Accessor,
  at: string[],
): string {
  const emitter = new WgslEmitter(shader);
  const [from, to] = action === "get" ? [table, values] : [values, table];
  const load = (tensor: Accessor): Vector => {
    const expression = tensor.load(tensor.at(at));
    return isFloatElement(tensor.dtype) ? emitter.floats(expression) : emitter.ints(expression);
  };
  const value = emitter.nameOf(convertValue(emitter.k, load(from), from.dtype as LaneType, to.dtype as LaneType));
  const result = action === "add" ? `${emitter.nameOf(load(to))} + ${value}` : value;
  return `${emitter.flush()}\n${to.store(to.at(at), result)}`;
}

/** Quantises one block of q8_0, for a KV cache: an f16 scale, and 32 quants rounded half away from zero. */
function encodeBlock(shader: Shader, table: Accessor, index: string, valueAtI: string): string {
  const emitter = new WgslEmitter(shader);
  const scale = emitter.nameOf(NARROW_FLOATS.f16.encode(emitter.k, emitter.floats("scale")));
  return `var block = array<f32, ${CHUNK}>();
    var absMax = 0f;
    for (var i = 0u; i < ${CHUNK}u; i++) {
      block[i] = ${valueAtI};
      absMax = max(absMax, abs(block[i]));
    }
    let scale = absMax / 127f;
    let inverse = select(0f, 1f / scale, scale > 1e-37f);
    let address = ${table.blockOf(index)};
    ${emitter.flush()}
    ${table.patch("address", 2, scale)}
    for (var i = 0u; i < ${CHUNK}u; i++) {
      let quant = bitcast<u32>(i32(fma(block[i], inverse, 0.5f * sign(block[i]))));
      ${table.patch("address + 2u + i", 1, "quant")}
    }`;
}
