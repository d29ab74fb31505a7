import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { openSafetensors } from "ggml-ts/gguf";
import { expect, test } from "vitest";
import { encoderCase, encoderFolder, INPUTS } from "../models/encoders.js";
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

const linesOf = (stdout: string) =>
  stdout
    .trimEnd()
    .split("\n")
    .map((line) => JSON.parse(line));
const near = (score: number) => expect.closeTo(score, 4);

test("--prompt-name chooses one of the model's prompts", async () => {
  const { stdout } = await command(["embed", encoderFolder("mpnet-embedder"), "--prompt-name", "query", "-p", "a"]);
  expect(linesOf(stdout)).toEqual([encoderCase("mpnet-embedder").expected.query?.[1].map(near)]);
});

test("rerank prints the best documents first, and names one that is too long", async () => {
  const rerank = ["rerank", encoderFolder("bert-reranker"), "-q", INPUTS.query];
  const documents = INPUTS.texts.flatMap((text) => ["-p", text]);
  const [good, bad] = await Promise.all([
    command([...rerank, ...documents, "--truncate", "--top-k", "2"]),
    command([...rerank, ...documents]),
  ]);
  const { scores } = encoderCase("bert-reranker").expected;
  const best = [...INPUTS.texts.keys()].sort((a, b) => scores[b] - scores[a]).slice(0, 2);
  expect(linesOf(good.stdout)).toEqual(
    best.map((index) => ({ index, score: near(scores[index]), document: INPUTS.texts[index] })),
  );
  expect(bad).toMatchObject({ status: 1, stdout: "", stderr: expect.stringMatching(/prompt 6 has.*--truncate/) });
});

test("classify prints a pair's labels, and classify-tokens a text's entities", async () => {
  const [text, tagger] = [INPUTS.texts[0], encoderFolder("bert-tagger")];
  const [labels, entities, wrong] = await Promise.all([
    command(["classify", encoderFolder("bert-classifier"), "-p", INPUTS.query, "--pair", text]),
    command(["classify-tokens", tagger, "-p", text, "--aggregation", "max"]),
    command(["classify", tagger, "-p", text]),
  ]);
  const ofPair = encoderCase("bert-classifier").expected.labels[INPUTS.texts.length];
  expect(linesOf(labels.stdout)).toEqual([ofPair.map(({ label, score }) => ({ label, score: near(score) }))]);
  const [found] = encoderCase("bert-tagger").expected.max;
  expect(linesOf(entities.stdout)).toEqual([
    found.map(([label, start, end, score]) => ({
      label,
      score: near(score),
      text: text.slice(start, end),
      start,
      end,
    })),
  ]);
  expect(wrong).toMatchObject({ status: 1, stderr: expect.stringMatching(/ggml-ts classify-tokens/) });
});

test("classify-tokens counts a line's indentation in its offsets", async () => {
  const [text, file] = [INPUTS.texts[0], join(temporaryFolder(), "lines.txt")];
  writeFileSync(file, ` \t\r\n \t ${text} \r\n`);
  const { stdout } = await command(["classify-tokens", encoderFolder("bert-tagger"), "-f", file]);
  const [found] = encoderCase("bert-tagger").expected.simple;
  expect(linesOf(stdout)).toMatchObject([
    found.map(([label, start, end]) => ({ label, start: start + 3, end: end + 3 })),
  ]);
});

test("rerank escapes a document's control characters, which a terminal would obey", async () => {
  const { stdout } = await command(["rerank", encoderFolder("bert-reranker"), "-q", "a", "-p", "b\u009b2J\u202e"]);
  expect(stdout).toContain(String.raw`"document":"b\u009b2J\u202e"`);
});
