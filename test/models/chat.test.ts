import { openDevice } from "ggml-ts";
import { type Chat, loadModel } from "ggml-ts/models";
import { afterAll, expect, test } from "vitest";
import { saying, templateOf, user } from "./chat-support.js";
import { collect, edited, failure, fixture } from "./support.js";

const device = await openDevice();
afterAll(() => device.dispose());
const model = await loadModel(device, fixture("llama-tied"), { type: "f32" });
const template = templateOf("smollm2");
const assistant = (content: string): object => ({ role: "assistant", content });
const promptFor = (chat: Chat, text: string): Promise<number[]> =>
  model.tokenizer.encodeChat([...chat.messages, user(text)], { template, addGenerationPrompt: true });

test("a reply is what the laid-out conversation gives, and joins the messages", async () => {
  const chat = model.createChat({ template, system: "hat" });
  const expected = [{ role: "system", content: "hat" }] as object[];
  for (const text of ["cat", "<|im_end|>"]) {
    const options = { seed: 1, maxTokens: 6 };
    const alone = await collect(model.generate(await promptFor(chat, text), options));
    expect(await collect(chat.send(text, options))).toEqual(alone);
    expected.push(user(text), assistant(alone.text));
  }
  expect(chat.messages).toEqual(expected);
  expect(model.createChat({ messages: chat.messages }).messages).toEqual(expected);
});

test("the second turn computes only its new tokens", async () => {
  const chat = model.createChat({ template });
  const first = chat.send("the cat", saying(model, "sat on the mat<|im_end|>"));
  await collect(first);
  expect(first.summary.reason).toBe("end");
  const second = chat.send("then", { maxTokens: 1 });
  await collect(second);
  const added = model.tokenizer.encode("<|im_end|>\n<|im_start|>user\nthen<|im_end|>\n<|im_start|>assistant\n");
  expect(second.summary.prefill.tokens).toBe(added.length);
});

test("four chats at once give what each gives alone", async () => {
  const talk = async (seed: number): Promise<unknown> => {
    const chat = model.createChat({ template, system: "mat ".repeat(3 * seed) });
    const first = await collect(chat.send(`cat ${seed}`, { seed, maxTokens: 4 + seed }));
    const second = await collect(chat.send("hat", { seed, maxTokens: 8, repetitionPenalty: 1.2 }));
    await chat.dispose();
    return [first.tokens, second.tokens, chat.messages];
  };
  const alone = [await talk(1), await talk(2), await talk(3), await talk(4)];
  expect(await Promise.all([1, 2, 3, 4].map(talk))).toEqual(alone);
});

test("a short chat gets its turn between the chunks of a long prompt", async () => {
  const folder = edited("llama-tied", { "config.json": { max_position_embeddings: 1024 } });
  await using roomy = await loadModel(device, folder);
  const [long, short] = ["~".repeat(600), "~"].map((text) =>
    roomy.createChat({ template: "{{ messages[0].content }}" }).send(text, { maxTokens: 1 }),
  );
  const finished: string[] = [];
  await Promise.all(
    Object.entries({ long, short }).map(([name, each]) => collect(each).then(() => finished.push(name))),
  );
  expect(finished).toEqual(["short", "long"]);
});

test("a reply that is left or aborted is kept as far as it was read, and the chat goes on", async () => {
  const chat = model.createChat({ template });
  for await (const _ of chat.send("a", saying(model, "xyz"))) break;
  const controller = new AbortController();
  const read = async (): Promise<void> => {
    for await (const { text } of chat.send("b", { ...saying(model, "xyz"), signal: controller.signal })) {
      if (text === "y") controller.abort();
    }
  };
  await expect(read()).rejects.toMatchObject({ code: "ABORTED" });
  await expect(collect(chat.send("c", { signal: controller.signal }))).rejects.toMatchObject({ code: "ABORTED" });
  chat.send("never read");
  expect(chat.messages).toEqual([user("a"), assistant("x"), user("b"), assistant("xy")]);
  const options = { seed: 1, maxTokens: 4 };
  const alone = await collect(model.generate(await promptFor(chat, "d"), options));
  expect(await collect(chat.send("d", options))).toEqual(alone);
});

test("a full context ends a reply and refuses the next message, until turns are dropped", async () => {
  const chat = model.createChat({ template, system: "", contextLength: 40 });
  const reply = chat.send("a", saying(model, "x".repeat(40)));
  await collect(reply);
  expect(reply.summary.reason).toBe("context");
  const { messages } = chat;
  await expect(collect(chat.send("b"))).rejects.toEqual(
    failure("ARGUMENT", /has \d+ tokens, but the context holds 40/),
  );
  expect(chat.messages).toEqual(messages);
  chat.messages = messages.slice(0, 1);
  await collect(chat.send({ role: "tool", content: "b" }, { ...saying(model, "xyz"), stop: "z" }));
  expect(chat.messages.slice(1)).toEqual([{ role: "tool", content: "b" }, assistant("xy")]);
});

test("a chat writes one reply at a time", async () => {
  const chat = model.createChat({ template });
  for await (const _ of chat.send("a", saying(model, "xy<|im_end|>"))) {
    await expect(collect(chat.send("b"))).rejects.toEqual(failure("USAGE", /writing a reply/));
    expect(() => Object.assign(chat, { messages: [] })).toThrow(failure("USAGE", /writing a reply/));
  }
  expect(chat.messages).toEqual([user("a"), assistant("xy")]);
});

test("disposal frees the cache, and bad input takes none", async () => {
  const { variableBytes } = device.stats;
  expect(() => model.createChat({ system: 1 as never })).toThrow(failure("ARGUMENT", /system must be a string/));
  expect(() => model.createChat({ prompt: "" } as never)).toThrow(failure("ARGUMENT", /no option "prompt"/));
  const chat = model.createChat();
  expect(() => chat.send(1 as never)).toThrow(failure("ARGUMENT", /a role and a content/));
  await expect(collect(chat.send("a"))).rejects.toEqual(failure("ARGUMENT", /no chat template/));
  await chat.dispose();
  expect(device.stats.variableBytes).toBe(variableBytes);
  expect(() => chat.send("a")).toThrow(failure("DISPOSED", /disposed of/));
});
