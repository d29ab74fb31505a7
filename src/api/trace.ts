import type { Node } from "../graph/node.js";
import { refuse } from "../graph/origin.js";
import type { Write } from "../plan/computation.js";

/** A variable, as far as tracing is concerned: `leaf` is its value when a run starts. */
interface Traced {
  readonly leaf: Node;
}

interface History {
  readonly versions: Node[];
  inPlace: boolean;
}

let active: Map<Traced, History> | undefined;

/** Calls a function that builds a graph, and gathers what it writes to variables. */
export function trace<T>(body: () => T): { result: T; writes: Write[] } {
  const outer = active;
  const histories = new Map<Traced, History>();
  active = histories;
  try {
    const result = body();
    const writes = [...histories].map(([{ leaf }, { versions, inPlace }]) => ({
      state: leaf,
      value: versions[versions.length - 1],
      inPlace,
    }));
    return { result, writes };
  } finally {
    active = outer;
  }
}

/** Each value that the variable has had in the program being traced, oldest first. */
export function versionsOf(variable: Traced): readonly Node[] {
  return active?.get(variable)?.versions ?? [variable.leaf];
}

export function recordWrite(variable: Traced, value: Node, inPlace: boolean): void {
  if (active === undefined) {
    refuse(
      "USAGE",
      "works only inside a function given to device.compile; to set a variable now, await variable.write(data)",
    );
  }
  const history = active.get(variable) ?? { versions: [variable.leaf], inPlace };
  history.versions.push(value);
  history.inPlace &&= inPlace;
  active.set(variable, history);
}
