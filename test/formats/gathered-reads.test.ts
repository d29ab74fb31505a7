import { writeFileSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { expect, test } from "vitest";
import { FileReader } from "../../src/base/host/file-reader.js";
import { expectError, scratchFolder } from "./support.js";

const contents = Uint8Array.from({ length: 60_000 }, (_, i) => i % 251);

async function open(): Promise<FileReader> {
  const path = join(scratchFolder(), "file");
  writeFileSync(path, contents);
  return FileReader.open(path);
}

async function wrongRanges(reader: FileReader, ranges: readonly (readonly [number, number])[]): Promise<unknown[]> {
  const targets = ranges.map(([, length]) => new Uint8Array(length));
  await Promise.all(ranges.map(([start], i) => reader.read(targets[i], start)));
  return ranges.filter(([start], i) => targets[i].some((byte, at) => byte !== contents[start + at]));
}

test("reads that start together each get their own range, whether they touch, overlap or are empty", async () => {
  const reader = await open();
  const start = fc.oneof(fc.nat(40), fc.nat(59_000));
  const property = fc.asyncProperty(fc.array(fc.tuple(start, fc.nat(12)), { size: "medium" }), async (ranges) => {
    expect(await wrongRanges(reader, ranges)).toEqual([]);
  });
  await fc.assert(property, { seed: 1, numRuns: 40 });
  // More than one system call takes.
  expect(
    await wrongRanges(
      reader,
      Array.from({ length: 3000 }, (_, i) => [20 * i, 7]),
    ),
  ).toEqual([]);
  await reader.close();
});

test("closing lets the reads that were asked for end, and refuses later ones", async () => {
  const reader = await open();
  const [wrong] = await Promise.all([wrongRanges(reader, [[300, 4]]), reader.close()]);
  expect(wrong).toEqual([]);
  await expectError(reader.read(new Uint8Array(1), 0), "DISPOSED", /closed/);
});
