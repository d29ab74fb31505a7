import { refuse } from "../base/errors.js";
import type { Node } from "../graph/node.js";
import type { StateWrite } from "../plan/computation.js";

/** A variable, as far as tracing is concerned: `leaf` is its value when a run starts. */
interface Traced {
  readonly leaf: Node;
}

interface History {
  readonly versions: Node[];
  inPlace: boolean;
}

let active: { readonly histories: Map<Traced, History>; readonly used: Set<Traced> } | undefined;

/** Calls a function that builds a graph, and gathers the variables that it uses and what it writes to them. */
export function trace<T>(body: () => T): { result: T; writes: StateWrite[]; used: ReadonlySet<object> } {
  const outer = active;
  const histories = new Map<Traced, History>();
  const used = new Set<Traced>();
  active = { histories, used };
  try {
    const result = body();
    const writes = [...histories].map(([{ leaf }, { versions, inPlace }]) => ({
      state: leaf,
      value: versions[versions.length - 1],
      inPlace,
    }));
    return { result, writes, used };
  } finally {
    active = outer;
  }
}

/** Each value that the variable has had in the program being traced, oldest first. */
export function versionsOf(variable: Traced): readonly Node[] {
  active?.used.add(variable);
  return active?.histories.get(variable)?.versions ?? [variable.leaf];
}

export function recordWrite(variable: Traced, value: Node, inPlace: boolean): void {
  if (active === undefined) {
    refuse(
      "USAGE",
      "works only inside a function given to device.compile; to set a variable now, await variable.write(data)",
    );
  }
  const history = active.histories.get(variable) ?? { versions: [variable.leaf], inPlace };
  history.versions.push(value);
  history.inPlace &&= inPlace;
  active.histories.set(variable, history);
}

export function isTracing(): boolean {
  return active !== undefined;
}
