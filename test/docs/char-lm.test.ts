// examples/char-lm.mjs, on text files as users save them.
import { execFile } from "node:child_process";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, test } from "vitest";
import { ROOT } from "../api/installed.js";
import { scratchFile } from "../train/fit-support.js";

/** What follows "is " depends on what came before it, so a sample is right only if the model keeps its state. */
const VERSE = "the café 🙂 is open,\nthe bar is shut.\n";
const TEXT = VERSE.repeat(60);

async function run(contents: string | Uint8Array | undefined, ...flags: string[]): Promise<string> {
  const path = scratchFile("my text.txt");
  if (contents !== undefined) writeFileSync(path, contents);
  return (await promisify(execFile)(process.execPath, [join(ROOT, "examples/char-lm.mjs"), path, ...flags])).stdout;
}

test("it learns a text, and the same from a copy with a byte-order mark, CRLF, trailing spaces and decomposed accents", async () => {
  const stdout = await run(TEXT, "--epochs", "20");
  expect(stdout).toMatch(/^2219 characters, 20 distinct\n/);
  // Guessing among 20 characters would give 3.0.
  expect(Number(/epoch 20: validation loss (.*)/.exec(stdout)?.[1])).toBeLessThan(0.2);
  const lines = stdout.split("\n").filter((line) => line.startsWith("the "));
  const counts = VERSE.split("\n", 2).map((right) => lines.filter((line) => line === right).length);
  expect(Math.min(...counts)).toBeGreaterThan(4);
  expect(counts[0] + counts[1]).toBeGreaterThan(0.8 * lines.length);
  expect(await run(`\uFEFF${TEXT.replaceAll("\n", " \r\n").normalize("NFD")}`, "--epochs", "20")).toBe(stdout);
});

test.each<[string, string | Uint8Array | undefined, RegExp, string?]>([
  ["UTF-16", Buffer.from(`\uFEFF${TEXT}`, "utf16le"), /my text\.txt is not text in UTF-8/],
  ["UTF-16 without a byte-order mark", Buffer.from("plain ".repeat(99), "utf16le"), /is not text in UTF-8/],
  ["Latin-1", Buffer.from("café ".repeat(99), "latin1"), /is not text in UTF-8/],
  ["an empty file", "", /is too short: it has 0 characters/],
  ["a short file", "🙂".repeat(320), /is too short: it has 320 characters, and needs over 320/],
  ["a missing file", undefined, /no such file .*my text\.txt/],
  ["a bad count of epochs", TEXT, /^usage: /, "--epochs=ten"],
])("%s gets one line that names the cause", async (_, contents, message, flag) => {
  const { code, stdout, stderr } = await run(contents, ...(flag ? [flag] : [])).catch((error) => error);
  expect({ code, stdout, lines: stderr.trim().split("\n") }).toEqual({
    code: 1,
    stdout: "",
    lines: [expect.stringMatching(message)],
  });
});
