import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { openDevice } from "ggml-ts";
import { loadModel, perplexity } from "ggml-ts/models";
import { afterAll, expect, test } from "vitest";
import { command } from "../cli/support.js";
import { failure, fixture, temporaryFolder } from "./support.js";

const device = await openDevice();
afterAll(() => device.dispose());

const TEXT = "The quick brown fox\njumps over the lazy dog, café and all.\n".repeat(12);
const gpt2 = await loadModel(device, fixture("gpt2"));

test.each([
  ["gpt2", 64, false],
  ["llama-2", 45, true],
  ["llama-3", 160, true],
])("%s in chunks of %i agrees with a sum over its logits", async (name, contextLength, hasStart) => {
  const model = await loadModel(device, fixture(name), { type: "f32" });
  const tokens = model.tokenizer.encode(TEXT);
  const session = model.createSession();
  const losses: number[] = [];
  for (let start = 0; start + contextLength <= tokens.length; start += contextLength) {
    const chunk = tokens.slice(start, start + contextLength).with(0, tokens[hasStart ? 0 : start]);
    session.truncate(0);
    const logits = await session.feed(chunk, { logits: "all" });
    for (let at = Math.floor(contextLength / 2); at < contextLength - 1; at++) {
      const row = [...logits.subarray(at * model.vocabularySize, (at + 1) * model.vocabularySize)];
      losses.push(Math.log(row.reduce((total, logit) => total + Math.exp(logit), 0)) - row[chunk[at + 1]]);
    }
  }
  const mean = losses.reduce((total, loss) => total + loss) / losses.length;
  const variance = losses.reduce((total, loss) => total + (loss - mean) ** 2, 0) / (losses.length - 1);

  const result = await perplexity(model, TEXT, { contextLength });
  expect(result).toMatchObject({ chunks: Math.floor(tokens.length / contextLength), scoredTokens: losses.length });
  expect(result.chunks).toBeGreaterThan(1);
  expect(Math.log(result.perplexity)).toBeCloseTo(mean, 4);
  expect(result.standardError / result.perplexity).toBeCloseTo(Math.sqrt(variance / losses.length), 4);
});

test("gives one result for clean text, its tokens, and text with a byte order mark and CRLF", async () => {
  const options = { contextLength: 16, maxChunks: 3 };
  const clean = await perplexity(gpt2, TEXT, options);
  expect(clean).toMatchObject({ chunks: 3, scoredTokens: 21 });
  expect(await perplexity(gpt2, gpt2.tokenizer.encode(TEXT), options)).toEqual(clean);
  expect(await perplexity(gpt2, `\ufeff${TEXT.replaceAll("\n", "\r\n")}`, options)).toEqual(clean);
});

test("a control token that the text spells out is plain text", async () => {
  const [text, options] = [`<|endoftext|>${TEXT}`, { contextLength: 16, maxChunks: 1 }];
  const plain = gpt2.tokenizer.encode(text, { parseSpecial: false });
  expect(plain).not.toEqual(gpt2.tokenizer.encode(text));
  expect(await perplexity(gpt2, text, options)).toEqual(await perplexity(gpt2, plain, options));
});

test("reports progress, and frees its cache when it is aborted", async () => {
  const { variableBytes } = device.stats;
  const controller = new AbortController();
  const seen: unknown[] = [];
  const onProgress = (progress: unknown): void => {
    if (seen.push(progress) === 2) controller.abort();
  };
  const measuring = perplexity(gpt2, TEXT, { contextLength: 16, maxChunks: 5, signal: controller.signal, onProgress });
  await expect(measuring).rejects.toMatchObject({ code: "ABORTED" });
  expect(seen).toMatchObject([1, 2].map((chunks) => ({ chunks, totalChunks: 5 })));
  expect(device.stats.variableBytes).toBe(variableBytes);
});

test.each([
  ["", {}, /too short.*160 tokens.*has 0/],
  [TEXT, { contextLength: 512 }, /from 5 to 160, not 512/],
  [TEXT, { maxChunks: 0 }, /chunks.*at least 1/],
])("refuses what it cannot score (%#)", async (text, options, message) => {
  await expect(perplexity(gpt2, text, options)).rejects.toEqual(failure("ARGUMENT", message));
});

test("the command reads UTF-8 and UTF-16, and refuses other files", async () => {
  const folder = temporaryFolder();
  const score = (encoding: BufferEncoding, text: string): ReturnType<typeof command> => {
    writeFileSync(join(folder, encoding), text, encoding);
    return command(["perplexity", fixture("gpt2"), "-f", join(folder, encoding), "-c", "32", "--chunks", "2"]);
  };
  const [utf8, utf16, latin1] = await Promise.all([
    score("utf8", TEXT),
    score("utf16le", `\ufeff${TEXT}`),
    score("latin1", TEXT),
  ]);
  const expected = await perplexity(gpt2, TEXT, { contextLength: 32, maxChunks: 2 });
  const figures = `${expected.perplexity.toFixed(4)} +/- ${expected.standardError.toFixed(4)}`;
  expect(utf8).toEqual({ status: 0, stdout: `perplexity: ${figures} (30 tokens scored in 2 chunks)\n`, stderr: "" });
  expect(utf16).toEqual(utf8);
  expect(latin1).toMatchObject({ status: 1, stderr: expect.stringContaining("is not text in UTF-8") });
});
