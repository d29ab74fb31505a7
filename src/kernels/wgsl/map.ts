// The GPU kernel for any fused group of elementwise ops and reductions.
//
// A row is the elements that reduce to one value, or a single element if nothing is reduced. One invocation takes each
// short row, and one workgroup each long row. For each pass (map/problem.ts), the invocations stride along the row,
// with Kahan summation for float sums, and a workgroup reduction then combines their accumulators. Operands are used in
// place, with any strides.
import { elementCount } from "../../dtypes/layout.js";
import { type Floats, isFloatElement, type Vector } from "../language/emitter.js";
import { combine, ELEMENTWISE_OPS, identityOf, roundToType } from "../map/elementwise.js";
import {
  type LaneType,
  type MapProblem,
  type MapStore,
  type PassSchedule,
  type ReduceKind,
  type ReducePass,
  schedulePasses,
  type Term,
} from "../map/problem.js";
import { kahanAdd } from "../math.js";
import { floatBits, type Operand } from "../task.js";
import { Accessor, valueType } from "./accessor.js";
import { WgslEmitter } from "./arithmetic.js";
import { type Dispatch, type DispatchContext, type Subproblem, splitToFit } from "./dispatch.js";
import { DIVISIONS, division } from "./division.js";
import { GROUP, LOCAL, Shader, workgroupReduce, workgroupSum } from "./shader.js";

/** One invocation reduces a row shorter than `SHORT_ROW`, or one of `MANY_ROWS` if that coalesces the loads. */
const [SHORT_ROW, MANY_ROWS] = [32, 1024];
const LONG_ROW = 4096;

export function mapDispatches(problem: MapProblem, context: DispatchContext): Dispatch[] {
  const operands = Object.fromEntries(problem.operands.entries());
  const grains = problem.reduced.map((isReduced) => Number(!isReduced));
  return splitToFit({ shape: problem.shape, operands }, grains, context.target).map((part) =>
    new MapShader(problem, part, context).finish(),
  );
}

class MapShader {
  readonly #problem: MapProblem;
  readonly #schedule: PassSchedule;
  readonly #shader: Shader;
  readonly #emitter: WgslEmitter;
  readonly #operands: readonly Accessor[];
  readonly #rowsShape: readonly number[];
  readonly #rowShape: readonly number[];
  /** How many invocations share a row. */
  readonly #perRow: number;
  /** The terms that are invariant along a row. */
  readonly #invariant = new Map<number, Vector>();
  #row: readonly string[] = [];

