// Where generation ends, and how little of a text that is far too long gets read.
import { join } from "node:path";
import { openDevice } from "ggml-ts";
import { convertToGguf } from "ggml-ts/gguf";
import { type ChatMessage, type ChatOptions, loadEmbeddingModel, loadModel, loadTokenizer } from "ggml-ts/models";
import { afterAll, describe, expect, onTestFinished, test, vi } from "vitest";
import { Tokenizer } from "../../src/models/tokenizers/tokenizer.js";
import { collect, edited, failure, fixture, temporaryFolder } from "./support.js";
import { convertedTokenizer } from "./tokenizer-support.js";

const device = await openDevice();
afterAll(() => device.dispose());
const template = "{{ messages[0].content }}";

test.each([
  ["<|file_sep|>", "end"],
  ["<|fim_pad|>", "end"],
  ["<end_of_turn>", "end"],
  ["<|fim_middle|>", "length"],
])("after %s, text and chat stop for the reason %s, from a folder and its GGUF", async (content, reason) => {
  const folder = edited("llama-tied", {
    "tokenizer_config.json": { added_tokens_decoder: { 303: { content, special: true } } },
  });
  const path = join(temporaryFolder(), "model.gguf");
  await convertToGguf(folder, path);
  for (const source of [folder, path]) {
    await using model = await loadModel(device, source);
    const options = {
      maxTokens: 2,
      temperature: 0,
      processLogits: (logits: Float32Array) => void logits.fill(1000, 303, 304),
    };
    for (const stream of [model.generate("cat", options), model.createChat({ template }).send("cat", options)]) {
      expect([(await collect(stream)).tokens[0], stream.summary.reason]).toEqual([303, reason]);
    }
  }
});

describe("a text of 10 MB", () => {
  const HUGE = "cat".repeat(3_400_000);

  test.each([
    [128, false],
    [undefined, false],
    [undefined, true],
  ])("is read only as far as needed (longest token %s, cut on the left %s)", (longestToken, truncatesLeft) => {
    let read = 0;
    const tokenizer = new Tokenizer({
      prefixTokens: [1],
      suffixTokens: [2],
      pair: [],
      align: () => [],
      endTokens: [],
      controlTokens: new Map(),
      chatTemplates: new Map(),
      namedTokens: [],
      longestToken,
      truncatesLeft,
      encode(text: string): number[] {
        read += text.length;
        return Array.from(text, (char) => char.charCodeAt(0));
      },
      bytes: (): Uint8Array => new Uint8Array(),
    });
    expect(tokenizer.encodeWithin(HUGE, 2048)).toBeUndefined();
    expect(tokenizer.encodeTruncated(HUGE, 4)).toEqual(truncatesLeft ? [1, 97, 116, 2] : [1, 99, 97, 2]);
    expect(read).toBeLessThan(20_000);
  });

  test("is refused by generate, chat and embed, and cut by truncate, without being encoded whole", async () => {
    await using model = await loadModel(device, fixture("llama-tied"));
    await using embedder = await loadEmbeddingModel(device, fixture("../embeddings/bert"));
    const spies = (["encode", "encodeChat"] as const).map((method) => vi.spyOn(Tokenizer.prototype, method));
    onTestFinished(() => void vi.restoreAllMocks());
    const tooLong = failure("ARGUMENT", /has over \d+ tokens/);
    expect(() => model.generate(HUGE)).toThrow(tooLong as Error);
    const chat = model.createChat({ template });
    await expect(collect(chat.send(HUGE))).rejects.toEqual(tooLong);
    const words = "cat ".repeat(2_500_000);
    await expect(embedder.embed(words)).rejects.toEqual(tooLong);
    const [cut, short] = await embedder.embed([words, words.slice(0, 800)], { truncate: true });
    expect(cut).toEqual(short);
    expect(spies.map(({ mock }) => mock.calls.length)).toEqual([0, 0]);
    expect((await collect(chat.send("cat", { maxTokens: 1 }))).tokens).toHaveLength(1);
  });

  test.each<[string, ChatOptions, string | ChatMessage]>([
    ["a text part", {}, { role: "tool", content: [{ type: "text", text: HUGE }] }],
    ["the system message", { system: HUGE }, "cat"],
    ["a variable", { variables: { documents: HUGE } }, "cat"],
    ["many earlier messages", { messages: Array(1000).fill({ role: "user", content: HUGE.slice(0, 10_200) }) }, "cat"],
  ])("is refused unencoded in %s of a chat", async (_, options, message) => {
    await using model = await loadModel(device, fixture("llama-tied"));
    const template = "{{ documents }}{% for m in messages %}{{ m.content }}</s>{% endfor %}";
    const reply = model.createChat({ ...options, template }).send(message);
    await expect(collect(reply)).rejects.toEqual(failure("ARGUMENT", /has over \d+ tokens/));
  });

  test("is no error in a chat whose template leaves it out", async () => {
    await using model = await loadModel(device, fixture("llama-tied"));
    const reply = model
      .createChat({ system: HUGE, template: "{{ messages[-1].content }}" })
      .send("cat", { maxTokens: 1 });
    await collect(reply);
    expect(reply.summary.promptTokens).toBe(model.tokenizer.encode("cat").length);
  });
});

test.each(["gpt2", "llama-2", "llama-3", "../embeddings/bert"])(
  "%s, reading only a text's start, gives the ids of reading it whole",
  async (name) => {
    const texts = ["The cat's 🦙 café, 123. ", "cat", " ", "1", "🦙", `${" ".repeat(900)}a`].map((each) =>
      each.repeat(Math.ceil(20_000 / each.length)),
    );
    for (const tokenizer of [await loadTokenizer(fixture(name)), (await convertedTokenizer(fixture(name))).tokenizer]) {
      for (const text of texts) {
        const whole = tokenizer.encode(text);
        expect(tokenizer.encodeWithin(text, whole.length)).toEqual(whole);
        const cut = tokenizer.encodeTruncated(text, 50);
        expect([cut.length, cut.slice(0, -1)]).toEqual([Math.min(50, whole.length), whole.slice(0, cut.length - 1)]);
      }
    }
  },
);
