// The case that is being drawn. Each statement is built as it is written, so that the next can fit its shape.
import { type DType, GgmlError, Tensor } from "ggml-ts";
import { mapTree } from "../../src/base/values.js";
import { elementCount, isFloat, isQuantized } from "../../src/dtypes/layout.js";
import type { Node } from "../../src/graph/node.js";
import { nextNodeId, reachable } from "../../src/graph/node.js";
import type { Dice } from "../support/dice.js";
import { execute, type Fill, isWrite, type Leaf, namesIn, type Statement } from "./case.js";
import { standIn } from "./stand-in.js";

/** How large a case may be. */
export interface Scale {
  /** The most elements of a new shape. Results may have a few times more. */
  readonly elements: number;
  /** The most arithmetic in one statement. */
  readonly flops: number;
  /** Extents round the sizes of vectors, tiles, blocks and tasks. */
  readonly extents: readonly number[];
}

export interface Wanted {
  readonly dtype?: DType;
  readonly fill?: Fill;
  readonly kind?: Leaf["kind"];
}

/** A move that cannot go on. What it wrote is left unused. */
export class DeadEnd extends Error {}

/** Building a statement threw something other than a GgmlError, which the case is to show. */
export class Broken extends Error {}

const PLAIN_FILLS: readonly Fill[] = ["quarters", "quarters", "quarters", "reals"];
const HARD_FILLS: readonly Fill[] = ["special", "offset", "constant", "outliers"];
const RESULT_GROWTH = 4;
const MOST_NEW_NODES = 600;

function flopsOf(node: Node): number {
  const { op, inputs, size } = node;
  if (op.name === "attention") return 8 * inputs[1].shape[2] * (size + inputs[0].size);
  return op.name === "copy" && isQuantized(node.dtype)
    ? 1000 * size
    : (op.cost?.(node, () => new Float64Array()).flops ?? 0);
}

export class Sketch {
  readonly dice: Dice;
  readonly scale: Scale;
  readonly leaves: Leaf[] = [];
  /** Of the program that is being drawn. */
  statements: Statement[] = [];
  /** The tensors that it may use, oldest first. */
  pool: Tensor[] = [];
  readonly #names = new Map<object, string>();
  readonly #values = new Map<string, unknown>();
  #statementCount = 0;

  constructor(dice: Dice, scale: Scale) {
    this.dice = dice;
    this.scale = scale;
  }

  nameOf(value: object): string {
    return this.#names.get(value) as string;
  }

  /** The variables of these kinds, in this program or an earlier one. */
  variables(...kinds: Leaf["kind"][]): Tensor[] {
    return this.leaves.filter(({ kind }) => kinds.includes(kind)).map(({ name }) => this.#values.get(name) as Tensor);
  }

  startProgram(): void {
    this.statements = [];
    this.pool = this.variables("variable", "frozen");
  }

  leaf(shape: readonly number[], wanted: Wanted = {}): Tensor {
    const { dice } = this;
    const { dtype = "f32", kind = dice.pick(["input", "input", "literal", "variable", "frozen"]) } = wanted;
    const fill = wanted.fill ?? dice.pick(dice.oneIn(6) ? HARD_FILLS : PLAIN_FILLS);
    const allowed = this.scale.elements * (isFloat(dtype) || isQuantized(dtype) ? 16 : RESULT_GROWTH);
    if (elementCount(shape) > Math.max(allowed, 2 ** 15) || !shape.every((extent) => extent >= 0)) throw new DeadEnd();
    const leaf = { name: `x${this.leaves.length}`, kind, dtype, shape, fill, seed: dice.int(0, 2 ** 30) };
    const value = standIn(leaf);
    this.leaves.push(leaf);
    this.#remember(leaf.name, value);
    this.pool.unshift(value);
    return value;
  }

  /** Adds a statement, whose placeholders are written as JavaScript. */
  let<Result = Tensor>(parts: TemplateStringsArray, ...values: unknown[]): Result {
    return this.add(String.raw(parts, ...values.map((value) => this.#spell(value))));
  }

  method<Result = Tensor>(target: Tensor, name: string, ...args: unknown[]): Result {
    return this.add(`${this.nameOf(target)}.${name}(${this.spellAll(args)})`);
  }

  call<Result = Tensor>(name: string, ...args: unknown[]): Result {
    return this.add(`${name}(${this.spellAll(args)})`);
  }

  lookUp(name: string): unknown {
    return this.#values.get(name);
  }

  /** Arguments, as JavaScript. */
  spellAll(args: readonly unknown[]): string {
    const given = args.slice(0, args.findLastIndex((arg) => arg !== undefined && this.#spell(arg) !== "{}") + 1);
    return given.map((arg) => this.#spell(arg)).join(", ");
  }

  #spell(value: unknown): string {
    if (typeof value === "string") return JSON.stringify(value);
    if (typeof value !== "object" || value === null) return Object.is(value, -0) ? "-0" : String(value);
    if (this.#names.has(value)) return this.nameOf(value);
    if (Array.isArray(value)) return `[${value.map((item) => this.#spell(item)).join(", ")}]`;
    const fields = Object.entries(value).flatMap(([key, item]) =>
      item === undefined ? [] : `${key}: ${this.#spell(item)}`,
    );
    return fields.length === 0 ? "{}" : `{ ${fields.join(", ")} }`;
  }

  #remember(name: string, value: unknown): void {
    this.#values.set(name, value);
    if (typeof value === "object" && value !== null && !this.#names.has(value)) this.#names.set(value, name);
  }

  add<Result = Tensor>(code: string): Result {
    const name = `t${this.#statementCount++}`;
    const firstId = nextNodeId();
    let value: unknown;
    try {
      value = execute(
        `return ${code};`,
        Object.fromEntries(namesIn(code).map((each) => [each, this.#values.get(each)])),
      );
    } catch (error) {
      if (error instanceof GgmlError) throw new DeadEnd();
      this.statements.push({ name, code });
      throw new Broken(name);
    }
    if (value === undefined && !isWrite({ name, code })) throw new DeadEnd();
    const tensors: Tensor[] = [];
    mapTree(value, (leaf) => leaf instanceof Tensor && tensors.push(leaf));
    this.#checkAffordable(tensors, firstId);
    const result = value instanceof Tensor ? { dtype: value.dtype, shape: value.shape } : undefined;
    this.statements.push({ name, code, result });
    this.#remember(name, value);
    if (value instanceof Tensor) this.pool.push(value);
    return value as Result;
  }

  #checkAffordable(results: readonly Tensor[], firstId: number): void {
    const roots = results.map(({ node }) => node);
    const made = reachable(roots, (node) => (node.id >= firstId ? node.inputs : [])).filter(({ id }) => id >= firstId);
    const { elements, flops } = this.scale;
    const computed = made.filter((node) => node.storage === node);
    const isAffordable =
      computed.length <= MOST_NEW_NODES &&
      made.every(
        ({ size, storage }) =>
          size <= Math.max(RESULT_GROWTH * elements, storage.id < firstId ? storage.size : 2 ** 14),
      ) &&
      computed.reduce((total, node) => total + flopsOf(node) + 20 * node.size, 0) <= flops;
    if (!isAffordable) throw new DeadEnd();
  }
}
