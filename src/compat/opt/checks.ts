import { GgmlError } from "../../base/errors.js";

type Named = readonly [name: string, count: number];

/** How many times a part goes into a whole, which must leave nothing over. */
export function divide(caller: string, [wholeName, whole]: Named, [partName, part]: Named): number {
  if (whole % part === 0) return whole / part;
  throw new GgmlError("SHAPE", `${caller}: ${wholeName} (${whole}) must be a multiple of ${partName} (${part})`);
}

/** What a table holds for one of an enum's values. */
export function choose<Entry>(caller: string, prefix: string, table: ReadonlyMap<number, Entry>, value: number): Entry {
  const entry = table.get(value);
  if (entry !== undefined) return entry;
  throw new GgmlError("ARGUMENT", `${caller}: ${String(value)} is not one of the ${prefix}_* constants`);
}
