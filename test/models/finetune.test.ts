import { readFileSync } from "node:fs";
import { join } from "node:path";
import { openDevice } from "ggml-ts";
import { ggufBytes, openGguf } from "ggml-ts/gguf";
import { type FinetuneOptions, finetune, loadModel, type TrainingData } from "ggml-ts/models";
import { afterAll, expect, test } from "vitest";
import { buildCorpus } from "../../src/models/lora/corpus.js";
import { collect, edited, failure, fixture, temporaryFolder } from "./support.js";

const device = await openDevice();
afterAll(() => device.dispose());

const model = await loadModel(device, fixture("llama-tied"), { type: "q4_0" });
const text = "The cat sat on the mat, and then the other cat's hat is 12.\n".repeat(12);
const SHORT = { steps: 6, contextLength: 16, validateEvery: 2, targets: ["attn_q", "ffn_down"] };
const adapterOf = async (data: TrainingData, options: FinetuneOptions): Promise<Uint8Array> =>
  ggufBytes((await finetune(model, data, options)).adapter);

test("teaches a quantised model an answer and when to stop, and leaves the model as it was", async () => {
  const examples = [
    { prompt: "The cat", completion: " sat on 12 mats" },
    { prompt: "The hat", completion: " is other" },
  ];
  const reply = async (of: typeof model, prompt: string) =>
    (await collect(of.generate(prompt, { temperature: 0, maxTokens: 12 }))).text;
  const [before, { variableBytes }] = [await reply(model, "The cat"), device.stats];
  const options = { steps: 80, batchSize: 2, learningRate: 0.02, validation: { examples } };
  const { adapter, validations } = await finetune(model, { examples }, options);
  expect(validations.map(({ step }) => step)).toEqual([0, 50, 80]);
  expect(validations[2].loss).toBeLessThan(validations[0].loss / 4);
  expect(device.stats.variableBytes).toBe(variableBytes);
  expect(await reply(model, "The cat")).toBe(before);

  const tuned = await loadModel(device, fixture("llama-tied"), { type: "q4_0", lora: await ggufBytes(adapter) });
  for (const { prompt, completion } of examples) expect(await reply(tuned, prompt)).toBe(completion);
  await expect(finetune(tuned, { text })).rejects.toEqual(failure("USAGE", /already has an adapter/));
});

test.each(["llama-3", "gpt2"])("%s's loss is transformers' over the completions alone", async (name) => {
  const { pairs, completionLoss } = JSON.parse(readFileSync(fixture(`../lora/${name}/expected.json`), "utf8"));
  const data = { examples: pairs.map(([prompt, completion]: string[]) => ({ prompt, completion })) };
  const exact = await loadModel(device, fixture(name), { type: "f32" });
  const losses: number[] = [];
  const options = { steps: 1, batchSize: 2, validation: data, targets: ["blk.0.ffn_up"] };
  const { validations } = await finetune(exact, data, { ...options, onStep: ({ loss }) => losses.push(loss) });
  expect(validations[0].loss).toBeCloseTo(completionLoss, 4);
  expect(losses[0]).toBeCloseTo(completionLoss, 4);
});

test("writes llama.cpp's metadata, and factors for the targets only", async () => {
  const file = await openGguf(await adapterOf({ text }, { ...SHORT, rank: 3, alpha: 5, targets: ["blk.1.attn_k"] }));
  expect(Object.fromEntries(file.metadata)).toEqual({
    "general.architecture": "llama",
    "general.type": "adapter",
    "adapter.type": "lora",
    "adapter.lora.alpha": 5,
  });
  expect(file.tensors).toMatchObject([
    { name: "blk.1.attn_k.weight.lora_a", dtype: "f32", shape: [3, 32] },
    { name: "blk.1.attn_k.weight.lora_b", dtype: "f32", shape: [16, 3] },
  ]);
});

test("a text's chunks learn each token once, after a start token, and its end is held out", async () => {
  const withStart = await loadModel(device, fixture("llama-3"));
  const tokens = withStart.tokenizer.encode(text);
  const { training, validation } = await buildCorpus(withStart, { text }, { contextLength: 16 });
  const pieces = [...training, ...validation];
  expect(validation).toHaveLength(Math.ceil(pieces.length / 10));
  expect(pieces.every((piece) => piece.tokens[0] === tokens[0] && piece.tokens.length <= 17)).toBe(true);
  expect(pieces.flatMap((piece) => piece.tokens.filter((_, i) => piece.lossMask[i]))).toEqual(tokens.slice(1));
});

test("learns the assistant's replies and their end, and nothing else of a chat", async () => {
  const chat_template =
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}" +
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
  const chatty = await loadModel(device, edited("llama-tied", { "tokenizer_config.json": { chat_template } }));
  const messages = ["a cat?", "the mat", "a hat?", "12", "and?"].map((content, i) => ({
    role: i % 2 ? "assistant" : "user",
    content,
  }));
  const [{ tokens, lossMask }] = (await buildCorpus(chatty, { examples: [{ messages }] }, {})).training;
  expect(tokens.filter((_, i) => lossMask[i])).toEqual(chatty.tokenizer.encode("the mat<|im_end|>12<|im_end|>"));
  const untemplated = finetune(model, { jsonLines: `\n${JSON.stringify({ messages })}` });
  await expect(untemplated).rejects.toThrow(/^line 2 of the training data: .*template/);
});