  constructor(problem: MapProblem, part: Subproblem<Record<string, Operand>>, context: DispatchContext) {
    const { reduced, operands, stores } = problem;
    const { shape } = part;
    this.#problem = problem;
    this.#schedule = schedulePasses(problem);
    this.#shader = new Shader(context);
    this.#emitter = new WgslEmitter(this.#shader);
    this.#operands = operands.map((_, i) => {
      const use = stores.some((store) => store.operand === i) ? "write" : "read";
      return new Accessor(this.#shader, part.operands[i], shape, use);
    });
    this.#rowsShape = shape.map((extent, axis) => (reduced[axis] ? 1 : extent));
    this.#rowShape = shape.map((extent, axis) => (reduced[axis] ? extent : 1));
    const length = elementCount(this.#rowShape);
    const isSerial = length < SHORT_ROW || (!reduced.at(-1) && elementCount(this.#rowsShape) >= MANY_ROWS);
    this.#perRow = isSerial ? 1 : length < LONG_ROW ? 64 : 256;
  }

  finish(): Dispatch {
    const emitter = this.#emitter;
    const { code, coordinates } = this.#shader.unravel(this.#perRow === 1 ? "item" : GROUP, this.#rowsShape);
    this.#row = coordinates;
    emitter.emit(code);
    for (const pass of this.#schedule.passes) this.#pass(pass);

    const { finalStores } = this.#schedule;
    const stores = this.#stores(finalStores, this.#invariant, coordinates);
    const rows = elementCount(this.#rowsShape);
    if (this.#perRow === 1) return this.#shader.finishForEach(rows, `${emitter.flush()}\n${stores}`);
    // An output may alias an input that other invocations are still reading.
    if (finalStores.length > 0) emitter.emit(`storageBarrier();\nif (${LOCAL} == 0u) {\n${stores}\n}`);
    return this.#shader.finish(this.#perRow, rows, emitter.flush());
  }

  #pass({ reductions, stores, invariant }: ReducePass): void {
    const [emitter, shader, perRow, { terms, reduced }] = [this.#emitter, this.#shader, this.#perRow, this.#problem];
    for (const term of invariant) this.#value(term, this.#invariant, this.#row);
    const totals = reductions.map((reduction) => {
      const { name, dtype } = terms[reduction] as { name: ReduceKind; dtype: LaneType };
      const total = shader.name("total");
      emitter.emit(`var ${total} = ${emitter.nameOf(this.#constant(dtype, identityOf(name, isFloatElement(dtype))))};`);
      const error = name === "sum" && isFloatElement(dtype) ? shader.name("error") : undefined;
      if (error) emitter.emit(`var ${error} = 0.0;`);
      return { reduction, total, error, dtype, combiner: this.#combiner(name, dtype) };
    });

    const length = shader.parameter(elementCount(this.#rowShape));
    const { code, coordinates } = shader.unravel("along", this.#rowShape);
    const position = coordinates.map((coordinate, axis) => (reduced[axis] ? coordinate : this.#row[axis]));
    const known = new Map(this.#invariant);
    emitter.emit(`for (var along = ${perRow === 1 ? "0u" : LOCAL}; along < ${length}; along += ${perRow}u) {\n${code}`);
    for (const { reduction, total, error, combiner } of totals) {
      const value = this.#value(terms[reduction].inputs[0], known, position);
      if (error) this.#kahanAdd(total, error, value as Floats);
      else emitter.emit(`${total} = ${combiner}(${total}, ${emitter.nameOf(value)});`);
    }
    emitter.emit(`${this.#stores(stores, known, position)}\n}`);

    for (const { reduction, total, error, dtype, combiner } of totals) {
      const reducer = (): string =>
        error
          ? workgroupSum(shader, "f32", perRow)
          : workgroupReduce(shader, `${combiner}OfAll`, valueType(dtype), perRow, combiner);
      this.#invariant.set(reduction, this.#define(dtype, perRow === 1 ? total : `${reducer()}(${total}, ${LOCAL})`));
    }
  }

  /** A step of Kahan summation, on the WGSL variables with these names. */
  #kahanAdd(total: string, error: string, value: Floats): void {
    const emitter = this.#emitter;
    const next = kahanAdd(emitter.k, emitter.floats(total), emitter.k.f32.add(value, emitter.floats(error)));
    emitter.emit(`${total} = ${emitter.nameOf(next.total)};\n${error} = ${emitter.nameOf(next.error)};`);
  }

  /** Returns the statements that store. Every value is computed first, since an output may alias an input. */
  #stores(stores: readonly MapStore[], known: Map<number, Vector>, position: readonly string[]): string {
    const statements = stores.map(({ term, operand }) => {
      const value = this.#emitter.nameOf(this.#value(term, known, position));
      return this.#operands[operand].store(this.#operands[operand].at(position), value);
    });
    return statements.join("\n");
  }

  #value(index: number, known: Map<number, Vector>, position: readonly string[]): Vector {
    const { terms } = this.#problem;
    const term = terms[index] as Term & { dtype: LaneType };
    let value = known.get(index);
    if (value !== undefined) return value;
    if (term.kind === "constant") value = this.#constant(term.dtype, term.dtype === "bool" ? -term.value : term.value);
    else if (term.kind === "load") {
      const operand = this.#operands[term.operand];
      value = this.#define(term.dtype, operand.load(operand.at(position)));
    } else {
      const { k } = this.#emitter;
      const inputs = term.inputs.map((input) => this.#value(input, known, position));
      const types = term.inputs.map((input) => terms[input].dtype as LaneType);
      const names = inputs.map((input) => this.#emitter.nameOf(input));
      const exact = Object.hasOwn(DIVISIONS, term.name)
        ? this.#define(term.dtype, division(this.#shader, term.name, inputs[0].kind, names))
        : ELEMENTWISE_OPS[term.name].emit(k, inputs, types, term.dtype);
      value = roundToType(k, exact, term.dtype);
    }
    known.set(index, value);
    return value;
  }

  #constant(dtype: LaneType, value: number): Vector {
    if (!isFloatElement(dtype)) return this.#emitter.ints(this.#shader.parameter(value));
    return this.#emitter.floats(`bitcast<f32>(${this.#shader.parameter(floatBits(value))})`);
  }

  #define(dtype: LaneType, expression: string, emitter = this.#emitter): Vector {
    return isFloatElement(dtype) ? emitter.floats(expression) : emitter.ints(expression);
  }

  #combiner(reduction: ReduceKind, laneType: LaneType): string {
    const dtype = valueType(laneType);
    const name = `${reduction}Of${dtype}`;
    return this.#shader.declare(name, () => {
      const emitter = new WgslEmitter(this.#shader);
      const [a, b] = ["a", "b"].map((side) => this.#define(laneType, side, emitter));
      const result = emitter.nameOf(combine(emitter.k, reduction, a, b));
      return `fn ${name}(a: ${dtype}, b: ${dtype}) -> ${dtype} {\n${emitter.flush()}\nreturn ${result};\n}`;
    });
  }
}
