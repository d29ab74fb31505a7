// A case is plain data, so that it can be sent to another process, shrunk and printed.
import * as ggml from "ggml-ts";
import { layerOn } from "./stand-in.js";

/** What a leaf holds: see `contentsOf`. A pair is a range of whole numbers. */
export type Fill =
  | "quarters"
  | "reals"
  | "positive"
  | "codes"
  | "special"
  | "mask"
  | "offset"
  | "constant"
  | "outliers"
  | readonly [number, number];

export interface Leaf {
  readonly name: string;
  /** An input gets new data at each run. */
  readonly kind: "input" | "literal" | "variable" | "frozen";
  readonly dtype: ggml.DType;
  readonly shape: readonly number[];
  readonly fill: Fill;
  readonly seed: number;
}

/** `const name = code;`, where the code uses the public API, the leaves and earlier statements. */
export interface Statement {
  readonly name: string;
  readonly code: string;
  /** Absent if it gives no tensor. */
  readonly result?: Pick<Leaf, "dtype" | "shape">;
}

export interface Program {
  readonly statements: readonly Statement[];
  readonly outputs: readonly string[];
}

/** Runs the program with this index, or writes new data to the variable with this name. */
export type Action = { readonly run: number } | { readonly write: string };

export interface Case {
  readonly seed: number;
  readonly leaves: readonly Leaf[];
  readonly programs: readonly Program[];
  readonly actions: readonly Action[];
}

export const isState = ({ kind }: Leaf): boolean => kind === "variable" || kind === "frozen";

/** Leaves are x0, x1 and so on, and statements t0, t1. */
export const namesIn = (code: string): string[] => code.match(/\b[xt]\d+\b/g) ?? [];

export const isWrite = ({ code }: Statement): boolean => /^\w+\.(assign|setRows)\(/.test(code);

const API = Object.entries({ ...ggml, layerOn });

export function execute<Result>(body: string, values: Readonly<Record<string, unknown>>): Result {
  const scope = [...API, ...Object.entries(values)].filter(([name]) => body.includes(name));
  return new Function(...scope.map(([name]) => name), body)(...scope.map(([, value]) => value));
}

export function bodyOf({ statements, outputs }: Program): string {
  const lines = statements.map((each) => {
    const { name, code, result } = each;
    return isWrite(each)
      ? `${code};`
      : `const ${name} = ${code};${result ? ` // ${result.dtype} [${result.shape}]` : ""}`;
  });
  return [...lines, `return { ${outputs.join(", ")} };`].join("\n");
}

/** Without the statements and leaves that nothing needs. */
export function pruned(whole: Case): Case {
  const used = new Set<string>();
  const programs = whole.programs.map(({ statements, outputs }, index): Program => {
    if (!whole.actions.some((action) => "run" in action && action.run === index))
      return { statements: [], outputs: [] };
    for (const name of outputs) used.add(name);
    const isLive = (statement: Statement): boolean => {
      if (!used.has(statement.name) && !isWrite(statement)) return false;
      for (const name of namesIn(statement.code)) used.add(name);
      return true;
    };
    return { statements: statements.toReversed().filter(isLive).reverse(), outputs };
  });
  return {
    seed: whole.seed,
    leaves: whole.leaves.filter(({ name }) => used.has(name)),
    programs,
    actions: whole.actions.filter((action) => "run" in action || used.has(action.write)),
  };
}

export function describeCase({ leaves, programs, actions }: Case): string {
  const declared = leaves.map(({ name, kind, dtype, shape, fill }) => {
    const contents = typeof fill === "string" ? fill : `${fill[0]} to ${fill[1]}`;
    return `${name}: ${kind} ${dtype} [${shape}], ${contents}`;
  });
  const bodies = programs.flatMap((program, index) =>
    program.statements.length + program.outputs.length === 0
      ? []
      : `program ${index}:\n${bodyOf(program).replaceAll(/^/gm, "  ")}`,
  );
  const steps = actions.map((action) => ("run" in action ? `run ${action.run}` : `write ${action.write}`));
  return [...declared, ...bodies, steps.join(", ")].join("\n");
}
