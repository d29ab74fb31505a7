// Flash attention on the GPU: an online softmax over blocks of 64 keys, from the window's start to the live length.
//
// Layout: a row is one query of one head. A workgroup takes up to four rows that share a KV head, one in each component
// of a vec4, and keeps their queries in workgroup memory. K and V are read in place.
//
// Loop order: for each block, every invocation scores one key, and a workgroup reduction updates the running max. The
// probabilities pass through workgroup memory, and every invocation then accumulates P V for its own output columns.
import { elementCount } from "../../dtypes/layout.js";
import { times } from "../loops.js";
import { tanh } from "../math.js";
import { floatBits, type Operand } from "../task.js";
import { Accessor } from "./accessor.js";
import { WgslEmitter } from "./arithmetic.js";
import { type Dispatch, type DispatchContext, type GpuProblem, type Subproblem, splitToFit } from "./dispatch.js";
import { GROUP, LOCAL, Shader, workgroupReduce, workgroupSum } from "./shader.js";

type AttentionOperands = Readonly<
  Record<"q" | "k" | "v" | "lengths" | "out", Operand> & Record<"mask" | "maskScales" | "sinks", Operand | undefined>
>;

/** The axes are `[batch, kvHeads, heads per KV head, queries, keys, headDim, valueDim]`. */
interface GpuAttentionProblem extends GpuProblem<AttentionOperands> {
  readonly scale: number;
  readonly causal: boolean;
  readonly window: number;
  readonly ring: boolean;
  readonly softcap: number;
}

const [QUERY, KEY] = [3, 4];
const [KV_BLOCK, UNROLL] = [64, 4];
/** Four queries and the other workgroup arrays must fit in the 16 KiB that every GPU gives a workgroup. */
export const MAX_HEAD_DIM = 768;
/** With fewer workgroups than this, each takes one row, to raise occupancy. */
const MIN_WORKGROUPS = 64;

export function attentionDispatches(problem: GpuAttentionProblem, context: DispatchContext): Dispatch[] {
  const grains = problem.shape.map((_, axis) => Number(axis <= QUERY));
  return splitToFit(problem, grains, context.target).map((part) => attention(problem, part, new Shader(context)));
}

