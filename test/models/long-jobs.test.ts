// Whatever takes a signal obeys it at any point and leaves nothing behind, and refuses what cannot fit before the work.
import { readFileSync } from "node:fs";
import { setImmediate } from "node:timers/promises";
import { openDevice } from "ggml-ts";
import { finetune, loadEmbeddingModel, loadModel, loadSpeechModel, loadTokenizer, perplexity } from "ggml-ts/models";
import { afterAll, expect, onTestFinished, test, vi } from "vitest";
import { speechFixture } from "./speech-support.js";
import { edited, failure, fixture } from "./support.js";

const device = await openDevice();
afterAll(() => device.dispose());
const BERT = fixture("../embeddings/bert");
const model = await loadModel(device, fixture("llama-3"), { type: "f32" });
const embedder = await loadEmbeddingModel(device, BERT);
const listener = await loadSpeechModel(device, speechFixture("models/base"));
const released = (name: string): URL => new URL(`../released/0.1.0/${name}`, import.meta.url);
const ABORTED = { code: "ABORTED" };
const SENTENCE = "The cat sat on the mat. ";
const text = SENTENCE.repeat(20);

type Job = (signal: AbortSignal) => Promise<unknown>;

const loading =
  (load: (signal: AbortSignal) => Promise<{ dispose(): Promise<void> }>): Job =>
  async (signal) =>
    (await load(signal)).dispose();

/** A signal that aborts when it is asked for the nth time, so that a job can be stopped at a chosen point, with no timer. */
function abortingAt(nth: number): { signal: AbortSignal; wasReached(): boolean } {
  const controller = new AbortController();
  let asked = 0;
  Object.defineProperty(controller.signal, "aborted", { get: () => ++asked >= nth });
  return { signal: controller.signal, wasReached: () => asked >= nth };
}

test.each<[string, Job]>([
  ["perplexity", (signal) => perplexity(model, text, { contextLength: 16, maxChunks: 2, signal })],
  ["finetune", (signal) => finetune(model, { text }, { contextLength: 16, steps: 1, batchSize: 3, signal })],
  ["embed", (signal) => embedder.embed(["A cat.", SENTENCE.repeat(3)], { signal })],
  [
    "transcribe",
    (signal) =>
      listener.transcribe({ samples: new Float32Array(12_000), sampleRate: 8000 }, { windowSeconds: 1, signal }),
  ],
  ["loadModel", loading((signal) => loadModel(device, fixture("llama-3"), { type: "q8_0", signal }))],
  [
    "loadModel with an adapter",
    loading((signal) => loadModel(device, released("model.gguf"), { lora: released("adapter.gguf"), signal })),
  ],
  ["loadEmbeddingModel", loading((signal) => loadEmbeddingModel(device, BERT, { signal }))],
  ["loadSpeechModel", loading((signal) => loadSpeechModel(device, speechFixture("models/large"), { signal }))],
])("%s leaves nothing on the device, wherever it is aborted", async (_, job) => {
  const { variableBytes } = device.stats;
  for (let nth = 1; ; nth += Math.ceil(nth / 4)) {
    const { signal, wasReached } = abortingAt(nth);
    const error = await job(signal).then(
      () => undefined,
      (cause) => cause,
    );
    expect(device.stats.variableBytes).toBe(variableBytes);
    if (nth === 1 || error !== undefined) expect(error).toMatchObject(ABORTED);
    if (!wasReached()) break;
  }
});

/** Counts the characters that a tokenizer is given. */
function watchReading({ tokenizer }: { tokenizer: typeof model.tokenizer }): () => number {
  const spy = vi.spyOn(tokenizer, "encode");
  onTestFinished(() => spy.mockRestore());
  return () => spy.mock.calls.reduce((total, [part]) => total + part.length, 0);
}

const COUNT = 400_000;
const book = SENTENCE.repeat(COUNT);

test.each<[string, Job]>([
  ["perplexity", (signal) => perplexity(model, book, { signal })],
  ["finetune of a text", (signal) => finetune(model, { text: book }, { signal })],
  ["finetune of one long example", (signal) => finetune(model, { examples: [{ text: book }] }, { signal })],
  ["finetune of many", (signal) => finetune(model, { examples: Array(COUNT).fill({ text: SENTENCE }) }, { signal })],
])("%s is aborted while it tokenises", async (_, job) => {
  const read = watchReading(model);
  const controller = new AbortController();
  const outcome = job(controller.signal).catch((error) => error);
  while (read() === 0) await setImmediate();
  controller.abort();
  expect(await outcome).toMatchObject(ABORTED);
  expect(read()).toBeLessThan(book.length / 4);
});

