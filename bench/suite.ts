import type { Comparison } from "./comparison.js";

export interface Settings {
  readonly threads: number;
  readonly rounds: number;
}

export interface Row<Result = string[]> {
  readonly name: string;
  /** Sets the work up, checks it, times it and frees it. */
  measure(): Promise<Result>;
}

/** A table with columns of its own. Each row gives a cell for each. */
export interface Suite {
  readonly title: string;
  readonly columns: readonly { readonly heading: string; readonly width: number }[];
  readonly rows: readonly Row[];
  /** Lines that end the table, from the cells of the rows that were measured. Each starts with its name. */
  summarize?(rows: readonly (readonly string[])[]): string[][];
  /** Its figures belong to another page than those in docs/results, so `--write` leaves them out. */
  readonly isUnlisted?: true;
}

/** Rows of the one table that compares us with peers. */
export interface ComparingSuite {
  readonly title: string;
  readonly rows: readonly Row<Comparison[]>[];
}

export type Result = string[] | Comparison[];
