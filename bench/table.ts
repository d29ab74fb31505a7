import { cellsOf, HEADINGS, type Line, linesAfter } from "./comparison.js";
import { quantile } from "./measure.js";
import type { ComparingSuite, Result, Row, Suite } from "./suite.js";

const COMPARISON_WIDTHS = [13, 16, 20, 19, 0];

interface Run {
  isWanted(name: string): boolean;
  record(name: string, result: Result): void;
}

/** Measures the wanted rows, and prints each as soon as it has been. */
export async function printTable(suite: Suite | ComparingSuite, { isWanted, record }: Run): Promise<void> {
  const names = suite.rows.map((row) => row.name).filter(isWanted);
  if (names.length === 0) return;
  const columns =
    "columns" in suite ? suite.columns : HEADINGS.map((heading, i) => ({ heading, width: COMPARISON_WIDTHS[i] }));
  const widths = [Math.max(...names.map((name) => name.length)), ...columns.map((column) => column.width)];
  const print = (cells: readonly string[]): void => {
    const padded = cells.map((cell, i) => cell.padEnd(widths[i]));
    console.log(padded.join("  ").trimEnd());
  };
  async function measureEach<R extends Result>(
    rows: readonly Row<R>[],
    show: (name: string, result: R) => void,
  ): Promise<void> {
    for (const { name, measure } of rows.filter((row) => isWanted(row.name))) {
      const result = await measure().catch((cause: Error) => {
        throw new Error(`${name}: ${cause.message}`, { cause });
      });
      show(name, result);
      record(name, result);
    }
  }

  console.log(`\n${suite.title}\n`);
  print(["", ...columns.map((column) => column.heading)]);
  if ("columns" in suite) {
    const measured: string[][] = [];
    await measureEach(suite.rows, (name, cells) => {
      measured.push(cells);
      print([name, ...cells]);
    });
    for (const line of suite.summarize?.(measured) ?? []) print(line);
    return;
  }
  const lines: Line[] = [];
  return measureEach(suite.rows, (work, comparisons) => {
    for (const line of linesAfter(lines, work, comparisons)) {
      lines.push(line);
      print([line.work, ...cellsOf(line)]);
    }
  });
}

/** The median, and the interquartile range. */
export function formatSpread(samples: readonly number[], unit: string): string {
  const [low, middle, high] = [0.25, 0.5, 0.75].map((share) => quantile(samples, share).toFixed(2));
  return `${middle}${unit} (${low}-${high})`;
}

export function formatGoal(goal: string, isMet: boolean): string {
  return `${goal}: ${isMet ? "met" : "MISSED"}`;
}
