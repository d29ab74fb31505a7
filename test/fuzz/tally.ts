/** What was really done on one backend. */
export interface Tally {
  cases: number;
  runs: number;
  /** Runs that failed as they should. */
  refusals: number;
  /** The outputs and written variables that had at least one exact or tight element. */
  outputs: number;
  /** Their elements, by how closely the bounds hold them. */
  exact: number;
  tight: number;
  loose: number;
  unknown: number;
  /** Steps that ran between guards, and how many of those were cut into several tasks, or had an epilogue. */
  steps: number;
  splitSteps: number;
  epilogues: number;
  /** Cases in which a job was put up for worker threads. */
  sharedCases: number;
}

export type Tallies = Record<string, Tally>;

export function tallyFor(tallies: Tallies, name: string): Tally {
  const elements = { exact: 0, tight: 0, loose: 0, unknown: 0 };
  tallies[name] ??= {
    cases: 0,
    runs: 0,
    refusals: 0,
    outputs: 0,
    ...elements,
    steps: 0,
    splitSteps: 0,
    epilogues: 0,
    sharedCases: 0,
  };
  return tallies[name];
}

export function addTallies(totals: Tallies, more: Tallies): void {
  for (const [name, tally] of Object.entries(more)) {
    const total = tallyFor(totals, name);
    for (const key of Object.keys(tally) as (keyof Tally)[]) total[key] += tally[key];
  }
}
