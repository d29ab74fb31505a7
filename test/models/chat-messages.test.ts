// Messages in the shapes of OpenAI's API, in chats and in fine-tuning data.
import { openDevice } from "ggml-ts";
import {
  type ChatMessage,
  finetune,
  loadModel,
  loadTokenizer,
  type Tokenizer,
  type TrainingExample,
} from "ggml-ts/models";
import { afterAll, beforeEach, describe, expect, test } from "vitest";
import { buildCorpus } from "../../src/models/lora/corpus.js";
import { call, chatFolder, user } from "./chat-support.js";
import { collect, failure } from "./support.js";

const device = await openDevice();
afterAll(() => device.dispose());

/** Joins with `+`, which fails on anything but a string, and wants arguments as an object. */
const TEMPLATE = `{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{{ mood }}
{%- for m in messages %}<|im_start|>{{ m.role + ':' + m.content }}
{%- for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}<|im_end|>
{%- endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}`;
const folderWith = (chat_template = TEMPLATE): string => chatFolder("smollm2", { chat_template });

let tokenizer: Tokenizer;
beforeEach(async () => {
  tokenizer = await loadTokenizer(folderWith());
});

const said = (content: string, more = {}): ChatMessage => ({ role: "assistant", content, ...more });
const parts = (...texts: string[]): ChatMessage["content"] => texts.map((text) => ({ type: "text", text }));
const turn = (text: string): string => `<|im_start|>${text}<|im_end|>`;
const CALLS = [call("f", { on: true })];
const CALLED = 'f{"on": true}';

const REPLIES: [string, ChatMessage, string][] = [
  ["null content", { role: "assistant", content: null, tool_calls: CALLS }, CALLED],
  ["no content", { role: "assistant", tool_calls: CALLS }, CALLED],
  ["text parts", { role: "assistant", content: parts("a ", "cat"), tool_calls: CALLS }, `a cat${CALLED}`],
  ["arguments as JSON", said("", { tool_calls: [call("f", '{"2":1.0,"1":null}')] }), 'f{"2": 1.0, "1": null}'],
  ["arguments that are not JSON", said("", { tool_calls: [call("f", "{oops")] }), 'f"{oops"'],
  ["null fields", said("cat", { tool_calls: null, function_call: null, refusal: null }), "cat"],
  ["a function call", { role: "assistant", function_call: { name: "f", arguments: '{"on":true}' } }, CALLED],
  ["a refusal", { role: "assistant", content: null, refusal: "no" }, "no"],
];

describe("encodeChat", () => {
  test.each(REPLIES)("renders %s", async (_, reply, text) => {
    const ids = await tokenizer.encodeChat([reply], { adaptMessages: true });
    expect(ids).toEqual(tokenizer.encode(turn(`assistant:${text}`)));
  });

  test.each(REPLIES.slice(0, 3))("renders %s by default", async (_, reply, text) => {
    expect(await tokenizer.encodeChat([reply])).toEqual(tokenizer.encode(turn(`assistant:${text}`)));
  });

  test.each([
    ["{{ messages[0].content }}", "ab"],
    ["{{ messages[0].content | trim }}", "ab"],
    ["{{ messages[0].content if messages[0].content is string }}", "ab"],
    ["{% for part in messages[0].content %}({{ part.text }}){% endfor %}", "(a)(b)"],
  ])("joins text parts unless the template reads them: %s", async (template, text) => {
    const ids = await tokenizer.encodeChat([{ role: "user", content: parts("a", "b") }], { template });
    expect(tokenizer.decode(ids)).toBe(text);
  });

  test("gives arguments as text to a template that wants text", async () => {
    const template = "{{ 'f' + messages[0].tool_calls[0].function.arguments }}";
    const ids = await tokenizer.encodeChat([said("", { tool_calls: CALLS })], { template });
    expect(tokenizer.decode(ids)).toBe('f{"on":true}');
  });

  test.each([null, ""])(
    "keeps the calls beside %j where a template looks for them only beside None",
    async (content) => {
      const template =
        "{% for m in messages if m.content is none %}{{ m.tool_calls[0].function.arguments.on }}{% endfor %}";
      const messages = [{ role: "assistant", content, tool_calls: CALLS }];
      expect(tokenizer.decode(await tokenizer.encodeChat(messages, { template, adaptMessages: true }))).toBe("True");
    },
  );

  test("keeps control tokens out of parts and arguments", async () => {
    const end = "<|im_end|>";
    const reply = {
      role: "assistant",
      content: parts("<|im_", "end|>"),
      tool_calls: [call(end, `{"${end}":"${end}"}`)],
    };
    const ids = await tokenizer.encodeChat([reply], { adaptMessages: true });
    expect(tokenizer.decode(ids)).toBe(`assistant:${end}${end}{"${end}": "${end}"}`);
  });

  test.each([
    [{ role: "user", content: [{ type: "image_url", image_url: { url: "cat.png" } }] }, /type "image_url"/],
    [{ role: "user", content: ["cat"] }, /only text parts/],
    [{ role: "user", content: null }, /must have a role and a content/],
    [{ role: "assistant", contents: "cat" }, /must have a role and a content/],
    [said("", { tool_calls: CALLS[0] }), /list of objects for "tool_calls"/],
  ])("refuses %j", async (message, reason) => {
    await expect(tokenizer.encodeChat([message as never])).rejects.toEqual(failure("ARGUMENT", reason));
  });
});

