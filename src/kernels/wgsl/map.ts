// Any fused group of elementwise terms and reductions, as one shader.
import { elementCount } from "../../dtypes/layout.js";
import type { Floats, Vector } from "../language/emitter.js";
import {
  type Fold,
  isFloatLane,
  type LaneType,
  type MapProblem,
  type Schedule,
  type Store,
  schedulePasses,
} from "../map/problem.js";
import { combined, narrowed, neutralOf, SCALARS } from "../map/scalars.js";
import { kahanAdd } from "../math.js";
import { floatBits } from "../task.js";
import { Elements, valueType } from "./accessor.js";
import { Lanes } from "./arithmetic.js";
import { type Dispatch, inPieces, type Operand, type Piece, type Setting } from "./dispatch.js";
import { GROUP, LOCAL, Shader, treeFold, workgroupSum } from "./shader.js";

/** A shorter row is folded by one invocation. So is each of this many rows, if that makes neighbours read neighbours. */
const [SHORT_ROW, MANY_ROWS] = [32, 1024];
const LONG_ROW = 4096;

export function mapDispatches(problem: MapProblem, setting: Setting): Dispatch[] {
  const operands = Object.fromEntries(problem.streams.map((stream, i) => [i, { ...stream, dtype: stream.type }]));
  const grains = problem.reduced.map((isReduced) => Number(!isReduced));
  return inPieces({ shape: problem.shape, operands }, grains, setting.target).map((piece) =>
    new MapShader(problem, piece, setting).finish(),
  );
}

/** A row is all that one value of each fold is made from. Without folds, it is one element. */
class MapShader {
  readonly #problem: MapProblem;
  readonly #schedule: Schedule;
  readonly #shader: Shader;
  readonly #lanes: Lanes;
  readonly #streams: readonly Elements[];
  readonly #rowsShape: readonly number[];
  readonly #rowShape: readonly number[];
  /** How many invocations share a row. */
  readonly #team: number;
  /** The values that are the same all along a row. */
  readonly #steady = new Map<number, Vector>();
  #row: readonly string[] = [];

