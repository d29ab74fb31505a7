import type { MapProblem, Store } from "./problem.js";

/** One walk over the reduced axes. */
export interface Pass {
  /** The reductions that it computes. */
  readonly folds: readonly number[];
  readonly stores: readonly Store[];
  /** The steady terms that it uses, to compute before it starts. */
  readonly steady: readonly number[];
  readonly streams: readonly number[];
}

export interface Schedule {
  readonly passes: readonly Pass[];
  /** Stores of one value for each reduced row; all of them, where nothing is reduced. */
  readonly finalStores: readonly Store[];
  /** The terms of each pass, a term counted again in each that computes it. */
  readonly computed: readonly number[];
}

/**
 * A reduction can start once those that it depends on are finished. Terms that vary along the reduced axes are
 * computed again in each pass that needs them, and stored in the last, when nothing will read their inputs again.
 */
export function schedulePasses({ reduced, streams, terms, stores }: MapProblem): Schedule {
  const isSteadyStream = (stream: number): boolean =>
    streams[stream].strides.every((stride, axis) => stride === 0 || !reduced[axis]);
  const isSteady: boolean[] = [];
  /** How many passes come before each term can be had. */
  const waits: number[] = [];
  for (const term of terms) {
    isSteady.push(
      term.kind === "load"
        ? isSteadyStream(term.stream)
        : term.kind === "fold" || term.inputs.every((input) => isSteady[input]),
    );
    waits.push(Math.max(0, ...term.inputs.map((input) => waits[input])) + Number(term.kind === "fold"));
  }

  const computed: number[] = [];
  const pass = (folds: readonly number[], passStores: readonly Store[]): Pass => {
    const needed = new Set([...folds.map((fold) => terms[fold].inputs[0]), ...passStores.map((store) => store.term)]);
    for (const term of needed) if (!isSteady[term]) for (const input of terms[term].inputs) needed.add(input);
    const varying = [...needed].filter((term) => !isSteady[term]);
    computed.push(...varying);
    const loaded = varying.map((term) => terms[term]).flatMap((term) => (term.kind === "load" ? [term.stream] : []));
    const steady = [...needed].filter((term) => isSteady[term] && terms[term].kind !== "constant");
    return { folds, stores: passStores, steady, streams: [...loaded, ...passStores.map((store) => store.stream)] };
  };

  const varyingStores = stores.filter((store) => !isSteadyStream(store.stream));
  const count = Math.max(...waits, ...varyingStores.map((store) => waits[store.term] + 1));
  const passes = Array.from({ length: count }, (_, index) => {
    const folds = [...terms.keys()].filter((term) => terms[term].kind === "fold" && waits[term] === index + 1);
    return pass(folds, index === count - 1 ? varyingStores : []);
  });
  const finalStores = stores.filter((store) => isSteadyStream(store.stream));
  return { passes, finalStores, computed: reduced.includes(true) ? computed : [...terms.keys()] };
}