function attention(problem: GpuAttentionProblem, part: Subproblem<AttentionOperands>, shader: Shader): Dispatch {
  const { shape, origin, operands } = part;
  const read = (operand: Operand): Accessor => new Accessor(shader, operand, shape);
  const [q, k, v, lengths] = [operands.q, operands.k, operands.v, operands.lengths].map(read);
  const [mask, maskScales, sinks] = [operands.mask, operands.maskScales, operands.sinks].map((x) => x && read(x));
  const out = new Accessor(shader, operands.out, shape, "write");
  const [batch, kvHeads, heads, queries, , headDim, valueDim] = shape;
  const tileRows = (batch * kvHeads * heads * queries) / 4 < MIN_WORKGROUPS ? 1 : 4;
  const grid = [batch, kvHeads, Math.ceil((heads * queries) / tileRows)];
  const { code, coordinates } = shader.unravel(GROUP, grid);
  const [item, group, tile] = coordinates;
  const float = (value: number): string => `bitcast<f32>(${shader.parameter(floatBits(value))})`;
  const [headCount, rowCount, keyCount] = [heads, heads * queries, shape[KEY]].map((each) => shader.parameter(each));

  const rowAt = (i: number): string[] => [item, group, `head[${i}]`, `query[${i}]`];
  const ofRows = (tensor: Accessor, rest: string[] = []): string =>
    `vec4f(${times(4, (i) => tensor.load(tensor.at([...rowAt(i), ...rest])))})`;
  const columns = times(Math.ceil(valueDim / KV_BLOCK), (i) => `${LOCAL} + ${i * KV_BLOCK}u`);
  const forEachColumn = (statement: (column: string, acc: string) => string): string =>
    columns.map((column, i) => `if (${column} < ${valueDim}u) { ${statement(column, `acc${i}`)} }`).join("\n");
  const cacheRow = (key: string): string => (problem.ring ? `(${key} % ${keyCount})` : key);
  const loadKey = (index: string): string => k.load(k.at([item, group, "0u", "0u", "keyRow", index]));
  const unrolled = headDim % UNROLL === 0 ? UNROLL : 1;
  const { causal, window } = problem;
  const signed = (value: number): string => `i32(${shader.parameter(value)})`;
  const own = causal
    ? `vec4i(live + query) - ${signed(problem.shape[QUERY] - origin[QUERY])}`
    : `vec4i(query) + ${signed(origin[QUERY])}`;
  const limit = causal ? "own + 1" : window ? `min(own + ${signed(window)}, vec4i(i32(live)))` : "vec4i(i32(live))";
  const isVisible = (key: string): string =>
    `((vec4u(${key}) < visible)${window ? ` & (vec4u(${key}) >= windowStart)` : ""})`;
  const maxOf = workgroupReduce(shader, "maxOf", "vec4f", KV_BLOCK, "max");
  shader.declare(
    "queries",
    () => `var<workgroup> queries: array<vec4f, ${headDim}>;
      var<workgroup> probs: array<vec4f, ${KV_BLOCK}>;
      var<workgroup> sharedRange: vec2u;`,
  );

  const body = `${code}
    let rows = ${tile} * ${tileRows}u + vec4u(0, 1, 2, 3);
    let isLive = (rows < vec4u(${rowCount})) & (vec4u(0, 1, 2, 3) < vec4u(${tileRows}u));
    let head = select(vec4u(), rows, isLive) % ${headCount};
    let query = select(vec4u(), rows, isLive) / ${headCount};
    var live = ${lengths.load(lengths.at([item]))};
    if (live > ${problem.ring ? "2u * " : ""}${keyCount}) { ${shader.fail("live")} live = 0u; }
    let own = ${own};
    let visible = select(vec4u(), vec4u(max(${limit}, vec4i())), isLive);
    let windowStart = ${window ? `vec4u(max(own + 1 - ${signed(window)}, vec4i()))` : "vec4u()"};
    if (${LOCAL} == 0u) { sharedRange = vec2u(windowStart.x, max(max(visible.x, visible.y), max(visible.z, visible.w))); }
    for (var i = ${LOCAL}; i < ${headDim}u; i += ${KV_BLOCK}u) { queries[i] = ${ofRows(q, ["0u", "i"])}; }
    let range = workgroupUniformLoad(&sharedRange);
    let end = range.y;

    let lowest = vec4f(-0x1.fffffep127f);
    ${sinks ? `let sink = ${ofRows(sinks)};` : ""}
    var rowMax = ${sinks ? "max(sink, lowest)" : "lowest"};
    var rowSum = ${sinks ? `select(vec4f(), exp(sink - rowMax), ${LOCAL} == 0u)` : "vec4f()"};
    ${columns.map((_, i) => `var acc${i} = vec4f();`).join("\n")}
    for (var start = range.x; start < end; start += ${KV_BLOCK}u) {
      let key = min(start + ${LOCAL}, end - 1u);
      let keyRow = ${cacheRow("key")};
      var score = vec4f();
      for (var i = 0u; i < ${headDim}u; i += ${unrolled}u) {
        ${times(unrolled, (j) => `score = fma(queries[i + ${j}u], vec4f(${loadKey(`i + ${j}u`)}), score);`).join("\n")}
      }
      score *= ${float(problem.scale / (problem.softcap || 1))};
      ${problem.softcap ? `score = vec4f(${times(4, (i) => `${accurateTanh(shader)}(score[${i}])`)}) * ${float(problem.softcap)};` : ""}
      ${mask ? `score += ${maskScales ? `${ofRows(maskScales)} * ` : ""}${ofRows(mask, ["key"])};` : ""}
      let isScored = ${isVisible(`start + ${LOCAL}`)} & (bitcast<vec4u>(score) != vec4u(0xff800000u));
      let newMax = max(rowMax, ${maxOf}(select(lowest, score, isScored), ${LOCAL}));
      let rescale = exp(max(rowMax - newMax, vec4f(-200f)));
      rowMax = newMax;
      probs[${LOCAL}] = select(vec4f(), exp(score - rowMax), isScored);
      rowSum = rowSum * rescale + probs[${LOCAL}];
      workgroupBarrier();
      ${forEachColumn(
        (column, acc) => `${acc} *= rescale;
        for (var first = start; first < min(end, start + ${KV_BLOCK}u); first += ${UNROLL}u) {
          ${times(UNROLL, (j) => {
            const value = v.load(
              v.at([item, group, "0u", "0u", cacheRow(`min(first + ${j}u, end - 1u)`), "0u", column]),
            );
            return `${acc} += select(vec4f(), probs[first - start + ${j}u] * ${value}, ${isVisible(`first + ${j}u`)});`;
          }).join("\n")}
        }`,
      )}
    }
    rowSum = ${workgroupSum(shader, "vec4f", KV_BLOCK)}(rowSum, ${LOCAL});
    ${forEachColumn((column, acc) => {
      const store = (i: number): string => out.store(out.at([...rowAt(i), "0u", "0u", column]), `result[${i}]`);
      return `let result = select(${acc} / rowSum, vec4f(), rowSum == vec4f());
        ${times(tileRows, (i) => `if (isLive[${i}]) { ${store(i)} }`).join("\n")}`;
    })}`;
  return shader.finish(KV_BLOCK, elementCount(grid), body);
}

/** On some GPUs, WGSL's own `tanh` overflows to NaN. */
function accurateTanh(shader: Shader): string {
  return shader.declare("accurateTanh", () => {
    const emitter = new WgslEmitter(shader);
    const result = emitter.nameOf(tanh(emitter.k, emitter.floats("x")));
    return `fn accurateTanh(x: f32) -> f32 {\n${emitter.flush()}\nreturn ${result};\n}`;
  });
}
