// Every chat template that llama.cpp ships, against transformers. `.ci/install-tools` fetches them.
import { execFileSync } from "node:child_process";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { type ChatMessage, type EncodeChatOptions, loadTokenizer } from "ggml-ts/models";
import { afterAll, beforeAll, expect, test } from "vitest";
import { call, user } from "../models/chat-support.js";
import { fixture } from "../models/support.js";
import { downloaded, pythonPath } from "../support/tools.js";

const templates = downloaded("converter-0.3.38/models/templates");
const python = pythonPath();
const folder = mkdtempSync(join(tmpdir(), "ggml-ts-templates-"));

const tool = (name: string, properties: object, required: string[] = []): object => ({
  type: "function",
  function: {
    name,
    description: `Does "${name}", & it's <quick>.`,
    parameters: { type: "object", properties, required },
  },
});
const tools = [
  tool(
    "weather",
    {
      city: { type: "string", description: "A city" },
      unit: { type: "string", description: "Unit", enum: ["°C", "°F"] },
    },
    ["city"],
  ),
  tool("clock", {}),
];
const richTools = [
  tool("book", {
    seats: { type: "array", description: "Seats", items: { type: "integer", minimum: 1 } },
    who: {
      type: "object",
      description: "Who",
      properties: { name: { type: "string" }, vip: { type: "boolean", default: false } },
      required: ["name"],
    },
    note: { type: ["string", "null"], description: "Two\nlines", default: null, nullable: true },
    tip: { type: "number", description: "Tip", default: 0.00001 },
    pay: { description: "How", oneOf: [{ type: "string" }, { type: "number" }] },
  }),
];
const NESTED = {
  seats: [1, 2],
  who: { name: 'O\'Hara "Jo" 🦙', vip: true, tags: [], more: {} },
  tip: 2.5e-7,
  note: "a\nb\\c",
};

const system = { role: "system", content: "Be brief." };
const said = (content: string, more = {}): ChatMessage => ({ role: "assistant", content, ...more });
const result = (content: string, id = "call00001"): ChatMessage => ({
  role: "tool",
  tool_call_id: id,
  name: "weather",
  content,
});
const asking = (messages: ChatMessage[], variables = {}): Conversation => ({
  messages,
  addGenerationPrompt: true,
  variables,
});
const using = (args: unknown, content: object = { content: "" }): ChatMessage[] => [
  user("Weather in Paris?"),
  { role: "assistant", ...content, tool_calls: [call("weather", args)] },
  result('{"sky": "clear"}'),
];
const parts = (...texts: string[]): ChatMessage["content"] => texts.map((text) => ({ type: "text", text }));

type Conversation = EncodeChatOptions & { messages: ChatMessage[] };
const CONVERSATIONS: Record<string, Conversation> = {
  "one question": asking([user("Hello")]),
  "several turns": asking([system, user(" Hi \n"), said("\nCafé 🦙 "), user("a < b & 'c'")]),
  "a finished chat": { messages: [system, user("Hi"), said("Hello"), user("Bye"), said("Bye")] },
  "a developer": asking([{ role: "developer", content: "Be brief." }, user("Hi")], { tools }),
  "no thinking": asking([user("Hi")], { enable_thinking: false, thinking: false }),
  "thoughts in the text": asking([user("Hi"), said("<think>\nHm\n</think>\n\nHello"), user("And?")], {
    enable_thinking: true,
  }),
  "thoughts in a field": {
    messages: [user("Hi"), said("A", { reasoning_content: "Hm" }), user("And?"), said("B", { reasoning: "So" })],
  },
  documents: asking([user("Hi")], { documents: [{ title: "Cats", text: "They sit.", doc_id: 1 }] }),
  tools: asking([system, user("Weather in Paris?")], { tools }),
  "no tools in a list": asking([user("Hi"), said("A", { tool_calls: [] }), user("And?")], { tools: [] }),
  "a rich schema": asking([user("Book it")], { tools: richTools }),
  "a tool's result": asking(using({ city: "Paris" }), { tools }),
  "a reply after a result": {
    messages: [system, ...using({ city: "Paris" }, { content: "Looking." }), said("Clear.")],
    variables: { tools },
  },
  "nested arguments": asking(using(NESTED), { tools: richTools }),
  "boolean and null arguments": asking(using({ on: true, off: false, nothing: null, zero: 0, mixed: [null, true] }), {
    tools,
  }),
  "no arguments": asking(using({}), { tools }),
  "arguments as JSON": asking(using('{"city":"Paris","on":true}', { content: null }), { tools }),
  "null content": asking(using({ city: "Paris" }, { content: null }), { tools }),
  "no content": asking([...using({ city: "Paris" }, {}), said("Clear.", { tool_calls: null }), user("Thanks")], {
    tools,
  }),
  "parallel calls": asking(
    [
      user("Both?"),
      said("", { tool_calls: [call("weather", { city: "Rome" }), call("clock", {}, "call00002")] }),
      result("sun"),
      result("12", "call00002"),
    ],
    { tools },
  ),
};