  constructor(problem: MapProblem, { shape, operands }: Piece<Record<string, Operand>>, setting: Setting) {
    const { reduced, streams, stores } = problem;
    this.#problem = problem;
    this.#schedule = schedulePasses(problem);
    this.#shader = new Shader(setting);
    this.#lanes = new Lanes(this.#shader);
    this.#streams = streams.map((_, i) => {
      const use = stores.some((store) => store.stream === i) ? "write" : "read";
      return new Elements(this.#shader, operands[i], shape, use);
    });
    this.#rowsShape = shape.map((extent, axis) => (reduced[axis] ? 1 : extent));
    this.#rowShape = shape.map((extent, axis) => (reduced[axis] ? extent : 1));
    const length = elementCount(this.#rowShape);
    const isAlone = length < SHORT_ROW || (!reduced.at(-1) && elementCount(this.#rowsShape) >= MANY_ROWS);
    this.#team = isAlone ? 1 : length < LONG_ROW ? 64 : 256;
  }

  finish(): Dispatch {
    const lanes = this.#lanes;
    const { code, coordinates } = this.#shader.unravel(this.#team === 1 ? "item" : GROUP, this.#rowsShape);
    this.#row = coordinates;
    lanes.say(code);
    for (const pass of this.#schedule.passes) this.#pass(pass);

    const { finalStores } = this.#schedule;
    const stores = this.#stores(finalStores, this.#steady, coordinates);
    const rows = elementCount(this.#rowsShape);
    if (this.#team === 1) return this.#shader.finishForEach(rows, `${lanes.take()}\n${stores}`);
    // A result may go over an input that the others are still reading.
    if (finalStores.length > 0) lanes.say(`storageBarrier();\nif (${LOCAL} == 0u) {\n${stores}\n}`);
    return this.#shader.finish(this.#team, rows, lanes.take());
  }

  #pass({ folds, stores, steady }: Schedule["passes"][number]): void {
    const [lanes, shader, { terms }] = [this.#lanes, this.#shader, this.#problem];
    for (const term of steady) this.#value(term, this.#steady, this.#row);
    const totals = folds.map((fold) => {
      const { name, type } = terms[fold] as { name: Fold; type: LaneType };
      const total = shader.name("total");
      lanes.say(`var ${total} = ${lanes.nameOf(this.#constant(type, neutralOf(name, isFloatLane(type))))};`);
      const lost = name === "sum" && isFloatLane(type) ? shader.name("lost") : undefined;
      if (lost) lanes.say(`var ${lost} = 0.0;`);
      return { fold, total, lost, type, combine: this.#combiner(name, type), name };
    });

    const length = shader.parameter(elementCount(this.#rowShape));
    const { code, coordinates } = shader.unravel("along", this.#rowShape);
    const place = coordinates.map((coordinate, axis) => (this.#problem.reduced[axis] ? coordinate : this.#row[axis]));
    const known = new Map(this.#steady);
    lanes.say(
      `for (var along = ${this.#team === 1 ? "0u" : LOCAL}; along < ${length}; along += ${this.#team}u) {\n${code}`,
    );
    for (const { fold, total, lost, combine } of totals) {
      const value = this.#value(terms[fold].inputs[0], known, place);
      if (lost) this.#addCompensated(total, lost, value as Floats);
      else lanes.say(`${total} = ${combine}(${total}, ${lanes.nameOf(value)});`);
    }
    lanes.say(`${this.#stores(stores, known, place)}\n}`);

    for (const { fold, total, type, combine, name } of totals) {
      const together = (): string =>
        name === "sum" && isFloatLane(type)
          ? workgroupSum(shader, "f32", this.#team)
          : treeFold(shader, `${combine}OfAll`, valueType(type), this.#team, (a, b) => `${combine}(${a}, ${b})`);
      this.#steady.set(fold, this.#held(type, this.#team === 1 ? total : `${together()}(${total}, ${LOCAL})`));
    }
  }

  /** A step of Kahan's sum, on the variables with these names. */
  #addCompensated(total: string, lost: string, value: Floats): void {
    const lanes = this.#lanes;
    const next = kahanAdd(lanes.k, lanes.floats(total), lanes.k.f32.add(value, lanes.floats(lost)));
    lanes.say(`${total} = ${lanes.nameOf(next.total)};\n${lost} = ${lanes.nameOf(next.lost)};`);
  }

  /** Computes every value first, since a result may go over an input, and gives the statements that store them. */
  #stores(stores: readonly Store[], known: Map<number, Vector>, place: readonly string[]): string {
    const statements = stores.map(({ term, stream }) => {
      const value = this.#lanes.nameOf(this.#value(term, known, place));
      return this.#streams[stream].store(this.#streams[stream].at(place), value);
    });
    return statements.join("\n");
  }

  #value(index: number, known: Map<number, Vector>, place: readonly string[]): Vector {
    const { terms } = this.#problem;
    const term = terms[index];
    let value = known.get(index);
    if (value !== undefined) return value;
    if (term.kind === "constant") value = this.#constant(term.type, term.type === "bool" ? -term.value : term.value);
    else if (term.kind === "load") {
      const stream = this.#streams[term.stream];
      value = this.#held(term.type, stream.load(stream.at(place)));
    } else {
      const { k } = this.#lanes;
      const inputs = term.inputs.map((input) => this.#value(input, known, place));
      const types = term.inputs.map((input) => terms[input].type);
      value = narrowed(k, SCALARS[term.name].emit(k, inputs, types, term.type), term.type);
    }
    known.set(index, value);
    return value;
  }

  #constant(type: LaneType, value: number): Vector {
    if (!isFloatLane(type)) return this.#lanes.ints(this.#shader.parameter(value));
    return this.#lanes.floats(`bitcast<f32>(${this.#shader.parameter(floatBits(value))})`);
  }

  #held(type: LaneType, expression: string, lanes = this.#lanes): Vector {
    return isFloatLane(type) ? lanes.floats(expression) : lanes.ints(expression);
  }

  #combiner(fold: Fold, laneType: LaneType): string {
    const type = valueType(laneType);
    const name = `${fold}Of${type}`;
    return this.#shader.declare(name, () => {
      const lanes = new Lanes(this.#shader);
      const [a, b] = ["a", "b"].map((operand) => this.#held(laneType, operand, lanes));
      const result = lanes.nameOf(combined(lanes.k, fold, a, b));
      return `fn ${name}(a: ${type}, b: ${type}) -> ${type} {\n${lanes.take()}\nreturn ${result};\n}`;
    });
  }
}
