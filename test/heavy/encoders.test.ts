// Every encoder through llama.cpp's converter, ours and llama.cpp, on each CPU backend, and four real models.
import { execFileSync, spawnSync } from "node:child_process";
import { mkdtempSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { openDevice } from "ggml-ts";
import { convertToGguf } from "ggml-ts/gguf";
import { loadReranker, loadTextClassifier, loadTokenizer } from "ggml-ts/models";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { ENCODERS, encoderCase, encoderFolder, expectRecorded, INPUTS, LOADERS, recorded } from "../models/encoders.js";
import { failure, largestDifference, temporaryFolder } from "../models/support.js";
import { removeFolder } from "../support/remove-folder.js";
import { needsLlamaCpp, needsModel } from "../support/skips.js";
import { llamaLibrary, pythonPath } from "../support/tools.js";

const oracle = (file: string): string => fileURLToPath(new URL(`../oracles/${file}`, import.meta.url));

const [device, wasm, reference] = await Promise.all(
  ([undefined, "wasm", "reference"] as const).map((backend) => openDevice({ backend, threads: 2 })),
);
const scratch = mkdtempSync(join(tmpdir(), "ggml-ts-encoders-"));
afterAll(async () => {
  await Promise.all([device, wasm, reference].map((each) => each.dispose()));
  removeFolder(scratch);
});

const folderOf = (name: string): string => join(scratch, name);
const theirs = (name: string): string => join(scratch, name, "llama.cpp.gguf");

beforeAll(() => {
  for (const name of ENCODERS) encoderFolder(name, {}, folderOf(name));
  const names = [...ENCODERS.filter((name) => encoderCase(name).converts), "bert-reranker"];
  execFileSync(pythonPath(), ["-B", oracle("encoders.py"), "convert", ...names.map(folderOf)], { stdio: "pipe" });
});

async function ours(source: string): Promise<{ path: string; differences: string[] }> {
  const [path, warnings] = [join(temporaryFolder(), "ours.gguf"), [] as string[]];
  await convertToGguf(source, path, { type: "f32", onWarning: (message) => warnings.push(message) });
  return { path, differences: warnings.filter((each) => each.includes("computes the model from this file")) };
}

/** The pooled state, or a classifier's logits. */
function inLlamaCpp(library: string, path: string, tokens: readonly number[], size: number): number[] {
  const args = ["-S", oracle("families/llama_logits.py"), library, path, ...tokens.map(String), `--pooled=${size}`];
  const { status, stdout, stderr } = spawnSync(pythonPath(), args);
  expect(status, stderr.toString().slice(-1500)).toBe(0);
  return [...new Float32Array(new Uint8Array(stdout).buffer)];
}

/** Where llama.cpp cannot compute the model from our file, with what the warning says. */
const UNLIKE_LLAMA_CPP: Record<string, RegExp> = {
  "bert-embedder": /dense layers/,
  "distilbert-classifier": /tanh where the model's head has relu/,
  "distilbert-reranker": /does not apply the default prompt/,
  "mpnet-classifier": /no MPNet/,
  "mpnet-embedder": /no MPNet/,
  "nomic-bert-classifier": /no classifier for nomic-bert/,
};

/** b9222 knows only ModernBERT's default head. */
const ONLY_IN_1_0 = ["modernbert-classifier"];

describe.each(ENCODERS)("%s", (name) => {
  const own = encoderCase(name);
  const difference = own.job === "tag" ? /no token classifiers/ : UNLIKE_LLAMA_CPP[name];

  test("matches on wasm", () => expectRecorded(wasm, folderOf(name), own));

  if (own.job === "embed") {
    test("matches on reference", () => {
      const expected = { ...own.expected, plain: own.expected.plain.slice(0, 4), query: undefined };
      return expectRecorded(reference, folderOf(name), { ...own, expected, texts: INPUTS.texts.slice(0, 4) });
    });
  }

  test("has a kernel for every step", async () => {
    for (const each of [device, wasm]) {
      await using model = await LOADERS[own.job](each, folderOf(name));
      const tokens = { data: new Int32Array(48), shape: [2, 24] };
      const { steps } = await model.encoder.forward.explain({ tokens, types: tokens, lengths: Int32Array.of(24, 3) });
      expect(steps.filter(({ backend }) => backend !== each.info.backend)).toEqual([]);
    }
  });

  if (own.converts) {
    test("matches from the GGUF of llama.cpp's converter", () =>
      expectRecorded(device, theirs(name), { ...own, isBare: true }));
  }

  test("matches from our GGUF, which warns only of what llama.cpp lacks", async () => {
    const { path, differences } = await ours(folderOf(name));
    await expectRecorded(device, path, own);
    expect(differences).toEqual(difference ? expect.arrayContaining([expect.stringMatching(difference)]) : []);
  });

  // 1.0 takes minutes to build, so it joins in only where the benchmark has built it.
  const builds = [...(ONLY_IN_1_0.includes(name) ? [] : ["b9222"]), ...(llamaLibrary("1.0") ? ["1.0"] : [])];
  for (const build of difference ? [] : builds) {
    test(`runs in llama.cpp (${build}), from our GGUF`, async (context) => {
      if (build !== "1.0") needsLlamaCpp(context);
      const { path } = await ours(folderOf(name));
      const text = INPUTS.texts[4];
      let expected = own.expected.plain?.[4];
      if (own.job !== "embed") {
        // llama.cpp has no token types, so a reranker reads one text here. The tests above vouch for our logits.
        await using model = await loadTextClassifier(device, path);
        const scores = await model.classify(text, { scoring: "none" });
        expected = model.labels.map((label) => scores.find((each) => each.label === label)?.score as number);
      }
      const tokens = (await loadTokenizer(path)).encode(text);
      const actual = inLlamaCpp(llamaLibrary(build) as string, path, tokens, expected.length);
      const scale = own.weights["2_Dense/model.safetensors"] ? 1 / Math.hypot(...actual) : 1;
      // llama.cpp looks up a tanh GELU in a table of f16 values.
      expect(
        largestDifference(
          actual.map((x) => x * scale),
          expected,
        ),
      ).toBeLessThan(5e-3);
    });
  }
});

test("a BERT whose pooler llama.cpp's converter has dropped is refused", () =>
  expect(loadReranker(device, theirs("bert-reranker"))).rejects.toEqual(failure("UNSUPPORTED", /pooler.*convert/)));

test.for([
  ["sentence-transformers/all-mpnet-base-v2", "embed"],
  ["cross-encoder/ms-marco-MiniLM-L6-v2", "rerank"],
  ["distilbert/distilbert-base-uncased-finetuned-sst-2-english", "classify"],
  ["dslim/bert-base-NER", "tag"],
] as const)("%s matches, from its folder and from our GGUF", async ([name, job], context) => {
  await needsModel(context, `hf:${name}`);
  const trial = {
    job,
    expected: recorded("real")[name],
    texts: job === "embed" ? INPUTS.realTexts.slice(1, 3) : INPUTS.realTexts,
    pairs: [[INPUTS.query, new Array(3).fill(INPUTS.texts[5]).join(" ")]],
  };
  for (const source of [`hf:${name}`, (await ours(`hf:${name}`)).path]) await expectRecorded(device, source, trial);
});
