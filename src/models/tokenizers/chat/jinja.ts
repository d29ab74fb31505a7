// Makes @huggingface/jinja render as Python's Jinja does in transformers, within a budget and with taint tracking.
// The library parses, and implements scopes, macros and calls. Everything that depends on its private methods and
// classes is in this file, and its version is pinned. The sections are: Python's values, their conversion to text,
// operators, methods, filters and tests, the lexer, and the interpreter.
import * as library from "@huggingface/jinja";
import { Budget, checkJsonOption, range } from "./budget.js";
import { JsonText, type UsageAt } from "./messages.js";
import { concat, type MarkedText, mapCase, repeat, substitute, substring, trusted } from "./taint.js";

// What we use of the library. Its own declarations do not resolve under Node's module rules.

interface Token {
  readonly type: string;
  readonly value: string;
  /** Added here: its innermost brackets. The syntax tree keeps an operator's token, but not its parentheses. */
  readonly group?: number;
}

type ChildField = "left" | "right" | "callee" | "object" | "property" | "operand" | "filter" | "test" | "lhs";
type SyntaxNode = { readonly [name in ChildField | "loopvar" | "iterable" | "assignee"]: SyntaxNode } & {
  readonly [name in "args" | "body" | "alternate" | "defaultBlock"]: readonly SyntaxNode[];
} & { readonly [name in "start" | "stop" | "step"]?: SyntaxNode } & {
  readonly type: string;
  readonly value: unknown;
  readonly operator: Token;
  readonly computed: boolean;
};

interface Value {
  type: string;
  readonly value: unknown;
  __bool__(): { value: boolean };
  // The remaining fields are added here.
  marks?: string | undefined;
  /** Where a string's code points start; null if each is one code unit. */
  offsets?: number[] | null;
  /** Set by `safe` and `escape`. Python escapes any plain string that is added to markup. */
  isMarkup?: boolean;
  /** A dict's keys by their hashes, unless all are plain strings. */
  hashed?: Map<unknown, Value>;
  /** The exact digits of an integer from JSON, which may be too long for a double. */
  digits?: string;
  /** What an undefined value was called, for errors. */
  label?: string;
  wasRead?: boolean;
  wasPrinted?: boolean;
}

interface Scope {
  readonly parent?: Scope;
  readonly variables: Map<string, Value>;
  set(name: string, value: unknown): Value;
}

type Keywords = ReadonlyMap<string, Value>;

declare class LibraryInterpreter {
  evaluate(node: SyntaxNode | undefined, scope: Scope): Value;
  evaluateArguments(args: readonly SyntaxNode[], scope: Scope): [Value[], Keywords];
  evaluateCallArguments(args: readonly SyntaxNode[], scope: Scope): Value[];
  evaluateBlock(statements: readonly SyntaxNode[], scope: Scope): Value;
}

const {
  Environment,
  Interpreter,
  parse,
  tokenize: libraryTokens,
} = library as unknown as {
  Environment: new (parent?: Scope) => Scope;
  Interpreter: typeof LibraryInterpreter;
  parse(tokens: readonly Token[]): SyntaxNode;
  tokenize(source: string): Token[];
};

/** The library does not export the classes of its values. */
function constructorOf<T>(sample: Value): (value: T) => Value {
  const Class = sample.constructor as new (value: T) => Value;
  return (value: T): Value => new Class(value);
}

const constructorLike = <T>(sample: T): ((value: T) => Value) => constructorOf(new Environment().set("sample", sample));

function sampleOfKeywords(): Value {
  const [call] = parse(libraryTokens("{{ f(key=0) }}")).body;
  return new Interpreter().evaluateCallArguments(call.args, new Environment())[0];
}

const int = constructorLike<number>(0);
const float = constructorLike<number>(0.5);
const bool = constructorLike<boolean>(true);
const tainted = constructorLike<string>("");
const list = constructorLike<Value[]>([]);
const mapping = constructorLike<Map<unknown, Value>>(new Map());
const callable = constructorLike<(args: Value[]) => Value>(() => int(0));
const keywordArguments = constructorOf<Keywords>(sampleOfKeywords());
const [makeNone, makeUndefined] = [constructorLike(null), constructorLike(undefined)];

// Python's values.

const none = (): Value => makeNone(null);
const undefinedValue = (label: string): Value => Object.assign(makeUndefined(undefined), { label });
const tuple = (items: Value[]): Value => Object.assign(list(items), { type: "TupleValue" });
/** A list under another type name, such as a dict view from `keys()`, which cannot be indexed. */
const listOfType = (type: string, items: Value[]): Value => Object.assign(list(items), { type });
/** The result of `map` or `select`: true even if empty, without a length, and exhausted by iteration. */
const generator = (items: Value[]): Value =>
  Object.assign(listOfType("generator", items), { __bool__: () => bool(true) });
const markup = (text: MarkedText): Value => Object.assign(string(text), { isMarkup: true });

function string(text: MarkedText | string): Value {
  return typeof text === "string" ? tainted(text) : Object.assign(tainted(text.value), { marks: text.marks });
}

function dict(pairs: Iterable<readonly Value[]>): Value {
  const [items, hashed] = [new Map<unknown, Value>(), new Map<unknown, Value>()];
  for (const [key, item] of pairs) {
    const hash = hashOf(key);
    items.set(hash, item);
    if (!hashed.has(hash)) hashed.set(hash, key);
  }
  return Object.assign(mapping(items), { hashed });
}

const TYPE_NAMES: Readonly<Record<string, string>> = {
  StringValue: "str",
  IntegerValue: "int",
  FloatValue: "float",
  BooleanValue: "bool",
  NullValue: "None",
  UndefinedValue: "Undefined",
  ArrayValue: "list",
  TupleValue: "tuple",
  ObjectValue: "dict",
  NamespaceValue: "Namespace",
  FunctionValue: "function",
};

const typeOf = (x: Value): string => TYPE_NAMES[x.type] ?? x.type;
const isTrue = (x: Value | undefined): boolean => x?.__bool__().value ?? false;
const isString = (x: Value): x is Value & MarkedText => x.type === "StringValue";
const isNumber = (x: Value): boolean => typeof x.value === "number" || typeof x.value === "boolean";
const isInteger = (x: Value): boolean => isNumber(x) && x.type !== "FloatValue";
const isSequence = (x: Value): boolean => x.type === "ArrayValue" || isTuple(x);
const isDict = (x: Value): boolean => x.type === "ObjectValue";
const isTuple = (x: Value): boolean => x.type === "TupleValue";
const isGenerator = (x: Value): boolean => x.type === "generator";
const isUndefined = (x: Value): boolean => x.type === "UndefinedValue";
/** An optional argument that is neither left out nor None. */
const isGiven = (x: Value | undefined): x is Value => x !== undefined && x.type !== "NullValue";
const itemsOf = (x: Value): Value[] => x.value as Value[];
const entriesOf = (x: Value): Map<unknown, Value> => x.value as Map<unknown, Value>;

function fail(message: string): never {
  throw new Error(message);
}

function typeError(what: string, ...operands: Value[]): never {
  const absent = operands.find(isUndefined);
  if (absent) fail(`${absent.label ?? "a value"} is undefined`);
  return fail(`cannot ${what} ${operands.map(typeOf).join(" and ")}`);
}

const textOf = (x: Value): MarkedText => (isString(x) ? x : typeError("make a string argument of", x));
const numberOf = (x: Value): number => (isNumber(x) ? Number(x.value) : typeError("make a number of", x));
const integerOf = (x: Value): number => (isInteger(x) ? Number(x.value) : typeError("make an integer argument of", x));
const integerOr = (x: Value | undefined, otherwise: number): number => (isGiven(x) ? integerOf(x) : otherwise);

/** Equal values have one hash, as 1, 1.0 and True do. */
function hashOf(key: Value): unknown {
  if (isTuple(key)) return `\0${JSON.stringify(itemsOf(key).map(hashOf))}`;
  if (isSequence(key) || isDict(key)) typeError("hash", key);
  return isNumber(key) ? Number(key.value) : key.value;
}

function pairsOf(x: Value): Value[][] {
  return Array.from(entriesOf(x), ([hash, item]) => [x.hashed?.get(hash) ?? tainted(hash as string), item]);
}

/** Python counts and indexes a string by code points. */
function offsetsOf(x: Value & MarkedText): number[] | null {
  if (x.offsets === undefined) {
    const isWide = /[\ud800-\udfff]/.test(x.value);
    x.offsets = isWide ? Array.from(x.value.matchAll(/.|$/gsu), ({ index }) => index) : null;
  }
  return x.offsets;
}

function characters(x: Value & MarkedText, start: number, end: number): MarkedText {
  const offsets = offsetsOf(x);
  return offsets ? substring(x, offsets[start], offsets[end]) : substring(x, start, end);
}

function lengthOf(x: Value): number {
  if (isString(x)) return (offsetsOf(x)?.length ?? x.value.length + 1) - 1;
  if (isDict(x)) return entriesOf(x).size;
  if (Array.isArray(x.value) && !isGenerator(x)) return x.value.length;
  return isUndefined(x) ? 0 : typeError("take the length of", x);
}

function iterate(x: Value): Value[] {
  if (Array.isArray(x.value)) return isGenerator(x) ? x.value.splice(0) : x.value;
  if (isString(x)) return Array.from({ length: lengthOf(x) }, (_, i) => string(characters(x, i, i + 1)));
  if (isDict(x)) return pairsOf(x).map(([key]) => key);
  return isUndefined(x) ? [] : typeError("iterate over", x);
}

