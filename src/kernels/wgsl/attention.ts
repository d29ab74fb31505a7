// Fused attention: an online softmax over blocks of 64 keys, up to the live length. A workgroup takes up to four rows,
// one in each component of a vec4. A row is a query of one head, and the rows of a group share its keys and values.
import { elementCount } from "../../dtypes/layout.js";
import { times } from "../loops.js";
import { tanh } from "../math.js";
import { floatBits } from "../task.js";
import { Elements } from "./accessor.js";
import { Lanes } from "./arithmetic.js";
import { type Dispatch, inPieces, type Operand, type Piece, type Problem, type Setting } from "./dispatch.js";
import { GROUP, LOCAL, Shader, treeFold, workgroupSum } from "./shader.js";

type Operands = Readonly<
  Record<"q" | "k" | "v" | "lengths" | "out", Operand> & Record<"mask" | "maskScales" | "sinks", Operand | undefined>
>;

/** Its axes are `[batch, groups, heads in a group, queries, keys, depth, width]`. */
export interface AttentionProblem extends Problem<Operands> {
  readonly scale: number;
  readonly causal: boolean;
  readonly softcap: number;
}

const [QUERY, KEY] = [3, 4];
const [BLOCK, UNROLL] = [64, 4];
/** Four rows of queries and the scratch must fit in the 16 KiB that every GPU gives a workgroup. */
export const MOST_HEAD_SIZE = 768;
/** With fewer workgroups than this, rows go one to a workgroup, to keep more of the GPU busy. */
const ENOUGH_WORKGROUPS = 64;

export function attentionDispatches(problem: AttentionProblem, setting: Setting): Dispatch[] {
  const grains = problem.shape.map((_, axis) => Number(axis <= QUERY));
  return inPieces(problem, grains, setting.target).map((piece) => attention(problem, piece, new Shader(setting)));
}

