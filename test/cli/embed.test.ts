import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { openSafetensors } from "ggml-ts/gguf";
import { expect, test } from "vitest";
import { fixture, largestDifference, temporaryFolder } from "../models/support.js";
import { command } from "./support.js";

const MODEL = fixture("../embeddings/bert");
const { texts, long } = JSON.parse(readFileSync(fixture("../embeddings/texts.json"), "utf8"));

test("prints a vector for each prompt and each line that is not blank, and names a line that is too long", async () => {
  const [short, tooLong] = ["short.txt", "long.txt"].map((name) => join(temporaryFolder(), name));
  writeFileSync(short, `\ufeff\r\n${texts[1]}\r\n\r\n`);
  writeFileSync(tooLong, `a\n\n${long}\n`);
  const [good, bad] = await Promise.all([
    command(["embed", MODEL, "-p", texts[0], "-f", short]),
    command(["embed", MODEL, "-f", tooLong]),
  ]);
  const { data } = await (await openSafetensors(readFileSync(`${MODEL}.expected.safetensors`))).read("own");
  const vectors = good.stdout
    .trimEnd()
    .split("\n")
    .flatMap((line) => JSON.parse(line));
  expect(largestDifference(vectors, data.subarray(0, 32))).toBeLessThan(1e-5);
  expect(bad).toMatchObject({
    status: 1,
    stdout: "",
    stderr: expect.stringMatching(/line 3 .* takes 100.*--truncate/),
  });
});

test("--prefix goes before the text", async () => {
  const [start, rest] = [texts[0].slice(0, 4), texts[0].slice(4)];
  const { stdout } = await command(["embed", MODEL, "--prefix", start, "-p", rest]);
  const { data } = await (await openSafetensors(readFileSync(`${MODEL}.expected.safetensors`))).read("own");
  expect(largestDifference(JSON.parse(stdout), data.subarray(0, 16))).toBeLessThan(1e-5);
});
