import { quantile } from "./measure.js";
import type { Suite } from "./suite.js";

/** Prints each row as soon as it has been measured. */
export async function printTable({ title, columns, rows }: Suite): Promise<void> {
  const widths = [Math.max(...rows.map((row) => row.name.length)), ...columns.map((column) => column.width)];
  const print = (cells: readonly string[]): void => {
    const padded = cells.map((cell, i) => cell.padEnd(widths[i]));
    console.log(padded.join("  ").trimEnd());
  };
  console.log(`\n${title}\n`);
  print(["", ...columns.map((column) => column.heading)]);
  for (const row of rows) {
    const cells = await row.measure().catch((cause: Error) => {
      throw new Error(`${row.name}: ${cause.message}`, { cause });
    });
    print([row.name, ...cells]);
  }
}

/** The median, and the interquartile range. */
export function formatSpread(samples: readonly number[], unit: string): string {
  const [low, middle, high] = [0.25, 0.5, 0.75].map((share) => quantile(samples, share).toFixed(2));
  return `${middle}${unit} (${low}-${high})`;
}

export function formatGoal(goal: string, isMet: boolean): string {
  return `${goal}: ${isMet ? "met" : "MISSED"}`;
}