function attention(problem: AttentionProblem, { shape, origin, operands }: Piece<Operands>, shader: Shader): Dispatch {
  const read = (operand: Operand): Elements => new Elements(shader, operand, shape);
  const [q, k, v, lengths] = [operands.q, operands.k, operands.v, operands.lengths].map(read);
  const [mask, maskScales, sinks] = [operands.mask, operands.maskScales, operands.sinks].map(
    (each) => each && read(each),
  );
  const out = new Elements(shader, operands.out, shape, "write");
  const [batch, groups, heads, queries, , depth, width] = shape;
  const taken = (batch * groups * heads * queries) / 4 < ENOUGH_WORKGROUPS ? 1 : 4;
  const grid = [batch, groups, Math.ceil((heads * queries) / taken)];
  const { code, coordinates } = shader.unravel(GROUP, grid);
  const [item, group, tile] = coordinates;
  const float = (value: number): string => `bitcast<f32>(${shader.parameter(floatBits(value))})`;
  const [headCount, rowCount, keyCount] = [heads, heads * queries, shape[KEY]].map((each) => shader.parameter(each));

  const rowAt = (i: number): string[] => [item, group, `head[${i}]`, `query[${i}]`];
  const ofRows = (tensor: Elements, rest: string[] = []): string =>
    `vec4f(${times(4, (i) => tensor.load(tensor.at([...rowAt(i), ...rest])))})`;
  const columns = Math.ceil(width / BLOCK);
  const forEachColumn = (statement: (column: string, sum: string) => string): string =>
    times(
      columns,
      (i) => `if (${LOCAL} + ${i * BLOCK}u < ${width}u) { ${statement(`${LOCAL} + ${i * BLOCK}u`, `mixed${i}`)} }`,
    ).join("\n");
  const unrolled = depth % UNROLL === 0 ? UNROLL : 1;
  const later = shader.parameter(problem.shape[QUERY] - origin[QUERY] - 1);
  const largestOf = treeFold(shader, "largestOf", "vec4f", BLOCK, (a, b) => `max(${a}, ${b})`);
  shader.declare(
    "queries",
    () => `var<workgroup> queries: array<vec4f, ${depth}>;
      var<workgroup> weights: array<vec4f, ${BLOCK}>;
      var<workgroup> sharedEnd: u32;`,
  );

  const body = `${code}
    let rows = ${tile} * ${taken}u + vec4u(0, 1, 2, 3);
    let isLive = (rows < vec4u(${rowCount})) & (vec4u(0, 1, 2, 3) < vec4u(${taken}u));
    let head = select(vec4u(), rows, isLive) % ${headCount};
    let query = select(vec4u(), rows, isLive) / ${headCount};
    var live = ${lengths.load(lengths.at([item]))};
    if (live > ${keyCount}) { ${shader.fail("live")} live = 0u; }
    let seen = ${problem.causal ? `vec4u(max(bitcast<vec4i>(live + query - ${later}), vec4i()))` : "vec4u(live)"};
    let visible = select(vec4u(), seen, isLive);
    if (${LOCAL} == 0u) { sharedEnd = max(max(visible.x, visible.y), max(visible.z, visible.w)); }
    for (var i = ${LOCAL}; i < ${depth}u; i += ${BLOCK}u) { queries[i] = ${ofRows(q, ["0u", "i"])}; }
    let end = workgroupUniformLoad(&sharedEnd);

    let lowest = vec4f(-0x1.fffffep127f);
    ${sinks ? `let sink = ${ofRows(sinks)};` : ""}
    var largest = ${sinks ? "max(sink, lowest)" : "lowest"};
    var total = ${sinks ? `select(vec4f(), exp(sink - largest), ${LOCAL} == 0u)` : "vec4f()"};
    ${times(columns, (i) => `var mixed${i} = vec4f();`).join("\n")}
    for (var start = 0u; start < end; start += ${BLOCK}u) {
      let key = min(start + ${LOCAL}, end - 1u);
      var score = vec4f();
      for (var i = 0u; i < ${depth}u; i += ${unrolled}u) {
        ${times(unrolled, (j) => `score = fma(queries[i + ${j}u], vec4f(${k.load(k.at([item, group, "0u", "0u", "key", `i + ${j}u`]))}), score);`).join("\n")}
      }
      score *= ${float(problem.scale / (problem.softcap || 1))};
      ${problem.softcap ? `score = vec4f(${times(4, (i) => `${accurateTanh(shader)}(score[${i}])`)}) * ${float(problem.softcap)};` : ""}
      ${mask ? `score += ${maskScales ? `${ofRows(maskScales)} * ` : ""}${ofRows(mask, ["key"])};` : ""}
      let counts = (vec4u(start + ${LOCAL}) < visible) & (bitcast<vec4u>(score) != vec4u(0xff800000u));
      let raised = max(largest, ${largestOf}(select(lowest, score, counts), ${LOCAL}));
      let fading = exp(max(largest - raised, vec4f(-200f)));
      largest = raised;
      weights[${LOCAL}] = select(vec4f(), exp(score - largest), counts);
      total = total * fading + weights[${LOCAL}];
      workgroupBarrier();
      ${forEachColumn(
        (column, sum) => `${sum} *= fading;
        for (var first = start; first < min(end, start + ${BLOCK}u); first += ${UNROLL}u) {
          ${times(UNROLL, (j) => {
            const value = v.load(v.at([item, group, "0u", "0u", `min(first + ${j}u, end - 1u)`, "0u", column]));
            return `${sum} += select(vec4f(), weights[first - start + ${j}u] * ${value}, vec4u(first + ${j}u) < visible);`;
          }).join("\n")}
        }`,
      )}
    }
    total = ${workgroupSum(shader, "vec4f", BLOCK)}(total, ${LOCAL});
    ${forEachColumn((column, sum) => {
      const store = (i: number): string => out.store(out.at([...rowAt(i), "0u", "0u", column]), `result[${i}]`);
      return `let result = select(${sum} / total, vec4f(), total == vec4f());
        ${times(taken, (i) => `if (isLive[${i}]) { ${store(i)} }`).join("\n")}`;
    })}`;
  return shader.finish(BLOCK, elementCount(grid), body);
}

/** On some GPUs, WGSL's own overflows to NaN. */
function accurateTanh(shader: Shader): string {
  return shader.declare("accurateTanh", () => {
    const lanes = new Lanes(shader);
    const result = lanes.nameOf(tanh(lanes.k, lanes.floats("x")));
    return `fn accurateTanh(x: f32) -> f32 {\n${lanes.take()}\nreturn ${result};\n}`;
  });
}
