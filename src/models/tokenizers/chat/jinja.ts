// Runs a template with @huggingface/jinja, within a budget, and with its control tokens held as marks.
import * as library from "@huggingface/jinja";
import { Budget, checkJsonOption, range, type Value } from "./budget.js";
import type { Marks } from "./marks.js";

/** What we read of the library's syntax tree. Its own declarations do not resolve under Node's module rules. */
interface Node {
  readonly type: string;
  readonly value?: unknown;
  readonly operator?: { readonly value: string };
  readonly left?: Node;
  readonly right?: Node;
  readonly callee?: Node;
  readonly args?: readonly Node[];
  readonly object?: Node;
  readonly property?: Node;
  readonly operand?: Node;
  readonly filter?: Node;
  readonly body?: readonly Node[];
}

interface Scope {
  set(name: string, value: unknown): Value;
}

const { Environment, Interpreter, parse, tokenize } = library as unknown as {
  Environment: new (parent?: Scope) => Scope;
  Interpreter: new () => { evaluate(node: Node | undefined, scope: Scope): Value };
  parse(tokens: readonly object[]): Node;
  tokenize(source: string, options: object): { type: string; value: string }[];
};

const GLOBALS = {
  true: true,
  True: true,
  false: false,
  False: false,
  none: null,
  None: null,
  range,
  strftime_now: (format: string): string => new library.Template("{{ strftime_now(format) }}").render({ format }),
  raise_exception: (message: string): never => {
    throw new Refusal(message);
  },
};

/** What a template raises on purpose, for messages that it does not accept. */
export class Refusal extends Error {}

/** What Python's strip removes by default. JavaScript's trim takes U+FEFF too, and leaves U+0085. */
// biome-ignore lint/suspicious/noControlCharactersInRegex: Python counts the four separators as space.
const SPACE = /[\p{White_Space}\x1c-\x1f]/u;

const literal = (value: string): Node => ({ type: "StringLiteral", value });
/** Stands for an expression that is searched for or compared, and so must be spelt as a message would spell it. */
const revealed = (operand: Node | undefined): Node => ({ type: "Revealed", operand });
/** Counting a variable's items, or taking one out, costs the same however many there are. */
const unweighed = (operand: Node | undefined): Node | undefined =>
  operand?.type === "Identifier" ? { type: "Unweighed", operand } : operand;

/** Gives a function from the variables to the text, which holds marks. */
export function compileTemplate(source: string, marks: Marks): (variables: Record<string, unknown>) => string {
  // Jinja reads every kind of line end as \n.
  const tokens = tokenize(source.replace(/\r\n?/g, "\n"), { lstrip_blocks: true, trim_blocks: true });
  for (const token of tokens) {
    if (token.type === "Text" || token.type === "StringLiteral") token.value = marks.hide(token.value);
  }
  const program = parse(tokens);
  return (variables: Record<string, unknown>): string => {
    const globals = new Environment();
    for (const [name, value] of Object.entries(GLOBALS)) globals.set(name, value);
    const scope = new Environment(globals);
    for (const [name, value] of Object.entries(variables)) scope.set(name, value);
    const budget = new Budget(JSON.stringify(variables).length);
    return new Renderer(marks, budget).evaluate(program, scope).value as string;
  };
}

/** Adds three kinds of node: a Constant, and an operand that is Revealed or Unweighed. */
class Renderer extends Interpreter {
  readonly #marks: Marks;
  readonly #budget: Budget;

  constructor(marks: Marks, budget: Budget) {
    super();
    this.#marks = marks;
    this.#budget = budget;
  }

  override evaluate(node: Node | undefined, scope: Scope): Value {
    this.#budget.step();
    if (node?.type === "Constant") return node.value as Value;
    if (node?.type === "Unweighed") return super.evaluate(node.operand, scope);
    const result =
      node?.type === "Revealed" ? this.#reveal(node, scope) : super.evaluate(this.#adapt(node, scope), scope);
    this.#budget.weigh(result);
    return result;
  }

  #reveal({ operand }: Node, scope: Scope): Value {
    const result = this.evaluate(operand, scope);
    if (result.type !== "StringValue") return result;
    return super.evaluate(literal(this.#marks.reveal(result.value as string)), scope);
  }

  /** The node to give the library in this one's place. */
  #adapt(node: Node | undefined, scope: Scope): Node | undefined {
    switch (node?.type) {
      case "BinaryExpression":
        if (!["==", "!=", "in", "not in"].includes(node.operator?.value as string)) return node;
        return { ...node, left: revealed(node.left), right: revealed(node.right) };
      case "MemberExpression":
        return node.property?.type === "SliceExpression" ? node : { ...node, object: unweighed(node.object) };
      case "CallExpression":
        return this.#adaptMethod(node, scope);
      case "FilterExpression":
        if (node.filter?.value === "length") return { ...node, operand: unweighed(node.operand) };
        if (node.filter?.value === "trim") return this.#strip("strip", node.operand, undefined, scope);
        return { ...node, filter: this.#adaptFilter(node.filter as Node, scope) };
      case "FilterStatement": {
        const text = this.evaluate({ type: "Program", body: node.body }, scope).value as string;
        return this.#adapt({ type: "FilterExpression", operand: literal(text), filter: node.filter }, scope);
      }
      default:
        return node;
    }
  }

  #adaptMethod(call: Node, scope: Scope): Node {
    const { callee, args: [first, ...others] = [] } = call;
    const name = String(callee?.property?.value);
    if (/^[lr]?strip$/.test(name)) return this.#strip(name, callee?.object, first, scope);
    // A method reads all of its object, so that is weighed.
    const method = callee?.object
      ? { ...callee, object: { type: "Constant", value: this.evaluate(callee.object, scope) } }
      : callee;
    const searches = first && /^(split|replace|startswith|endswith)$/.test(name);
    return { ...call, callee: method, args: searches ? [revealed(first), ...others] : call.args };
  }

  #adaptFilter(filter: Node, scope: Scope): Node {
    const { callee, args = [] } = filter;
    if (callee?.value === "replace") return { ...filter, args: [revealed(args[0]), ...args.slice(1)] };
    if (callee?.value !== "tojson") return filter;
    const checked = args.map((arg): Node => {
      if (arg.type !== "KeywordArgumentExpression") throw new Error("tojson takes its options by name");
      return { ...arg, value: { type: "Constant", value: checkJsonOption(this.evaluate(arg.value as Node, scope)) } };
    });
    return { ...filter, args: checked };
  }

  /** The library ignores strip's argument, which Qwen3's template relies on. */
  #strip(name: string, operand: Node | undefined, characters: Node | undefined, scope: Scope): Node {
    const { type, value: text } = this.evaluate(operand, scope);
    if (typeof text !== "string") throw new Error(`only text can be trimmed, and this is a ${type}`);
    const { value: given } = this.evaluate(revealed(characters), scope);
    const set = typeof given === "string" ? new Set(given.split("")) : undefined;
    const isStripped = (char: string): boolean => set?.has(char) ?? SPACE.test(char);
    let [start, end] = [0, text.length];
    while (name !== "rstrip" && start < end && isStripped(text[start])) start++;
    while (name !== "lstrip" && start < end && isStripped(text[end - 1])) end--;
    return literal(text.slice(start, end));
  }
}
