// Spells out structure, so that equal work can be recognised: whole graphs, duplicate nodes and repeated steps.
import { type Shape, sameLayout } from "./layout.js";
import type { Node } from "./node.js";

const identities = new WeakMap<object, number>();
let identityCount = 0;

/** Names do not tell ops apart, since users name their own. */
function identityOf(thing: object): number {
  const known = identities.get(thing);
  if (known !== undefined) return known;
  identities.set(thing, identityCount);
  return identityCount++;
}

/** Unlike JSON, this tells NaN, the infinities and the zeros apart, and one function from another. */
export function attrsKey(attrs: unknown): string {
  if (typeof attrs === "string") return attrs;
  if (typeof attrs === "function") return `#${identityOf(attrs)}`;
  if (typeof attrs !== "object" || attrs === null) return Object.is(attrs, -0) ? "-0" : String(attrs);
  if (Array.isArray(attrs)) return `[${attrs.map(attrsKey).join()}]`;
  let fields = "";
  for (const name in attrs) fields += `${name}:${attrsKey((attrs as Record<string, unknown>)[name])},`;
  return `{${fields}}`;
}

/** Whether an operand shows its storage just as that is laid out. */
function isPlain(operand: Node): boolean {
  return operand === operand.storage || sameLayout(operand, operand.storage);
}

export function operandKey(operand: Node): string {
  return isPlain(operand) ? "." : `(${operand.shape.join()};${operand.strides.join()};${operand.offset})`;
}

export function spellForm({ op, dtype, shape, attrs, inputs }: Node): string {
  // Joining gives one flat string, which is cheaper to look up than a tree of concatenations.
  const parts = [identityOf(op), dtype, attrsKey(attrs), ...shape];
  for (let i = 0; i < inputs.length; i++) parts.push(operandKey(inputs[i]));
  return parts.join(" ");
}

/** Whether `spellOperand` gives the same for both. */
export function viewAlike(a: Node, b: Node): boolean {
  return isPlain(a) ? isPlain(b) : !isPlain(b) && sameLayout(a, b);
}

/** Numbers the texts that it meets, so that a key need not repeat them. */
export class Interner {
  readonly #numbers = new Map<string, number>();

  /** In the order of their numbers. */
  get texts(): string[] {
    return [...this.#numbers.keys()];
  }

  intern(text: string): number {
    let number = this.#numbers.get(text);
    if (number === undefined) {
      number = this.#numbers.size;
      this.#numbers.set(text, number);
    }
    return number;
  }
}

/** Adds a shape to a key of numbers. Its rank goes first, so that what follows cannot be taken for a part of it. */
export function pushShape(key: number[], shape: Shape): void {
  key.push(shape.length, ...shape);
}