test("embed of 5,000 texts is aborted while it tokenises", async () => {
  const texts = Array<string>(5000).fill(SENTENCE.repeat(100));
  // This would be refused, if it were reached.
  texts[4999] = 0 as never;
  const outcome = embedder.embed(texts, { truncate: true, signal: AbortSignal.timeout(0) });
  await expect(outcome).rejects.toMatchObject(ABORTED);
});

test("embed takes the texts as they are at the call", async () => {
  const texts = ["A cat.", "A mat."];
  const [expected, vectors] = [await embedder.embed(texts), embedder.embed(texts)];
  texts.length = 0;
  expect(await vectors).toEqual(expected);
});

test("perplexity reads little more than the chunks that it scores", async () => {
  const options = { contextLength: 16, maxChunks: 3 };
  const expected = await perplexity(model, model.tokenizer.encode(text), options);
  const read = watchReading(model);
  expect(await perplexity(model, book, options)).toEqual(expected);
  expect(read()).toBeLessThan(10_000);
});

test.each([
  [{ targets: ["attn_z"] }, /no layer "attn_z"/],
  [{ steps: 1e9 }, /steps times the batch size/],
  [{ batchSize: 1e9 }, /steps times the batch size/],
])("finetune refuses %j before it tokenises", async (options, message) => {
  const read = watchReading(model);
  await expect(finetune(model, { text: book }, options)).rejects.toEqual(failure("ARGUMENT", message));
  expect(read()).toBe(0);
});

test.each([
  ["prompt", { prompt: book, completion: "a" }],
  ["completion", { prompt: "a", completion: book }],
  [
    "message",
    {
      messages: [
        { role: "user", content: book },
        { role: "assistant", content: "a" },
      ],
    },
  ],
])("finetune refuses a %s of 10 MB without encoding it", async (_, example) => {
  const template = "{% for m in messages %}{{ m.content }};{% endfor %}";
  await using chatty = await loadModel(
    device,
    edited("llama-3", { "tokenizer_config.json": { chat_template: template } }),
  );
  await expect(finetune(chatty, { examples: [example] })).rejects.toEqual(
    failure("ARGUMENT", /example 1 .*over \d+ tokens/),
  );
});

test("too many ids are refused before they are read", async () => {
  expect(() => model.generate(new Int32Array(1e7).fill(-1))).toThrow(/the prompt has 10000000 tokens/);
  await using session = model.createSession();
  await expect(session.feed(new Int32Array(1e7).fill(-1))).rejects.toEqual(failure("ARGUMENT", /do not fit/));
});

test("a window that no memory could hold is refused before its sound is read", async () => {
  // Resampled, these 28 hours are 6 GB. Reading them would meet the NaN.
  const samples = new Float32Array(1e8).fill(Number.NaN, 0, 1);
  await expect(listener.transcribe({ samples, sampleRate: 1000 }, { windowSeconds: 1e6 })).rejects.toEqual(
    failure("OUT_OF_MEMORY", /lower windowSeconds/),
  );
});

const prose = readFileSync(new URL("../../docs/text.md", import.meta.url), "utf8");
const AWKWARD = [
  prose,
  "don't we'll<|endoftext|>it's<s>[SEP]<|begin_of_text|>a  b\r\n\r\n",
  "数学は、楽しい。😀é ΟΔΟΣ'Α ｶﾞ.",
  `${"1234567".repeat(40)}. ${"a".repeat(301)}.${" ".repeat(200)}`,
];

test.each(["gpt2", "llama-2", "llama-3", "qwen2", "../embeddings/bert"])(
  "%s gives a text that is encoded in pieces the ids of the whole",
  async (name) => {
    const tokenizer = await loadTokenizer(fixture(name));
    for (const [i, part] of ["", ...AWKWARD].entries()) {
      for (const parseSpecial of [true, false]) {
        const long = part && Array.from({ length: 40_000 / part.length }, (_, n) => part + "x".repeat(n % 7)).join("");
        const ids = await tokenizer.encodeLong(long, { parseSpecial, signal: undefined });
        expect(ids, `text ${i}`).toEqual(tokenizer.encode(long, { parseSpecial }));
      }
    }
  },
);