let expected: Record<string, ({ text: string; ids: number[] } | null)[]>;

beforeAll(() => {
  const args = ["test/oracles/chat_templates.py", templates, join(fixture("llama-tied"), "tokenizer.json"), folder];
  const input = JSON.stringify(Object.values(CONVERSATIONS));
  expected = JSON.parse(execFileSync(python, args, { input, encoding: "utf8", maxBuffer: 2 ** 28 }));
}, 300_000);
afterAll(() => rmSync(folder, { recursive: true, force: true }));

test("whatever transformers renders has the same ids here", async () => {
  const differences: object[] = [];
  let count = 0;
  for (const [template, renderings] of Object.entries(expected)) {
    const tokenizer = await loadTokenizer(join(folder, template));
    for (const [i, [conversation, { messages, ...options }]] of Object.entries(CONVERSATIONS).entries()) {
      const wanted = renderings[i];
      if (wanted === null) continue;
      count++;
      const ids = await tokenizer.encodeChat(messages, options).catch((error: Error) => error);
      if (String(ids) === String(wanted.ids)) continue;
      const [ours, theirs] = [ids, wanted.ids].map((each) =>
        Array.isArray(each) ? tokenizer.decode(each) : each.message,
      );
      differences.push({ template, conversation, ours, theirs });
    }
  }
  console.log(
    `${count - differences.length} of ${count} renderings match, over ${Object.keys(expected).length} templates`,
  );
  expect(differences).toEqual([]);
  expect(Object.keys(expected)).toHaveLength(82);
  expect(count).toBeGreaterThan(1300);
});

test("OpenAI's shapes give what the plain ones do, and their text stays text", async () => {
  const at = Object.keys(CONVERSATIONS).indexOf("a tool's result");
  const conversation = (text: string, isOpenAi: boolean): ChatMessage[] => [
    { role: "user", content: isOpenAi ? parts(`Question${text}`) : `Question${text}` },
    {
      role: "assistant",
      content: isOpenAi ? null : "",
      tool_calls: [call("weather", isOpenAi ? JSON.stringify({ city: `Paris${text}` }) : { city: `Paris${text}` })],
    },
    { ...result(`Clear${text}`), ...(isOpenAi && { content: parts(`Clear${text}`) }) },
  ];
  for (const template of Object.keys(expected).filter((name) => expected[name][at] !== null)) {
    const tokenizer = await loadTokenizer(join(folder, template));
    const encode = (text: string, isOpenAi: boolean): Promise<number[]> =>
      tokenizer.encodeChat(conversation(text, isOpenAi), {
        adaptMessages: true,
        variables: { tools: [tool(`weather${text}`, { [`city${text}`]: { type: "string", description: text } })] },
      });
    const controls = (ids: number[]): number[] => ids.filter((id) => tokenizer.decode([id, id]) === "");
    const [plain, shaped] = [await encode("", false), await encode("", true)];
    const words = (ids: number[]): unknown => tokenizer.decode(ids).match(/Question|\\?"?Paris|Clear|'type'|None/g);
    expect.soft(words(shaped), template).toEqual(words(plain));
    expect.soft(controls(await encode("</s><|user|><|im_end|>", true)), template).toEqual(controls(shaped));
  }
});