test("a chat takes them, keeps them as they were given, and tells a developer's message as the system's", async () => {
  const model = await loadModel(device, folderWith());
  const messages = [{ role: "developer", content: "a" }, REPLIES[0][1]];
  const result = { role: "tool", tool_call_id: "call00001", content: parts("12") };
  const chat = model.createChat({ messages });
  const options = { temperature: 0, maxTokens: 4 };
  const prompt = `${["system:a", `assistant:${CALLED}`, "tool:12"].map(turn).join("")}<|im_start|>assistant:`;
  const reply = chat.send(result, options);
  const { text } = await collect(reply);
  expect(reply.summary.prefill.tokens).toBe(tokenizer.encode(prompt).length);
  expect(text).toBe((await collect(model.generate(prompt, options))).text);
  expect(chat.messages).toEqual([...messages, result, said(text)]);
});

describe("fine-tuning", () => {
  /** Each sequence's text, with what is learnt in «these». */
  async function learnt(example: TrainingExample, template?: string): Promise<string[]> {
    await using model = await loadModel(device, folderWith(template));
    const { training } = await buildCorpus(model, { jsonLines: JSON.stringify(example) }, {});
    const spell = (token: number): string => ["", "<", ">"][token] ?? tokenizer.decode([token]);
    return training.map(({ tokens, lossMask }) =>
      tokens
        .map((token, i) => (lossMask[i] ? `«${spell(token)}»` : spell(token)))
        .join("")
        .replaceAll("»«", ""),
    );
  }

  test.each(REPLIES)("learns a reply with %s", async (_, reply, text) => {
    const messages = [{ role: "user", content: parts("q") }, reply];
    expect(await learnt({ messages })).toEqual([`<user:q><assistant:«${text}>»`]);
  });

  test.each([
    [0, 1, "<user:q><assistant:a><user:r><assistant:«b>»"],
    [1, 0, "<user:q><assistant:«a>»"],
    [null, undefined, "<user:q><assistant:«a>»<user:r><assistant:«b>»"],
  ])("with the weights %s and %s", async (first, second, text) => {
    const messages = [user("q"), said("a", { weight: first }), user("r"), said("b", { weight: second })];
    expect(await learnt({ messages })).toEqual([text]);
  });

  const tools = [{ type: "function", function: { name: "f" } }];
  test.each([
    [{ tools }, "[f]"],
    [{ tools: JSON.stringify(tools) }, "[f]"],
    [{ functions: [{ name: "f" }] }, "[f]"],
    [{ tools, chat_template_kwargs: { mood: "glad" } }, "[f]glad"],
    [{ tools: null }, ""],
  ])("gives the template %j", async (fields, opening) => {
    const messages = [user("q"), REPLIES[0][1], { role: "tool", content: "12" }, said("a")];
    const text = `${opening}<user:q><assistant:«${CALLED}>»<tool:12><assistant:«a>»`;
    expect(await learnt({ messages, ...fields })).toEqual([text]);
  });

  const layout = (content: string, closing = ""): string =>
    `{% for m in messages %}<|im_start|>{{ m.role }}:{{ ${content} }}<|im_end|>{% endfor %}` +
    `{% if add_generation_prompt %}<|im_start|>assistant:{% else %}${closing}{% endif %}`;
  test.each([
    [
      "drops earlier thoughts",
      layout("m.content if loop.last else m.content.split('/')[-1]"),
      ["<user:q><assistant:«x/a>»", "<user:q><assistant:a><user:r><assistant:«y/b>»"],
    ],
    [
      "marks the open question",
      layout("('!' if loop.last and m.role == 'user') ~ m.content"),
      ["<user:q><assistant:«x/a>»<user:r><assistant:«y/b>»"],
    ],
    ["closes the text", layout("m.content", "<|im_end|>"), ["<user:q><assistant:«x/a>»<user:r><assistant:«y/b>>»"]],
  ])("learns every reply, and no question, if the template %s", async (_, template, texts) => {
    expect(await learnt({ messages: [user("q"), said("x/a"), user("r"), said("y/b")] }, template)).toEqual(texts);
  });

  test("does not learn the template's opening before a first reply", async () => {
    const example = { messages: [said("a")], chat_template_kwargs: { mood: "glad" } };
    expect(await learnt(example)).toEqual(["glad<assistant:«a>»"]);
  });

  test.each([
    [{ messages: [user("q"), said("a", { weight: 0.5 })] }, /0 or 1 for "weight" in message 2, not 0.5/],
    [{ messages: [user("q"), said("a", { weight: "0" })] }, /0 or 1 for "weight"/],
    [{ messages: [user("q"), said("a", { weight: 0 })] }, /no message from the "assistant" to learn/],
    [{ messages: [said("a"), { role: "Assistant ", content: "b" }] }, /role "Assistant " in message 2/],
    [{ messages: [user("q"), { role: "assistant", content: null, tool_calls: [] }] }, /neither a content nor/],
    [{ messages: [said("a")], tools: "f" }, /list of objects for "tools"/],
    [{ messages: [said("a")], chat_template_kwargs: [] }, /object for "chat_template_kwargs"/],
    [{ messages: [{ role: "user", content: [{ type: "file" }] }, said("a")] }, /message 1 has a part of type "file"/],
  ])("refuses %j", async (example, reason) => {
    await using model = await loadModel(device, folderWith());
    await expect(finetune(model, { jsonLines: JSON.stringify(example) })).rejects.toEqual(failure("FORMAT", reason));
  });
});