function fromJson(text: string): Value {
  const words = text.match(/"[^"\\]*(?:\\.[^"\\]*)*"|[[\]{}]|[^\s,:[\]{}]+/g) as string[];
  let at = 0;
  const read = (): Value => {
    const word = words[at++];
    if (/^-?\d+$/.test(word)) return Object.assign(int(Number(word)), { digits: String(BigInt(word)) });
    if (word !== "[" && word !== "{") return /^[-\d]/.test(word) ? float(Number(word)) : fromData(JSON.parse(word));
    const items: Value[][] = [];
    while (words[at] !== "]" && words[at] !== "}") items.push(word === "[" ? [read()] : [read(), read()]);
    at++;
    return word === "[" ? list(items.flat()) : dict(items);
  };
  return read();
}

function fromData(data: unknown): Value {
  if (typeof data === "string") return tainted(data);
  if (typeof data === "boolean") return bool(data);
  // JSON.stringify writes an exponent from 1e21, and then Python reads a float.
  if (typeof data === "number") return Number.isInteger(data) && Math.abs(data) < 1e21 ? int(data) : float(data);
  if (data === null || data === undefined) return none();
  if (data instanceof JsonText) return fromJson(data.text);
  if (Array.isArray(data)) return list(data.map(fromData));
  return mapping(new Map(Object.entries(data).map(([key, item]) => [key, fromData(item)])));
}

// Values as text: str, repr, JSON and formats.

function floatText(x: number): string {
  if (!Number.isFinite(x)) return Number.isNaN(x) ? "nan" : x > 0 ? "inf" : "-inf";
  if (x !== 0 && (Math.abs(x) < 1e-4 || Math.abs(x) >= 1e16)) return x.toExponential().replace(/(e.)(\d)$/, "$10$2");
  return Object.is(x, -0) ? "-0.0" : Number.isInteger(x) ? `${x}.0` : String(x);
}

/** toFixed rounds a tie away from zero, and Python to the even digit. */
function fixed(x: number, precision: number): string {
  const [whole, fraction = ""] = x.toFixed(100).split(".");
  const kept = precision > 0 ? `${whole}.${fraction.slice(0, precision)}` : whole;
  return /^50*$/.test(fraction.slice(precision)) && /[02468]$/.test(kept) ? kept : x.toFixed(precision);
}

const hex = (code: number, digits: number): string => code.toString(16).padStart(digits, "0");
const ESCAPES: Readonly<Record<string, string>> = { "\n": "\\n", "\r": "\\r", "\t": "\\t", "\\": "\\\\" };

function quoted(text: MarkedText): MarkedText {
  const quote = text.value.includes("'") && !text.value.includes('"') ? '"' : "'";
  const body = substitute(text, /(?! )['\\\p{C}\p{Z}]/gu, ([char]) => {
    if (char === "'") return quote === char ? "\\'" : char;
    const code = char.codePointAt(0) as number;
    return (
      ESCAPES[char] ?? (code < 256 ? `\\x${hex(code, 2)}` : code < 65536 ? `\\u${hex(code, 4)}` : `\\U${hex(code, 8)}`)
    );
  });
  return concat([quote, body, quote]);
}

function repr(x: Value): MarkedText {
  x.wasPrinted = true;
  const enclosed = (open: string, items: MarkedText[], close: string): MarkedText =>
    concat([open, concat(items, ", "), close]);
  const pairs = (): MarkedText[] => pairsOf(x).map((pair) => concat(pair.map(repr), ": "));
  switch (x.type) {
    case "StringValue":
      return x.isMarkup ? enclosed("Markup(", [quoted(x as MarkedText)], ")") : quoted(x as MarkedText);
    case "IntegerValue":
      return { value: x.digits ?? String(x.value) };
    case "FloatValue":
      return { value: floatText(x.value as number) };
    case "BooleanValue":
      return { value: x.value ? "True" : "False" };
    case "NullValue":
    case "UndefinedValue":
      return { value: typeOf(x) };
    case "ArrayValue":
      return enclosed("[", itemsOf(x).map(repr), "]");
    case "TupleValue":
      return enclosed("(", itemsOf(x).map(repr), itemsOf(x).length === 1 ? ",)" : ")");
    case "ObjectValue":
      return enclosed("{", pairs(), "}");
    case "NamespaceValue":
      return enclosed("<Namespace {", pairs(), "}>");
    default:
      // Python adds the address of a function or a generator.
      if (!x.type.startsWith("dict_")) return { value: `<${typeOf(x)}>` };
      return enclosed(`${x.type}([`, itemsOf(x).map(repr), "])");
  }
}

function str(x: Value): MarkedText {
  return isString(x) ? x : isUndefined(x) ? { value: "" } : repr(x);
}

const ENTITIES: Readonly<Record<string, string>> = { "&": "amp", "<": "lt", ">": "gt", '"': "#34", "'": "#39" };
const escaped = (x: Value): MarkedText =>
  x.isMarkup ? str(x) : substitute(str(x), /[&<>"']/g, ([c]) => `&${ENTITIES[c]};`);

/** transformers' own filter, which is json.dumps. Unlike Jinja's, it neither sorts keys nor escapes HTML. */
function toJson(root: Value, ensureAscii?: Value, indent?: Value, separators?: Value, sortKeys?: Value): MarkedText {
  const unit = isGiven(indent) ? checkJsonOption(indentOf(indent).value) : undefined;
  const [comma, colon] = isGiven(separators)
    ? unpack(separators, 2).map((each) => checkJsonOption(textOf(each).value))
    : [unit === undefined ? ", " : ",", ": "];
  const special = isTrue(ensureAscii) ? /["\\]|[^ -~]/g : /["\\]|[^ -\uffff]/g;
  const escapeOne = ([c]: string[]): string =>
    c > "~" ? `\\u${hex(c.charCodeAt(0), 4)}` : JSON.stringify(c).slice(1, -1);
  const write = (x: Value, depth: number): MarkedText => {
    if (isString(x)) return concat(['"', substitute(x, special, escapeOne), '"']);
    if (x.type === "BooleanValue" || x.type === "NullValue") return { value: String(x.value) };
    if (isNumber(x)) return Number.isFinite(x.value) ? repr(x) : { value: String(x.value) };
    if (!isSequence(x) && !isDict(x)) typeError("make JSON of", x);
    const pairs = isDict(x) ? pairsOf(x) : [];
    if (isTrue(sortKeys)) pairs.sort(([a], [b]) => compare(a, b));
    const keyText = (key: Value): MarkedText => write(isString(key) ? key : string(write(key, 0)), 0);
    const items = isDict(x)
      ? pairs.map(([key, item]) => concat([keyText(key), colon, write(item, depth + 1)]))
      : itemsOf(x).map((item) => write(item, depth + 1));
    const line = (level: number): string => (unit === undefined || !items.length ? "" : `\n${unit.repeat(level)}`);
    const [open, close] = isDict(x) ? "{}" : "[]";
    return concat([open, line(depth + 1), concat(items, comma + line(depth + 1)), line(depth), close]);
  };
  return write(root, 0);
}

const indentOf = (width: Value): MarkedText => (isString(width) ? width : repeat({ value: " " }, integerOf(width)));

function pad(text: MarkedText, width: number, align: string, fill = " "): MarkedText {
  const room = Math.max(0, width - lengthOf(string(text)));
  const left = align === ">" ? room : align === "<" ? 0 : Math.floor(room / 2) + (align === "^" ? 0 : room & width & 1);
  return concat([fill.repeat(left), text, fill.repeat(room - left)]);
}

function zeroFilled(text: MarkedText, width: number): MarkedText {
  const sign = /^[-+]/.test(text.value) ? 1 : 0;
  return concat([substring(text, 0, sign), pad(substring(text, sign), width - sign, ">", "0")]);
}

/** The common part of Python's format specifications. */
function formatted(x: Value, specification: string): MarkedText {
  const match = /^(?:(.)?([<>^]))?(\+)?(0)?(\d*)(,)?(?:\.(\d+))?([sdfxXob%])?$/su.exec(specification);
  const unsupported = (): never => fail(`the format ${JSON.stringify(specification)} is not supported`);
  const [, fill, align, plus = "", zero, width, commas, precision, kind = "s"] = match ?? unsupported();
  if (!isNumber(x) || specification === "") {
    const text = string(kind === "s" ? str(x) : typeError(`use the format ${kind} on`, x));
    const kept = slice(text, undefined, precision ? int(Number(precision)) : undefined);
    return pad(str(kept), Number(width), align ?? "<", fill);
  }
  const radix = { d: 10, x: 16, X: 16, o: 8, b: 2 }[kind];
  if (kind === "s" && precision) unsupported();
  let digits = kind === "s" ? repr(x).value : radix ? integerOf(x).toString(radix) : "";
  digits ||=
    kind === "f" ? fixed(numberOf(x), Number(precision ?? 6)) : `${fixed(numberOf(x) * 100, Number(precision ?? 6))}%`;
  if (commas) digits = digits.replace(/\d+/, (whole) => BigInt(whole).toLocaleString("en-US"));
  const text = { value: (numberOf(x) >= 0 ? plus : "") + (kind === "X" ? digits.toUpperCase() : digits) };
  return zero && !align ? zeroFilled(text, Number(width)) : pad(text, Number(width), align ?? ">", fill ?? zero);
}

/** `str.format`. */
function formatBraces(text: MarkedText, args: Value[], keywords: Keywords): MarkedText {
  let next = 0;
  return substitute(text, /\{\{|\}\}|\{(\w*)([^{}!:]*)(?:!([rs]))?(?::([^{}]*))?\}/g, (match) => {
    const [field, name, path, conversion, specification = ""] = match;
    if (name === undefined) return substring(text, match.index, match.index + 1);
    const root = /^\d*$/.test(name) ? args[name === "" ? next++ : Number(name)] : keywords.get(name);
    const x = atPath(root ?? fail(`format has no argument for ${field}`), path.match(/[^.[\]]+/g) ?? []);
    return formatted(conversion ? string(conversion === "r" ? repr(x) : str(x)) : x, specification);
  });
}

/** The `%` operator on a string. */
function formatPercents(text: MarkedText, given: Value): MarkedText {
  const args = isTuple(given) ? itemsOf(given) : [given];
  let next = 0;
  const result = substitute(
    text,
    /%(?:\((\w+)\))?([-+0]*)(\d*(?:\.\d+)?)(.?)/gs,
    ([field, name, flags, size, kind]) => {
      if (kind === "%") return "%";
      const x = (name ? entriesOf(given).get(name) : args[next++]) ?? fail(`% has no argument for ${field}`);
      if (kind === "s" || kind === "r") {
        return formatted(string(kind === "s" ? str(x) : repr(x)), (flags.includes("-") ? "<" : ">") + size);
      }
      const [sign, zero] = ["+", "0"].map((flag) => (flags.includes(flag) ? flag : ""));
      const start = (flags.includes("-") ? `<${sign}` : sign + zero) + size;
      return /[di]/.test(kind) ? formatted(int(Math.trunc(numberOf(x))), `${start}d`) : formatted(x, start + kind);
    },
  );
  const isMapping = isDict(given) || given.type === "ArrayValue" || isUndefined(given);
  return next < args.length && !isMapping ? fail("% has more arguments than fields") : result;
}

/** In the C locale, as Python's is unless a program sets another. */
function strftime(format: string, now: Date): string {
  const name = (options: Intl.DateTimeFormatOptions): string => now.toLocaleDateString("en-US", options);
  const [year, month, day, hour] = [now.getFullYear(), now.getMonth(), now.getDate(), now.getHours()];
  const numbers: Record<string, [value: number, digits: number]> = {
    Y: [year, 4],
    y: [year % 100, 2],
    m: [month + 1, 2],
    d: [day, 2],
    j: [(Date.UTC(year, month, day) - Date.UTC(year, 0, 0)) / 86_400_000, 3],
    w: [now.getDay(), 1],
    u: [now.getDay() || 7, 1],
    H: [hour, 2],
    I: [hour % 12 || 12, 2],
    M: [now.getMinutes(), 2],
    S: [now.getSeconds(), 2],
    f: [now.getMilliseconds() * 1000, 6],
  };
  const composed: Record<string, string> = {
    ...{ F: "%Y-%m-%d", T: "%H:%M:%S", X: "%H:%M:%S", R: "%H:%M", D: "%m/%d/%y", x: "%m/%d/%y", c: "%a %b %e %T %Y" },
    ...{ e: String(day).padStart(2), p: hour < 12 ? "AM" : "PM", z: "", Z: "", "%": "%" },
  };
  return format.replace(/%(-?)(.)/g, (field, unpadded: string, code: string) => {
    if (code in numbers) return String(numbers[code][0]).padStart(unpadded ? 0 : numbers[code][1], "0");
    if (/[aAbB]/.test(code)) return name({ [/a/i.test(code) ? "weekday" : "month"]: code < "a" ? "long" : "short" });
    return strftime(composed[code] ?? fail(`strftime_now does not support ${field}`), now).slice(
      unpadded && code === "e" && day < 10 ? 1 : 0,
    );
  });
}

// Operators.

function equals(a: Value, b: Value): boolean {
  if (isNumber(a) && isNumber(b)) return Number(a.value) === Number(b.value);
  if (a.type !== b.type) return false;
  if (!isDict(a) && !isSequence(a)) return a.value === b.value;
  if (lengthOf(a) !== lengthOf(b)) return false;
  if (isSequence(a)) return itemsOf(a).every((item, i) => equals(item, itemsOf(b)[i]));
  return [...entriesOf(a)].every(
    ([key, item]) => entriesOf(b).has(key) && equals(item, entriesOf(b).get(key) as Value),
  );
}

function compare(a: Value, b: Value): number {
  if (isNumber(a) && isNumber(b)) return a.value === b.value ? 0 : Number(a.value) - Number(b.value);
  if (isString(a) && isString(b)) {
    let i = 0;
    while (i < a.value.length && a.value[i] === b.value[i]) i++;
    return (a.value.codePointAt(i) ?? -1) - (b.value.codePointAt(i) ?? -1);
  }
  if (!isSequence(a) || a.type !== b.type) typeError("compare", a, b);
  const [left, right] = [itemsOf(a), itemsOf(b)];
  const i = left.findIndex((item, i) => i < right.length && !equals(item, right[i]));
  return i < 0 ? left.length - right.length : compare(left[i], right[i]);
}

function contains(whole: Value, part: Value): boolean {
  if (isString(whole)) return whole.value.includes(textOf(part).value);
  return isDict(whole) ? entriesOf(whole).has(hashOf(part)) : iterate(whole).some((item) => equals(item, part));
}

const COMPARISONS: Readonly<Record<string, (a: Value, b: Value) => boolean>> = {
  "==": equals,
  "!=": (a, b) => !equals(a, b),
  "<": (a, b) => compare(a, b) < 0,
  "<=": (a, b) => compare(a, b) <= 0,
  ">": (a, b) => compare(a, b) > 0,
  ">=": (a, b) => compare(a, b) >= 0,
  in: (a, b) => contains(b, a),
  "not in": (a, b) => !contains(b, a),
};

const divisor = (b: number): number => b || fail("division by zero");
/** The remainder has the divisor's sign. */
const modulo = (a: number, b: number): number => (a % divisor(b)) + ((a % b) * b < 0 ? b : 0);

const ARITHMETIC: Readonly<Record<string, (a: number, b: number) => number>> = {
  "+": (a, b) => a + b,
  "-": (a, b) => a - b,
  "*": (a, b) => a * b,
  "/": (a, b) => a / divisor(b),
  "//": (a, b) => Math.round((a - modulo(a, b)) / b),
  "%": modulo,
  "**": (a, b) => (Number.isFinite(a ** b) ? a ** b : fail("a power is not a finite real number")),
};

function operate(operator: string, a: Value, b: Value, budget: Budget): Value {
  if (operator === "~") return string(concat([str(a), str(b)]));
  if (isNumber(a) && isNumber(b)) {
    const result = ARITHMETIC[operator](numberOf(a), numberOf(b));
    const isWhole = isInteger(a) && isInteger(b) && operator !== "/" && !(operator === "**" && numberOf(b) < 0);
    if (isWhole && !Number.isSafeInteger(result)) fail(`the integer ${result} is too large to be exact`);
    return isWhole ? int(result + 0) : float(result);
  }
  if (operator === "%" && isString(a)) return string(formatPercents(a, b));
  if (operator === "+" && isString(a) && isString(b)) {
    return a.isMarkup || b.isMarkup ? markup(concat([escaped(a), escaped(b)])) : string(concat([a, b]));
  }
  if (operator === "+" && isSequence(a) && a.type === b.type) return listOfType(a.type, [...itemsOf(a), ...itemsOf(b)]);
  const [repeated, times] = isInteger(a) ? [b, a] : [a, b];
  if (operator !== "*" || !isInteger(times) || !(isString(repeated) || isSequence(repeated))) {
    typeError(`apply ${operator} to`, a, b);
  }
  const length = lengthOf(repeated) * Math.max(0, integerOf(times));
  budget.checkSize(length);
  if (isString(repeated)) return string(repeat(repeated, integerOf(times)));
  const items = itemsOf(repeated);
  const copies = Array.from({ length }, (_, i) => items[i % items.length]);
  return listOfType(repeated.type, copies);
}

function unpack(x: Value, count: number): Value[] {
  const items = iterate(x);
  return items.length === count ? items : fail(`cannot unpack ${items.length} values into ${count}`);
}

function slice(x: Value, start?: Value, stop?: Value, stride?: Value): Value {
  if (!isString(x) && !isSequence(x)) typeError("slice", x);
  const [length, step] = [lengthOf(x), integerOr(stride, 1) || fail("a slice's step cannot be 0")];
  const [lowest, highest] = step > 0 ? [0, length] : [-1, length - 1];
  const bound = (given: Value | undefined, otherwise: number): number => {
    if (!isGiven(given)) return otherwise;
    return Math.min(highest, Math.max(lowest, integerOf(given) + (integerOf(given) < 0 ? length : 0)));
  };
  const [first, end] = [bound(start, step > 0 ? lowest : highest), bound(stop, step > 0 ? highest : lowest)];
  if (isString(x) && step === 1) return string(characters(x, first, end));
  const indices = Array.from({ length: Math.ceil((end - first) / step) }, (_, i) => first + i * step);
  if (isString(x)) return string(concat(indices.map((i) => characters(x, i, i + 1))));
  const items = indices.map((i) => itemsOf(x)[i]);
  return listOfType(x.type, items);
}

const reversed = (x: Value): Value => slice(x, none(), none(), int(-1));

function element(x: Value, key: Value): Value | undefined {
  if (isDict(x)) return key.type === "ArrayValue" || isDict(key) ? undefined : entriesOf(x).get(hashOf(key));
  if (!isInteger(key) || !(isString(x) || isSequence(x))) return undefined;
  const index = integerOf(key) + (integerOf(key) < 0 ? lengthOf(x) : 0);
  if (index < 0 || index >= lengthOf(x)) return undefined;
  return isString(x) ? string(characters(x, index, index + 1)) : itemsOf(x)[index];
}

/** transformers' sandbox hides the methods that would change a list or a dict. */
const MUTATORS: Readonly<Record<string, RegExp>> = {
  ArrayValue: /^(append|clear|extend|insert|pop|remove|reverse|sort)$/,
  ObjectValue: /^(clear|pop|popitem|setdefault|update)$/,
};

function attribute(x: Value, name: string): Value | undefined {
  if (x.type === "NamespaceValue" || x.type === "LoopContext") return entriesOf(x).get(name);
  if (MUTATORS[x.type]?.test(name)) return undefinedValue(`${typeOf(x)}.${name}, which the sandbox forbids,`);
  if (isString(x) && name === "format")
    return builtinFunction((args, keywords) => string(formatBraces(x, args, keywords)));
  const method = (
    isString(x) ? STRING_METHODS : isDict(x) ? DICT_METHODS : isSequence(x) ? LIST_METHODS : undefined
  )?.get(name);
  return method && builtinFunction((args, keywords) => method(x, args, keywords));
}

/** `x.items` prefers the method, and `x["items"]` the item. */
function member(x: Value, key: Value, prefersMethod = false): Value {
  if (isUndefined(x)) typeError("index", x);
  const method = (): Value | undefined => (isString(key) ? attribute(x, key.value) : undefined);
  const found = prefersMethod ? (method() ?? element(x, key)) : (element(x, key) ?? method());
  if (found === undefined) return undefinedValue(isString(key) ? `'${key.value}'` : "an item");
  found.wasRead = true;
  return found;
}

function atPath(x: Value, names: readonly string[]): Value {
  return names.reduce((outer, name) => member(outer, /^\d+$/.test(name) ? int(Number(name)) : tainted(name)), x);
}

// Methods.

type BuiltinResult = Value | MarkedText | Value[] | string | number | boolean;
type Builtin = (self: Value, args: Value[], keywords: Keywords) => Value;
/** By a signature such as "split sep? maxsplit?". Aliases are joined by commas. */
type BuiltinDefinitions<Self> = Record<string, (self: Self, ...args: Value[]) => BuiltinResult>;

function builtinFunction(body: (args: Value[], keywords: Keywords) => Value): Value {
  return callable((args) => {
    const last = args.at(-1);
    return last?.type === "KeywordArgumentsValue"
      ? body(args.slice(0, -1), last.value as Keywords)
      : body(args, new Map());
  });
}

function valueOfResult(result: BuiltinResult): Value {
  if (typeof result !== "object") return fromData(result);
  return Array.isArray(result) ? list(result) : "type" in result ? result : string(result);
}

/** Binds arguments by position or by name, as Python does. One that is optional and left out is undefined. */
function builtins<Self>(definitions: BuiltinDefinitions<Self>): Map<string, Builtin> {
  const table = new Map<string, Builtin>();
  for (const [signature, body] of Object.entries(definitions)) {
    const [aliases, ...parameters] = signature.split(" ");
    const names = parameters.map((parameter) => parameter.replace("?", ""));
    for (const alias of aliases.split(",")) {
      table.set(alias, (self, args, keywords) => {
        const bound = names.map((name, i) => args[i] ?? keywords.get(name));
        const isComplete = bound.every((arg, i) => arg !== undefined || parameters[i].endsWith("?"));
        if (!isComplete || bound.filter(Boolean).length !== args.length + keywords.size) {
          fail(`${alias} takes the arguments (${parameters.join(", ")})`);
        }
        return valueOfResult(body(self as Self, ...bound));
      });
    }
  }
  return table;
}

/** What Python counts as space. JavaScript's `\s` has U+FEFF too, and lacks U+0085 and the four separators. */
const SPACES = "\\p{White_Space}\\x1c-\\x1f";
const SPACE = new RegExp(`[${SPACES}]`, "u");
const LINE_ENDS = "\\n-\\r\\x1c-\\x1e\\x85\\u2028\\u2029";

const literalPattern = (text: string): RegExp => new RegExp(text.replace(/[$(-+./?[-^{-}]/g, "\\$&"), "gu");
/** In UTF-16 units. */
const widthAt = (value: string, i: number): number => ((value.codePointAt(i) ?? 0) > 0xffff ? 2 : 1);
const upper = (text: MarkedText): MarkedText => mapCase(text, (value) => value.toUpperCase());
const lower = (text: MarkedText): MarkedText => mapCase(text, (value) => value.toLowerCase());

function capitalize(text: MarkedText): MarkedText {
  const first = widthAt(text.value, 0);
  return concat([upper(substring(text, 0, first)), lower(substring(text, first))]);
}

function capitalizeEach(text: MarkedText, words: RegExp): MarkedText {
  return substitute(text, words, ({ 0: word, index }) => capitalize(substring(text, index, index + word.length)));
}

function strip(text: MarkedText, sides: "left" | "right" | "both", chars?: Value): MarkedText {
  const set = isGiven(chars) ? new Set(textOf(chars).value) : undefined;
  const { value } = text;
  const isStripped = (char: string): boolean => set?.has(char) ?? SPACE.test(char);
  let [start, end] = [0, value.length];
  while (sides !== "right" && start < end && isStripped(value.slice(start, start + widthAt(value, start))))
    start += widthAt(value, start);
  while (sides !== "left" && start < end && isStripped(value.slice(end - widthAt(value, end - 2), end)))
    end -= widthAt(value, end - 2);
  return substring(text, start, end);
}

function split(whole: MarkedText, separator: Value | undefined, maxSplits: number, isFromRight = false): MarkedText[] {
  if (isFromRight) {
    const mirrored = (text: MarkedText): Value & MarkedText => reversed(string(text)) as Value & MarkedText;
    return split(mirrored(whole), isGiven(separator) ? mirrored(textOf(separator)) : undefined, maxSplits)
      .map(mirrored)
      .reverse();
  }
  const text = isGiven(separator) ? whole : strip(whole, "left");
  const pattern = isGiven(separator)
    ? literalPattern(textOf(separator).value || fail("a separator cannot be empty"))
    : new RegExp(`[${SPACES}]+`, "gu");
  const parts: MarkedText[] = [];
  let start = 0;
  for (const { 0: found, index } of text.value.matchAll(pattern)) {
    if (parts.length === maxSplits) break;
    parts.push(substring(text, start, index));
    start = index + found.length;
  }
  return isGiven(separator) || start < text.value.length ? [...parts, substring(text, start)] : parts;
}

function splitLines(text: MarkedText, keepsEnds: boolean): MarkedText[] {
  const lines = [...text.value.matchAll(new RegExp(`(?!$)([^${LINE_ENDS}]*)(?:\\r\\n|[${LINE_ENDS}]|$)`, "g"))];
  return lines.map((line) => substring(text, line.index, line.index + line[keepsEnds ? 0 : 1].length));
}

function partition(text: MarkedText, separator: Value, isFromRight: boolean): Value {
  const [before, after] = split(text, string(textOf(separator)), 1, isFromRight);
  const parts = after
    ? [before, substring(text, before.value.length, text.value.length - after.value.length), after]
    : [text, "", ""];
  return tuple((isFromRight && !after ? parts.reverse() : parts).map(string));
}

function replace(text: MarkedText, old: MarkedText, replacement: MarkedText, count: number): MarkedText {
  return substitute(text, literalPattern(old.value), () => replacement, count < 0 ? undefined : count);
}

function find(text: Value, side: "indexOf" | "lastIndexOf", part: Value, start?: Value, end?: Value): number {
  const { value } = str(slice(text, start, end));
  const at = value[side](textOf(part).value);
  return at < 0 ? -1 : lengthOf(slice(text, none(), start ?? int(0))) + lengthOf(tainted(value.slice(0, at)));
}

function hasAffix(text: Value, side: "startsWith" | "endsWith", affix: Value, start?: Value, end?: Value): boolean {
  const { value } = str(slice(text, start, end));
  return (isTuple(affix) ? itemsOf(affix) : [affix]).some((each) => value[side](textOf(each).value));
}

const foundIndex = (index: number): number => (index < 0 ? fail("index did not find what it looked for") : index);
const isCased = ({ value }: MarkedText, wanted: RegExp, other: RegExp): boolean =>
  wanted.test(value) && !other.test(value);
const isLower = (text: MarkedText): boolean => isCased(text, /\p{Lowercase}/u, /[\p{Uppercase}\p{Lt}]/u);
const isUpper = (text: MarkedText): boolean => isCased(text, /\p{Uppercase}/u, /[\p{Lowercase}\p{Lt}]/u);

const STRING_METHODS = builtins<Value & MarkedText>({
  upper,
  lower,
  capitalize,
  title: (s) => capitalizeEach(s, /\p{Cased}+/gu),
  casefold: (s) => lower(upper(s)),
  swapcase: (s) => substitute(s, /\p{Cased}/gu, ([value]) => (isUpper({ value }) ? lower : upper)({ value })),
  "strip chars?": (s, chars) => strip(s, "both", chars),
  "lstrip chars?": (s, chars) => strip(s, "left", chars),
  "rstrip chars?": (s, chars) => strip(s, "right", chars),
  "split sep? maxsplit?": (s, sep, maxSplits) => split(s, sep, integerOr(maxSplits, -1)).map(string),
  "rsplit sep? maxsplit?": (s, sep, maxSplits) => split(s, sep, integerOr(maxSplits, -1), true).map(string),
  "splitlines keepends?": (s, keepsEnds) => splitLines(s, isTrue(keepsEnds)).map(string),
  "partition sep": (s, sep) => partition(s, sep, false),
  "rpartition sep": (s, sep) => partition(s, sep, true),
  "join iterable": (s, items) => concat(iterate(items).map(textOf), s),
  "replace old new count?": (s, old, next, count) => replace(s, textOf(old), textOf(next), integerOr(count, -1)),
  "startswith prefix start? end?": (s, affix, start, end) => hasAffix(s, "startsWith", affix, start, end),
  "endswith suffix start? end?": (s, affix, start, end) => hasAffix(s, "endsWith", affix, start, end),
  "removeprefix prefix": (s, affix) => (hasAffix(s, "startsWith", affix) ? substring(s, str(affix).value.length) : s),
  "removesuffix suffix": (s, affix) =>
    hasAffix(s, "endsWith", affix) ? substring(s, 0, s.value.length - str(affix).value.length) : s,
  "find sub start? end?": (s, part, start, end) => find(s, "indexOf", part, start, end),
  "rfind sub start? end?": (s, part, start, end) => find(s, "lastIndexOf", part, start, end),
  "index sub start? end?": (s, part, start, end) => foundIndex(find(s, "indexOf", part, start, end)),
  "rindex sub start? end?": (s, part, start, end) => foundIndex(find(s, "lastIndexOf", part, start, end)),
  "count sub start? end?": (s, part, start, end) =>
    str(slice(s, start, end)).value.match(literalPattern(textOf(part).value))?.length ?? 0,
  "ljust width fillchar?": (s, width, fill) => pad(s, integerOf(width), "<", fill && textOf(fill).value),
  "rjust width fillchar?": (s, width, fill) => pad(s, integerOf(width), ">", fill && textOf(fill).value),
  "center width fillchar?": (s, width, fill) => pad(s, integerOf(width), "center", fill && textOf(fill).value),
  "zfill width": (s, width) => zeroFilled(s, integerOf(width)),
  islower: isLower,
  isupper: isUpper,
  isspace: (s) => s.value !== "" && strip(s, "left").value === "",
  isalpha: (s) => /^\p{L}+$/u.test(s.value),
  isalnum: (s) => /^[\p{L}\p{N}]+$/u.test(s.value),
  isdecimal: (s) => /^\p{Nd}+$/u.test(s.value),
  isdigit: (s) => /^[\p{Nd}²³¹⁰⁴-⁹₀-₉①-⑨]+$/u.test(s.value),
  isnumeric: (s) => /^\p{N}+$/u.test(s.value),
  isascii: (s) => /^\p{ASCII}*$/u.test(s.value),
});

const DICT_METHODS = builtins<Value>({
  "get key default?": (d, key, otherwise) => (contains(d, key) ? member(d, key) : (otherwise ?? none())),
  keys: (d) => listOfType("dict_keys", iterate(d)),
  values: (d) => listOfType("dict_values", [...entriesOf(d).values()]),
  items: (d) => listOfType("dict_items", pairsOf(d).map(tuple)),
  copy: (d) => d,
});

const LIST_METHODS = builtins<Value>({
  "index value": (items, x) => foundIndex(itemsOf(items).findIndex((item) => equals(item, x))),
  "count value": (items, x) => itemsOf(items).filter((item) => equals(item, x)).length,
  copy: (items) => items,
});

// Filters and tests.

/** Reads the `attribute` of a filter, which may be a path such as "function.name". */
function getter(path: Value | undefined, otherwise?: Value): (item: Value) => Value {
  return (item) => {
    if (!isGiven(path)) return item;
    return (isString(path) ? path.value.split(".") : [str(path).value]).reduce((outer, name) => {
      const x = atPath(outer, [name]);
      return isUndefined(x) && isGiven(otherwise) ? otherwise : x;
    }, item);
  };
}

function sortKey(isCaseSensitive: Value | undefined, path?: Value, otherwise?: Value): (item: Value) => Value {
  return (item) => {
    const key = getter(path, otherwise)(item);
    return isString(key) && !isTrue(isCaseSensitive) ? tainted(key.value.toLowerCase()) : key;
  };
}

function sorted(items: Value[], keyOf: (item: Value) => Value, isReversed: boolean): Value[] {
  const keyed = items.map((item) => [keyOf(item), item]);
  return keyed.sort(([a], [b]) => (isReversed ? compare(b, a) : compare(a, b))).map(([, item]) => item);
}

function grouped(items: Value[], keyOf: (item: Value) => Value): Value[][] {
  const groups = new Map<unknown, Value[]>();
  for (const item of items) {
    const hash = hashOf(keyOf(item));
    if (!groups.get(hash)?.push(item)) groups.set(hash, [item]);
  }
  return [...groups.values()];
}

/** What Python's float() makes of a value, if anything. */
function asNumber(x: Value): number | undefined {
  if (!isString(x)) return isNumber(x) || isUndefined(x) ? numberOf(x) : undefined;
  const digits = strip(x, "both").value.replace(/(?<=\d)_(?=\d)/g, "");
  if (/^[-+]?(inf(inity)?|nan)$/i.test(digits)) return Number(digits.replace(/inf.*/i, "Infinity"));
  return /^[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?$/i.test(digits) ? Number(digits) : undefined;
}

/** A filter on strings takes any value as its text, and keeps markup. */
function onText(change: (text: MarkedText, ...args: Value[]) => MarkedText): (x: Value, ...args: Value[]) => Value {
  return (x, ...args) => (x.isMarkup ? markup : string)(change(str(x), ...args));
}

const FILTERS = builtins<Value>({
  string: onText((text) => text),
  upper: onText(upper),
  lower: onText(lower),
  capitalize: onText(capitalize),
  "trim chars?": onText((text, chars) => strip(text, "both", chars)),
  "center width?": onText((text, width) => pad(text, integerOr(width, 80), "center")),
  title: (x) => capitalizeEach(str(x), new RegExp(`[^-${SPACES}({[<]+`, "gu")),
  safe: (x) => markup(str(x)),
  "escape,e": (x) => markup(escaped(x)),
  forceescape: (x) => markup(escaped(string(str(x)))),
  wordcount: (x) => str(x).value.match(/[\p{L}\p{N}_]+/gu)?.length ?? 0,
  "replace old new count?": (x, old, next, count) => replace(str(x), str(old), str(next), integerOr(count, -1)),
  "indent width? first? blank?": (x, width, first, blank) => {
    const indent = indentOf(width ?? int(4));
    const isIndented = (line: MarkedText, i: number): boolean =>
      i === 0 ? isTrue(first) : isTrue(blank) || line.value !== "";
    const lines = splitLines(concat([textOf(x), "\n"]), false);
    return concat(
      lines.map((line, i) => (isIndented(line, i) ? concat([indent, line]) : line)),
      "\n",
    );
  },
  "truncate length? killwords? end? leeway?": (x, length, cutsWords, end = tainted("..."), leeway?) => {
    if (lengthOf(x) <= integerOr(length, 255) + integerOr(leeway, 5)) return x;
    const kept = textOf(slice(x, none(), int(integerOr(length, 255) - lengthOf(end))));
    return concat([isTrue(cutsWords) ? kept : split(kept, tainted(" "), 1, true)[0], textOf(end)]);
  },
  "tojson ensure_ascii? indent? separators? sort_keys?": toJson,
  "default,d default_value? boolean?": (x, otherwise, alsoIfFalse) =>
    isUndefined(x) || (isTrue(alsoIfFalse) && !isTrue(x)) ? (otherwise ?? "") : x,
  "attr name": (x, name) => attribute(x, textOf(name).value) ?? undefinedValue(repr(name).value),

  abs: (x) => (isInteger(x) ? int : float)(Math.abs(numberOf(x))),
  "int default? base?": (x, otherwise, base) => {
    if (x.type === "IntegerValue") return x;
    const radix = isString(x) ? integerOr(base, 10) : 10;
    const number = radix === 10 ? asNumber(x) : Number.parseInt(str(x).value.replace(/^0[bo]/i, ""), radix);
    return Number.isFinite(number) ? int(Math.trunc(number as number) + 0) : (otherwise ?? 0);
  },
  "float default?": (x, otherwise) => {
    const number = asNumber(x);
    return number === undefined ? (otherwise ?? float(0)) : float(number);
  },
  "round precision? method?": (x, digits, method) => {
    const [number, precision, way] = [numberOf(x), integerOr(digits, 0), method?.value ?? "common"];
    if (way === "ceil" || way === "floor") return float(Math[way](number * 10 ** precision) / 10 ** precision + 0);
    if (way !== "common") fail("round's method must be common, ceil or floor");
    const scale = 10 ** Math.max(0, -precision);
    return (isInteger(x) ? int : float)(Number(fixed(number / scale, Math.max(0, precision))) * scale);
  },

  "length,count": lengthOf,
  list: (x) => [...iterate(x)],
  first: (x) => (isGenerator(x) ? itemsOf(x).shift() : iterate(x)[0]) ?? undefinedValue("the first of no items"),
  last: (x) => iterate(x)[lengthOf(x) - 1] ?? undefinedValue("the last of no items"),
  reverse: (x) => {
    if (isString(x)) return reversed(x);
    return (isGenerator(x) ? list : generator)([...iterate(x)].reverse());
  },
  items: (x) => generator(isUndefined(x) ? [] : isDict(x) ? pairsOf(x).map(tuple) : typeError("take the items of", x)),
  "join d? attribute?": (x, separator, path) =>
    concat(iterate(x).map(getter(path)).map(str), separator && str(separator)),
  "sort reverse? case_sensitive? attribute?": (x, isReversed, cased, paths) => {
    const keys = (isGiven(paths) && isString(paths) ? paths.value.split(",").map(tainted) : [paths]).map((path) =>
      sortKey(cased, path),
    );
    return sorted(iterate(x), (item) => list(keys.map((keyOf) => keyOf(item))), isTrue(isReversed));
  },
  "dictsort case_sensitive? by? reverse?": (x, cased, by, isReversed) => {
    const pairs = isDict(x) ? pairsOf(x).map(tuple) : typeError("apply dictsort to", x);
    return sorted(pairs, sortKey(cased, int(by?.value === "value" ? 1 : 0)), isTrue(isReversed));
  },
  "min case_sensitive? attribute?": (x, cased, path) =>
    sorted(iterate(x), sortKey(cased, path), false)[0] ?? undefinedValue("the least of no items"),
  "max case_sensitive? attribute?": (x, cased, path) =>
    sorted(iterate(x), sortKey(cased, path), true)[0] ?? undefinedValue("the greatest of no items"),
  "unique case_sensitive? attribute?": (x, cased, path) =>
    generator(grouped(iterate(x), sortKey(cased, path)).map(([first]) => first)),
  "groupby attribute default? case_sensitive?": (x, path, otherwise, cased) => {
    const keyOf = sortKey(cased, path, otherwise);
    const groups = grouped(sorted(iterate(x), keyOf, false), keyOf);
    return groups.map((items) => tuple([getter(path, otherwise)(items[0]), list(items)]));
  },
  "batch linecount fill_with?": (x, count, fill) => {
    const [items, size] = [iterate(x), integerOf(count)];
    const batches = range(0, items.length, size).map((start) => items.slice(start, start + size));
    if (isGiven(fill)) batches.at(-1)?.push(...range(modulo(-items.length, size)).map(() => fill));
    return generator(batches.map(list));
  },
});

const isCollection = (x: Value): boolean => isString(x) || isSequence(x) || isDict(x) || isUndefined(x);

const TESTS = builtins<Value>({
  defined: (x) => !isUndefined(x),
  undefined: isUndefined,
  none: (x) => x.type === "NullValue",
  boolean: (x) => x.type === "BooleanValue",
  true: (x) => x.value === true,
  false: (x) => x.value === false,
  integer: (x) => x.type === "IntegerValue",
  float: (x) => x.type === "FloatValue",
  number: isNumber,
  string: isString,
  mapping: isDict,
  sequence: isCollection,
  iterable: (x) => isCollection(x) || Array.isArray(x.value),
  callable: (x) => x.type === "FunctionValue" || isUndefined(x),
  escaped: (x) => x.isMarkup === true,
  lower: (x) => isLower(str(x)),
  upper: (x) => isUpper(str(x)),
  odd: (x) => modulo(numberOf(x), 2) === 1,
  even: (x) => modulo(numberOf(x), 2) === 0,
  "divisibleby num": (x, by) => modulo(numberOf(x), numberOf(by)) === 0,
  "sameas other": (x, other) => x.type === other.type && x.value === other.value,
  "in seq": COMPARISONS.in,
  "eq,equalto,== other": equals,
  "ne,!= other": COMPARISONS["!="],
  "lt,lessthan,< other": COMPARISONS["<"],
  "le,<= other": COMPARISONS["<="],
  "gt,greaterthan,> other": COMPARISONS[">"],
  "ge,>= other": COMPARISONS[">="],
});

// The lexer. The library's trims white space inside string literals too, and lacks `{%+`, raw blocks, exponents and
// most escapes. Ours also desugars the syntax that the library's parser lacks.

const TAG_TOKEN = new RegExp(
  [
    String.raw`(?<StringLiteral>'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")`,
    String.raw`(?<NumericLiteral>0[xob][\da-f_]+|(?<!\.)\d[\d_]*(?:\.\d[\d_]*)?(?:e[-+]?\d+)?|\d+)`,
    String.raw`(?<Identifier>[_\p{XIDS}]\p{XIDC}*)`,
    String.raw`(?<ExponentiationBinaryOperator>\*\*)|(?<MultiplicativeBinaryOperator>\/\/|[*\/%])`,
    "(?<AdditiveBinaryOperator>[-+~])|(?<ComparisonBinaryOperator>[=!<>]=|[<>])|(?<Equals>=)",
    String.raw`(?<OpenParen>\()|(?<OpenSquareBracket>\[)|(?<OpenCurlyBracket>\{)`,
    String.raw`(?<CloseParen>\))|(?<CloseSquareBracket>\])|(?<CloseCurlyBracket>\})`,
    String.raw`(?<Comma>,)|(?<Dot>\.)|(?<Colon>:)|(?<Pipe>\|)|(?<Space>[${SPACES}]+)`,
  ].join("|"),
  "yisu",
);
const KEYWORDS = /^(and|or|not|in|is|if|elif|else|for|set)$/;
/** Identifiers that no template can write. */
const [MAKE_TUPLE, IS, IS_NOT] = ["make tuple", "is ", "isn't "];

const makeToken = (type: string, value = ""): Token => ({ type, value });

function matchAt(pattern: RegExp, source: string, at: number): RegExpExecArray | null {
  pattern.lastIndex = at;
  return pattern.exec(source);
}

/** Python leaves an escape that it does not know as it is. */
function unescaped(literal: string): string {
  return literal
    .slice(1, -1)
    .replace(/\\(x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8}|[0-7]{1,3}|[\nabfnrtv\\'"])/g, (_, code: string) => {
      if (/^\d/.test(code)) return String.fromCharCode(Number.parseInt(code, 8));
      if (code.length > 1) return String.fromCodePoint(Number.parseInt(code.slice(1), 16));
      return code === "\n" ? "" : ("\x07\b\f\n\r\t\v"["abfnrtv".indexOf(code)] ?? code);
    });
}

/** The tokens of the tag whose inside starts at `start`, and its closing delimiter. */
function readTag(source: string, start: number, closing: RegExp): [Token[], RegExpExecArray] {
  const [tokens, groups]: [Token[], number[]] = [[], []];
  for (let at = start; ; ) {
    const close = groups.length === 0 && matchAt(closing, source, at);
    if (close) return [tokens, close];
    const match =
      matchAt(TAG_TOKEN, source, at) ??
      fail(at < source.length ? `a tag has a stray ${source[at]}` : "a tag is not closed");
    const [type] = Object.entries(match.groups as object).find(([, text]) => text !== undefined) as [string, string];
    let value = type === "StringLiteral" ? unescaped(match[0]) : match[0];
    // The parser recognises a float by its decimal point.
    if (type === "NumericLiteral") value = value.replaceAll("_", "").replace(/^(\d+)e/i, "$1.e");
    if (type.startsWith("Close")) groups.pop();
    if (type !== "Space") tokens.push({ type, value, group: groups.at(-1) });
    if (type.startsWith("Open")) groups.push(at);
    at += match[0].length;
  }
}

/** A test becomes a filter, which has the same precedence and can take arguments. `()` and `(x,)` become calls. */
function desugar(tokens: Token[]): Token[] {
  const isName = (i: number, name: string): boolean => tokens[i]?.type === "Identifier" && tokens[i].value === name;
  const typeAt = (i: number): string => tokens[i]?.type ?? "";
  const [closers, opened]: [number[], number[]] = [[], []];
  for (const [i, { type }] of tokens.entries()) {
    if (type.startsWith("Open")) opened.push(i);
    if (type.startsWith("Close")) closers[opened.pop() ?? tokens.length] = i;
  }
  const isOperand = (i: number): boolean =>
    typeAt(i) === "Identifier" ? !KEYWORDS.test(tokens[i].value) : /Literal$/.test(typeAt(i));
  const result: Token[] = [];
  const argumentEnds = new Set<number>();
  for (let i = 0; i < tokens.length; i++) {
    if (isName(i, "is") && typeAt(i - 1) !== "Dot") {
      const isNegated = isName(i + 1, "not");
      i += isNegated ? 2 : 1;
      result.push(makeToken("Pipe"), makeToken("Identifier", (isNegated ? IS_NOT : IS) + tokens[i]?.value));
      if (typeAt(i + 1) === "OpenParen") result.push(tokens[++i]);
      else if (isOperand(i + 1) || typeAt(i + 1).startsWith("Open")) {
        let end = closers[i + 1] ?? i + 1;
        while (/^(Dot|OpenParen|OpenSquareBracket)$/.test(typeAt(end + 1))) end = closers[end + 1] ?? end + 2;
        argumentEnds.add(end);
        result.push(makeToken("OpenParen"));
      }
      continue;
    }
    const isCall =
      isOperand(i - 1) ||
      typeAt(i - 1).startsWith("Close") ||
      (typeAt(i - 2) === "Dot" && typeAt(i - 1) === "Identifier");
    if (typeAt(i) === "OpenParen" && !isCall && /^(Comma|OpenParen)$/.test(typeAt(closers[i] - 1))) {
      result.push(makeToken("Identifier", MAKE_TUPLE));
    }
    result.push(tokens[i]);
    if (argumentEnds.has(i)) result.push(makeToken("CloseParen"));
  }
  return result;
}

function rewriteStatement(tokens: Token[]): Token[] {
  // Both are only a scope. `generation` is transformers' own tag, which marks the assistant's text.
  const name = tokens[0]?.value;
  if (name === "endwith" || name === "endgeneration") return [makeToken("Identifier", "endfilter")];
  if (name === "with" || name === "generation") {
    const scope = [makeToken("Identifier", "filter"), makeToken("Identifier", "string")];
    if (tokens.length === 1) return scope;
    // One assignment to all the names, since no value may see another's.
    const [names, values]: Token[][] = [[], []];
    let side = names;
    for (const token of desugar(tokens.slice(1))) {
      const isOutermost = token.group === undefined;
      if (isOutermost && token.type === "Equals") side = values;
      else if (isOutermost && token.type === "Comma") {
        for (const each of [names, values]) each.push(token);
        side = names;
      } else side.push(token);
    }
    const set = [makeToken("CloseStatement"), makeToken("OpenStatement"), makeToken("Identifier", "set")];
    return [...scope, ...set, ...names, makeToken("Equals"), ...values];
  }
  return desugar(tokens.at(-1)?.type === "Colon" ? tokens.slice(0, -1) : tokens);
}

/** With trim_blocks and lstrip_blocks, as transformers sets them. */
function tokenize(template: string): Token[] {
  const source = template.replace(/\r\n?/g, "\n").replace(/\n$/, "");
  const blockEnd = (sign: string): string => `\\+${sign}\\}|-${sign}\\}[${SPACES}]*|${sign}\\}\\n?`;
  const [commentEnd, statementEnd] = [new RegExp(blockEnd("#"), "gu"), new RegExp(blockEnd("%"), "yu")];
  const expressionEnd = new RegExp(`-\\}\\}[${SPACES}]*|\\}\\}`, "yu");
  const rawStart = new RegExp(`\\s*raw\\s*(?:-%\\}[${SPACES}]*|%\\})`, "yu");
  const rawEnd = new RegExp(`\\{(%)([-+]?)\\s*endraw\\s*(?:${blockEnd("%")})`, "gu");
  const tokens: Token[] = [];
  let at = 0;
  const skipPast = (match: RegExpExecArray): void => {
    at = match.index + match[0].length;
  };
  const addTextBefore = (opening: RegExpExecArray): void => {
    const [, kind, sign] = opening;
    let value = source.slice(at, opening.index);
    const lineStart = value.lastIndexOf("\n") + 1;
    const isAlone =
      (lineStart > 0 || at === 0 || source[at - 1] === "\n") && !strip({ value: value.slice(lineStart) }, "left").value;
    if (sign === "-") value = strip({ value }, "right").value;
    else if (sign === "" && kind !== "{" && isAlone) value = value.slice(0, lineStart);
    if (value !== "") tokens.push(makeToken("Text", value));
    skipPast(opening);
  };
  for (;;) {
    const opening = matchAt(/\{([{%#])([-+]?)/g, source, at);
    if (opening === null) return [...tokens, makeToken("Text", source.slice(at))];
    addTextBefore(opening);
    const raw = opening[1] === "%" && matchAt(rawStart, source, at);
    if (raw) {
      skipPast(raw);
      addTextBefore(matchAt(rawEnd, source, at) ?? fail("a raw block is not closed"));
    } else if (opening[1] === "#") skipPast(matchAt(commentEnd, source, at) ?? fail("a comment is not closed"));
    else {
      const kind = opening[1] === "%" ? "Statement" : "Expression";
      const [inside, close] = readTag(source, at, kind === "Statement" ? statementEnd : expressionEnd);
      for (const token of [makeToken(`Open${kind}`), ...(kind === "Statement" ? rewriteStatement : desugar)(inside)])
        tokens.push(token);
      tokens.push(makeToken(`Close${kind}`));
      skipPast(close);
    }
  }
}

// The interpreter.

/** Thrown by `raise_exception`, for messages that a template does not accept. */
export class TemplateRefusal extends Error {}

function globals(): Scope {
  const scope = new Environment();
  const values: Record<string, Value> = {
    ...{ true: bool(true), True: bool(true), false: bool(false), False: bool(false), none: none(), None: none() },
    [MAKE_TUPLE]: builtinFunction(tuple),
    range: builtinFunction((bounds) => list(range(...bounds.map(integerOf)).map(int))),
    dict: builtinFunction(([from = list([])], keywords) => {
      const pairs = isDict(from) ? pairsOf(from) : iterate(from).map((pair) => unpack(pair, 2));
      return dict([...pairs, ...Array.from(keywords, ([key, item]) => [string(trusted(key)), item])]);
    }),
    joiner: builtinFunction(([separator = tainted(", ")]) => {
      let calls = 0;
      return builtinFunction(() => (calls++ === 0 ? tainted("") : separator));
    }),
    strftime_now: builtinFunction(([format = none()]) => tainted(strftime(textOf(format).value, new Date()))),
    raise_exception: builtinFunction(([message = none()]) => {
      throw new TemplateRefusal(str(message).value);
    }),
  };
  for (const [name, value] of Object.entries(values)) scope.variables.set(name, value);
  return scope;
}

function loopContext(items: Value[], i: number, changed: Value): Value {
  const { length } = items;
  const cycle = builtinFunction((choices) => choices[i % choices.length] ?? fail("loop.cycle needs arguments"));
  const fields = new Map<unknown, Value>()
    .set("index", int(i + 1))
    .set("index0", int(i))
    .set("revindex", int(length - i))
    .set("revindex0", int(length - i - 1))
    .set("first", bool(i === 0))
    .set("last", bool(i === length - 1))
    .set("length", int(length))
    .set("depth", int(1))
    .set("depth0", int(0))
    .set("previtem", items[i - 1] ?? undefinedValue("loop.previtem"))
    .set("nextitem", items[i + 1] ?? undefinedValue("loop.nextitem"))
    .set("cycle", cycle)
    .set("changed", changed);
  return Object.assign(mapping(fields), { type: "LoopContext" });
}

/** Whether an operator's left operand is an operation in the same parentheses. */
const isChained = ({ left, operator }: SyntaxNode): boolean =>
  left.type === "BinaryExpression" && left.operator.group === operator.group;

type Jump = "Break" | "Continue" | undefined;

interface OutputBuffer {
  readonly parts: MarkedText[];
  length: number;
}

class Renderer extends Interpreter {
  readonly #budget: Budget;

  constructor(budget: Budget) {
    super();
    this.#budget = budget;
  }

  override evaluateBlock(statements: readonly SyntaxNode[], scope: Scope): Value {
    const output: OutputBuffer = { parts: [], length: 0 };
    if (this.#run(statements, scope, output)) fail("break and continue must be directly in a loop");
    return string(concat(output.parts));
  }

  #run(statements: readonly SyntaxNode[], scope: Scope, output: OutputBuffer): Jump {
    for (const node of statements) {
      this.#budget.step();
      let jump: Jump;
      if (node.type === "Break" || node.type === "Continue") jump = node.type;
      else if (node.type === "If") {
        jump = this.#run(isTrue(this.evaluate(node.test, scope)) ? node.body : node.alternate, scope, output);
      } else if (node.type === "For") jump = this.#loop(node, scope, output);
      else if (node.type === "Set") {
        const value = node.value
          ? this.evaluate(node.value as SyntaxNode, scope)
          : this.evaluateBlock(node.body, new Environment(scope));
        this.#assign(node.assignee, value, scope);
      } else if (node.type === "Macro") super.evaluate(node, scope);
      else {
        const text = str(this.#budget.charge(this.evaluate(node, scope)));
        output.parts.push(text);
        output.length += text.value.length;
        this.#budget.checkSize(output.length);
      }
      if (jump) return jump;
    }
    return undefined;
  }

  /** Each iteration has its own scope, and keeps what it wrote before a `break` or a `continue`. */
  #loop({ loopvar, iterable, body, defaultBlock }: SyntaxNode, outer: Scope, output: OutputBuffer): Jump {
    const scopeOf = (item: Value): Scope => {
      const scope = new Environment(outer);
      this.#assign(loopvar, item, scope);
      return scope;
    };
    const isFiltered = iterable.type === "SelectExpression";
    const all = iterate(this.evaluate(isFiltered ? iterable.lhs : iterable, outer));
    this.#budget.step(all.length / 4);
    const items = isFiltered ? all.filter((item) => isTrue(this.evaluate(iterable.test, scopeOf(item)))) : all;
    let last = none();
    const changed = builtinFunction((values) => {
      const before = last;
      last = tuple(values);
      return bool(!equals(before, last));
    });
    // An iteration suppresses the `else` block only if it reaches the end of the body, as in Python.
    let hasIterated = false;
    for (const [i, item] of items.entries()) {
      this.#budget.step(2);
      const scope = scopeOf(item);
      scope.variables.set("loop", loopContext(items, i, changed));
      const jump = this.#run(body, scope, output);
      if (jump === "Break") break;
      hasIterated ||= jump === undefined;
    }
    return hasIterated ? undefined : this.#run(defaultBlock, new Environment(outer), output);
  }

  #assign(target: SyntaxNode, value: Value, scope: Scope): void {
    if (target.type === "Identifier") scope.variables.set(target.value as string, value);
    else if (target.type === "TupleLiteral") {
      const targets = target.value as SyntaxNode[];
      for (const [i, item] of unpack(value, targets.length).entries()) this.#assign(targets[i], item, scope);
    } else if (target.type === "FilterExpression") {
      // As in `{% set x | trim %}`.
      const filtered = (node: SyntaxNode): [SyntaxNode, Value] => {
        if (node.type !== "FilterExpression") return [node, value];
        const [name, operand] = filtered(node.operand);
        return [name, this.#applyFilter(operand, node.filter, scope)];
      };
      this.#assign(...filtered(target), scope);
    } else {
      const isAttribute = target.type === "MemberExpression" && !target.computed;
      const owner = isAttribute ? this.evaluate(target.object, scope) : none();
      if (owner.type !== "NamespaceValue") fail("only a variable or a namespace's attribute can be set");
      entriesOf(owner).set(target.property.value, value);
    }
  }

  /** Passing a value on is free. The budget is charged where a value is made, and where all of it may be read. */
  override evaluate(node: SyntaxNode | undefined, scope: Scope): Value {
    this.#budget.step();
    switch (node?.type) {
      case "StringLiteral":
        return string(trusted(node.value as string));
      case "Identifier":
        return this.#lookUp(node.value as string, scope);
      case "MemberExpression":
        return this.#member(this.evaluate(node.object, scope), node, scope);
      case "BinaryExpression":
        return this.#binary(node, scope);
      case "CallExpression":
        return this.#call(node, scope);
      case "FilterExpression":
        return this.#applyFilter(this.evaluate(node.operand, scope), node.filter, scope);
      case "FilterStatement":
        return this.#applyFilter(this.evaluateBlock(node.body, new Environment(scope)), node.filter, scope);
      case "ObjectLiteral": {
        const pairs = Array.from(node.value as Map<SyntaxNode, SyntaxNode>, (pair) =>
          pair.map((each) => this.evaluate(each, scope)),
        );
        return this.#budget.charge(dict(pairs));
      }
      case "ArrayLiteral":
      case "TupleLiteral":
        return this.#budget.charge(super.evaluate(node, scope));
      default:
        return super.evaluate(node, scope);
    }
  }

  #chargeAll(values: readonly Value[]): void {
    for (const value of values) this.#budget.charge(value);
  }

  #lookUp(name: string, scope: Scope): Value {
    for (let at: Scope | undefined = scope; at; at = at.parent) {
      const value = at.variables.get(name);
      if (name === "varargs" && value?.type === "ArrayValue") return tuple(itemsOf(value));
      // The library defines `namespace` anew in every scope, which would hide a variable of that name.
      if (value && !(name === "namespace" && at.parent && value.type === "FunctionValue")) return value;
    }
    return undefinedValue(`'${name}'`);
  }

  #member(x: Value, { property, computed }: SyntaxNode, scope: Scope): Value {
    if (!computed && property.type === "Identifier") return member(x, tainted(property.value as string), true);
    if (property.type !== "SliceExpression") return member(x, this.evaluate(property, scope));
    const bounds = [property.start, property.stop, property.step].map((bound) => bound && this.evaluate(bound, scope));
    const result = slice(x, ...bounds);
    if (isString(result)) return this.#budget.charge(result);
    this.#budget.step(lengthOf(result) / 16);
    return result;
  }

  #binary(node: SyntaxNode, scope: Scope): Value {
    const { left, right, operator } = node;
    if (operator.value === "and" || operator.value === "or") return super.evaluate(node, scope);
    if (operator.value in COMPARISONS) return bool(this.#compare(node, scope) !== undefined);
    // `~` binds more tightly than `+` and `-`.
    const isSum = (each: SyntaxNode): boolean => /^[-+]$/.test(each.operator.value);
    if (operator.value === "~") {
      const rotated = (each: SyntaxNode): SyntaxNode => {
        if (each.operator.value !== "~" || !isChained(each)) return each;
        const inner = rotated(each.left);
        return isSum(inner) ? { ...inner, right: { ...each, left: inner.right } } : each;
      };
      const sum = rotated(node);
      if (sum !== node) return this.#binary(sum, scope);
    }
    const [a, b] = [this.evaluate(left, scope), this.evaluate(right, scope)];
    // Joining strings copies nothing, but any other operand may be turned into text.
    for (const operand of [a, b]) if (!isString(operand)) this.#budget.charge(operand);
    return this.#budget.charge(operate(operator.value, a, b, this.#budget));
  }

  /** The right operand if the comparison holds, so that a chain such as `a < b < c` can continue. */
  #compare(node: SyntaxNode, scope: Scope): Value | undefined {
    const isLink = isChained(node) && node.left.operator.value in COMPARISONS;
    const a = isLink ? this.#compare(node.left, scope) : this.evaluate(node.left, scope);
    if (a === undefined) return undefined;
    const b = this.evaluate(node.right, scope);
    const isSearch = node.operator.value.endsWith("in");
    if (isSearch ? !isDict(b) : a.type === b.type) this.#budget.charge(b);
    return COMPARISONS[node.operator.value](a, b) ? b : undefined;
  }

  #call(node: SyntaxNode, scope: Scope): Value {
    const owner = node.callee.type === "MemberExpression" ? this.evaluate(node.callee.object, scope) : undefined;
    const callee = owner ? this.#member(owner, node.callee, scope) : this.evaluate(node.callee, scope);
    if (callee.type !== "FunctionValue") {
      fail(`${isUndefined(callee) ? callee.label : `a value of type ${typeOf(callee)}`} is not a function`);
    }
    const [args, keywords] = this.evaluateArguments(node.args, scope);
    const isLookUp = owner !== undefined && isDict(owner) && node.callee.property.value === "get";
    if (owner && !isLookUp) this.#chargeAll([owner, ...args, ...keywords.values()]);
    if (keywords.size > 0) args.push(keywordArguments(keywords));
    const result = (callee.value as (args: Value[], scope: Scope) => Value)(args, scope);
    return isLookUp ? result : this.#budget.charge(result);
  }

  #applyFilter(x: Value, filter: SyntaxNode, scope: Scope): Value {
    const name = (filter.type === "Identifier" ? filter : filter.callee).value as string;
    const [args, keywords] = this.evaluateArguments(filter.args ?? [], scope);
    const prefix = [IS, IS_NOT].find((each) => name.startsWith(each));
    if (prefix === undefined) return this.#filter(name, x, args, keywords);
    return bool(this.#test(name.slice(prefix.length), x, args, keywords) === (prefix === IS));
  }

  #test(name: string, x: Value, args: Value[], keywords: Keywords): boolean {
    const test = TESTS.get(name) ?? fail(`there is no test named ${name}`);
    this.#chargeAll(name === "lower" || name === "upper" ? [x] : [...args, ...keywords.values()]);
    return isTrue(test(x, args, keywords));
  }

  #filter(name: string, x: Value, args: Value[], keywords: Keywords): Value {
    const filter = FILTERS.get(name);
    if (filter && (/^(length|count|default|d)$/.test(name) || (/^(first|last)$/.test(name) && isSequence(x)))) {
      return filter(x, args, keywords);
    }
    this.#chargeAll([x, ...args, ...keywords.values()]);
    return this.#budget.charge(filter ? filter(x, args, keywords) : this.#variadic(name, x, args, keywords));
  }

  /** The filters that pass their arguments on to another filter, a test or an operator. */
  #variadic(name: string, x: Value, args: Value[], keywords: Keywords): Value {
    if (name === "format") {
      return string(formatPercents(str(x), keywords.size > 0 ? mapping(new Map(keywords)) : tuple(args)));
    }
    if (name === "sum") {
      const [path = keywords.get("attribute"), start = keywords.get("start") ?? int(0)] = args;
      const add = (sum: Value, item: Value): Value => this.#budget.charge(operate("+", sum, item, this.#budget));
      return iterate(x).map(getter(path)).reduce(add, start);
    }
    if (!/^(map|(select|reject)(attr)?)$/.test(name)) fail(`there is no filter named ${name}`);
    const items = isTrue(x) ? iterate(x) : [];
    if (name === "map") {
      const [filter, ...others] = args;
      if (filter) return generator(items.map((item) => this.#filter(textOf(filter).value, item, others, keywords)));
      const path = keywords.get("attribute") ?? fail("map needs a filter or an attribute");
      return generator(items.map(getter(path, keywords.get("default"))));
    }
    const [path, test, ...others] = name.endsWith("attr") ? args : [none(), ...args];
    const passes = (item: Value): boolean =>
      test ? this.#test(textOf(test).value, item, others, keywords) : isTrue(item);
    return generator(items.filter((item) => passes(getter(path)(item)) === name.startsWith("select")));
  }
}

interface Rendering {
  readonly output: MarkedText;
  readonly usageAt: UsageAt;
}

/** @param tokens Variables such as `bos_token`, whose text is trusted. */
export type CompiledTemplate = (
  tokens: Readonly<Record<string, string>>,
  variables: Record<string, unknown>,
) => Rendering;

export function compileTemplate(source: string): CompiledTemplate {
  const tokens = tokenize(source);
  let program: SyntaxNode;
  try {
    program = parse(tokens);
  } catch (error) {
    // The parser reads past its last token.
    throw error instanceof TypeError ? new Error("a block is not closed") : error;
  }
  return (named, variables): Rendering => {
    const scope = new Environment(globals());
    for (const [name, text] of Object.entries(named)) scope.variables.set(name, string(trusted(text)));
    const data = fromData(variables);
    for (const [name, value] of entriesOf(data)) scope.variables.set(name as string, value);
    const messageCount = Array.isArray(variables.messages) ? variables.messages.length : 0;
    const budget = new Budget(JSON.stringify(variables).length, messageCount);
    const output = new Renderer(budget).evaluateBlock(program.body, scope);
    const step = (x: Value | undefined, key: string | number): Value | undefined => x && element(x, fromData(key));
    return { output: str(output), usageAt: (...path) => path.reduce(step, data) ?? {} };
  };
}