test.each([1, 2])("aborted and resumed, with batches of %i, it gives the same bits", async (batchSize) => {
  const options = { ...SHORT, batchSize };
  const whole = await finetune(model, { text }, options);
  const resumed: number[] = [];
  const onResume = ({ step }: { step: number }) => resumed.push(step);
  const checkpoint = { path: join(temporaryFolder(), "run.gguf"), onResume };
  // The first abort comes as a validation is due, and the second between two.
  for (const last of [2, 5]) {
    const controller = new AbortController();
    const onStep = ({ step }: { step: number }) => step === last && controller.abort();
    const run = finetune(model, { text }, { ...options, checkpoint, onStep, signal: controller.signal });
    await expect(run).rejects.toMatchObject({ code: "ABORTED" });
  }
  for (const [data, change, message] of [
    [{ text }, { learningRate: 1 }, /made with learningRate 0.0005, not 1/],
    [{ text }, { steps: 7 }, /made with steps 6, not 7/],
    [{ text }, { rank: 4 }, /made with rank 8, not 4/],
    [{ text: text.replace("cat", "hat") }, {}, /made with other data/],
  ] as const) {
    await expect(finetune(model, data, { ...options, ...change, checkpoint })).rejects.toThrow(message);
  }
  const rest = await finetune(model, { text }, { ...options, checkpoint });
  expect(resumed).toEqual([2, 5]);
  expect(rest.validations).toEqual(whole.validations);
  expect(await ggufBytes(rest.adapter)).toEqual(await ggufBytes(whole.adapter));
});

test("a byte order mark, CRLF, blank lines, other keys and an array round them change nothing in JSON Lines", async () => {
  const examples = ["the cat", "a hat", "12 mats"].map((text) => ({ text }));
  const lines = examples.map((example, id) => JSON.stringify({ id, prompt: null, ...example }));
  const clean = await adapterOf({ examples }, SHORT);
  expect(await adapterOf({ jsonLines: `\ufeff\r\n${lines.join("\r\n \r\n")}\r\n\r\n` }, SHORT)).toEqual(clean);
  expect(await adapterOf({ jsonLines: JSON.stringify(examples, null, 2) }, SHORT)).toEqual(clean);
});

test.each([
  ['{"text": "a"', "FORMAT", /is not JSON/],
  ['["a"]', "FORMAT", /must be an object/],
  ['{"input": "a"}', "FORMAT", /keys are \["input"\]/],
  ['{"text": "a", "messages": []}', "FORMAT", /just one/],
  ['{"text": 3}', "FORMAT", /string for "text", not 3/],
  ['{"text": " "}', "FORMAT", /no text/],
  ['{"completion": "a"}', "FORMAT", /string for "prompt"/],
  ['{"messages": [{"role": "user"}]}', "FORMAT", /message 1/],
  ['{"messages": [{"role": "user", "content": "a"}]}', "FORMAT", /no message from the "assistant"/],
  [`{"prompt": "${"1".repeat(200)}", "completion": "2"}`, "ARGUMENT", /201 tokens, but the context holds 160/],
])("names the line of %s", async (line, code, message) => {
  const run = finetune(model, { jsonLines: `{"text": "fine"}\n\n${line}\n` });
  await expect(run).rejects.toEqual(failure(code, new RegExp(`^line 3 of the training data .*${message.source}`)));
});

test.each([
  [{ text: "" }, {}, /training data is empty/],
  ["a text", {}, /must be \{ text \}/],
  [{ text }, { targets: ["q_proj"] }, /no layer "q_proj".*attn_q, attn_k/],
  [{ text }, { steps: 1, epochs: 1 }, /not both/],
  [{ text }, { steps: 1e12 }, /number of steps/],
  [{ text }, { rank: 0 }, /rank must be/],
  [{ text }, { learningRate: -1 }, /learningRate must be/],
  [{ text }, { contextLength: 161 }, /from 2 to 160/],
  [{ text }, { lr: 1 }, /no option "lr"/],
])("refuses %#: %j", async (data, options, message) => {
  const { variableBytes } = device.stats;
  await expect(finetune(model, data as never, options as never)).rejects.toThrow(message);
  expect(device.stats.variableBytes).toBe(variableBytes);
});

test.each<[RegExp, (wrong: (value: unknown) => never) => unknown]>([
  [/a Buffer holds bytes/, (wrong) => model.generate(wrong(Buffer.from("a")))],
  [/messages go to a chat/, (wrong) => model.generate(wrong([{ role: "user", content: "a" }]))],
  [/is an await missing/, (wrong) => model.generate(wrong(Promise.resolve([1])))],
  [/options go in an object.*not an AbortSignal/, (wrong) => model.generate("a", wrong(AbortSignal.abort()))],
  [/addSpecial must be true or false/, (wrong) => model.tokenizer.encode("a", wrong({ addSpecial: "no" }))],
  [/decode takes no options/, () => Reflect.apply(model.tokenizer.decode, model.tokenizer, [[1], { skip: false }])],
  [/"text":"a Promise"/, (wrong) => finetune(model, { text: wrong(Promise.resolve("a")) })],
])("a model refuses a mistaken argument: %s", async (message, action) => {
  const refused = (async () => action((value) => value as never))();
  await expect(refused).rejects.toMatchObject({ code: "ARGUMENT", message: expect.stringMatching(message) });
});
