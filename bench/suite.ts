export interface Settings {
  readonly threads: number;
  readonly rounds: number;
}

export interface Row {
  readonly name: string;
  /** Sets the work up, checks it, times it and frees it. Gives a cell for each of the suite's columns. */
  measure(): Promise<string[]>;
}

/** One table of the report. */
export interface Suite {
  readonly title: string;
  readonly columns: readonly { readonly heading: string; readonly width: number }[];
  readonly rows: readonly Row[];
}
